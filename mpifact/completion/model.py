"""A fitted completion model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpifact.common import Array
from mpifact.completion.selection.split import IN_BLOCK, ISOLATED, is_in_empty_block
from mpifact.completion.settings import INTERVAL_Z_SCORE, MIN_ENTRIES_FOR_VALIDATION
from mpifact.errors import require
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.tensor_input import Data
from mpifact.models.fitted_model import Estimator, FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.storage.hdf5_reader import check_integrity

_PRODUCTS_PER_BATCH = 2**15  # The number of products in one kernel call, small enough to stay in the CPU cache.


@dataclass(frozen=True)
class CompletionScore:
    entries: int
    rmse: float
    mae: float


class FittedCompletionModel(FittedModel):
    """A CP model with optional biases. In every `rows` argument, a negative index denotes an unseen id."""

    family = "CompletionModel"

    @property
    def is_implicit(self) -> bool:
        return bool(self.summary.get("implicit"))

    @property
    def demotes_rare_items(self) -> bool:  # type: ignore[override]
        """False if absent cells had a weight in the fit, because that already lowers the scores of rare items."""
        return "absent_weight" not in self.summary

    @property
    def input_spec(self) -> InputSpec:
        if self.is_implicit:
            return InputSpec("ones", self.reference_schema, keep_counts=True)
        return InputSpec("values", self.reference_schema)

    def _validate_arrays(self) -> None:
        arrays = self.arrays.unverified
        bias_shapes = [arrays[name].shape for name in self._list_mode_array_names("biases")]
        expected_bias_shapes = [(length,) for length in self.shape]
        check_integrity(
            bias_shapes in ([], expected_bias_shapes),
            f"its biases have the shapes {bias_shapes}, expected {expected_bias_shapes}",
        )
        dtypes = {arrays[name].dtype for name in self._list_mode_array_names("factors")}
        check_integrity(len(dtypes) == 1, f"its factors must have one dtype, got {sorted(map(str, dtypes))}")
        expected_unseen_shape = (len(self.shape), self.rank + 1)
        check_integrity(
            arrays["unseen"].shape == expected_unseen_shape,
            f"its array 'unseen' has the shape {arrays['unseen'].shape}, expected {expected_unseen_shape}",
        )

    def compute_score(self, data: Data, read_options: ReadOptions, comm: Communicator) -> CompletionScore:
        source = self.open_input(data, "values", read_options, comm)
        sums = np.zeros(3)
        for batch, estimates in filter(None, self.iterate_estimates(source, comm)):
            errors = estimates - batch.values
            sums += len(errors), errors @ errors, np.abs(errors).sum()
        count, squared_error, absolute_error = comm.allreduce_sum(sums).tolist()
        return CompletionScore(int(count), (squared_error / count) ** 0.5, absolute_error / count)

    def estimate_cells(self, rows: Sequence[Array]) -> Array:
        indices = [np.ascontiguousarray(index, np.int64) for index in rows]
        for mode, (index, length) in enumerate(zip(indices, self.shape, strict=True)):
            if index.max(initial=0) >= length:
                raise IndexError(f"row {index.max(initial=0)} is out of range for mode {mode} of length {length}")
        estimates = np.full(len(rows[0]), self.mean)
        self._add_component_estimates(estimates, indices)
        bias_arrays = self._get_verified_arrays("biases", indices)
        for biases, unseen_row, index in zip(bias_arrays, self.arrays["unseen"], indices, strict=False):
            estimates += np.where(index < 0, unseen_row[-1], biases.take(index))
        return self.to_score(estimates)

    def _get_verified_arrays(self, prefix: str, indices: Sequence[Array]) -> list[Array]:
        """Return each mode's array under `prefix`, after verifying the checksums that cover the rows in `indices`."""
        names = self._list_mode_array_names(prefix)
        return [self.arrays.get_verified(name, index) for name, index in zip(names, indices, strict=False)]

    def _add_component_estimates(self, estimates: Array, indices: Sequence[Array]) -> None:
        """Add the sum of the components at each cell of `indices` to `estimates`."""
        from mpifact.completion.kernels.products import MAX_LANES, create_row_product_kernel

        factors = self._get_verified_arrays("factors", indices)
        dtype = factors[0].dtype
        unseen_rows = self.arrays["unseen"].astype(dtype)
        for first_column in range(0, self.rank, MAX_LANES):
            lane_count = min(MAX_LANES, self.rank - first_column)
            multiply_rows = create_row_product_kernel(lane_count)
            cells_per_batch = _PRODUCTS_PER_BATCH // lane_count
            for start in range(0, len(estimates), cells_per_batch):
                span = slice(start, start + cells_per_batch)
                products = np.ones((len(estimates[span]), lane_count), dtype)
                for factor, unseen_row, index in zip(factors, unseen_rows, indices, strict=True):
                    multiply_rows(products, factor, unseen_row, index[span], first_column)
                estimates[span] += products @ np.ones(lane_count, dtype)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The interval to which estimates are clipped."""
        low, high = self.summary.get("range", (None, None))
        return -np.inf if low is None else low, np.inf if high is None else high

    def to_score(self, value: Array) -> Array:
        return value.clip(*self.bounds)

    def estimate_std(self, rows: Sequence[Array]) -> Array:
        """Return the predictive standard deviation of each cell of `rows`, as `selection/calibration.py` defines it."""
        products = math.prod(self._iterate_variance_multipliers(rows), start=np.ones((len(rows[0]), 2)))
        unseen_variance = np.zeros(len(rows[0]))
        for index, unseen_row in zip(rows, self.arrays["unseen_variances"], strict=True):
            unseen_variance += (index < 0) * unseen_row[2]
        coefficients = self.arrays["calibration"][self._classify_gaps(rows)]
        return np.sqrt(np.einsum("et,et->e", products, coefficients) + unseen_variance * products[:, 0])

    def _iterate_variance_multipliers(self, rows: Sequence[Array]) -> Iterator[Array]:
        """Yield each mode's multipliers of the noise and of the uncertainty, with a row for each cell of `rows`."""
        names = self._list_mode_array_names("variances")
        for name, index, unseen_row in zip(names, rows, self.arrays["unseen_variances"], strict=True):
            yield np.where(index[:, None] < 0, unseen_row[:2], self.arrays.get_verified(name, index)[index])

    def _classify_gaps(self, rows: Sequence[Array]) -> Array:
        """Return IN_BLOCK for each cell of `rows` that has known ids and lies in an empty block, and else ISOLATED."""
        kinds = np.full(len(rows[0]), ISOLATED)
        if "pieces/sides" in self.arrays.unverified:
            has_known_ids = np.min(rows, axis=0) >= 0
            block_shape = self.arrays["pieces/sides"].tolist()
            is_block_gap = is_in_empty_block(rows, self.shape, block_shape, self.arrays["pieces/occupied"])
            kinds[has_known_ids & is_block_gap] = IN_BLOCK
        return kinds

    def get_scales(self, mode: int) -> Array:
        """Return the divisor that standardized the values of each id of `mode`, or ones if it was not standardized."""
        return self.arrays.get(f"scales/{mode + 1}", np.ones(self.shape[mode]))

    @cached_property
    def loadings(self) -> list[Array]:
        """The factors in standardized units: each row divided by its id's scale."""
        return [factor / self.get_scales(mode)[:, None] for mode, factor in enumerate(self.factors)]

    def get_popularity_shift(self, mode: int) -> Array:
        """Return the vector that was added to every row of `mode` after the fit, to favor popular items."""
        return self.arrays.get(f"shifts/{mode + 1}", np.zeros(self.rank))

    def get_unshifted_rows(self, mode: int, rows: Array) -> Array:
        """Return `get_cp_rows(mode, rows)` in float64, minus the popularity shift."""
        cp_rows = self.get_cp_rows(mode, rows).astype(float)
        cp_rows[:, : self.rank] -= self.get_popularity_shift(mode)
        return cp_rows

    def estimate_noise_variance(self, rows: Sequence[Array]) -> Array:
        """Return the noise variance of each cell of `rows`, which excludes the uncertainty of its estimate."""
        multipliers = (mode_multipliers[:, 0] for mode_multipliers in self._iterate_variance_multipliers(rows))
        return math.prod(multipliers, start=self.arrays["calibration"][ISOLATED, 0])

    def create_std_estimator(self) -> Estimator:
        require(
            "calibration" in self.arrays.unverified,
            "this model has no standard deviations: its fit held out no entries to calibrate them, or it was fitted "
            f"by release 0.2.0; they require a default fit of at least {MIN_ENTRIES_FOR_VALIDATION} values",
        )
        return self._estimate_with_std

    def _estimate_with_std(self, rows: Sequence[Array]) -> Array:
        """Return the estimate and the standard deviation of each cell of `rows`, as two columns.

        For an id that has a few extreme values, the 90% interval is widened to cover all values of that id.
        """
        estimates = self.estimate_cells(rows)
        stds = self.estimate_std(rows)
        for mode, index in enumerate(rows):
            value_ranges = self.arrays.get(f"value_ranges/{mode + 1}")
            if value_ranges is not None:
                distances = np.abs(value_ranges[index] - estimates[:, None]).max(axis=1) * (index >= 0)
                stds = np.fmax(stds, distances / INTERVAL_Z_SCORE)
        return np.stack([estimates, stds], axis=1)

    def get_cp_rows(self, mode: int, rows: Array) -> Array:
        """Return `rows` of the factor of `mode`, with one more component for each mode's biases and one for the mean.

        A model without biases has no such components.
        """
        unseen_row = self.arrays["unseen"][mode]
        components = np.where(rows[:, None] < 0, unseen_row[:-1], self.factors[mode][rows])
        if not self.biases:
            return components
        bias_components = np.ones((len(rows), len(self.shape) + 1))
        bias_components[:, mode] = np.where(rows < 0, unseen_row[-1], self.biases[mode][rows])
        if mode == 0:
            bias_components[:, -1] = self.mean
        return np.hstack([components, bias_components])
