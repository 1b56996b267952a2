"""Error handling that prevents a deadlock when only some processes of a job fail."""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from mpifact.common import log
from mpifact.errors import ClosedPipeError, JobError
from mpifact.parallel.communicator import Communicator

# The timeout for all processes to reach the error barrier after an unexpected error. On expiry, the job is aborted.
_UNEXPECTED_ERROR_TIMEOUT_SECONDS = 3.0
# The error barrier's timeout for a `JobError`. All processes raise that error, so a missing process is only delayed.
_JOB_ERROR_TIMEOUT_SECONDS = 30.0
_POLL_INTERVAL_SECONDS = 0.002
_cleanup_callbacks = ContextVar[list[Callable[[], None]]]("cleanup_callbacks")


@contextlib.contextmanager
def abort_on_partial_failure(comm: Communicator) -> Iterator[None]:
    """Re-raise an exception if the block fails on every process of `comm`. Otherwise print the exception and abort."""
    if comm.size == 1:
        yield
        return
    # A duplicate communicator keeps the barrier of a failed process from matching a collective of a running process.
    error_comm = comm.mpi_comm.Dup()
    callbacks = [error_comm.Free]
    token = _cleanup_callbacks.set(callbacks)

    def run_cleanup() -> None:
        _cleanup_callbacks.reset(token)
        for callback in reversed(callbacks):
            callback()

    try:
        yield
    except BaseException as error:
        timeout = _JOB_ERROR_TIMEOUT_SECONDS if isinstance(error, JobError) else _UNEXPECTED_ERROR_TIMEOUT_SECONDS
        if not _wait_for_barrier(error_comm, timeout):
            print_error(error)
            comm.mpi_comm.Abort(get_exit_status(error))
        run_cleanup()
        raise
    run_cleanup()


def register_cleanup(callback: Callable[[], None]) -> None:
    """Register the collective `callback` to run when all processes exit the enclosing `abort_on_partial_failure`."""
    _cleanup_callbacks.get([]).append(callback)


def with_abort_guard[**P, T](create_comm: Callable[[Any], Communicator]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that runs a function under `abort_on_partial_failure`.

    `create_comm` converts the function's `comm` keyword to a `Communicator`.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call_with_guard(*arguments: P.args, **keywords: P.kwargs) -> T:
            with abort_on_partial_failure(create_comm(keywords.get("comm"))):
                return function(*arguments, **keywords)

        return call_with_guard

    return decorate_function


def _wait_for_barrier(mpi_comm: Any, timeout: float) -> bool:
    """Return whether all processes of `mpi_comm` enter a barrier within `timeout` seconds."""
    request = mpi_comm.Ibarrier()
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


def get_exit_status(error: BaseException) -> int:
    return error.exit_status if isinstance(error, JobError) else 1


def print_error(error: BaseException) -> None:
    """Write `error` to stderr: one line for an expected error, and a traceback for any other.

    A broken pipe is not reported, because a reader such as `head` normally closes the pipe early.
    """
    if isinstance(error, BrokenPipeError | ClosedPipeError):
        return
    for handler in log.handlers:
        handler.flush()
    if isinstance(error, JobError | MemoryError):
        text = f"mpifact: {str(error) or 'out of memory'}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(text)
    sys.stderr.flush()
