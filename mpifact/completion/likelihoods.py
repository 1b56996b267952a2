"""Likelihoods: the weights of the entries in a row's equations and in the loss.

A new likelihood goes in this file. It subclasses `Likelihood`. For ALS, `create_likelihood` selects it; the sampler's
is created in `Posterior.draw_window`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpifact.common import Array
from mpifact.completion.absent import AbsentCellTerms
from mpifact.completion.dataset import Dataset
from mpifact.completion.distribution import Mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.penalty import Penalty
from mpifact.completion.rows import EntryWeighting, GibbsRowUpdate, RidgeRowUpdate, RowUpdate, Subset
from mpifact.runtime.serialization import serializable

_ROBUST_DEGREES_OF_FREEDOM = 4
_GAMMA_SHAPES = np.geomspace(1, 1000, 41)  # The grid on which the shape of the ids' noise prior is drawn.
_GAMMA_LOG_NORMALIZERS = np.array([shape * math.log(shape) - math.lgamma(shape) for shape in _GAMMA_SHAPES])


class Likelihood:
    """Gaussian noise with one variance, which gives least squares.

    `sals.run_epoch` calls the first four methods in this order, and `AlsOptimizer` calls `compute_loss`.
    """

    is_weighted = False  # Whether the row kernel computes a weight for each entry from its residual.

    def begin_epoch(self, state: FactorState) -> None:
        """Compute the per-epoch terms from the current factors."""

    def add_row_terms(self, state: FactorState, mode: Mode, subset: Subset, update: RowUpdate) -> RowUpdate:
        """Return the prior's `update` for the rows of `mode`, with this likelihood's weights and terms added."""
        return update

    def record_mode_update(self, state: FactorState, mode: Mode, subset: Subset) -> None:
        """Update any cached terms for the new rows of `mode` in the table of active columns."""

    def end_epoch(self, state: FactorState, row_errors: Array, rng: np.random.Generator) -> None:
        """Set `state.squared_errors` from each tensor's sum of `row_errors`, and update any noise parameters."""
        state.squared_errors = row_errors.clip(min=0).tolist()

    def compute_loss(self, state: FactorState) -> float:
        """Return the loss after the last epoch, without the prior's term."""
        return sum(tensor.weight * error for tensor, error in zip(state.tensors, state.squared_errors, strict=True))


def create_likelihood(penalty: Penalty, dataset: Dataset) -> Likelihood:
    """Return the likelihood of a penalized fit."""
    if dataset.main.has_absent:
        return ImplicitLikelihood(penalty.absent_weight, dataset.observed_mean_squares)
    if penalty.robust_scale > 0:
        return StudentTLikelihood(penalty.robust_scale)
    return Likelihood()


class StudentTLikelihood(Likelihood):
    """Student-t noise of a fixed `scale`, by iteratively reweighted least squares."""

    is_weighted = True

    def __init__(self, scale: float) -> None:
        precision = scale**-2
        self.weighting = EntryWeighting((precision, precision), 1 / _ROBUST_DEGREES_OF_FREEDOM, precision)

    def add_row_terms(self, state: FactorState, mode: Mode, subset: Subset, update: RowUpdate) -> RowUpdate:
        return replace(update, weighting=self.weighting)


