"""The serial mathematics of a row update: accumulate the normal equations, add the prior, and solve. No MPI is used.

For each entry of the row, p is the product of the other modes' rows in the active columns, and r is the residual with
those columns excluded. The row a that minimizes sum (r - a'p)^2 + (a - c)' L (a - c), for a diagonal L, solves

    (sum p p' + L) a = sum r p + L c

A Gibbs sampler uses the same sums. If the noise has precision t and the row's prior is N(c, (t L)^-1), for any L, then
the row's posterior is Gaussian, with that solution as its mean and t (sum p p' + L) as its precision.

Throughout, a row index counts from the first row that this process owns, unless it is stated otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpifact.common import Array
from mpifact.completion.kernels import draws, entries, gradients, solves
from mpifact.jit.vectors import allocate_aligned_zeros, compute_padded_width

# The size of the normal-equation buffer: it fits in the CPU cache, yet needs few kernel calls.
_EQUATION_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Subset:
    """The columns that are updated together: some components and, optionally, the biases of one tensor."""

    components: tuple[int, ...]
    bias_tensor: int | None = None  # The index of the tensor whose biases are included.
    is_weighted: bool = False  # Whether entries are weighted by their ids' precisions and their Student-t weights.
    has_absent: bool = False  # Whether absent cells contribute to the loss.

    @property
    def unknown_count(self) -> int:
        return len(self.components) + (self.bias_tensor is not None)

    @property
    def is_single_column(self) -> bool:
        """Whether CDTF's single-column kernel applies."""
        return len(self.components) == 1 and self.bias_tensor is None and not (self.is_weighted or self.has_absent)

    def get_table_width(self, dtype: Any) -> int:
        """Return the padded row width of a table of type `dtype` that holds these columns."""
        return entries.COLUMN_LANES if self.is_single_column else compute_padded_width(self.unknown_count + 1, dtype)


@dataclass(frozen=True)
class Partition:
    """The entries of one tensor that this process stores to update one mode, in compressed sparse row layout.

    Row `first_row` + i of the mode has the entries `offsets[i]:offsets[i + 1]`. `other_rows` holds their table rows in
    the other modes, slowest-varying mode first. `residuals` is a view that hides the padding which the kernels need.
    """

    tensor_index: int
    order: int
    tensor_weight: float  # The weight of the tensor's squared errors in the loss.
    first_row: int
    offsets: Array
    other_rows: Array
    residuals: Array
    # The following fields are set only if absent cells contribute to the loss. An array of length 1 is broadcast to all
    # entries.
    entry_weights: Array | None = None
    entry_values: Array | None = None


@dataclass(frozen=True)
class EntryWeighting:
    """The parameters that weight entries in the normal equations.

    In a weighted subset, an entry's weight also depends on its ids' precisions and on its residual.
    """

    precisions: Sequence[float] = (1.0, 1.0)  # The noise precision of each tensor.
    inverse_dof: float = 0.0  # The reciprocal of the Student-t degrees of freedom; 0 for Gaussian noise.
    max_precision: float = 1.0  # The upper bound on the precision that standardizes a residual for its weight.
    absent_weight: float = 0.0  # The weight of an absent cell.


@dataclass(frozen=True)
class QuadraticTerm:
    """An additional cost of row i: a' `gram` a + 2 `linear[i]`' a. A `linear` with one row is broadcast to all rows."""

    gram: Array
    linear: Array

    @classmethod
    def from_form(cls, form: Array, active_columns: Array, columns: Array | None) -> QuadraticTerm:
        """Return the restriction to `active_columns` of the cost (u, 1)' `form` (u, 1) of a full row u.

        `columns` holds the full rows in column-major order, or is None if all columns are active.
        """
        cross_terms = form[active_columns]
        cross_terms[:, active_columns] = 0
        if columns is None:
            linear = cross_terms[None, :, -1]
        else:
            linear = columns.T @ cross_terms[:, :-1].T.astype(columns.dtype) + cross_terms[:, -1]
        return cls(form[np.ix_(active_columns, active_columns)], linear)

    def get_linear_terms(self, first_row: int, row_count: int) -> Array:
        return self.linear if len(self.linear) == 1 else self.linear[first_row : first_row + row_count]

    def add_to_equations(self, equations: Array, first_row: int) -> None:
        size = len(self.gram)
        equations[:, :size, :size] += self.gram.astype(equations.dtype)
        equations[:, size, :size] -= self.get_linear_terms(first_row, len(equations))


