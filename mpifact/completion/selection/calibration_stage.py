"""The stage that measures the selected model's validation error and calibrates its intervals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpifact.completion.context import FitContext
from mpifact.completion.run_state import ValidationResult
from mpifact.completion.selection import calibration, candidates
from mpifact.completion.selection.split import ISOLATED, TRAINING
from mpifact.completion.stage import BEST_SNAPSHOT, SEARCH_PHASE, SearchStage
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Step

_PLOTTED_ENTRY_COUNT = 2000
_MAX_BLOCK_VARIANCE_RATIO = 2


@serializable("completion.calibration")
@dataclass
class CalibrationState:
    is_complete: bool = False


class Calibration(SearchStage):
    """Sets `context.run.validation_result`."""

    def create_state(self, context: FitContext) -> CalibrationState:
        return CalibrationState()

    def run_steps(self, context: FitContext, stage_state: CalibrationState) -> Iterator[Step]:
        if not stage_state.is_complete:
            result = _evaluate_best_candidate(context)
            context.run.validation_result = result
            stage_state.is_complete = True
            rank = 0 if context.run.is_baseline else context.state.rank
            yield Step(SEARCH_PHASE, {"rank": rank, "held_out_rmse": result.rmse})


def _evaluate_best_candidate(context: FitContext) -> ValidationResult:
    state = context.state
    split = context.run.split
    assert split
    validation_set = context.validation_set
    transform = context.dataset.main.transform
    snapshot = state.snapshots[BEST_SNAPSHOT]
    state.restore_snapshot(snapshot, candidates.get_selection(context).best.correlations)
    state.compute_estimates(validation_set)

    multipliers = calibration.compute_variance_multipliers(state, snapshot.variances)
    variance_coefficients, block_uncertainty_ratio = calibration.calibrate_variances(state, validation_set, multipliers)
    if not context.evaluation_data.validation:
        refit_ratio = _estimate_refit_variance_ratio(context)
        variance_coefficients[ISOLATED] = [refit_ratio * weight for weight in variance_coefficients[ISOLATED]]

    rmse_by_gap = validation_set.compute_rmse_by_kind(context.comm)
    if transform.column_scaler:
        latent_rmse = validation_set.compute_rmse_by_kind(context.comm, in_data_units=False)[0]
        context.run.summary["standardised_rmse"] = transform.scale * latent_rmse
    elif len(rmse_by_gap) > 1 and snapshot.variances and not split.has_slices:
        # The few validation blocks may be at ids of atypical uncertainty. Holding the blocks out itself raises the
        # uncertainty of their ids, so a ratio above 1 is corrected only in part.
        ratio = min(block_uncertainty_ratio, math.sqrt(block_uncertainty_ratio), _MAX_BLOCK_VARIANCE_RATIO)
        rmse_by_gap[-1] /= math.sqrt(ratio)

    values = validation_set.entries.values_or_ones
    pairs = np.c_[values, values - validation_set.errors * validation_set.scales]
    sample_pairs = validation_set.gather_sample(pairs, _PLOTTED_ENTRY_COUNT, context.comm).tolist()
    return ValidationResult(
        rmse_by_gap, candidates.get_block_weight(context), variance_coefficients, sample_pairs, split
    )


def _estimate_refit_variance_ratio(context: FitContext) -> float:
    """Return the factor on the variance in isolated gaps once the validation entries are fitted too."""
    sample = context.training_sample.entries
    training_set = context.create_validation_set(sample.select(context.classify_entries(sample) == TRAINING))
    context.state.compute_estimates(training_set)
    return calibration.estimate_refit_variance_ratio(context.state, context.validation_set, training_set)
