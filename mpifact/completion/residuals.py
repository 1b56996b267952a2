"""Tracking of the columns that are subtracted from the residuals. No other module changes that set."""

from collections.abc import Callable

import numpy as np

from mpifact.completion.dataset import Tensor
from mpifact.completion.distribution import Mode
from mpifact.completion.factors import Factors
from mpifact.completion.rows import Subset


class Residuals:
    """Keeps the residuals in all partitions consistent with the factors.

    A residual is the entry's value, minus its tensor's mean in a bias model, minus the estimates of all columns outside
    the excluded subset. After `exclude_all`, no column is subtracted, so the caller may overwrite the factors.
    After `exclude_subset(Subset(()))`, every column is subtracted.
    """

    def __init__(
        self, tensors: list[Tensor], modes: list[Mode], factors: Factors, list_batches: Callable[[], list[Subset]]
    ) -> None:
        """`modes` must be in update order. `list_batches` must return subsets that cover all columns."""
        self.is_biased = True
        self._tensors = tensors
        self._modes = modes
        self._factors = factors
        self._list_batches = list_batches
        self._excluded_subset: Subset | None = None  # None if all columns are excluded.
        self._subset_is_all = False

    @property
    def biased_tensors(self) -> list[int]:
        """The indices of the tensors with fitted biases. A column-scaled coupled tensor has only its column centers."""
        if not self.is_biased:
            return []
        return [index for index, tensor in enumerate(self._tensors) if index == 0 or not tensor.transform.column_scaler]

    def exclude_subset(self, subset: Subset, is_all: bool = False) -> bool:
        """Exclude `subset` from the residuals. If `is_all`, the model is assumed to have no other columns.

        Return whether the change is deferred: the first sweep of `subset` must then swap one column for another.
        """
        previous_subset = self._excluded_subset
        self._excluded_subset = subset
        self._subset_is_all = is_all
        if previous_subset == subset or (previous_subset is None and is_all):
            return False
        if previous_subset and previous_subset.is_single_column and subset.is_single_column:
            self._factors.activate_subset(previous_subset)
            self._factors.activate_column(subset, swap=True)
            return True
        excluded_batches = [previous_subset] if previous_subset else self._list_batches()
        for batch in excluded_batches:
            self._add_estimates(batch, -1)
        self._add_estimates(subset, +1)
        return False

    def exclude_all(self) -> None:
        """Exclude all columns from the residuals, and invalidate the table."""
        if self._excluded_subset and not self._subset_is_all:
            self._add_estimates(self._excluded_subset, -1)
            for batch in self._list_batches():
                self._add_estimates(batch, +1)
        self._excluded_subset = None
        self._factors.active_subset = None

    def set_biased(self, is_biased: bool) -> None:
        """Select the bias model if `is_biased`, and otherwise PARAFAC. A change of model resets the biases to 0."""
        if is_biased == self.is_biased:
            return
        self.exclude_all()
        self.is_biased = is_biased
        self._factors.clear_biases()
        for mode in self._modes:
            for partition in mode.partitions:
                mean = self._tensors[partition.tensor_index].latent_mean
                np.subtract(partition.residuals, mean if is_biased else -mean, out=partition.residuals)

    def _add_estimates(self, subset: Subset, sign: int) -> None:
        """Add `sign` times the estimates of `subset` to the residuals of every partition."""
        if not subset.unknown_count:
            return
        self._factors.activate_subset(subset)
        first_mode_rows = self._factors.table[self._modes[0].table_slice, : subset.unknown_count]
        if subset.bias_tensor is None and not first_mode_rows.any():
            return  # Newly initialized components are zero in the first mode, so all their estimates are zero.
        for mode in self._modes:
            for partition in mode.partitions:
                include_biases = partition.tensor_index == subset.bias_tensor
                if include_biases or subset.components:
                    first_row = mode.table_offset + partition.first_row
                    self._factors.add_estimates(
                        partition.residuals, partition.offsets, partition.other_rows, first_row, sign, include_biases
                    )
