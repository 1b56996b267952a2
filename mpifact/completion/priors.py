"""Priors on factor rows: the terms that are added to a row's equations, in training and in fold-in.

A new prior goes in this file, as a subclass of `RowPrior`. For ALS it also needs the attribute `penalty` and the method
`compute_loss`, as `PenaltyPrior` has.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from mpifact.common import Array
from mpifact.completion.autoregression import ModeHyperparameters
from mpifact.completion.distribution import Mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.penalty import Penalty
from mpifact.completion.rows import EntryWeighting, GibbsRowUpdate, RidgeRowUpdate, RowUpdate, Subset

# A new row's prior variance divided by the variance of the fitted rows, which are already shrunk.
_NEW_ROW_VARIANCE_RATIO = 2.0


class RowPrior(ABC):
    @abstractmethod
    def iterate_row_updates(
        self, state: FactorState, modes: Sequence[Mode], subset: Subset, rng: np.random.Generator
    ) -> Iterator[tuple[Mode, RowUpdate]]:
        """Yield the updates of the columns in `subset` for one pass over `modes`. The caller applies each update before
        it asks for the next."""

    @abstractmethod
    def get_new_row_terms(self, fitted_rows: Array, rank: int) -> tuple[RidgeRowUpdate, Array]:
        """Return the prior of a new row u, given its mode's `fitted_rows`, which have `rank` components and then any
        bias: a ridge penalty, and a matrix M for the further cost (u, 1)' M (u, 1)."""


class PenaltyPrior(RowPrior):
    """An L2 or L1 penalty with fixed hyperparameters. Each row is set to its minimizer."""

    def __init__(self, penalty: Penalty) -> None:
        self.penalty = penalty

    def iterate_row_updates(
        self, state: FactorState, modes: Sequence[Mode], subset: Subset, rng: np.random.Generator
    ) -> Iterator[tuple[Mode, RowUpdate]]:
        penalty = self.penalty
        component_count = len(subset.components)
        update = _create_ridge_update(penalty, component_count, subset.unknown_count)
        if not (penalty.pooling and component_count):
            yield from ((mode, update) for mode in modes)
            return
        row_weights = [mode.compute_row_weights(penalty.count_exponent) for mode in modes]
        mean_rows = state.factors.compute_mean_rows(modes, row_weights)
        centers = np.zeros((len(modes), subset.unknown_count))
        centers[:, :component_count] = penalty.pooling * mean_rows[:, :component_count]
        for mode, mode_centers in zip(modes, centers, strict=True):
            yield mode, replace(update, centers=mode_centers)

    def get_new_row_terms(self, fitted_rows: Array, rank: int) -> tuple[RidgeRowUpdate, Array]:
        unknown_count = fitted_rows.shape[1]
        centers = np.zeros(unknown_count)
        centers[:rank] = self.penalty.pooling * fitted_rows[:, :rank].mean(axis=0, dtype=float)
        update = replace(_create_ridge_update(self.penalty, rank, unknown_count), centers=centers)
        return update, np.zeros((unknown_count + 1, unknown_count + 1))

    def compute_loss(self, state: FactorState) -> float:
        """Return the penalty on the current factors and biases."""
        penalty = self.penalty
        bias_square_sum = 0.0
        if state.residuals.is_biased:
            for mode, columns in zip(state.modes, state.factors.local_columns, strict=True):
                for tensor_index in mode.tensor_indices:
                    weights = mode.get_tensor_counts(tensor_index) if penalty.is_bias_weighted else 1
                    bias_square_sum += np.sum(weights * columns[state.rank + tensor_index] ** 2)
        bias_loss = (penalty.lambda_bias or 0) * state.comm.allreduce_scalar(bias_square_sum)
        return float(penalty.lambda_ * state.compute_penalty_terms(penalty).sum() + bias_loss)


@lru_cache(64)
def _create_ridge_update(penalty: Penalty, component_count: int, unknown_count: int) -> RidgeRowUpdate:
    """Return the update, centered at 0, of `component_count` components and then a bias if `unknown_count` is more."""
    is_bias = np.arange(unknown_count) >= component_count
    lambdas = np.where(is_bias, penalty.lambda_bias or 0.0, penalty.lambda_)
    is_per_entry = np.where(is_bias, penalty.is_bias_weighted, penalty.count_exponent > 0)
    return RidgeRowUpdate(
        constant_penalty=lambdas * ~is_per_entry,
        per_entry_penalty=lambdas * is_per_entry,
        centers=np.zeros(unknown_count),
        l1=penalty.is_l1 and component_count > 0,
        nonneg=penalty.is_nonnegative,
        count_exponent=float(penalty.count_exponent or 1) if component_count else 1.0,
    )


class HierarchicalPrior(RowPrior):
    """A Gaussian prior whose mean, covariance and autocorrelation are drawn for each mode: see `autoregression.py`.
    Each row is drawn from its posterior."""

    def __init__(self, is_nonnegative: bool) -> None:
        self._is_nonnegative = is_nonnegative
        # The correlation by subset and mode index. It seldom changes and costs as much to draw as many rows, so it is
        # cached until `Posterior.draw_window` clears it, every few sweeps.
        self.correlations: dict[tuple[Subset, int], float] = {}

    def iterate_row_updates(
        self, state: FactorState, modes: Sequence[Mode], subset: Subset, rng: np.random.Generator
    ) -> Iterator[tuple[Mode, RowUpdate]]:
        for mode in modes:
            rows = state.factors.table[mode.table_slice, : subset.unknown_count]
            fixed_correlation = self.correlations.get((subset, mode.index))
            hyperparameters = ModeHyperparameters.draw_from_posterior(rows, mode, rng, state.comm, fixed_correlation)
            self.correlations[subset, mode.index] = hyperparameters.correlation
            random_key = int(rng.integers(2**62)) + mode.owned_rows.start
            # Given the odd rows, the even rows are independent, and vice versa.
            step = 2 if hyperparameters.correlation else 1
            for parity in range(step):
                precision_scales, centers = hyperparameters.compute_conditionals(rows, mode.owned_rows)
                update = GibbsRowUpdate(
                    precision=hyperparameters.precision,
                    precision_scales=precision_scales,
                    centers=centers,
                    weighting=EntryWeighting(),
                    random_key=random_key,
                    nonneg=self._is_nonnegative,
                    step=step,
                    parity=parity,
                )
                yield mode, update

    def get_new_row_terms(self, fitted_rows: Array, rank: int) -> tuple[RidgeRowUpdate, Array]:
        """A model does not save the hyperparameters, so they are estimated from `fitted_rows`."""
        row_count, unknown_count = fitted_rows.shape
        covariance = np.atleast_2d(np.cov(fitted_rows.T))
        covariance += np.diag(np.diag(covariance) * unknown_count / row_count + 1e-12 * np.mean(fitted_rows**2))
        precision = np.linalg.pinv(_NEW_ROW_VARIANCE_RATIO * covariance, hermitian=True)
        centering = np.c_[np.eye(unknown_count), -fitted_rows.mean(axis=0)]
        zeros = np.zeros(unknown_count)
        return RidgeRowUpdate(zeros, zeros, zeros, nonneg=self._is_nonnegative), centering.T @ precision @ centering