@dataclass(frozen=True)
class RidgeRowUpdate:
    """A penalized least-squares update, with L = `constant_penalty` + `per_entry_penalty` * count and c = `centers`.

    `l1` and `nonneg` apply only to rows with one unknown. `count_exponent` applies only if absent cells have a weight.
    """

    constant_penalty: Array
    per_entry_penalty: Array
    centers: Array
    l1: bool = False
    nonneg: bool = False
    weighting: EntryWeighting = EntryWeighting()
    count_exponent: float = 1.0
    quadratic: QuadraticTerm | None = None
    is_iterative: bool = False  # Whether rows are refined by conjugate gradients instead of being solved exactly.
    step: ClassVar[int] = 1
    parity: ClassVar[int] = 0

    def update_rows(self, rows: Array, equations: Array, counts: Array, first_row: int) -> float:
        """Overwrite `rows`, which start at `first_row`, with the solutions of `equations`. Return the squared error."""
        if self.quadratic:
            self.quadratic.add_to_equations(equations, first_row)
        if self.is_iterative:
            return self._refine_from_equations(rows, equations, counts)
        counts = self._compute_penalty_counts(counts[: len(equations)])
        if len(self.constant_penalty) == 1:
            penalty = self.constant_penalty[0], self.per_entry_penalty[0], self.centers[0]
            return solves.solve_scalar_rows(rows, equations, counts, *penalty, self.l1, self.nonneg)
        pivot_tolerance = 1e-5 if equations.dtype == np.float32 else 1e-12
        return solves.solve_rows(
            rows, equations, counts, self.constant_penalty, self.per_entry_penalty, self.centers, pivot_tolerance
        )

    def _compute_penalty_counts(self, counts: Array) -> Array:
        """Return each row's multiplier of `per_entry_penalty`.

        If absent cells have a weight, a row without entries has equations too, so it needs a nonzero penalty.
        """
        return counts.clip(min=1) ** self.count_exponent if self.weighting.absent_weight else counts

    def refine_rows(self, table: Array, table_offset: int, partition: Partition, rows: range, counts: Array) -> float:
        """Refine `rows` of a mode by conjugate gradients on the entries in `partition`. Return the squared error.

        `rows` holds indices in the mode, and must start at the first owned row. The mode starts at `table_offset`.
        """
        assert self.quadratic
        offsets = partition.offsets[rows.start - partition.first_row : rows.stop - partition.first_row + 1]
        entry_arrays = (
            offsets,
            partition.other_rows,
            partition.residuals,
            partition.entry_weights,
            partition.entry_values,
        )
        linear = self.quadratic.get_linear_terms(0, len(rows))
        first_table_row = table_offset + rows.start
        return self._run_conjugate_gradients(
            table, first_table_row, partition.order, entry_arrays, self.quadratic.gram, linear, counts[: len(rows)]
        )

    def _refine_from_equations(self, rows: Array, equations: Array, counts: Array) -> float:
        """Apply the same steps as `refine_rows` to one boundary row, whose `equations` are summed over processes."""
        [sums] = equations
        size = len(self.constant_penalty)
        gram = np.tril(sums[:size, :size]) + np.tril(sums[:size, :size], -1).T
        linear = -sums[size:, :size]
        placeholder = np.zeros(1, rows.dtype)
        no_entries = np.zeros(2, np.uint64), np.zeros(1, np.uint32), placeholder, placeholder, placeholder
        return float(sums[size, size]) + self._run_conjugate_gradients(rows, 0, 2, no_entries, gram, linear, counts[:1])

    def _run_conjugate_gradients(
        self, table: Array, first_row: int, order: int, entry_arrays: Any, gram: Array, linear: Array, counts: Array
    ) -> float:
        unknown_count = len(self.constant_penalty)
        lane_count = compute_padded_width(unknown_count, table.dtype)
        gram = _pad_rows(gram, lane_count, table.dtype)
        linear = _pad_rows(linear, lane_count, table.dtype)
        center = _pad_rows(self.centers[None], lane_count, table.dtype)
        penalties = self.constant_penalty[0] + self.per_entry_penalty[0] * self._compute_penalty_counts(counts)
        absent_weight = table.dtype.type(self.weighting.absent_weight)
        kernel = gradients.create_conjugate_gradient_kernel(order, unknown_count, lane_count, table.shape[1])
        return kernel(table.reshape(-1), first_row, *entry_arrays, absent_weight, gram, linear, penalties, center)


