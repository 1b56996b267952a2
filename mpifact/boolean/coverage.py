"""A Boolean model during a fit: its active components, and the ones and zeros that they cover."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mpifact.boolean.cell_counter import get_cell_counter
from mpifact.boolean.decision_cache import DecisionCache, compute_cache_keys
from mpifact.boolean.decisions import compute_best_columns, list_candidate_rows, subtract_unknown_cells
from mpifact.boolean.factors import Factors, from_bitset
from mpifact.boolean.one_counter import get_one_counter
from mpifact.boolean.partition import FiberPartition, Fibers
from mpifact.common import Array, ceil_div
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import get_sort_order


def compute_exact_one_weight(one_count: int) -> float:
    """Return a weight so small that `one_count` ones are worth less than one zero, even if a move doubles it."""
    return 0.25 / one_count


@dataclass(frozen=True)
class ColumnUpdates:
    """The effect of assigning each region its optimal column. Each array has a row for each region."""

    current_counts: Array  # The counts of (ones, zeros) that only the region covers, with its current column.
    updated_counts: Array  # The counts of (ones, zeros) that only the region covers, with its optimal column.
    changed_row_counts: Array


@dataclass(frozen=True)
class Snapshot:
    """A copy of a cover's packed columns, active and inactive, with its counts."""

    columns: list[Array]
    active_set: int
    covered_counts: Array


