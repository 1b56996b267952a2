"""Temporary storage for arrays: in memory up to a budget, and in spill files beyond it."""

import contextlib
import os
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from mpifact.common import Array
from mpifact.errors import require

SPILL_FILE_PREFIX = "spill-"


class Spool:
    """Holds up to `memory_budget` bytes of arrays in memory, and spills other arrays to files in `directory`.

    An array's bytes return to the budget when it is garbage-collected. A spill file is deleted with its last array.
    """

    def __init__(self, directory: Path, memory_budget: int) -> None:
        self._directory = directory
        self._free_bytes = memory_budget
        self._file: SpillFile | None = None

    def add(self, array: Array) -> SpooledArray:
        """Return `array` itself if it fits in the remaining budget, and else a spilled copy."""
        if array.nbytes > self._free_bytes:
            return self.spill_array(array)
        self._free_bytes -= array.nbytes
        weakref.finalize(array, self._release_bytes, array.nbytes)
        return array

    def spill_array(self, array: SpooledArray) -> SpilledArray:
        """Append `array` to the current spill file, unless it is already spilled, and return its handle."""
        if isinstance(array, SpilledArray):
            return array
        data = array.view(np.uint8).data
        try:
            if self._file is None:
                self._file = SpillFile(self._directory / f"{SPILL_FILE_PREFIX}{uuid.uuid4().hex}", is_saved=False)
            return SpilledArray(self._file, self._file.append(data), array.dtype, len(array), crc32(data))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._directory)) from None

    def start_new_file(self) -> None:
        """Spill subsequent arrays to a new file, because their lifetime differs from the previous arrays' lifetime."""
        self._file = None

    def _release_bytes(self, byte_count: int) -> None:
        self._free_bytes += byte_count


class SpillFile:
    """An append-only file with one writer. It is deleted when garbage-collected, unless a saved manifest lists it."""

    def __init__(self, path: Path, is_saved: bool) -> None:
        """Create the file `path`, or with `is_saved` refer to an existing file, which is read-only."""
        self.path = path
        self.is_saved = is_saved
        self._handle: IO[bytes] | None = None
        if not is_saved:
            self._handle = path.open("x+b")

    def append(self, data: memoryview) -> int:
        """Write `data` at the end of the file, and return its offset."""
        assert self._handle
        offset = self._handle.seek(0, os.SEEK_END)
        self._handle.write(data)
        self._handle.flush()
        return offset

    def read(self, offset: int, byte_count: int) -> bytes:
        # A previous run's files are opened for each read, since they may exceed the limit on open files.
        with contextlib.nullcontext(self._handle) if self._handle else self.path.open("rb") as file:
            file.seek(offset)
            return file.read(byte_count)

    def flush(self) -> None:
        if self._handle:
            os.fsync(self._handle)

    def __del__(self) -> None:
        with contextlib.suppress(OSError):
            if self._handle:
                self._handle.close()
            if not self.is_saved:
                self.path.unlink()


@dataclass(frozen=True)
class SpilledArray:
    """A one-dimensional array in a spill file. Slicing it reads from the file."""

    file: SpillFile
    offset: int
    dtype: np.dtype[Any]
    length: int
    checksum: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Array:
        """Return the elements in `span`. Only a full read, such as the first after a restore, verifies the checksum."""
        start, stop, _ = span.indices(self.length)
        data = self.file.read(self.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize)
        require(
            stop - start < self.length or crc32(data) == self.checksum,
            f"the temporary file {self.file.path} is corrupt; run the job again to restart the conversion",
        )
        return np.frombuffer(data, self.dtype)


SpooledArray = Array | SpilledArray