def _pad_rows(matrix: Array, width: int, dtype: Any) -> Array:
    """Return an aligned copy of `matrix` whose rows are zero-padded to `width`."""
    padded = allocate_aligned_zeros((len(matrix), width), dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


@dataclass(frozen=True)
class GibbsRowUpdate:
    """A Gibbs update of the rows whose index in the mode is `parity` modulo `step`.

    Row i has the prior precision `precision_scales[i] * precision` and the prior mean `centers[i]`, which the update
    overwrites with the posterior mean. If `noise_shape` is nonzero, each id's noise precision is drawn too, under the
    prior Gamma(`noise_shape`, `noise_shape`).
    """

    precision: Array
    precision_scales: Array
    centers: Array
    weighting: EntryWeighting
    random_key: int  # The random key of the first owned row; row i has `random_key` + i.
    noise_shape: float = 0.0
    nonneg: bool = False
    step: int = 1
    parity: int = 0

    def update_rows(self, rows: Array, equations: Array, counts: Array, first_row: int) -> float:
        """Overwrite `rows[::step]`, which start at `first_row`, with draws. Return their weighted squared error."""
        noise_precision = self.weighting.precisions[0]
        errors = np.empty(len(equations))
        key = np.uint64(self.random_key + first_row)
        prior = self.precision / noise_precision, self.precision_scales[first_row:], self.centers[first_row:]
        draw_rows = draws.draw_nonnegative_rows if self.nonneg else draws.draw_rows
        draw_rows(rows, errors, equations, self.step, *prior, noise_precision**-0.5, key)
        if self.noise_shape:
            precision_lane = len(self.precision)
            draws.draw_precisions(
                rows, errors, counts, self.step, precision_lane, self.noise_shape, noise_precision, key
            )
        return float(errors.sum())


type RowUpdate = RidgeRowUpdate | GibbsRowUpdate


class RowSolver:
    """Accumulates normal equations for any subset with `component_count` components and the biases of `bias_tensor`."""

    def __init__(
        self, component_count: int, bias_tensor: int | None, is_weighted: bool, dtype: Any, has_absent: bool = False
    ) -> None:
        self.subset = Subset(tuple(range(component_count)), bias_tensor, is_weighted, has_absent)
        self._dtype = dtype
        self._broadcast_one = np.ones(1, dtype)
        size = self.subset.unknown_count + 1
        width = 2 if self.subset.is_single_column else self.subset.get_table_width(dtype)
        sum_dtype = np.float64 if self.subset.is_single_column else dtype
        batch_bytes = solves.BATCH_SIZE * size * width * np.dtype(sum_dtype).itemsize
        batch_count = max(_EQUATION_BUFFER_BYTES // batch_bytes, 1)
        self.equation_buffer = allocate_aligned_zeros((solves.BATCH_SIZE * batch_count, size, width), sum_dtype)
        self._tile = allocate_aligned_zeros((entries.TILE_SIZE * (width + 2),), sum_dtype)

    def accumulate_equations(
        self,
        equations: Array,
        partitions: list[Partition],
        rows: range,
        table: Array,
        table_offset: int,
        swap: bool,
        weighting: EntryWeighting,
    ) -> None:
        """Set `equations` to the normal equations of `rows`, which index the mode that starts at `table_offset`.

        If `swap`, a single-column pass also exchanges the previous column for the active one in the residuals.
        """
        subset = self.subset
        equations.fill(0)
        # The coupled tensor is accumulated first, so that its weight scales only its terms.
        for partition in reversed(partitions):
            offsets = partition.offsets[rows[0] - partition.first_row : rows[-1] - partition.first_row + 2]
            first_row = table_offset + rows[0]
            arguments = equations, offsets, partition.other_rows, partition.residuals, table.reshape(-1), first_row
            precision = weighting.precisions[partition.tensor_index]
            includes_biases = partition.tensor_index == subset.bias_tensor
            if subset.is_single_column:
                entries.create_column_equation_kernel(partition.order)(*arguments, self._dtype(swap))
            elif subset.components or includes_biases:
                is_biased = subset.bias_tensor is not None
                width = equations.shape[2]
                has_absent = partition.entry_weights is not None
                add_equations = entries.create_equation_kernel(
                    partition.order, len(subset.components), is_biased, width, subset.is_weighted, has_absent
                )
                add_equations(
                    *arguments,
                    rows.step,
                    self._tile,
                    self._dtype(includes_biases),
                    precision,
                    weighting.inverse_dof,
                    weighting.max_precision,
                    self._broadcast_one if partition.entry_weights is None else partition.entry_weights,
                    self._broadcast_one if partition.entry_values is None else partition.entry_values,
                    self._dtype(weighting.absent_weight),
                )
            weight = partition.tensor_weight * precision / weighting.precisions[0]
            if weight != 1:
                equations *= weight
