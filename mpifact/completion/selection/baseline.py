"""The baseline, a model with biases and no components: its lambda, and its comparison with the best candidate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mpifact.completion.context import FitContext
from mpifact.completion.penalty import Penalty
from mpifact.completion.selection.candidates import Candidate, count_validation_entries, get_selection, score_candidate
from mpifact.completion.stage import BEST_SNAPSHOT, SearchStage
from mpifact.runtime.solver import Step

_MEAN_ONLY_LAMBDA = 1e12  # A bias lambda that leaves only the mean.


def _fit_baseline(context: FitContext, penalty: Penalty) -> Candidate:
    """Replace the factors by biases that are fitted under `penalty` and zero components, and return their score."""
    context.state.resize_factors([], 1 if context.settings.has_rank_search else context.initial_rank)
    context.optimizer.fit_biases(context.state, penalty, context.validation_set)
    return score_candidate(context, penalty)


@dataclass(frozen=True)
class BaselineSearch(SearchStage):
    """Fit the baseline. With `tunes_lambda`, also select the biases' lambda, unless the settings give it."""

    tunes_lambda: bool

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        selection = get_selection(context)
        selection.baseline = _fit_baseline(context, selection.baseline.penalty)
        if self.tunes_lambda and context.settings.lambda_bias is None:
            step = context.policy.bias_lambda_step
            if not _scale_bias_lambda(context, step):
                _scale_bias_lambda(context, 1 / step)
        return ()


def _scale_bias_lambda(context: FitContext, factor: float) -> bool:
    """Multiply the baseline's lambda by `factor` while its error decreases. Return whether the error decreased."""
    selection = get_selection(context)
    initial_baseline = selection.baseline
    for _ in range(context.policy.max_bias_lambda_steps):
        penalty = selection.baseline.penalty
        candidate = _fit_baseline(context, replace(penalty, lambda_bias=(penalty.lambda_bias or 0) * factor))
        if candidate.error > selection.baseline.error * (1 - context.stopping_criteria.tolerance):
            break
        selection.baseline = candidate
    return selection.baseline is not initial_baseline


class BaselineComparison(SearchStage):
    """Replace the best candidate by the biases alone, or the mean alone, if that has a lower error."""

    def is_needed(self, context: FitContext) -> bool:
        return super().is_needed(context) and context.settings.lambda_ is None and context.settings.model != "parafac"

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        policy = context.policy
        selection = get_selection(context)
        mean_only_penalty = replace(selection.baseline.penalty, lambda_bias=_MEAN_ONLY_LAMBDA)
        skip_threshold = policy.skip_baseline_error_ratio * selection.baseline.query_error - policy.error_floor
        if context.dataset.main.transform.column_scaler:  # The columns' centers are then the only biases.
            penalties = [mean_only_penalty]
        elif selection.best.query_error < skip_threshold:
            return ()
        else:
            penalties = [selection.baseline.penalty, mean_only_penalty]

        error_threshold = selection.best.query_error
        validation_count = count_validation_entries(context)
        # A few entries give a noisy error, and the components gain more than the biases when those entries are fitted.
        if validation_count < policy.min_reliable_validation_count and not context.evaluation_data.validation:
            error_threshold /= 1 + 1 / math.sqrt(validation_count)
        error_threshold += context.error_floor
        for penalty in penalties:
            candidate = _fit_baseline(context, penalty)
            if candidate.query_error < error_threshold:
                error_threshold = candidate.query_error
                selection.best = candidate
                context.run.is_baseline = True
                context.state.snapshots[BEST_SNAPSHOT] = context.state.create_snapshot()
        return ()
