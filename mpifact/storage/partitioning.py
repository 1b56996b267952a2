"""Partition an unfolding into one contiguous range of entries for each process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpifact.common import Array

_MIN_SPLIT_ROW_FRACTION = 0.01  # The fraction of one process's workload that a row must exceed to be split.


@dataclass(frozen=True)
class PartitionPlan:
    """The ranges of rows and entries that are assigned to each process p."""

    row_bounds: Array  # Process p owns the rows row_bounds[p]:row_bounds[p + 1] of the slowest mode.
    entry_bounds: list[Array]  # Process p holds the entries entry_bounds[t][p]:entry_bounds[t][p + 1] of tensor t.
    split_rows: Array  # The rows that have entries on several processes.

    def get_owned_rows(self, process: int) -> slice:
        return slice(int(self.row_bounds[process]), int(self.row_bounds[process + 1]))

    def get_entry_range(self, process: int, tensor: int = 0) -> tuple[int, int]:
        return int(self.entry_bounds[tensor][process]), int(self.entry_bounds[tensor][process + 1])


def plan_partitions(offsets: Sequence[Array], process_count: int, row_cost: int) -> PartitionPlan:
    """Return the plan that balances the entry count, plus `row_cost` for each row, over `process_count` processes.

    `offsets` has the row offsets of each tensor. The tensors share their slowest mode.

    >>> plan = plan_partitions([np.array([0, 1, 9, 10])], process_count=2, row_cost=0)
    >>> plan.row_bounds, plan.entry_bounds, plan.split_rows
    (array([0, 2, 3]), [array([ 0,  5, 10])], array([1]))
    """
    row_count = len(offsets[0]) - 1
    cumulative_work = np.sum(offsets, axis=0) + row_cost * np.arange(row_count + 1)
    total_work = int(cumulative_work[-1])
    targets = np.array([total_work * process // process_count for process in range(1, process_count)], np.int64)
    # The row that contains each boundary between processes, and how many of its entries precede the boundary.
    boundary_rows = (np.searchsorted(cumulative_work, targets, "right") - 1).clip(max=row_count - 1)
    leading_counts = (targets - cumulative_work[boundary_rows] - row_cost).clip(min=0)
    boundary_work = cumulative_work[boundary_rows + 1] - cumulative_work[boundary_rows]
    leading_counts[boundary_work <= _MIN_SPLIT_ROW_FRACTION * total_work / process_count] = 0
    is_split = leading_counts > 0
    row_bounds = np.r_[0, boundary_rows + is_split, row_count]
    split_rows = np.array(sorted({*boundary_rows[is_split]}), np.int64)  # np.unique would import the slow numpy.ma.
    entry_bounds = []
    for row_starts in offsets:
        tensor_counts = np.minimum(leading_counts, row_starts[boundary_rows + 1] - row_starts[boundary_rows])
        entry_bounds.append(np.r_[0, row_starts[boundary_rows] + tensor_counts, row_starts[-1]])
        leading_counts = leading_counts - tensor_counts
    return PartitionPlan(row_bounds, entry_bounds, split_rows)
