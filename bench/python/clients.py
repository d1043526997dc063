"""Measures the Python client against direct redis-py counters, and times `label_rows`.

Prints JSON lines. The service needs a provider `plain` and a route `spread`.
"""

import argparse
import json
import statistics
import time
import uuid
from collections.abc import Callable

import pandas as pd
import redis

from quotakeeper import Client
from quotakeeper.pandas import label_rows

ROUND_COUNT = 7
ROW_COUNT = 1_000_000
LIMIT = 10**12


def run_client_loop(quota: Client, call_count: int) -> None:
    for _ in range(call_count):
        with quota.acquire("plain") as permit:
            permit.observe(status=200)
    quota.flush()


def run_redis_loop(store: redis.Redis, prefix: str, call_count: int) -> None:
    """Enforces a rate, a quota and a budget: one pipeline checks them, and one increments."""
    for _ in range(call_count):
        second = int(time.time())
        day = second // 86400
        keys = [f"{prefix}:rate:{second}", f"{prefix}:quota:{day}", f"{prefix}:budget:{day}"]
        check = store.pipeline()
        for key in keys:
            check.get(key)
        if any(int(used or 0) >= LIMIT for used in check.execute()):
            raise RuntimeError(f"a counter reached {LIMIT}")
        increment = store.pipeline()
        for key, amount, ttl in zip(keys, (1, 1, 5000), (2, 600, 600), strict=True):
            increment.incrby(key, amount)
            increment.expire(key, ttl)
        increment.execute()


def measure_time(function: Callable[[], object]) -> tuple[float, float]:
    """Returns the wall-clock seconds and this process's CPU seconds that `function` takes."""
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - cpu


def print_metric(metric: str, value: float, unit: str) -> None:
    print(json.dumps({"metric": metric, "value": round(value, 4), "unit": unit}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True)
    parser.add_argument("--redis", required=True)
    parser.add_argument("--calls", type=int, default=2000, help="calls per round")
    args = parser.parse_args()
    quota, store = Client(args.server), redis.Redis.from_url(args.redis)
    prefix = f"redis-py:{uuid.uuid4().hex[:8]}"
    loops = {
        "python client": lambda: run_client_loop(quota, args.calls),
        "python redis-py": lambda: run_redis_loop(store, prefix, args.calls),
    }
    # The loops are interleaved, so that noise affects both. The first round is a warm-up.
    rounds = [
        {name: measure_time(loop) for name, loop in loops.items()} for _ in range(ROUND_COUNT + 1)
    ][1:]
    for name in loops:
        wall, cpu = map(statistics.median, zip(*(times[name] for times in rounds), strict=True))
        print_metric(name, args.calls / wall, "calls/s")
        print_metric(f"{name} CPU", cpu / args.calls * 1e6, "us/call")

    frame = pd.DataFrame({"address": range(ROW_COUNT)})
    label_times = [
        measure_time(lambda: label_rows(quota, frame, route="spread")) for _ in range(ROUND_COUNT)
    ]
    print_metric("label a million rows", statistics.median(wall for wall, _ in label_times), "s")


if __name__ == "__main__":
    main()
