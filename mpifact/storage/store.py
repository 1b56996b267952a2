"""The tensor store: one HDF5 file that holds every unfolding of a tensor in column-major order.

Unfolding n is sorted by modes n + 1 (slowest), n + 2 and so on cyclically, with n fastest. The slowest mode is stored
as row offsets, as in CSR, and each other mode as one index per entry.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mpifact.common import Array, concatenate_ranges, format_count
from mpifact.parallel.communicator import Communicator
from mpifact.storage import hdf5, limits
from mpifact.storage.hdf5_reader import SavedFile, VerifiedArrays, check_integrity
from mpifact.storage.ids import Ids
from mpifact.storage.randomness import create_rng, hash_coordinates

CHUNK_SIZE = 2**18  # The number of entries per read.
SAMPLE_SIZE = 2**17  # The maximum number of entries that `Store.sample_entries` returns.
_HASH_BATCH_SIZE = 2**14  # The number of entries that are hashed at a time, so that their hashes fit in the CPU cache.
# The value of an unknown cell in a Boolean store. A store with unknown cells lists its ones with the value 1.
UNKNOWN_VALUE = -1.0


def get_sort_order(unfolding: int, order: int) -> list[int]:
    """Return the modes that `unfolding` of a tensor with `order` modes is sorted by, from slowest to fastest.

    >>> get_sort_order(0, 3), get_sort_order(1, 4)
    ([1, 2, 0], [2, 3, 0, 1])
    """
    return [(unfolding + step) % order for step in range(1, order + 1)]


def get_index_dtype(length: int) -> np.dtype[Any]:
    """Return the smallest unsigned integer type that can index a mode of `length` rows."""
    return np.min_scalar_type(max(length - 1, 0))


def get_dataset_name(unfolding: int, field: str | int) -> str:
    """Return the name of a dataset of `unfolding`. `field` is "offsets", "values", or a mode for its indices."""
    suffix = field if isinstance(field, str) else f"indices/{field + 1}"
    return f"unfoldings/{unfolding + 1}/{suffix}"


def get_dataset_specs(shape: tuple[int, ...], entry_count: int, has_values: bool) -> hdf5.DatasetSpecs:
    """Return the shape and dtype of each dataset of a store's unfoldings, by name."""
    specs: dict[str, tuple[tuple[int, ...], Any]] = {}
    for unfolding in range(len(shape)):
        slowest_mode, *indexed_modes = get_sort_order(unfolding, len(shape))
        specs[get_dataset_name(unfolding, "offsets")] = ((shape[slowest_mode] + 1,), np.int64)
        for mode in indexed_modes:
            specs[get_dataset_name(unfolding, mode)] = ((entry_count,), get_index_dtype(shape[mode]))
        if has_values:
            specs[get_dataset_name(unfolding, "values")] = ((entry_count,), np.float64)
    return specs


def compute_entry_checksum(coordinates: Sequence[Array], values: Array | None) -> int:
    """Return an order-independent checksum of the entries. The checksums of disjoint subsets add up modulo 2^64."""
    fields = list(coordinates)
    if values is not None:
        fields.append(values.view(np.uint64))
    checksum = 0
    for start in range(0, len(fields[0]), _HASH_BATCH_SIZE):
        checksum += int(hash_coordinates(0, [field[start : start + _HASH_BATCH_SIZE] for field in fields]).sum())
    return checksum % 2**64


@dataclass(frozen=True)
class Chunk:
    """Entries in coordinate format: an array of row indices for each mode, and optionally their values."""

    coordinates: list[Array]
    values: Array | None

    def __len__(self) -> int:
        return len(self.coordinates[0])

    @property
    def values_or_ones(self) -> Array:
        return np.ones(len(self)) if self.values is None else self.values

    def select_boolean_cells(self, is_unknown: bool) -> Chunk:
        """Return a Boolean tensor's unknown cells if `is_unknown`, and otherwise its 1-valued cells, without values."""
        if self.values is None:
            return self.select(np.empty(0, int)) if is_unknown else self
        return Chunk(self.select((self.values == UNKNOWN_VALUE) == is_unknown).coordinates, None)

    def select(self, selection: Array) -> Chunk:
        """Return the entries in `selection`, which is a mask or an array of indices."""
        values = None if self.values is None else self.values[selection]
        return Chunk([indices[selection] for indices in self.coordinates], values)

    @classmethod
    def concatenate(cls, chunks: Sequence[Chunk], order: int) -> Chunk:
        """Return the entries of all `chunks`, which have `order` modes. An entry without a value gets the value 1."""
        coordinates = [
            np.concatenate([np.empty(0, np.int32), *(chunk.coordinates[mode] for chunk in chunks)])
            for mode in range(order)
        ]
        return cls(coordinates, np.concatenate([np.empty(0), *(chunk.values_or_ones for chunk in chunks)]))


