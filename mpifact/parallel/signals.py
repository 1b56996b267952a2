"""Handlers for the signals that stop a job. A handler only records the signal, and the processes poll collectively."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from mpifact.errors import JobInterruptedError, NoProgressError

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# The timeout after a stop signal for a step that cannot be checkpointed. The job scripts request the signal two
# grace periods before the time limit.
GRACE_PERIOD_SECONDS = 60.0
arrival_times: list[float] = []  # The `time.monotonic()` of each signal received.
_arrow_handlers_enabled = True  # Whether Arrow's signal handlers are enabled. Arrow has no getter for this setting.
has_saved_progress = False  # Whether this run has saved any progress.


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[None]:
    """Record stop signals in `arrival_times` inside the block. This is a no-op outside the main thread."""
    global has_saved_progress
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {signal_number: signal.signal(signal_number, _record_signal) for signal_number in STOP_SIGNALS}
    has_saved_progress = False
    try:
        with _log_signal_immediately(), _disable_arrow_handlers():
            yield
    finally:
        arrival_times.clear()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)


def _record_signal(*_: object) -> None:
    arrival_times.append(time.monotonic())


@contextlib.contextmanager
def _log_signal_immediately() -> Iterator[None]:
    """Log the first stop signal from a thread, since Python defers handlers until a kernel or MPI call returns."""

    def wait_for_signal() -> None:
        while signal_number := os.read(read_fd, 1)[0]:
            if signal_number in STOP_SIGNALS:
                from mpifact.common import log

                log.warning(f"received {signal.Signals(signal_number).name}; stopping at the next checkpoint boundary")
                return

    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    previous_wakeup_fd = signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    listener = threading.Thread(target=wait_for_signal, daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_wakeup_fd)
        with contextlib.suppress(BlockingIOError):
            os.write(write_fd, bytes(1))  # A zero byte terminates the thread.
        listener.join()
        os.close(read_fd)
        os.close(write_fd)


@contextlib.contextmanager
def _disable_arrow_handlers() -> Iterator[None]:
    """Prevent Arrow from installing its own handlers, which cancel a parse on SIGINT or SIGTERM."""
    global _arrow_handlers_enabled
    import pyarrow as pa

    was_enabled = _arrow_handlers_enabled
    _arrow_handlers_enabled = False
    pa.enable_signal_handlers(False)
    try:
        yield
    finally:
        _arrow_handlers_enabled = was_enabled
        pa.enable_signal_handlers(was_enabled)


def is_grace_period_expired() -> bool:
    return bool(arrival_times) and time.monotonic() - arrival_times[0] >= GRACE_PERIOD_SECONDS


def create_interruption_error() -> JobInterruptedError:
    """Return the error to raise when a signal stops a step that cannot be checkpointed."""
    if has_saved_progress:
        return JobInterruptedError("stopped by a signal; use --resume to continue from the last checkpoint")
    return NoProgressError(
        "stopped by a signal before any progress was saved; after a timeout, raise the time limit or process count"
    )
