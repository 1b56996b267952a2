"""Read mpifact's HDF5 files. Every block is verified against its checksum before it is used."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpifact.common import Array, ceil_div, get_physical_memory
from mpifact.errors import InputError, require
from mpifact.storage import arrow
from mpifact.storage.checksums import BLOCK_BYTES, compute_block_checksums
from mpifact.storage.hdf5 import CHECKSUM_DATASET, CHECKSUM_DTYPE, FORMAT_VERSIONS, METADATA_DATASET, list_datasets
from mpifact.storage.ids import Ids

# The maximum size in bytes of a mapped array that is verified eagerly. A larger array is verified on row access.
_MAX_EAGER_VERIFY_BYTES = 2**20
_VERIFY_READ_BYTES = 2**22  # The approximate size in bytes of each read in `verify_partition`.


def check_integrity(condition: object, message: str) -> None:
    """Raise ValueError if `condition` is false. `SavedFile.report_corruption` reports the error as a damaged file."""
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class DatasetInfo:
    offset: int  # The offset in bytes from the start of the file.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_count(self) -> int:
        return ceil_div(self.byte_count, BLOCK_BYTES)


class SavedFile:
    """A store, model or checkpoint file, opened for reading. Files of format version 1 have no checksums."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self._kind = kind
        require(path.is_file(), f"{path}: there is no such file")
        require(os.access(path, os.R_OK), f"{path}: read permission denied")
        self.datasets: dict[str, DatasetInfo] = {}
        # With the default driver, HDF5 would reject a file that the caller has open, and therefore locked, in h5py.
        with self.report_corruption(), h5py.File(path, "r", driver="stdio", locking=False) as file:
            self._check_format_tag(str(np.array(file.attrs.get("format"), str)))
            self.version = int(file.attrs["version"])
            require(
                self.version <= FORMAT_VERSIONS[kind],
                f"{path} has format version {self.version}, from a newer mpifact; upgrade to open it",
            )
            for name, dataset in list_datasets(file).items():
                offset = int(dataset.get_offset()) if math.prod(dataset.shape) else 0
                self.datasets[name] = DatasetInfo(offset, dataset.shape, dataset.dtype)
        with self.report_corruption():
            self._checksum_cache: dict[str, list[int]] = {}
            self._checksum_offsets = self._locate_checksums() if self.version > 1 else {}
            self.metadata: dict[str, Any] = json.loads(self.read(METADATA_DATASET).tobytes())

    def _check_format_tag(self, format_tag: str) -> None:
        """Raise InputError unless `format_tag` names the expected kind of file."""
        expected_tag = f"mpifact {self._kind}"
        if format_tag == expected_tag:
            return
        if format_tag.startswith("mpifact "):
            raise InputError(f"{self.path} is an {format_tag}, not an {expected_tag}")
        hint = "; save its array as .npy" if self._kind == "store" else ""
        raise InputError(f"{self.path} is another program's HDF5 file, or corrupt, not an {expected_tag}{hint}")

    def _locate_checksums(self) -> dict[str, int]:
        """Remove the checksum dataset from `datasets`, and return the file offset of each dataset's checksums."""
        checksum_dataset = self.datasets.pop(CHECKSUM_DATASET)
        names = sorted(self.datasets)
        starts = np.cumsum([0, *(CHECKSUM_DTYPE.itemsize * self.datasets[name].block_count for name in names)])
        check_integrity(starts[-1] == checksum_dataset.byte_count, "the checksum count does not match the datasets")
        return dict(zip(names, (checksum_dataset.offset + starts).tolist(), strict=False))

    @contextmanager
    def report_corruption(self) -> Iterator[None]:
        """Convert an I/O, lookup, type or value error in the context to an InputError that reports a damaged file."""
        try:
            yield
        except InputError:
            raise
        except (OSError, LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"{self.path} is truncated, corrupt or not an mpifact {self._kind}; recreate it ({error})"
            ) from None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Return rows `start:stop` of the dataset `name`, after verifying the blocks that contain them."""
        dataset = self.datasets[name]
        if stop is None:
            stop = dataset.shape[0]
        row_bytes = dataset.byte_count // max(dataset.shape[0], 1)
        first_block = start * row_bytes // BLOCK_BYTES
        aligned_start = first_block * BLOCK_BYTES
        aligned_stop = min(ceil_div(stop * row_bytes, BLOCK_BYTES) * BLOCK_BYTES, dataset.byte_count)
        with self.report_corruption():
            data = self._read_bytes(dataset.offset + aligned_start, aligned_stop - aligned_start)
        self.verify_blocks(name, data, first_block)
        row_data = data[start * row_bytes - aligned_start : stop * row_bytes - aligned_start]
        return row_data.view(dataset.dtype).reshape(stop - start, *dataset.shape[1:])

    def read_checksums(self, name: str) -> list[int]:
        """Return the block checksums of the dataset `name`, or an empty list for format version 1."""
        if name not in self._checksum_cache and self._checksum_offsets:
            with self.report_corruption():
                byte_count = CHECKSUM_DTYPE.itemsize * self.datasets[name].block_count
                data = self._read_bytes(self._checksum_offsets[name], byte_count)
                self._checksum_cache[name] = data.view(CHECKSUM_DTYPE).tolist()
        return self._checksum_cache.get(name, [])

    def verify_blocks(self, name: str, data: Array, first_block: int) -> None:
        """Raise InputError unless the bytes `data` match the checksums of the dataset `name` from `first_block` on."""
        expected = self.read_checksums(name)[first_block : first_block + ceil_div(len(data), BLOCK_BYTES)]
        if self.version > 1 and compute_block_checksums(data) != expected:
            with self.report_corruption():
                raise ValueError(f"{name} fails its checksum")

    def _read_bytes(self, offset: int, byte_count: int) -> Array:
        data = np.empty(byte_count, np.uint8)
        with self.path.open("rb") as file:
            file.seek(offset)
            check_integrity(file.readinto(data.data) == byte_count, "unexpected end of file")
        return data

    def read_ids(self) -> list[Ids]:
        """Return the ids of each mode."""
        mode_count = len({name.split("/")[1] for name in self.datasets if name.startswith("ids/")})
        with self.report_corruption():
            return [self._read_mode_ids(f"ids/{mode + 1}") for mode in range(mode_count)]

    def _read_mode_ids(self, group_name: str) -> Ids:
        if f"{group_name}/numbers" in self.datasets:
            return arrow.from_numpy(self.read(f"{group_name}/numbers").astype(np.int64))
        text = self.read(f"{group_name}/text")
        offsets = self.read(f"{group_name}/offsets").astype(np.int64)
        labels = arrow.from_text_buffers(text, offsets)
        labels.validate(full=True)
        return labels

    @property
    def array_names(self) -> list[str]:
        """The names of all datasets except the metadata and the ids."""
        return [name for name in self.datasets if name != METADATA_DATASET and not name.startswith("ids/")]

    def map_dataset(self, name: str) -> Array:
        """Return the dataset `name` as a memory-mapped array, without verifying it."""
        dataset = self.datasets[name]
        if not dataset.byte_count:
            return np.empty(dataset.shape, dataset.dtype)
        # Linux rejects a copy-on-write mapping that is larger than physical memory.
        access_mode: Any = "c" if dataset.byte_count < get_physical_memory() else "r"
        with self.report_corruption():
            return np.asarray(np.memmap(self.path, dataset.dtype, access_mode, dataset.offset, dataset.shape))

    def verify_partition(self, partition_index: int, partition_count: int) -> None:
        """Split the rows of every array into `partition_count` equal ranges, and verify range `partition_index`."""
        for name in self.array_names:
            dataset = self.datasets[name]
            row_count = dataset.shape[0]
            start = row_count * partition_index // partition_count
            stop = row_count * (partition_index + 1) // partition_count
            rows_per_read = ceil_div(row_count, ceil_div(dataset.byte_count + 1, _VERIFY_READ_BYTES)) + 1
            for first_row in range(start, stop, rows_per_read):
                self.read(name, first_row, min(first_row + rows_per_read, stop))


class VerifiedArrays(Mapping[str, Array]):
    """Arrays by name. An array mapped from `file` is verified lazily by block, so accessing a few rows is cheap."""

    def __init__(self, arrays: dict[str, Array], file: SavedFile | None = None) -> None:
        self.unverified = arrays  # The arrays, for access to shapes and dtypes, which need no verification.
        self._file = file
        self._pending_blocks: dict[str, Array] = {}  # For each array, a mask of the blocks that are not yet verified.
        for name, array in arrays.items():
            block_count = len(file.read_checksums(name)) if file else 0
            if block_count:
                self._pending_blocks[name] = np.ones(block_count, bool)
                if array.nbytes <= _MAX_EAGER_VERIFY_BYTES:
                    self.get_verified(name, None)

    def get_verified(self, name: str, rows: Array | None) -> Array:
        """Return the entire array `name` after verifying the blocks that contain `rows`, or all blocks for None."""
        array = self.unverified[name]
        if not self._file or name not in self._pending_blocks:
            return array
        is_pending = self._pending_blocks[name]
        is_due = is_pending & _find_accessed_blocks(array, rows, len(is_pending))
        if not is_due.any():
            return array
        data = array.reshape(-1).view(np.uint8)
        block_ranges = np.flatnonzero(np.diff(is_due, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in block_ranges:
            self._file.verify_blocks(name, data[start * BLOCK_BYTES : stop * BLOCK_BYTES], start)
        is_pending &= ~is_due
        if not is_pending.any():
            del self._pending_blocks[name]
        return array

    def __getitem__(self, name: str) -> Array:
        return self.get_verified(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.unverified)

    def __len__(self) -> int:
        return len(self.unverified)

    def __reduce__(self) -> tuple[Any, ...]:
        return VerifiedArrays, (dict(self),)


def _find_accessed_blocks(array: Array, rows: Array | None, block_count: int) -> Array:
    """Return a mask of the blocks of `array` that contain `rows`. A negative row counts from the end.

    The mask includes every block if `rows` is None or has many elements, or if one row is larger than a block.
    """
    row_bytes = array.strides[0]
    if rows is None or len(rows) >= len(array) // 64 + block_count or row_bytes > BLOCK_BYTES:
        return np.ones(block_count, bool)
    row_offsets = rows.astype(np.int64) % len(array) * row_bytes
    is_accessed = np.zeros(block_count, bool)
    is_accessed[row_offsets // BLOCK_BYTES] = True
    is_accessed[(row_offsets + row_bytes - 1) // BLOCK_BYTES] = True
    return is_accessed
