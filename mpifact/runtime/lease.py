"""Exclusive leases on directories, without file locks, which many cluster file systems lack.

A job creates a uniquely named lease file in the directory, and updates its mtime every second as a heartbeat. It then
lists the other lease files, so of two jobs that start concurrently, at least one detects the other. A lease file
without a heartbeat belongs to a job that was killed.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_FILENAME_PREFIX = "claim-"
_HEARTBEAT_INTERVAL = 1.0  # The interval in seconds between updates of the lease file's mtime.
# The time in seconds without a heartbeat after which the lease of a job on another machine expires.
_HEARTBEAT_TIMEOUT = 30.0


class LeaseHeldError(Exception):
    """A running job holds the lease on the directory."""


@contextlib.contextmanager
def acquire_lease(directory: Path) -> Iterator[None]:
    """Hold the lease on `directory` for the duration of the block. Raises LeaseHeldError if another job holds it."""
    lease_path = directory / f"{_FILENAME_PREFIX}{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex}"
    is_released = threading.Event()

    def send_heartbeats() -> None:
        while not is_released.wait(_HEARTBEAT_INTERVAL):
            with contextlib.suppress(OSError):
                os.utime(lease_path)

    lease_path.write_text(str(time.time()))
    threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        for other_path in set(directory.glob(f"{_FILENAME_PREFIX}*")) - {lease_path}:
            with contextlib.suppress(FileNotFoundError):  # The other job released its lease concurrently.
                if _is_holder_running(other_path, lease_path):
                    raise LeaseHeldError
                other_path.unlink()
        yield
    finally:
        is_released.set()
        lease_path.unlink(missing_ok=True)


def _get_host_id() -> str:
    """Return the host name and the PID namespace. Containers may share a host name but not their PIDs."""
    pid_namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}-{pid_namespace.stat().st_ino if pid_namespace.exists() else 0}"


def _is_holder_running(other_path: Path, lease_path: Path) -> bool:
    """Return whether the job that created `other_path` is running. `lease_path` is this job's lease file."""
    import psutil

    host_id, _, pid = other_path.name.removeprefix(_FILENAME_PREFIX).rpartition("-")[0].rpartition("-")
    if host_id == _get_host_id():
        try:
            process = psutil.Process(int(pid))
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            # A process that reuses the PID was created after the lease. A suspended holder counts as running.
            if process.create_time() <= float(other_path.read_text() or 0):
                return True
        except psutil.NoSuchProcess:
            return False
    return _wait_for_heartbeat(other_path, lease_path)


def _wait_for_heartbeat(other_path: Path, lease_path: Path) -> bool:
    """Return whether the mtime of `other_path` changes before its lease expires.

    Its age is measured against `lease_path`, by the file system's clock. That clock may differ between servers, so even
    an expired lease is polled for three heartbeat intervals.
    """
    initial_mtime = _read_mtime(other_path)
    age = _read_mtime(lease_path) - initial_mtime
    timeout = min(max(_HEARTBEAT_TIMEOUT - age, 3 * _HEARTBEAT_INTERVAL), _HEARTBEAT_TIMEOUT)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_INTERVAL / 4)
        if _read_mtime(other_path) != initial_mtime:
            return True
    return False


def _read_mtime(path: Path) -> float:
    with path.open("rb") as file:  # Opening the file makes NFS revalidate its attribute cache.
        return os.fstat(file.fileno()).st_mtime