class ImplicitLikelihood(Likelihood):
    """Least squares in which each absent cell is a zero of weight `absent_weight`. `absent.py` has the algebra."""

    def __init__(self, absent_weight: float, observed_mean_squares: Sequence[float]) -> None:
        self.weighting = EntryWeighting(absent_weight=absent_weight)
        self._observed_mean_squares = observed_mean_squares

    def begin_epoch(self, state: FactorState) -> None:
        self._absent_terms = AbsentCellTerms(state, self.weighting.absent_weight)

    def add_row_terms(self, state: FactorState, mode: Mode, subset: Subset, update: RowUpdate) -> RowUpdate:
        assert isinstance(update, RidgeRowUpdate)
        return replace(
            update,
            weighting=self.weighting,
            quadratic=self._absent_terms.compute_quadratic_term(mode, subset),
            is_iterative=self._absent_terms.should_iterate(mode, subset, update),
        )

    def record_mode_update(self, state: FactorState, mode: Mode, subset: Subset) -> None:
        self._absent_terms.update_gram(mode, subset)

    def end_epoch(self, state: FactorState, row_errors: Array, rng: np.random.Generator) -> None:
        observed_square_sums = np.multiply(self._observed_mean_squares, state.entry_counts)
        super().end_epoch(state, self._absent_terms.compute_total_errors(row_errors, observed_square_sums), rng)


@serializable("completion.noise")
@dataclass(frozen=True)
class Noise(EntryWeighting):
    """The parameters of `HierarchicalLikelihood`. The ids' precisions are in `Factors.noise_precisions`."""

    # The shape of each mode's prior on its ids' precisions. Empty if the noise is uniform.
    gamma_shapes: Sequence[float] = ()


class HierarchicalLikelihood(Likelihood):
    """Noise whose precisions are drawn by the Gibbs sampler: Student-t if it is "by id", and Gaussian if "uniform".

    An entry's precision is the product of its tensor's precision, its ids' precisions, and a weight.
    With v degrees of freedom and a residual of z standard deviations, the weight's posterior mean is (v + 1) / (v +
    z^2). The kernel computes that mean instead of a draw, so the N copies of an entry store nothing.

    z is never measured against less than the validation error. Otherwise the few large residuals of a low-noise id
    would be treated as outliers, which would lower its noise further.
    """

    is_weighted = True

    def __init__(self, noise: Noise) -> None:
        self.noise = noise

    def add_row_terms(self, state: FactorState, mode: Mode, subset: Subset, update: RowUpdate) -> RowUpdate:
        assert isinstance(update, GibbsRowUpdate)
        # A subset of one tensor's biases does not read all of a shared id's entries, so it cannot draw the precision.
        draws_precisions = self.noise.gamma_shapes and subset.components
        noise_shape = self.noise.gamma_shapes[mode.index] if draws_precisions else 0.0
        return replace(update, weighting=self.noise, noise_shape=noise_shape)

    def end_epoch(self, state: FactorState, row_errors: Array, rng: np.random.Generator) -> None:
        super().end_epoch(state, row_errors, rng)
        self.noise = replace(self.noise, precisions=self._draw_tensor_precisions(state, rng))
        if self.noise.gamma_shapes:
            self.noise = replace(self.noise, gamma_shapes=_draw_gamma_shapes(state, rng))

    def _draw_tensor_precisions(self, state: FactorState, rng: np.random.Generator) -> list[float]:
        entry_counts = np.array(state.entry_counts)
        min_variance = np.finfo(state.factors.dtype).eps ** 0.7
        precisions = self.noise.precisions
        # The row kernel weights each tensor's errors by its precision, relative to the main tensor's.
        errors = np.multiply(state.squared_errors, precisions[0]) / precisions + min_variance * entry_counts
        return list((rng.chisquare(entry_counts) / errors).tolist())


def _draw_gamma_shapes(state: FactorState, rng: np.random.Generator) -> list[float]:
    """Return a draw of each mode's Gamma shape, given its ids' precisions, by the Gumbel-max trick."""
    local_sums = [np.sum(np.log(precisions) - precisions, dtype=float) for precisions in state.factors.noise_precisions]
    sums = state.comm.allreduce_sum(np.array(local_sums))
    lengths = [mode.length for mode in state.modes]
    log_evidence = np.outer(lengths, _GAMMA_LOG_NORMALIZERS) + np.outer(sums, _GAMMA_SHAPES)
    return list(_GAMMA_SHAPES[np.argmax(log_evidence + rng.gumbel(size=log_evidence.shape), axis=1)].tolist())
