"""Write one file from several machines, safely on any shared file system.

An NFS client writes back entire pages, so two machines that write to one page can overwrite each other's bytes. A
remote process (a process that is not on process 0's machine) therefore writes only full pages, and sends its partial
pages to process 0.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpifact.common import Array
from mpifact.errors import JobError
from mpifact.parallel.communicator import Communicator


class SharedWriter:
    """Writes to the existing file `path`, whose name must not be reused: NFS clients cache lookups for a minute."""

    def __init__(self, path: Path, comm: Communicator) -> None:
        self._path = path
        self._comm = comm
        self._is_remote = comm.machines[comm.index] != 0
        self._page_size = max(comm.allgather(mmap.PAGESIZE))
        self._partial_pages: list[tuple[int, Array]] = []  # The file offset and the bytes of each deferred write.

    @contextmanager
    def write_collectively(self) -> Iterator[None]:
        """Provide the context in which any process may call `write`. All processes must enter it."""
        with self._comm.propagate_errors():
            yield
        if any(self._comm.machines):
            pages_by_process = self._comm.gather(self._partial_pages)
            self._partial_pages = []
            with self._comm.propagate_errors():
                for partial_pages in pages_by_process:
                    for offset, data in partial_pages:
                        write_bytes(self._path, offset, data)

    def write(self, offset: int, data: Array) -> None:
        """Write the byte array `data` at `offset`. A remote process defers the partial pages at either end."""
        start = 0
        stop = len(data)
        if self._is_remote:
            start = min(-offset % self._page_size, stop)
            stop = max(stop - (offset + stop) % self._page_size, start)
            if start > 0:
                self._partial_pages.append((offset, data[:start].copy()))
            if stop < len(data):
                self._partial_pages.append((offset + stop, data[stop:].copy()))
        if start < stop:
            write_bytes(self._path, offset + start, data[start:stop])

    def flush_remote_writes(self) -> None:
        """Flush the writes of remote processes. Process 0 flushes the other writes when it publishes the file."""
        with self._comm.propagate_errors():
            if self._is_remote:
                flush_file(self._path)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OS or HDF5 error in the context to a JobError that names `path` and the cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        errno = getattr(error, "errno", None) or getattr(error.__context__, "errno", None)
        raise JobError(f"cannot write {path}: {os.strerror(errno) if errno else error}") from None


def write_bytes(path: Path, offset: int, data: Array) -> None:
    # Without O_WRONLY, NFS may read the neighbouring bytes and write them back.
    with wrap_write_errors(path), open(os.open(path, os.O_WRONLY), "wb") as file:  # noqa: PTH123
        file.seek(offset)
        file.write(data.data)
        if hasattr(os, "posix_fadvise"):  # Starts the writeback now, which shortens the final fsync.
            os.posix_fadvise(file.fileno(), offset, data.nbytes, os.POSIX_FADV_DONTNEED)


def flush_file(path: Path) -> None:
    """Flush this machine's writes to `path` to disk, as is required before a rename publishes the file."""
    with wrap_write_errors(path), path.open("rb") as file:
        os.fsync(file)


def replace_atomically(staging_path: Path, path: Path) -> None:
    """Flush `staging_path`, and rename it to `path`."""
    flush_file(staging_path)
    staging_path.replace(path)