class Cover:
    """Factors and their coverage counts. The model is the union of the blocks of the components in `active_set`.

    An inactive component can be updated against the model without becoming part of it. A region is a bitset of
    components that share one column in the mode being updated.
    """

    multiplicity = 1  # The number of stored cells per data cell, and of factor columns per component.

    def __init__(
        self,
        factors: Factors,
        partitions: Sequence[FiberPartition],
        one_count: int,
        one_weight: float,
        comm: Communicator,
        unknown_partitions: Sequence[FiberPartition] = (),
        min_sizes: Sequence[int] = (),
    ) -> None:
        """`unknown_partitions` hold the cells that the error excludes. `min_sizes` are minimum block side lengths."""
        order = len(partitions)
        self.factors = factors
        self.partitions = partitions
        self.one_count = one_count
        self.one_weight = one_weight
        self.modes = range(order)
        self.active_set = 0
        self.covered_counts = np.zeros(2)  # The number of covered ones and of covered zeros.
        self.snapshots: dict[str, Snapshot] = {}  # The key is the prefix of the snapshot's arrays in a checkpoint.
        self._comm = comm
        self._unknown_partitions = unknown_partitions
        self._min_sizes = min_sizes or [1] * order
        self._modes_by_length = np.argsort(factors.shape, kind="stable")
        self._shortest_mode = int(self._modes_by_length[0])
        self._other_modes = [np.array(get_sort_order(mode, order)[:-1]) for mode in self.modes]
        self._other_modes_by_length = [self._modes_by_length[self._modes_by_length != mode] for mode in self.modes]
        max_count = math.prod(factors.shape) if unknown_partitions else one_count
        self._count_buffer = np.empty(0, np.int32 if max_count < 2**31 else np.int64)
        self._candidate_rows = np.empty(1, np.uint32)
        self._decision_caches = [DecisionCache(columns.shape[1]) for columns in factors.columns]

    @property
    def components(self) -> list[int]:
        """The active components."""
        return from_bitset(self.active_set)

    @property
    def inactive_components(self) -> list[int]:
        return from_bitset(2**self.factors.capacity - 1 & ~self.active_set)

    @property
    def error(self) -> int:
        """The number of uncovered ones plus the number of covered zeros."""
        return int(self.one_count - self.covered_counts[0] + self.covered_counts[1]) // self.multiplicity

    @property
    def cost(self) -> float:
        """The error, with each uncovered one multiplied by `one_weight`."""
        return float(self.one_weight * (self.one_count - self.covered_counts[0]) + self.covered_counts[1])

    def compute_gain(self, counts: Array) -> Array:
        """Return the decrease in cost from covering `counts`, whose last axis is (ones, zeros)."""
        return self.one_weight * counts[..., 0] - counts[..., 1]

    @contextmanager
    def scale_one_weight(self, scale: float) -> Iterator[None]:
        """Multiply `one_weight` by `scale` inside the context: below 1 for denser blocks, above 1 for larger ones."""
        original_weight = self.one_weight
        self.one_weight *= scale
        yield
        self.one_weight = original_weight

    def update_column(self, mode: int, region: int) -> bool:
        """Assign the active components in `region` their optimal shared column in `mode`. Return whether it changed."""
        updates = self.evaluate_regions(mode, [region], apply=True)
        self.covered_counts = self.covered_counts + updates.updated_counts[0] - updates.current_counts[0]
        return bool(updates.changed_row_counts[0])

    def count_exclusive_cells(self, components: Sequence[int]) -> Array:
        """Return, for each of `components`, the (ones, zeros) that it covers and no other active component does."""
        masks = self.factors.to_singleton_masks(components, self.active_set)
        indices = self._lookup_decisions(self._shortest_mode, masks, only_members=True)
        return self._decision_caches[self._shortest_mode].totals[indices, :2]

    def add_component(self, component: int, exclusive_counts: Array | None = None) -> None:
        """Activate `component`. Pass its `exclusive_counts` if they are known, to skip counting."""
        if exclusive_counts is None:
            exclusive_counts = self.count_exclusive_cells([component])[0]
        self.covered_counts = self.covered_counts + exclusive_counts
        self.active_set |= 1 << component

    def remove_component(self, component: int, exclusive_counts: Array | None = None) -> None:
        """Deactivate `component`. Pass its `exclusive_counts` if they are known, to skip counting."""
        if exclusive_counts is None:
            exclusive_counts = self.count_exclusive_cells([component])[0]
        self.covered_counts = self.covered_counts - exclusive_counts
        self.active_set &= ~(1 << component)

    def compute_exclusive_gains(self, components: Sequence[int], updates: ColumnUpdates) -> list[float]:
        """Return the gain of each of `components` over the rest of the model, from `updates` that change no row."""
        return self.compute_gain(updates.current_counts).tolist()

    def set_components(self, components: Sequence[int]) -> None:
        """Make `components` the active set, and recount the covered cells."""
        self.active_set = 0
        self.covered_counts = np.zeros(2)
        for component in components:
            self.add_component(component)

    def create_snapshot(self) -> Snapshot:
        return Snapshot([columns.copy() for columns in self.factors.columns], self.active_set, self.covered_counts)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        self._reserve_columns(len(snapshot.columns[0]))
        self.active_set = snapshot.active_set
        self.covered_counts = snapshot.covered_counts
        for mode, columns in enumerate(snapshot.columns):
            self.factors.set_packed_columns(mode, range(len(columns)), columns)

    def restore_named_snapshot(self, name: str) -> None:
        """Broadcast `snapshots[name]` from process 0, and restore it."""
        for columns in self.snapshots[name].columns:
            self._comm.broadcast(columns)
        self.restore_snapshot(self.snapshots[name])

    @contextmanager
    def recount_if_rounded(self) -> Iterator[None]:
        """Recount on exit if the covered counts on entry exceed float64's precision, as after a random start."""
        was_rounded = self.covered_counts.max() >= 2**52
        yield
        if was_rounded:
            self.set_components(self.components)

    def reserve_components(self, component_count: int) -> None:
        """Grow the factors, if necessary, to hold `component_count` components."""
        self._reserve_columns(self.multiplicity * component_count)

    def _reserve_columns(self, column_count: int) -> None:
        if column_count > self.factors.capacity:
            snapshot = self.create_snapshot()
            capacity = 64 * ceil_div(column_count, 64)  # Rounding up to a full 64-bit word adds no cost.
            self.factors = Factors(self.factors.shape, capacity, self.factors.cache_rank)
            self.restore_snapshot(snapshot)

    def evaluate_regions(
        self, mode: int, regions: Sequence[int], apply: bool = False, only_members: bool = False
    ) -> ColumnUpdates:
        """Return the effect of the best column in `mode` for each of `regions`, and write the columns if `apply`.

        This is the body of Algorithm 4's loop over columns. For each row, the paper's two errors differ by the ones
        minus the zeros that only the region would cover, so those cells are counted instead. With `only_members`,
        only the region's current rows are evaluated, and only `current_counts` is valid.
        """
        cache = self._decision_caches[mode]
        masks = self.factors.to_masks([*regions, self.active_set])
        indices = self._lookup_decisions(mode, masks, only_members)
        totals = cache.totals[indices]
        if apply:
            changed_components = sum(itertools.compress(regions, totals[:, 4].tolist()))
            if changed_components:
                self.factors.set_region_columns(mode, masks[:-1], cache.columns[indices], changed_components)
        return ColumnUpdates(totals[:, :2], totals[:, 2:4], totals[:, 4])

    def _lookup_decisions(self, mode: int, masks: Array, only_members: bool) -> Array:
        """Return each region's index in the decision cache of `mode`. The last of `masks` is the active set."""

        def compute_missing(region_indices: list[int], totals: Array, columns: Array) -> None:
            self._compute_decisions(mode, masks[[*region_indices, -1]], only_members, totals, columns)

        overlap_modes = self._modes_by_length if only_members else self._other_modes_by_length[mode]
        salt = 0 if only_members else hash(self.one_weight)
        keys = np.empty(len(masks) - 1, np.uint64)
        compute_cache_keys(keys, masks, overlap_modes, salt, self.factors.column_hashes, self.factors.kernel_arrays)
        return self._decision_caches[mode].get_or_compute(keys.tolist(), compute_missing)

    def _compute_decisions(self, mode: int, masks: Array, only_members: bool, totals: Array, columns: Array) -> None:
        """Count each region's uncovered cells, and write its `totals` and its best column to `columns`."""
        factors = self.factors
        comm = self._comm
        row_masks = factors.get_row_masks(mode)
        regions = masks[:-1]
        unknown_counts = None
        if self._unknown_partitions:
            unknown_counts = self._count_uncovered_entries(self._unknown_partitions[mode], mode, masks).copy()
        one_counts = self._count_uncovered_entries(self.partitions[mode], mode, masks)
        candidate_rows = self._candidate_rows
        region_offsets = np.zeros(len(masks), np.int64)
        list_candidate_rows(region_offsets, candidate_rows, one_counts, factors.columns[mode], regions, only_members)

        candidate_count = int(region_offsets[-1])
        cell_counts = np.zeros(candidate_count)
        local_start = candidate_count * comm.index // comm.size
        local_stop = candidate_count * (comm.index + 1) // comm.size
        get_cell_counter(factors.word_count)(
            cell_counts, local_start, local_stop, region_offsets, candidate_rows,
            regions, masks[-1], row_masks, self._other_modes[mode], factors.kernel_arrays,
        )  # fmt: skip
        comm.allreduce_sum(cell_counts)
        if unknown_counts is not None:
            subtract_unknown_cells(cell_counts, region_offsets, candidate_rows, unknown_counts)
        compute_best_columns(
            totals, columns, region_offsets, candidate_rows, one_counts, cell_counts,
            self.one_weight, row_masks, regions, self._min_sizes[mode],
        )  # fmt: skip

    def clear_decision_caches(self) -> None:
        for cache in self._decision_caches:
            cache.clear()

    def count_uncovered_ones(self, mode: int, regions: Sequence[int]) -> Array:
        """Return the count of uncovered ones by region and by row of `mode`. The next count overwrites the array."""
        masks = self.factors.to_masks([*regions, self.active_set])
        return self._count_uncovered_entries(self.partitions[mode], mode, masks)

    def _count_uncovered_entries(self, partition: FiberPartition, mode: int, masks: Array) -> Array:
        """Return, by region and row, the entries of `partition` that no other component covers, over all processes."""
        factors = self.factors
        size = (len(masks) - 1) * factors.shape[mode]
        if size + 64 > len(self._count_buffer):  # The kernels read 64 counts at a time.
            self._count_buffer = np.empty(size + 64, self._count_buffer.dtype)
            self._candidate_rows = np.empty(size, np.uint32)
        counts = self._count_buffer[:size].reshape(-1, factors.shape[mode])
        counts.fill(0)

        def count_fibers(fibers: Fibers, *fiber_data: object) -> None:
            get_one_counter(factors.word_count, len(self.modes), fibers is partition.packed)(
                counts, masks[:-1], masks[-1], factors.masks,
                fibers.run_rows, fibers.run_offsets, fibers.middle_rows, fiber_data,
            )  # fmt: skip

        if len(partition.bits):
            count_fibers(partition.packed, partition.bits, *factors.get_cache_tables(mode, self.active_set))
        if len(partition.rows):
            count_fibers(partition.sparse, partition.sparse_offsets, partition.rows, factors.get_row_masks(mode))
        return self._comm.allreduce_sum(counts)
