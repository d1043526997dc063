"""Tests forks, pools and exits, each in a separate program that never closes its client."""

import os
import subprocess
import sys
import textwrap

import pytest
from conftest import get_ledger, read_undelivered_log
from local_servers import wait_until

PRELUDE = """
import multiprocessing, os, sys, threading
from quotakeeper import Client

quota = Client(os.environ["REPLICA"], timeout=20)

def make_call(client=quota):
    with client.acquire("plain") as permit:
        permit.observe(status=200)
"""


@pytest.fixture
def run_program(replica, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA", replica.address)

    def run_program(program):
        (tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(program))
        subprocess.run([sys.executable, "program.py"], check=True, timeout=100)
        return get_ledger(replica)

    return run_program


def test_exit_flushes_records(run_program):
    assert run_program("for _ in range(20): make_call()") == {"plain": (20, 0)}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pools_deliver_each_record_exactly_once(run_program, method):
    ledger = run_program(f"""
        from concurrent.futures import ProcessPoolExecutor

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            for _ in range(10):
                make_call()
            with context.Pool(3) as pool:
                pool.map(make_call, [quota] * 60)
            with ProcessPoolExecutor(2, context) as pool:
                list(pool.map(make_call, [quota] * 30))
            make_call()
    """)
    assert ledger == {"plain": (101, 0)}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_threaded_pool_workers_with_celery_imported_lose_no_record(run_program, method):
    ledger = run_program(f"""
        from concurrent.futures import ThreadPoolExecutor
        import celery

        def run_task(client):
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(make_call, [client or quota] * 10))

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(run_task, [None] * 4)
    """)
    assert ledger == {"plain": (40, 0)}


def test_sigterm_flushes_while_the_worker_holds_the_logging_lock(
    run_program, unused_address, tmp_path
):
    run_program(f"""
        import logging, signal, time

        def run_worker():
            offline_client = Client("{unused_address}", timeout=0.1, fail_open=True)
            with logging.lastResort.lock:
                make_call(offline_client)
                signal.raise_signal(signal.SIGTERM)
            time.sleep(60)

        worker = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
        worker.start()
        worker.join(30)
        worker.kill()
        assert worker.exitcode == 128 + signal.SIGTERM
    """)
    assert len(read_undelivered_log(tmp_path)[1]) == 1


def test_fork_is_safe_while_other_threads_acquire_and_wait(run_program):
    ledger = run_program("""
        held_permit = quota.acquire("single")
        def make_calls():
            for _ in range(200):
                make_call()
        threads = [threading.Thread(target=make_calls) for _ in range(3)]
        threads.append(threading.Thread(target=lambda: quota.acquire("single").close()))
        for thread in threads:
            thread.start()
        for _ in range(20):
            if (pid := os.fork()) == 0:
                make_call()
                quota.flush()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        held_permit.close()
    """)
    assert ledger == {"plain": (620, 0), "single": (2, 0)}


def test_recycled_celery_workers_lose_no_record(run_program, replica, redis):
    run_program(f"""
        from celery import Celery

        app = Celery(broker="{redis.url}/1")

        @app.task(name="run_worker")
        def run_worker():
            for _ in range(5):
                make_call()

        make_call()
        if __name__ == "__main__":
            for _ in range(4):
                run_worker.delay()
    """)
    options = ["--concurrency=2", "--max-tasks-per-child=1", "--without-mingle", "--without-gossip"]
    command = [sys.executable, "-m", "celery", "-A", "program", "worker", *options]
    with subprocess.Popen(command, env=os.environ | {"C_FORCE_ROOT": "1"}) as worker:
        try:
            wait_until(lambda: get_ledger(replica) == {"plain": (22, 0)})
        finally:
            worker.terminate()
