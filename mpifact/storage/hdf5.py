"""Write mpifact's HDF5 files. Each file is tagged with a kind and a format version. Processes write in parallel."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from mpifact.common import Array, ceil_div
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow
from mpifact.storage.checksums import BLOCK_BYTES, ChecksumAccumulator
from mpifact.storage.ids import Ids
from mpifact.storage.shared_writer import SharedWriter, wrap_write_errors

FORMAT_VERSIONS = {"store": 3, "model": 3, "checkpoint": 3}
METADATA_DATASET = "facts"  # The name of the dataset that holds the metadata as UTF-8 JSON.
CHECKSUM_DATASET = "checksums"  # The block checksums of all other datasets, concatenated in order of dataset name.
CHECKSUM_DTYPE = np.dtype("<u4")
# The maximum size in bytes of the temporary copy of an array whose layout or dtype differs from the dataset's.
_MAX_COPY_BYTES = 2**23

DatasetSpecs = Mapping[str, tuple[tuple[int, ...], npt.DTypeLike]]  # The shape and dtype of each dataset, by name.


class SharedFile:
    """An HDF5 file of contiguous datasets, which process 0 allocates and any process writes at their byte offsets."""

    def __init__(self, path: Path, comm: Communicator) -> None:
        """Open the existing file `path` for writing. This is collective."""
        self._comm = comm
        self._writer = SharedWriter(path, comm)
        self._accumulators: dict[str, ChecksumAccumulator] = {}
        self._layouts = comm.run_on_root(lambda: _read_layouts(path))

    @classmethod
    def create(
        cls,
        path: Path,
        kind: str,
        metadata: dict[str, Any],
        ids: Sequence[Ids],
        dataset_specs: DatasetSpecs,
        comm: Communicator,
    ) -> SharedFile:
        """Return a new file with `metadata` and `ids` written, and the datasets of `dataset_specs` allocated."""
        arrays = {METADATA_DATASET: np.frombuffer(json.dumps(metadata).encode(), np.uint8)} | _create_id_datasets(ids)
        comm.run_on_root(lambda: _allocate_file(path, kind, {**dataset_specs, **get_array_specs(arrays)}))
        file = cls(path, comm)
        file.write_from_root(arrays)
        return file

    def write_collectively(self) -> AbstractContextManager[None]:
        """Return the context in which any process may call `write`. All processes must enter it."""
        return self._writer.write_collectively()

    def write_from_root(self, arrays: Mapping[str, Array]) -> None:
        """Write each of process 0's `arrays` as the complete dataset of that name. This is collective."""
        with self.write_collectively():
            if self._comm.is_root:
                for name, array in arrays.items():
                    self.write(name, 0, array)

    def write(self, name: str, first_row: int, rows: Array) -> None:
        """Write `rows` to the dataset `name`, starting at `first_row`."""
        layout = self._layouts[name]
        if not rows.size:
            return
        if name not in self._accumulators:
            self._accumulators[name] = ChecksumAccumulator(layout.byte_count)
        row_bytes = rows[:1].size * layout.dtype.itemsize
        rows_per_copy = ceil_div(_MAX_COPY_BYTES, row_bytes)
        for start in range(0, len(rows), rows_per_copy):
            data = np.ascontiguousarray(rows[start : start + rows_per_copy], layout.dtype).reshape(-1).view(np.uint8)
            offset = (first_row + start) * row_bytes
            self._accumulators[name].add(offset, data)
            self._writer.write(layout.offset + offset, data)

    def write_checksums(self) -> None:
        """Collectively write the checksums of the datasets written since the last call, which must be complete."""
        accumulators = self._comm.allreduce_objects(self._accumulators, _merge_accumulators)
        self._accumulators = {}
        base_offset = self._layouts[CHECKSUM_DATASET].offset
        with self.write_collectively():
            if self._comm.is_root:
                for name, accumulator in accumulators.items():
                    offset = base_offset + CHECKSUM_DTYPE.itemsize * self._layouts[name].first_checksum_index
                    self._writer.write(offset, accumulator.checksums.astype(CHECKSUM_DTYPE).view(np.uint8))
        self._writer.flush_remote_writes()


def get_array_specs(arrays: Mapping[str, Array]) -> DatasetSpecs:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _merge_accumulators(
    left: dict[str, ChecksumAccumulator], right: dict[str, ChecksumAccumulator]
) -> dict[str, ChecksumAccumulator]:
    for name in left.keys() & right.keys():
        left[name].merge(right[name])
    return right | left


