"""Runs a final flush on each path by which a worker process exits."""

import atexit
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable

_is_registered = False
_sigterm_handler: Callable[..., None] | None = None


def register_exit_hooks(flush: Callable[[], None]) -> None:
    global _is_registered
    if _is_registered:
        return
    _is_registered = True
    atexit.register(flush)
    # Child processes of multiprocessing and Celery exit through `os._exit`, which skips `atexit`.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, flush, exitpriority=0)
    if "celery" in sys.modules:
        from celery.signals import worker_process_shutdown

        worker_process_shutdown.connect(lambda **_: flush(), weak=False)
    install_sigterm_handler(flush)


def reset_after_fork() -> None:
    """A forked child registers its own hooks, and must not write to its parent's signal pipe."""
    global _is_registered, _sigterm_handler
    if _sigterm_handler and signal.getsignal(signal.SIGTERM) is _sigterm_handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    _is_registered, _sigterm_handler = False, None


def install_sigterm_handler(flush: Callable[[], None]) -> None:
    """Flushes on SIGTERM in a pool worker, because leaving `with Pool()` sends that signal."""
    global _sigterm_handler
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_default_handler = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    process = multiprocessing.current_process()
    # While a spawned worker imports the main module, its name is set but `daemon` is not.
    is_pool_worker = process.daemon or "PoolWorker" in process.name
    if not (os.name == "posix" and is_pool_worker and is_main_thread and has_default_handler):
        return

    # The handler must not block: it may have interrupted the holder of a lock that `flush` needs.
    def forward_signal(signal_number: int, frame: object) -> None:
        os.write(write_fd, bytes([signal_number]))

    def flush_on_sigterm() -> None:
        while True:
            is_sigterm = os.read(read_fd, 1)[0] == signal.SIGTERM
            if is_sigterm and signal.getsignal(signal.SIGTERM) == forward_signal:
                flush()
                os._exit(128 + signal.SIGTERM)

    # A handler runs only when the main thread returns to Python, which may never happen. So the
    # pipe is also the wakeup file descriptor, unless the application has set one.
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    if (previous_fd := signal.set_wakeup_fd(write_fd)) != -1:
        signal.set_wakeup_fd(previous_fd)
    threading.Thread(target=flush_on_sigterm, name="quotakeeper-sigterm", daemon=True).start()
    _sigterm_handler = forward_signal
    signal.signal(signal.SIGTERM, forward_signal)
