"""Absent cells as zeros of low weight, in time linear in the entry count (Hu, Koren and Volinsky, ICDM 2008).

With an estimate e for each cell, a weight c and a value y for each entry, and a weight W for absent cells, the error is

    sum_observed c (y - e)^2 + W sum_absent e^2
        = sum_observed [(c - W) (y - e)^2 + W y (2 (y - e) - y)] + W sum_all e^2

The kernels compute the sum over observed entries, without its constant. The sum over all cells is a quadratic form in
each row, which follows from the other modes' Gram matrices.
"""

import numpy as np

from mpifact.common import Array
from mpifact.completion.averaging import ModelGeometry
from mpifact.completion.distribution import Mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.rows import QuadraticTerm, RidgeRowUpdate, Subset

_MIN_COLUMNS_TO_ITERATE = 12  # The column count below which a direct solve is faster than conjugate gradients.
# A few conjugate-gradient steps cannot solve the rows of a short mode with many entries per row. These constants define
# such a mode.
_MAX_SHORT_MODE_LENGTH = 64
_MIN_DENSE_ROW_ENTRIES = 500


class AbsentCellTerms:
    """The sum over all cells, during one epoch."""

    def __init__(self, state: FactorState, absent_weight: float) -> None:
        self._state = state
        self._absent_weight = absent_weight
        self._geometry = ModelGeometry(state)
        self._grams = [self._compute_gram(columns) for columns in state.factors.local_columns]
        # The term of each tensor's error that does not involve the active columns.
        self._inactive_errors = [0.0] * len(state.tensors)

    def _compute_gram(self, columns: Array) -> Array:
        """Return the Gram matrix of a mode's columns and a last column of ones, given this process's `columns`."""
        sums = columns.sum(axis=1, keepdims=True)
        row_count = np.full((1, 1), float(columns.shape[1]))
        return self._state.comm.allreduce_sum(np.block([[columns @ columns.T, sums], [sums.T, row_count]]))

    def _has_all_columns(self, subset: Subset) -> bool:
        return subset.unknown_count == self._state.rank and not self._state.residuals.is_biased

    def compute_quadratic_term(self, mode: Mode, subset: Subset) -> QuadraticTerm:
        """Return the sum over all cells as a function of the columns in `subset`, for each local row of `mode`."""
        state = self._state
        gram = self._grams[mode.index]
        active_columns = state.factors.get_column_indices(subset).astype(np.intp)
        inactive_columns = np.delete(np.arange(len(gram)), active_columns)
        inactive_block = np.ix_(inactive_columns, inactive_columns)
        form = np.zeros_like(gram)
        for tensor_index in mode.tensor_indices:
            tensor = state.tensors[tensor_index]
            if tensor.has_absent:
                tensor_form = self._absent_weight * self._geometry.compute_metric(self._grams, mode.index, tensor_index)
                self._inactive_errors[tensor_index] = float(np.sum(tensor_form[inactive_block] * gram[inactive_block]))
                form += tensor.weight * tensor_form
        columns = None if self._has_all_columns(subset) else state.factors.local_columns[mode.index]
        return QuadraticTerm.from_form(form, active_columns, columns)

    def should_iterate(self, mode: Mode, subset: Subset, update: RidgeRowUpdate) -> bool:
        """Return whether to use conjugate gradients. Without a penalty the equations may be too ill-conditioned."""
        has_penalty = update.constant_penalty[0] + update.per_entry_penalty[0] > 0
        is_supported = mode.tensor_indices == [0] and subset.bias_tensor is None
        entries_per_row = self._state.tensors[0].store.entries / mode.length
        has_dense_rows = mode.length <= _MAX_SHORT_MODE_LENGTH and entries_per_row > _MIN_DENSE_ROW_ENTRIES
        is_wide = subset.unknown_count >= _MIN_COLUMNS_TO_ITERATE
        return bool(has_penalty and is_supported and is_wide and not has_dense_rows)

    def update_gram(self, mode: Mode, subset: Subset) -> None:
        """Update the Gram matrix of `mode` from its new rows in the table of active columns."""
        factors = self._state.factors
        gram = self._grams[mode.index]
        active_columns = factors.get_column_indices(subset).astype(np.intp)
        rows = factors.table[mode.owned_table_slice, : len(active_columns)]
        products = np.zeros((len(active_columns), len(gram)))
        if not self._has_all_columns(subset):
            products[:, :-1] = (factors.local_columns[mode.index] @ rows).T
            products[:, -1] = rows.sum(axis=0)
        products[:, active_columns] = rows.T @ rows
        products = self._state.comm.allreduce_sum(products)
        gram[active_columns] = products
        gram[:, active_columns] = products.T

    def compute_total_errors(self, row_errors: Array, observed_square_sums: Array) -> Array:
        """Return each tensor's error, given the kernels' `row_errors` and the sum of its squared observed values."""
        return row_errors + self._inactive_errors - self._absent_weight * observed_square_sums