def _create_id_datasets(ids: Sequence[Ids]) -> dict[str, Array]:
    """Return the arrays that store each mode's `ids`, by dataset name."""
    datasets = {}
    for mode, mode_ids in enumerate(ids, 1):
        if mode_ids.type == pa.int64():
            datasets[f"ids/{mode}/numbers"] = arrow.to_numpy(mode_ids)
        else:
            datasets[f"ids/{mode}/text"], datasets[f"ids/{mode}/offsets"] = arrow.to_text_buffers(mode_ids)
    return datasets


def _allocate_file(path: Path, kind: str, dataset_specs: DatasetSpecs) -> None:
    """Create `path` with uninitialized contiguous datasets for `dataset_specs` and for their checksums."""
    block_count = sum(
        ceil_div(math.prod(shape) * np.dtype(dtype).itemsize, BLOCK_BYTES) for shape, dtype in dataset_specs.values()
    )
    group_names = {str(parent) for name in dataset_specs for parent in Path(name).parents[:-1]}
    # With the HDF5 1.8 format or later, the library checksums its internal structures.
    with wrap_write_errors(path), h5py.File(path, "w", locking=False, libver=("v108", "v108")) as file:
        # A variable-length string would be stored in the global heap, which has no checksum, and whose corruption can
        # hang the library.
        file.attrs.update(format=np.bytes_(f"mpifact {kind}"), version=FORMAT_VERSIONS[kind])
        for group_name in sorted(group_names):
            file.create_group(group_name, track_times=False)
        for name, (shape, dtype) in {**dataset_specs, CHECKSUM_DATASET: ((block_count,), CHECKSUM_DTYPE)}.items():
            property_list = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            property_list.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(name, shape, dtype, dcpl=property_list, fill_time="never")


@dataclass(frozen=True)
class _DatasetLayout:
    offset: int  # The offset in bytes from the start of the file.
    byte_count: int
    dtype: np.dtype[Any]
    first_checksum_index: int  # The index of the dataset's first block in CHECKSUM_DATASET.


def list_datasets(file: h5py.File) -> dict[str, Any]:
    """Return each dataset's low-level handle by name. High-level h5py objects are several times slower to create."""
    datasets = {}

    def add_dataset(name: bytes, info: Any) -> None:
        if info.type == h5py.h5o.TYPE_DATASET:
            datasets[name.decode()] = h5py.h5d.open(file.id, name)

    h5py.h5o.visit(file.id, add_dataset, info=True)
    return datasets


def _read_layouts(path: Path) -> dict[str, _DatasetLayout]:
    layouts = {}
    block_count = 0
    with wrap_write_errors(path), h5py.File(path, "r", locking=False) as file:
        for name, dataset in sorted(list_datasets(file).items()):
            byte_count = math.prod(dataset.shape) * dataset.dtype.itemsize
            layouts[name] = _DatasetLayout(dataset.get_offset(), byte_count, dataset.dtype, block_count)
            if name != CHECKSUM_DATASET:
                block_count += ceil_div(byte_count, BLOCK_BYTES)
    return layouts


@dataclass(frozen=True)
class DistributedArray:
    """An array of `row_count` rows, of which this process holds `local_rows`, starting at `first_row`."""

    local_rows: Array
    first_row: int
    row_count: int

    @classmethod
    def from_replicated(cls, array: Array, comm: Communicator) -> DistributedArray:
        """Return `array`, which every process holds, with all its rows assigned to process 0."""
        return cls(array if comm.is_root else array[:0], 0, len(array))

    @classmethod
    def wrap_replicated_arrays(cls, arrays: Mapping[str, Array], comm: Communicator) -> dict[str, DistributedArray]:
        return {name: cls.from_replicated(array, comm) for name, array in arrays.items()}


def write_arrays(
    path: Path,
    kind: str,
    metadata: dict[str, Any],
    ids: Sequence[Ids],
    arrays: Mapping[str, DistributedArray],
    comm: Communicator,
) -> None:
    """Collectively write a complete file of `kind`, with `metadata`, `ids` and a dataset for each of `arrays`."""
    dataset_specs = {
        name: ((array.row_count, *array.local_rows.shape[1:]), array.local_rows.dtype) for name, array in arrays.items()
    }
    file = SharedFile.create(path, kind, metadata, ids, dataset_specs, comm)
    with file.write_collectively():
        for name, array in arrays.items():
            file.write(name, array.first_row, array.local_rows)
    file.write_checksums()
