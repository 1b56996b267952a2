"""Distances and averages of CP models, computed from the Gram matrices of their factors without reading any entries.

The mean of two models has twice their rank, and the mean of their factors is meaningless once those have drifted or
rotated. So the mean is projected: alternating least squares finds the nearest model of the original rank. A distance
is a mean squared difference over all cells, with each id weighted by its entry count.

A model has the layout of `Factors.local_columns`. Its Gram matrices include a final column of ones. Its terms are its
rank-one tensors: one for each component, and one for each mode's biases.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mpifact.common import Array
from mpifact.completion.factor_state import FactorState

ModelFactors = list[Array]
_BLOCK_ELEMENTS = 2**17  # The number of factor elements converted to float64 at a time, which bounds the memory use.
# The damping coefficient. A lower value would amplify rounding errors, and so make results depend on the process count.
_DAMPING = 1e-4


class ModelGeometry:
    """The inner product between models of the tensors in `state`, and the operations that derive from it."""

    def __init__(self, state: FactorState) -> None:
        self._tensors = state.tensors
        self._comm = state.comm
        self._residuals = state.residuals
        mode_counts = [mode.weighted_counts + 1e-3 for mode in state.modes]
        totals = self._comm.allreduce_sum(np.array([counts.sum() for counts in mode_counts]))
        self.row_weights = [counts / total for counts, total in zip(mode_counts, totals, strict=True)]

    def compute_grams(self, a: ModelFactors, b: ModelFactors) -> list[Array]:
        """Return each mode's weighted cross-Gram matrix between the models `a` and `b`."""
        return [self._compute_mode_grams(a, [b], mode)[0] for mode in range(len(a))]

    def _compute_mode_grams(self, model: ModelFactors, other_models: Sequence[ModelFactors], mode: int) -> list[Array]:
        """Return the cross-Gram matrix in `mode` between `model` and each of `other_models`, with one allreduce."""
        stops = np.cumsum([len(other[mode]) + 1 for other in other_models])
        grams = np.zeros((stops[-1], len(model[mode]) + 1))
        for span, (block, *other_blocks) in _iterate_row_blocks(model[mode], *(other[mode] for other in other_models)):
            block *= self.row_weights[mode][span]
            for other_block, stop in zip(other_blocks, stops, strict=True):
                grams[stop - len(other_block) : stop] += other_block @ block.T
        return [gram.T for gram in np.split(self._comm.allreduce_sum(grams), stops[:-1])]

    def _multiply_grams(self, grams: Sequence[Array], tensor_index: int, excluded_mode: int | None = None) -> Array:
        """Return the inner products between two models' terms, over a tensor's modes other than `excluded_mode`."""
        modes = (mode for mode in self._tensors[tensor_index].modes if mode != excluded_mode)
        return functools.reduce(np.multiply, (self._expand_gram(grams[mode], tensor_index, mode) for mode in modes))

    def _expand_gram(self, gram: Array, tensor_index: int, mode: int) -> Array:
        """Return `gram` indexed by the terms of tensor `tensor_index` instead of by factor columns."""
        rows, columns = (self._get_term_columns(size, tensor_index, mode) for size in gram.shape)
        return gram.take(rows, axis=0).take(columns, axis=1)

    def _get_term_columns(self, column_count: int, tensor_index: int, mode: int) -> Array:
        modes = self._tensors[tensor_index].modes
        rank = column_count - 1 - len(self._tensors)
        return _list_term_columns(column_count, rank, tensor_index, len(modes), modes.index(mode))

    def _sum_metrics(self, grams: Sequence[Array], mode: int, tensor_count: int) -> Array:
        """Return the sum of `compute_metric` over the tensors that have `mode`, among the first `tensor_count`."""
        tensor_indices = (index for index in range(tensor_count) if mode in self._tensors[index].modes)
        return sum((self.compute_metric(grams, mode, index) for index in tensor_indices), np.zeros(grams[mode].shape))

    def compute_metric(self, grams: Sequence[Array], mode: int, tensor_index: int) -> Array:
        """Return M such that x' M y is the inner product of the tensor's slices for the rows x and y of `mode`."""
        height, width = grams[mode].shape
        rows = self._get_term_columns(height, tensor_index, mode)
        columns = self._get_term_columns(width, tensor_index, mode)
        flat_indices = np.add.outer(rows * width, columns)
        term_products = self._multiply_grams(grams, tensor_index, mode)
        return np.bincount(flat_indices.ravel(), term_products.ravel(), height * width).reshape(height, width)

    def compute_distance(self, a: ModelFactors, b: ModelFactors) -> float:
        """Return the mean squared difference between the models `a` and `b`, summed over the tensors."""
        expansion = (1, self.compute_grams(a, a)), (-2, self.compute_grams(a, b)), (1, self.compute_grams(b, b))
        distance = sum(
            coefficient * float(self._multiply_grams(grams, tensor_index).sum())
            for coefficient, grams in expansion
            for tensor_index in range(len(self._tensors))
        )
        return self._comm.broadcast_scalar(max(distance, 0.0))

    def compute_slice_distances(self, a: ModelFactors, b: ModelFactors) -> list[Array]:
        """Return, for each mode of the main tensor, the distance between `a` and `b` over each owned id's slice."""
        pair_grams = [self.compute_grams(*pair) for pair in ((a, a), (a, b), (b, b))]
        mode_distances = []
        for mode in self._tensors[0].modes:
            aa, ab, bb = (self._sum_metrics(grams, mode, 1) for grams in pair_grams)
            distances = np.zeros(a[mode].shape[1])
            for span, (x, y) in _iterate_row_blocks(a[mode], b[mode]):
                distances[span] = np.einsum("kr,kr->r", x, aa @ x - 2 * ab @ y) + np.einsum("kr,kr->r", y, bb @ y)
            mode_distances.append(distances.clip(min=0))
        return mode_distances

    def compute_slice_variances(self, model: ModelFactors) -> list[float]:
        """Return, for each mode of the main tensor, the mean distance from an id's slice to the mean row's slice."""
        grams = self.compute_grams(model, model)
        variances = []
        for mode in self._tensors[0].modes:
            mean_row = grams[mode][-1]
            covariance = grams[mode] - np.outer(mean_row, mean_row)
            variances.append(max(float(np.sum(covariance * self._sum_metrics(grams, mode, 1))), 0.0))
        return variances

    def compute_removal_costs(self, model: ModelFactors) -> Array:
        """Return the distance that removing each component of `model` adds, if the other terms are reweighted."""
        grams = self.compute_grams(model, model)
        rank = len(model[0]) - len(self._tensors)
        costs = np.zeros(rank)
        for tensor_index in range(len(self._tensors)):
            costs += 1 / np.diag(np.linalg.inv(_add_damping(self._multiply_grams(grams, tensor_index))))[:rank]
        return self._comm.broadcast(costs)  # CPUs round differently, and all processes must break ties identically.

    def project_model(
        self, model: ModelFactors, targets: Sequence[tuple[float, ModelFactors]], sweep_count: int
    ) -> None:
        """Fit `model` in place to the weighted sum of the (weight, model) `targets`, by `sweep_count` ALS sweeps."""
        rank = len(model[0]) - len(self._tensors)
        # With `model` subtracted, the weighted sum is the residual that each step reduces.
        weights = [*(weight for weight, _ in targets), -1.0]
        summands = [*(target for _, target in targets), model]
        summand_grams = [self.compute_grams(model, summand) for summand in summands]
        for mode in list(range(len(model))) * sweep_count:
            metrics = [self._sum_metrics(grams, mode, len(self._tensors)) for grams in summand_grams]
            biased_tensors = [index for index in self._residuals.biased_tensors if mode in self._tensors[index].modes]
            free_columns = [*range(rank), *(rank + index for index in biased_tensors)]
            inverse = np.linalg.inv(_add_damping(metrics[-1][np.ix_(free_columns, free_columns)]))
            steps = [weight * inverse @ metric[free_columns] for weight, metric in zip(weights, metrics, strict=True)]
            for span, blocks in _iterate_row_blocks(*(summand[mode] for summand in summands)):
                model[mode][free_columns, span] += sum(step @ block for step, block in zip(steps, blocks, strict=True))
            for grams, gram in zip(summand_grams, self._compute_mode_grams(model, summands, mode), strict=True):
                grams[mode] = gram


@functools.cache
def _list_term_columns(column_count: int, rank: int, tensor_index: int, order: int, axis: int) -> Array:
    """Return the factor column that each term of a tensor uses along `axis`.

    A bias term uses the tensor's bias column along its axis, and otherwise the last column, which holds ones.
    """
    bias_columns = (rank + tensor_index if bias_axis == axis else column_count - 1 for bias_axis in range(order))
    return np.array([*range(rank), *bias_columns])


def _add_damping(gram: Array) -> Array:
    return gram + np.diag(_DAMPING * np.diag(gram) + 1e-14 * gram.max() + 1e-100)


def _iterate_row_blocks(*factors: Array) -> Iterator[tuple[slice, list[Array]]]:
    """Yield slices of rows, each with those rows of the column-major `factors` in float64, plus a column of ones."""
    row_count = factors[0].shape[1]
    rows_per_block = _BLOCK_ELEMENTS // len(factors[0])
    for start in range(0, row_count, rows_per_block):
        span = slice(start, min(start + rows_per_block, row_count))
        blocks = [np.empty((len(columns) + 1, span.stop - start)) for columns in factors]
        for block, columns in zip(blocks, factors, strict=True):
            block[:-1] = columns[:, span]
            block[-1] = 1
        yield span, blocks
