"""Row ownership, and the distributed update of one mode. `factors.py` communicates the updated rows.

Each row is owned by one process. A boundary row is one whose entries are split between several processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mpifact.common import Array
from mpifact.completion.dataset import Tensor
from mpifact.completion.rows import Partition, RidgeRowUpdate, RowSolver, RowUpdate
from mpifact.parallel.communicator import Communicator
from mpifact.storage.partitioning import PartitionPlan, plan_partitions


def estimate_row_cost(column_count: int) -> int:
    """Return the time to solve a row with `column_count` active columns, in units of the time for one entry."""
    return 16 + column_count


@dataclass
class Mode:
    """The distribution of one mode's rows, and this process's entries for them.

    In the table of active columns, the mode's rows start at `table_offset`, followed by one row for unseen ids.
    The counts cover only the rows that this process owns.
    """

    index: int
    table_offset: int
    length: int
    row_split: PartitionPlan
    owned_rows: slice
    tensor_indices: list[int]  # The tensors that have this mode.
    partitions: list[Partition] = field(default_factory=list)
    entry_counts: Array = field(default_factory=lambda: np.zeros((0, 0)))  # Indexed by tensor and owned row.
    weighted_counts: Array = field(default_factory=lambda: np.zeros(0))  # `entry_counts` summed with tensor weights.
    observed_indicator: Array = field(default_factory=lambda: np.zeros(0))  # 1 if an owned row has entries, else 0.
    # The table rows that have no entry on any process. The last is the row for unseen ids.
    unseen_table_rows: Array = field(default_factory=lambda: np.zeros(0))

    @cached_property
    def table_slice(self) -> slice:
        return slice(self.table_offset, self.table_offset + self.length)

    @cached_property
    def owned_table_slice(self) -> slice:
        return slice(self.table_offset + self.owned_rows.start, self.table_offset + self.owned_rows.stop)

    @cached_property
    def boundary_rows(self) -> dict[int, int]:
        """The boundary rows in `local_rows`, each mapped to its index among the boundary rows of all processes."""
        return {row: index for index, row in enumerate(self.row_split.split_rows.tolist()) if row in self.local_rows}

    @cached_property
    def local_rows(self) -> range:
        """The rows that may have entries on this process: the owned rows, and the row that precedes them."""
        return range(max(self.owned_rows.start - 1, 0), self.owned_rows.stop)

    def get_tensor_counts(self, tensor_index: int | None) -> Array:
        """Return the entry count of each owned row in tensor `tensor_index`, multiplied by that tensor's weight."""
        return next(
            partition.tensor_weight * self.entry_counts[partition.tensor_index]
            for partition in self.partitions
            if partition.tensor_index == tensor_index
        )

    def compute_row_weights(self, exponent: float) -> Array:
        """Return `weighted_counts` raised to `exponent`, with 0 for rows that have no entries."""
        return self.weighted_counts**exponent if exponent else self.observed_indicator

    def allgather_rows(self, local_values: Array, comm: Communicator) -> Array:
        """Return an array for all rows of the mode, from each process's `local_values` for its owned rows."""
        values = np.empty((self.length, *local_values.shape[1:]), local_values.dtype)
        values[self.owned_rows] = local_values
        return comm.allgather_rows(values, self.row_split.row_bounds)


def create_modes(tensors: Sequence[Tensor], column_count: int, comm: Communicator) -> list[Mode]:
    """Return the modes of `tensors`, load-balanced over the processes for `column_count` active columns."""
    modes: list[Mode] = []
    mode_count = max(max(tensor.modes) for tensor in tensors) + 1
    for mode_index in range(mode_count):
        tensor_indices = [index for index, tensor in enumerate(tensors) if mode_index in tensor.modes]
        with comm.propagate_errors():
            offsets = [tensors[i].store.read_offsets(tensors[i].modes.index(mode_index)) for i in tensor_indices]
        plan = plan_partitions(offsets, comm.size, estimate_row_cost(column_count))
        table_offset = modes[-1].table_slice.stop + 1 if modes else 0
        length = len(offsets[0]) - 1
        modes.append(Mode(mode_index, table_offset, length, plan, plan.get_owned_rows(comm.index), tensor_indices))
    return modes


def update_mode(
    mode: Mode, table: Array, solver: RowSolver, update: RowUpdate, swap: bool, comm: Communicator
) -> float:
    """Apply `update` to the owned rows of `mode` in `table`, and return their squared error.

    The equations of a boundary row are summed over the processes first. `swap` is passed to `solver`.
    """
    subset = solver.subset
    buffer = solver.equation_buffer
    counts = mode.weighted_counts if subset.components else mode.get_tensor_counts(subset.bias_tensor)

    def accumulate_equations(equations: Array, rows: range) -> None:
        solver.accumulate_equations(equations, mode.partitions, rows, table, mode.table_offset, swap, update.weighting)

    def solve_equations(equations: Array, first_row: int) -> float:
        local_index = first_row - mode.owned_rows.start
        return update.update_rows(table[mode.table_offset + first_row :], equations, counts[local_index:], local_index)

    def allreduce_boundary_equations() -> Array:
        equations = np.zeros((len(mode.row_split.split_rows), 1, *buffer.shape[1:]), buffer.dtype)
        for row, index in mode.boundary_rows.items():
            if row % update.step == update.parity:
                accumulate_equations(equations[index], range(row, row + 1))
        unpadded = equations[..., : subset.unknown_count + 1]  # The padding depends on each machine's SIMD width.
        unpadded[:] = comm.allreduce_sum(unpadded.copy())
        return equations

    first_row = mode.owned_rows.start + (update.parity - mode.owned_rows.start) % update.step
    rows = range(first_row, mode.owned_rows.stop, update.step)
    ends_with_boundary_row = bool(rows) and rows[-1] in mode.boundary_rows
    interior_rows = rows[:-1] if ends_with_boundary_row else rows

    error = 0.0
    if isinstance(update, RidgeRowUpdate) and update.is_iterative:
        if interior_rows:
            error += update.refine_rows(table, mode.table_offset, mode.partitions[0], interior_rows, counts)
    else:
        for start in range(0, len(interior_rows), len(buffer)):
            batch = interior_rows[start : start + len(buffer)]
            accumulate_equations(buffer[: len(batch)], batch)
            error += solve_equations(buffer[: len(batch)], batch[0])

    if any(row % update.step == update.parity for row in mode.row_split.split_rows.tolist()):
        boundary_equations = allreduce_boundary_equations()
        if ends_with_boundary_row:
            error += solve_equations(boundary_equations[mode.boundary_rows[rows[-1]]], rows[-1])
    return error
