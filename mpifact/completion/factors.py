"""The distributed factor matrices: all columns of the owned rows, and the active columns of all rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.completion.distribution import Mode
from mpifact.completion.kernels.columns import accumulate_weighted_rows, copy_columns, extrapolate_columns
from mpifact.completion.kernels.entries import TILE_SIZE, create_estimate_kernel, store_column
from mpifact.completion.rows import Subset
from mpifact.jit.vectors import REGISTER_BYTES
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.shared_table import SharedTable


class Factors:
    """The factor matrices of all modes.

    `local_columns[m][k]` holds column k of mode m for the owned rows. There is one column for each component, followed
    by one bias column for each tensor.
    """

    def __init__(self, modes: Sequence[Mode], rank: int, tensor_count: int, dtype: Any, comm: Communicator) -> None:
        self.rank = rank
        self.dtype = dtype
        self.local_columns = [
            np.zeros((rank + tensor_count, mode.owned_rows.stop - mode.owned_rows.start), dtype) for mode in modes
        ]
        # The noise precision of each owned id. A weighted subset stores it in the table's first padding lane.
        self.noise_precisions: list[Array] = []
        self.previous_columns: list[Array] | None = None  # The columns before their last update, if momentum is used.
        self.correlations: Sequence[float] = ()  # For sampled factors, each mode's correlation between adjacent rows.
        self.active_subset: Subset | None = None  # The subset in the table; None if the table is stale.
        self.shared_table = SharedTable(dtype, REGISTER_BYTES, comm)
        self._modes = modes
        self._comm = comm
        self._table_layout: tuple[int, bool] | None = None
        self._table_row_bounds = [(mode.table_offset + mode.row_split.row_bounds).tolist() for mode in modes]

    @property
    def table(self) -> Array:
        """The active columns of all rows of all modes, in memory that the processes of a machine share."""
        return self.shared_table.rows

    def activate_subset(self, subset: Subset) -> None:
        """Load `subset` into the table: each process sends its owned rows to all processes."""
        if subset == self.active_subset:
            return
        self._allocate_table(subset)
        self.active_subset = subset
        if subset.is_single_column:
            self.activate_column(subset, swap=False)
            return
        self.shared_table.fence()
        for mode, columns in zip(self._modes, self.local_columns, strict=True):
            copy_columns(self.table[mode.owned_table_slice], columns, self.get_column_indices(subset), True)
            if subset.is_weighted:
                precisions = self.noise_precisions[mode.index] if self.noise_precisions else 1
                self.table[mode.owned_table_slice, subset.unknown_count] = precisions
            self.publish_mode(mode)

    def activate_column(self, subset: Subset, swap: bool) -> None:
        """Load the single-column `subset` into the table, with one message for all modes.

        If `swap`, the padding lanes retain the previously active column.
        """
        self.active_subset = subset
        self.shared_table.fence()
        for mode, columns in zip(self._modes, self.local_columns, strict=True):
            store_column(self.table[mode.owned_table_slice], columns[subset.components[0]].reshape(-1, 1), swap)
        self.shared_table.publish_rows(self._table_row_bounds, 1, partial(store_column, swap=swap))

    def _allocate_table(self, subset: Subset) -> None:
        """Reallocate the table, with zeroed padding lanes, unless it already has the layout for `subset`."""
        layout = (subset.unknown_count, subset.is_single_column)
        if layout == self._table_layout:
            return
        row_count = self._modes[-1].table_slice.stop + 1
        max_mode_length = max(mode.length for mode in self._modes)
        max_message_size = max(max_mode_length * (subset.unknown_count + 1), row_count)
        self.shared_table.allocate_rows(row_count, subset.get_table_width(self.dtype), max_message_size)
        self._table_layout = layout

    def get_column_indices(self, subset: Subset) -> Array:
        """Return the indices of the columns of `subset` in `local_columns`."""
        bias_columns = () if subset.bias_tensor is None else (self.rank + subset.bias_tensor,)
        return np.array(subset.components + bias_columns, np.uint64)

    def publish_mode(self, mode: Mode) -> None:
        """Send each process's owned table rows of `mode` to all processes."""
        self.shared_table.publish_rows([self._table_row_bounds[mode.index]], self._used_lane_count)

    @property
    def _used_lane_count(self) -> int:
        assert self.active_subset
        return self.active_subset.unknown_count + self.active_subset.is_weighted

    def store_subset(self, subset: Subset) -> None:
        """Copy the owned rows of the active `subset` from the table to `local_columns` and `noise_precisions`."""
        column_indices = self.get_column_indices(subset)
        for mode, columns in zip(self._modes, self.local_columns, strict=True):
            copy_columns(self.table[mode.owned_table_slice], columns, column_indices, False)
            if subset.is_weighted and self.noise_precisions:
                self.noise_precisions[mode.index][:] = self.table[mode.owned_table_slice, subset.unknown_count]

    def extrapolate_subset(self, subset: Subset, momentum: float, nonneg: bool) -> None:
        """Apply Nesterov extrapolation to `subset` before its update. If `nonneg`, clip the result at 0."""
        if self.previous_columns is None:
            self.previous_columns = [columns.copy() for columns in self.local_columns]
        column_indices = self.get_column_indices(subset)
        lower_bound = 0.0 if nonneg else -np.inf
        for columns, previous_columns in zip(self.local_columns, self.previous_columns, strict=True):
            extrapolate_columns(columns, previous_columns, column_indices, momentum, lower_bound)
        if momentum:
            self.active_subset = None

    def rescale_components(self, scales: Array) -> None:
        """Multiply column k of mode m by `scales[m, k]`, in both the current and the previous columns."""
        for factors in (self.local_columns, self.previous_columns or ()):
            for columns, mode_scales in zip(factors, scales, strict=False):
                columns[: self.rank] *= mode_scales[:, None]
        self.active_subset = None

    def set_columns(self, local_columns: list[Array], correlations: Sequence[float] = ()) -> None:
        """Replace the factors with `local_columns`, whose rank may differ. Reset the momentum and invalidate the table.

        For sampled factors, `correlations` holds each mode's correlation between adjacent rows.
        """
        self.correlations = correlations
        self.rank += len(local_columns[0]) - len(self.local_columns[0])
        self.local_columns = local_columns
        self.previous_columns = None
        self.active_subset = None

    def clear_biases(self) -> None:
        for columns in self.local_columns:
            columns[self.rank :] = 0

    def remove_components(self, components: Sequence[int]) -> None:
        self.set_columns([np.delete(columns, components, axis=0) for columns in self.local_columns], self.correlations)

    def resize_rank(self, retained_components: Sequence[int], rank: int) -> None:
        """Keep `retained_components`, and append zero components up to `rank`. If none is retained, zero the biases."""
        resized = [
            np.zeros((len(columns) + rank - self.rank, columns.shape[1]), self.dtype) for columns in self.local_columns
        ]
        if retained_components:
            for new_columns, columns in zip(resized, self.local_columns, strict=True):
                new_columns[: len(retained_components)] = columns[list(retained_components)]
                new_columns[rank:] = columns[self.rank :]
        self.set_columns(resized)

    def compute_mean_rows(self, modes: Sequence[Mode], row_weights: Sequence[Array]) -> Array:
        """Return the weighted mean table row of each of `modes`, unpadded. `row_weights` covers the owned rows."""
        sums = np.zeros((len(modes), self._used_lane_count + 1))
        for mode_sums, mode, weights in zip(sums, modes, row_weights, strict=True):
            accumulate_weighted_rows(mode_sums, self.table[mode.owned_table_slice], weights)
        self._comm.allreduce_sum(sums)
        return sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)

    def is_interpolated(self, mode: Mode) -> bool:
        """Return whether the rows of `mode` that have no entries were inferred from adjacent rows."""
        return bool(self.correlations and self.correlations[mode.index])

    def fill_unseen_rows(self) -> None:
        """Set each mode's table row for unseen ids, and its rows without entries, to the entry-weighted mean row.

        Interpolated rows are not changed.
        """
        mean_rows = self.compute_mean_rows(self._modes, [mode.weighted_counts for mode in self._modes])
        self.shared_table.fence()
        if self.shared_table.is_leader:
            for mode, mean_row in zip(self._modes, mean_rows, strict=True):
                rows = mode.unseen_table_rows[-1:] if self.is_interpolated(mode) else mode.unseen_table_rows
                self.table[rows, : len(mean_row)] = mean_row
        self.shared_table.fence()

    def add_estimates(
        self, targets: Array, offsets: Array, other_rows: Array, first_row: int, sign: float, include_biases: bool
    ) -> None:
        """Add `sign` times the active subset's estimate of each entry to `targets`.

        `other_rows` holds each entry's table rows. Unless `first_row` < 0, `offsets` assigns each entry one more.
        """
        if not len(targets) or not self.active_subset:
            return
        component_count = len(self.active_subset.components)
        width = self.table.shape[1]
        column_weights = np.zeros(width, self.dtype)
        column_weights[:component_count] = sign
        bias_weight = self.dtype(sign if include_biases else 0)
        indices_per_entry = len(other_rows) // (len(targets) + TILE_SIZE)
        create_estimate_kernel(indices_per_entry, width)(
            targets,
            offsets,
            other_rows,
            self.table.reshape(-1),
            first_row,
            column_weights,
            component_count,
            bias_weight,
        )
