"""Calibration of the predictive variance of a new observation of a cell.

Each id has two multipliers, whose geometric mean over the entries is 1: n for its noise, and u for the uncertainty of
its estimates. A cell's variance is

    a prod n + b prod u

with a and b calibrated on validation entries, separately for isolated and block gaps. An unseen id adds the variance
between the ids of its mode.
"""

from collections.abc import Sequence

import numpy as np

from mpifact.common import Array
from mpifact.completion.factor_state import FactorState
from mpifact.completion.selection.split import IN_BLOCK, ISOLATED
from mpifact.completion.settings import INTERVAL_Z_SCORE
from mpifact.completion.validation import ValidationSet

_UNCERTAINTY_FRACTIONS = np.array([0.1, 0.2, 0.35, 0.5, 0.7, 0.9])[:, None]  # The candidates for b / (a + b).
_COVERAGE = 0.9  # The coverage of the interval that INTERVAL_Z_SCORE defines.
# The validation entry count below which a kind of gap is calibrated on the entries of both kinds.
_MIN_ENTRIES_PER_KIND = 10
_MAX_SAMPLE_SIZE = 20_000  # The maximum number of validation entries that every process gathers.


def compute_variance_multipliers(state: FactorState, posterior_variances: Sequence[Array]) -> list[Array]:
    """Return the multipliers (n, u) of each owned id, for each mode of the main tensor.

    They are proportional to `posterior_variances` or, if that is empty, to (1, 1 / (entry count + 1)).
    """
    multipliers = []
    for mode in state.tensors[0].modes:
        counts = state.modes[mode].entry_counts[0]
        if posterior_variances:
            variances = posterior_variances[mode] + 1e-30
        else:
            variances = np.stack([np.ones(len(counts)), 1 / (counts + 1)])
        geometric_means = np.exp(state.comm.allreduce_sum(np.log(variances) @ counts) / state.entry_counts[0])
        multipliers.append(variances.T / geometric_means)
    return multipliers


def calibrate_variances(
    state: FactorState, validation_set: ValidationSet, multipliers: Sequence[Array]
) -> tuple[list[list[float]], float]:
    """Return [a, b] for each kind of gap, in latent units, and the relative uncertainty of the held-out blocks.

    The relative uncertainty is the mean of prod u over those blocks, divided by its mean over the training entries.
    """
    products = np.ones((len(validation_set.values), 2))
    mean_uncertainty = 1.0
    coordinates = validation_set.entries.coordinates
    for mode, local_multipliers, rows in zip(state.modes, multipliers, coordinates, strict=False):
        products *= np.vstack([mode.allgather_rows(local_multipliers, state.comm), [1, 1]])[rows]
        uncertainty_sum = state.comm.allreduce_scalar(local_multipliers[:, 1] @ mode.entry_counts[0])
        mean_uncertainty *= uncertainty_sum / state.entry_counts[0]

    local_records = np.c_[validation_set.gap_kinds, np.abs(validation_set.errors), products]
    sample = validation_set.gather_sample(local_records, _MAX_SAMPLE_SIZE, state.comm)
    samples_by_kind = []
    for kind in (ISOLATED, IN_BLOCK):
        kind_sample = sample[sample[:, 0] == kind]
        samples_by_kind.append(kind_sample if len(kind_sample) >= _MIN_ENTRIES_PER_KIND else sample)
    coefficients = [_fit_coefficients(*kind_sample[:, 1:].T) for kind_sample in samples_by_kind]
    return coefficients, float(samples_by_kind[IN_BLOCK][:, -1].mean() / mean_uncertainty)


def estimate_refit_variance_ratio(
    state: FactorState, validation_set: ValidationSet, training_sample: ValidationSet
) -> float:
    """Return the factor by which the variance in isolated gaps changes once `validation_set` is fitted too.

    The excess of the validation error over the error on `training_sample` is estimation error. It is approximately
    inversely proportional to the square of the number of training entries.
    """
    local_sums = [
        entries.sum_errors(in_data_units=False, power=1)[:, ISOLATED] for entries in (training_sample, validation_set)
    ]
    sums = state.comm.allreduce_sum(np.array(local_sums))
    training_mae, validation_mae = sums[:, 0] / sums[:, 1].clip(min=1)
    estimation_fraction = 1 - min(training_mae / validation_mae, 1) ** 2 if validation_mae else 0.0
    training_fraction = state.entry_counts[0] / state.tensors[0].store.entries
    return float(training_fraction ** (2 * estimation_fraction))


def _fit_coefficients(absolute_errors: Array, noise: Array, uncertainty: Array) -> list[float]:
    """Return [a, b], from each entry's absolute error and its products of `noise` and `uncertainty` multipliers.

    The ratio of a to b maximizes a Laplace likelihood, whose tails match real errors better than Gaussian tails do.
    Their scale then gives the interval the coverage _COVERAGE.
    """
    stds = np.sqrt((1 - _UNCERTAINTY_FRACTIONS) * noise + _UNCERTAINTY_FRACTIONS * uncertainty)
    best_index = np.argmin(np.log(np.mean(absolute_errors / stds, axis=1) + 1e-300) + np.log(stds).mean(axis=1))
    standardized_errors = absolute_errors / stds[best_index]
    # The Weibull quantile has the nominal coverage even in a small sample.
    half_width = np.quantile(standardized_errors, _COVERAGE, method="weibull")
    scale = max(half_width / INTERVAL_Z_SCORE, 0.1 * np.mean(standardized_errors))
    uncertainty_fraction = _UNCERTAINTY_FRACTIONS[best_index, 0]
    return [float(scale**2 * (1 - uncertainty_fraction)), float(scale**2 * uncertainty_fraction)]