class Store:
    """A tensor store, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The offsets of the most recently read mode, since an unfolding is often read in many short ranges.
        self._offset_cache: dict[int, Array] = {}
        # The memory-mapped unfoldings, keyed by slowest mode.
        self._mapped_unfoldings: dict[int, tuple[Array, VerifiedArrays]] = {}
        self._file = SavedFile(path, "store")
        with self._file.report_corruption():
            self.metadata = self._file.metadata
            self.shape = tuple(int(length) for length in self.metadata["shape"])
            self.order = len(self.shape)
            self.names = tuple(str(name) for name in self.metadata["names"])
            self.entries = int(self.metadata["entries"])
            self.has_values = bool(self.metadata["valued"])
            self.unknown_count = int(self.metadata.get("unknown", 0))
            self.is_boolean = not self.has_values or "unknown" in self.metadata
            self._check_metadata()

    def _check_metadata(self) -> None:
        check_integrity(
            2 <= self.order == len(self.names) <= limits.MAX_ORDER,
            f"invalid order {self.order} with {len(self.names)} mode names",
        )
        check_integrity(
            self.entries > 0 and sum(self.shape) <= limits.MAX_ROWS,
            f"the shape {self.shape} or the entry count {self.entries} is out of range",
        )
        for name, expected_spec in get_dataset_specs(self.shape, self.entries, self.has_values).items():
            dataset = self._file.datasets[name]
            check_integrity((dataset.shape, dataset.dtype) == expected_spec, f"{name} has the wrong shape or dtype")

    @property
    def has_duplicates(self) -> bool:
        """Whether some cell is listed more than once."""
        return self.metadata["repeats"] > 0 and self.metadata["duplicates"] == "keep"

    @property
    def has_event_counts(self) -> bool:
        """Whether each value is the number of events in its cell."""
        return bool(self.metadata.get("counted"))

    @property
    def fingerprint(self) -> list[Any]:
        return [list(self.shape), self.entries, self.metadata["checksum"]]

    def __str__(self) -> str:
        shape_text = " x ".join(f"{length:,}" for length in self.shape)
        count_text = format_count(self.entries - self.unknown_count, "one" if self.is_boolean else "entry")
        if self.unknown_count:
            count_text += f" and {format_count(self.unknown_count, 'unknown cell')}"
        return f"{shape_text}, {count_text}"

    @cached_property
    def ids(self) -> list[Ids]:
        with self._file.report_corruption():
            ids = self._file.read_ids()
            check_integrity(tuple(map(len, ids)) == self.shape, f"the id counts do not match the shape {self.shape}")
            return ids

    def read_dataset(self, name: str) -> Array:
        with self._file.report_corruption():
            return self._file.read(name)

    def read_offsets(self, mode: int) -> Array:
        """Return each row's first entry index in the unfolding whose slowest mode is `mode`, then the entry count."""
        if mode not in self._offset_cache:
            with self._file.report_corruption():
                offsets = self._file.read(get_dataset_name((mode - 1) % self.order, "offsets"))
                is_valid = offsets[0] == 0 and offsets[-1] == self.entries and (np.diff(offsets) >= 0).all()
                check_integrity(is_valid, "the row offsets are out of order")
            self._offset_cache = {mode: offsets}
        return self._offset_cache[mode]

    def iterate_chunks(self, unfolding: int, start: int, stop: int, chunk_size: int = CHUNK_SIZE) -> Iterator[Chunk]:
        """Yield entries `start:stop` of `unfolding`, reading only that range and the row offsets."""
        slowest_mode, *indexed_modes = get_sort_order(unfolding, self.order)
        offsets = self.read_offsets(slowest_mode)
        for chunk_start in range(start, stop, chunk_size):
            chunk_stop = min(chunk_start + chunk_size, stop)
            indices = {
                mode: self._file.read(get_dataset_name(unfolding, mode), chunk_start, chunk_stop)
                for mode in indexed_modes
            }
            self._check_indices(indices)
            indices[slowest_mode] = _expand_offsets(offsets, chunk_start, chunk_stop)
            values = self._read_values(unfolding, chunk_start, chunk_stop) if self.has_values else None
            yield Chunk([indices[mode] for mode in range(self.order)], values)

    def _check_indices(self, indices_by_mode: dict[int, Array]) -> None:
        """Raise InputError if an index exceeds its mode's length, since the kernels do not check bounds."""
        for mode, indices in indices_by_mode.items():
            if indices.max(initial=0) >= self.shape[mode]:
                with self._file.report_corruption():
                    raise ValueError(f"an index is out of range in mode {mode + 1}")

    def read_row_coordinates(self, mode: int, rows: Array, is_unknown: bool = False) -> list[Array]:
        """Return the coordinates of the entries in `rows` of `mode`, or of the unknown cells if `is_unknown`.

        Only those rows are read.
        """
        unfolding = (mode - 1) % self.order
        index_names = {other: get_dataset_name(unfolding, other) for other in range(self.order) if other != mode}
        values_name = get_dataset_name(unfolding, "values")
        if mode not in self._mapped_unfoldings:
            dataset_names = list(index_names.values())
            if self.unknown_count:
                dataset_names.append(values_name)
            arrays = VerifiedArrays({name: self._file.map_dataset(name) for name in dataset_names}, self._file)
            self._mapped_unfoldings[mode] = (self.read_offsets(mode), arrays)
        offsets, arrays = self._mapped_unfoldings[mode]
        starts = offsets[rows]
        stops = offsets[rows + 1]
        entry_indices = concatenate_ranges(starts, stops)

        def read_entries(name: str) -> Array:
            return arrays.get_verified(name, entry_indices).take(entry_indices)

        indices = {other: read_entries(name) for other, name in index_names.items()}
        self._check_indices(indices)
        indices[mode] = np.repeat(rows, stops - starts)
        values = read_entries(values_name) if self.unknown_count else None
        chunk = Chunk([indices[other] for other in range(self.order)], values)
        return chunk.select_boolean_cells(is_unknown).coordinates

    def has_cells(self, cells: Sequence[Array], is_unknown: bool = False) -> Array:
        """Return whether each of `cells` is an entry, or an unknown cell if `is_unknown`. A row index may be -1."""
        # Mode 1 is the slowest in unfolding 0, so a chunk of that unfolding has few distinct rows.
        rows = np.unique(cells[1])
        stored_cells = self.read_row_coordinates(1, rows[rows >= 0], is_unknown)
        return np.isin(hash_coordinates(0, cells), hash_coordinates(0, stored_cells))

    @property
    def has_dense_origin(self) -> bool:
        """Whether the input was a wide table or a dense array, in which every cell has a value or is blank."""
        return "origin" in self.metadata and self.metadata["origin"].get("form") in ("wide", None)

    def iterate_local_chunks(self, comm: Communicator, unfolding: int = 0) -> Iterator[Chunk]:
        """Yield this process's range of `unfolding`, when the entries are split evenly over the processes."""
        return self.iterate_chunks(unfolding, *self._get_local_range(comm))

    def iterate_local_values(self, comm: Communicator) -> Iterator[Array]:
        """Yield the values of the chunks of `iterate_local_chunks`, without reading their coordinates."""
        start, stop = self._get_local_range(comm)
        for chunk_start in range(start, stop, CHUNK_SIZE):
            yield self._read_values(0, chunk_start, min(chunk_start + CHUNK_SIZE, stop))

    def _get_local_range(self, comm: Communicator) -> tuple[int, int]:
        return self.entries * comm.index // comm.size, self.entries * (comm.index + 1) // comm.size

    def sample_entries(self, seed: int, comm: Communicator) -> Chunk:
        """Return a stratified sample of SAMPLE_SIZE entries, or all entries of a smaller tensor, on every process."""
        sample_size = min(self.entries, SAMPLE_SIZE)
        stratum_bounds = np.arange(sample_size + 1) * self.entries // sample_size
        # The sampled entry indices, relative to the start of the next local chunk.
        indices = create_rng(seed, "sample").integers(stratum_bounds[:-1], stratum_bounds[1:])
        indices -= self._get_local_range(comm)[0]
        local_samples = []
        with comm.propagate_errors():
            for chunk in self.iterate_local_chunks(comm):
                local_samples.append(chunk.select(indices[(indices >= 0) & (indices < len(chunk))]))
                indices -= len(chunk)
        samples = [sample for process_samples in comm.allgather(local_samples) for sample in process_samples]
        return Chunk.concatenate(samples, self.order)

    def _read_values(self, unfolding: int, start: int, stop: int) -> Array:
        values = self._file.read(get_dataset_name(unfolding, "values"), start, stop)
        if self._file.version <= 1:  # This format has no block checksums.
            with self._file.report_corruption():
                check_integrity(np.abs(values).max() <= limits.MAX_ABS_VALUE, "a value is out of range")
        return values

    def verify_version_1(self, comm: Communicator) -> None:
        """Verify a store of format version 1, whose single entry checksum requires a full pass. This is collective."""
        if self._file.version != 1:
            return
        for unfolding in range(self.order):
            with comm.propagate_errors():
                chunks = self.iterate_local_chunks(comm, unfolding)
                local_checksum = sum(compute_entry_checksum(chunk.coordinates, chunk.values) for chunk in chunks)
            checksum = sum(comm.allgather(local_checksum)) % 2**64
            with self._file.report_corruption():
                check_integrity(checksum == self.metadata["checksum"], f"unfolding {unfolding + 1} fails its checksum")


def _expand_offsets(offsets: Array, start: int, stop: int) -> Array:
    """Return the row of each of the entries `start:stop`, from the row `offsets`."""
    first_row, last_row = np.searchsorted(offsets, [start, stop - 1], "right") - 1
    entry_counts = np.diff(offsets[first_row : last_row + 2].clip(start, stop))
    return np.repeat(np.arange(first_row, last_row + 1, dtype=np.uint32), entry_counts)
