"""Tests the asyncio client."""

import asyncio
import threading

import aiohttp
import pytest
from conftest import get_ledger

from quotakeeper import AsyncClient, QuotaExhausted


def test_concurrent_tasks_fail_over_and_record(replica, unused_address):
    quota = AsyncClient([unused_address, replica.address], timeout=20)

    async def make_call():
        async with quota.acquire(route="spread") as permit:
            permit.observe(status=200)

    async def main():
        async with quota:
            assert (await quota.plan(6, route="small")).unplaced_calls in (1, 6)
            await asyncio.gather(*(make_call() for _ in range(100)))

    for _ in range(2):
        asyncio.run(main())
    assert get_ledger(replica) == {"two": (2, 0), "three": (3, 0), "plain": (195, 0)}


def test_waiting_task_does_not_block_the_loop_and_cancels_without_charge(replica):
    async def main():
        async with AsyncClient(replica.address, timeout=20) as quota:
            held_permit = await quota.acquire("single")
            cancelled_task, waiting_task = (
                asyncio.create_task(quota.acquire("single")) for _ in range(2)
            )
            (await quota.acquire("plain")).close()
            cancelled_task.cancel()
            await asyncio.wait([cancelled_task])
            (await quota.acquire("plain")).close()
            assert cancelled_task.cancelled() and not waiting_task.done()
            await quota.flush()
            held_permit.close()
            (await waiting_task).close()

    asyncio.run(main())
    assert get_ledger(replica) == {"single": (2, 0), "plain": (2, 0)}


def test_in_flight_grant_of_a_cancelled_task_is_refunded(relay, replica):
    granted, release_event = threading.Event(), threading.Event()

    def delay_grant(method, context, forward):
        response = forward()
        if method == "AcquireToken":
            granted.set()
            release_event.wait()
        return response

    async def main():
        async with AsyncClient(relay.address, timeout=20) as quota:
            cancelled_task = asyncio.create_task(quota.acquire("single"))
            await asyncio.to_thread(granted.wait)
            cancelled_task.cancel()
            await asyncio.wait([cancelled_task])
            release_event.set()
            (await quota.acquire("single", max_wait=0)).close()

    relay.interceptor = delay_grant
    asyncio.run(main())
    assert get_ledger(replica) == {"single": (1, 0)}


def test_aiohttp_errors_and_responses_are_classified(replica, provider, unused_address):
    provider.responses = [(200, {}, b"ALL_GONE")]

    async def main():
        quota = AsyncClient(replica.address, timeout=20)
        async with quota, aiohttp.ClientSession() as http:
            with pytest.raises(aiohttp.ClientError):
                async with quota.acquire("plain"):
                    await http.get(f"http://{unused_address}")
            async with quota.acquire("ruled") as permit, http.get(provider.url) as response:
                await response.read()
                permit.observe(response)
            await quota.flush()
            with pytest.raises(QuotaExhausted, match="ruled: quota"):
                await quota.acquire("ruled", max_wait=0)

    asyncio.run(main())
    assert get_ledger(replica) == {"ruled": (1, 0)}
