"""The trials of a fit of values, each of which starts with a descent; and the search over models."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from mpifact.completion import budget, components
from mpifact.completion.context import FitContext
from mpifact.completion.likelihoods import Noise
from mpifact.completion.penalty import Penalty
from mpifact.completion.selection import candidates, descent
from mpifact.completion.selection.candidates import get_selection
from mpifact.completion.selection.descent import AlsRun, Descent
from mpifact.completion.selection.trials import RankLimits, TrialRunner
from mpifact.completion.settings import MAX_SUBSET_SIZE
from mpifact.completion.stage import BEST_SNAPSHOT, SearchStage
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Step


@serializable("completion.trial_chain")
@dataclass
class TrialChain:
    initial_noise: Noise
    error: float  # The validation error after the last window or the descent.
    is_complete: bool = False


@serializable("completion.value_trial")
@dataclass
class ValueTrial:
    descent: Descent
    # Only `ChainTrialRunner` uses the following fields.
    chain: TrialChain | None = None  # The Gibbs chain that follows the descent.
    # The components that a second descent restarts after the chain.
    negligible_components: list[int] = field(default_factory=list)
    is_second_descent: bool = False

    @classmethod
    def create(cls, penalty: Penalty, is_refinement: bool = False) -> ValueTrial:
        return cls(Descent(AlsRun(penalty), is_refinement))


class DescentTrialRunner(TrialRunner[ValueTrial]):
    """The result of the descent is the candidate."""

    def run_trial(self, context: FitContext, trial: ValueTrial) -> Iterator[Step]:
        yield from descent.run_descent(context, trial.descent)
        assert trial.descent.penalty
        candidates.update_best_candidate(context, trial.descent.penalty)

    def list_bias_options(self, context: FitContext) -> list[bool]:
        """Return whether each model that may be fitted has biases, the more probable model first."""
        return context.settings.bias_options

    def get_max_auto_rank(self, context: FitContext) -> int:
        return context.policy.max_auto_rank

    def start_initial_trial(self, context: FitContext) -> ValueTrial:
        """Start from the best restored factors if their error is below the baseline's, and otherwise reinitialize."""
        state = context.state
        restored_snapshots = list(state.snapshots.values())
        state.snapshots.clear()
        errors = []
        for snapshot in restored_snapshots:
            state.restore_snapshot(snapshot)
            state.compute_estimates(context.validation_set)
            errors.append(context.validation_set.compute_score(context.comm))
        bias_options = self.list_bias_options(context)
        if errors and min(errors) < get_selection(context).baseline.error:
            snapshot = restored_snapshots[errors.index(min(errors))]
            if snapshot.has_biases in bias_options:
                state.snapshots[BEST_SNAPSHOT] = snapshot
                state.restore_snapshot(snapshot)
                return ValueTrial.create(_create_initial_penalty(context, snapshot.has_biases, min(errors)))
        rank = context.initial_rank
        if context.settings.has_rank_search:
            rank = min(rank, budget.compute_max_identifiable_rank(state))
        return self.start_cold_trial(context, bias_options[0], rank)

    def start_cold_trial(self, context: FitContext, has_biases: bool, rank: int) -> ValueTrial:
        """Return a trial from a new initialization."""
        penalty = _create_initial_penalty(context, has_biases, get_selection(context).baseline.error)
        descent.initialize_model(context, rank, penalty)
        return ValueTrial.create(penalty)

    def start_higher_rank_trial(self, context: FitContext, rank: int) -> ValueTrial:
        best = get_selection(context).best
        candidates.restore_best_factors(context)
        best_rank = context.state.rank
        context.state.resize_factors(list(range(best_rank)), rank)
        descent.restart_components(context, range(best_rank, rank), best.penalty)
        return ValueTrial.create(descent.adapt_lambda(context, best.penalty, best.error))

    def start_scaled_trial(self, context: FitContext, parameter: str, factor: float) -> ValueTrial:
        assert parameter == "lambda"
        penalty = get_selection(context).best.penalty
        candidates.restore_best_factors(context)
        return ValueTrial.create(replace(penalty, lambda_=penalty.lambda_ * factor), is_refinement=True)

    def start_pruned_trial(self, context: FitContext) -> ValueTrial | None:
        state = context.state
        best = get_selection(context).best
        candidates.restore_best_factors(context)
        pruned_models = components.prune_redundant_components(state, best.error**2)
        if not pruned_models:
            return None
        # The report also shows the error with one more component removed. The pruned model is set last, so its factors
        # remain the current factors.
        for model in filter(None, reversed(pruned_models)):
            state.set_factors(model)
            state.compute_estimates(context.validation_set)
            candidates.record_rank_error(context)
        return ValueTrial.create(best.penalty, is_refinement=True)

    def get_best_rank(self, context: FitContext) -> int:
        return candidates.get_best_rank(context)

    def get_best_error(self, context: FitContext) -> float:
        return get_selection(context).best.error

    def get_min_errors(self, context: FitContext) -> list[float]:
        return get_selection(context).min_errors

    def get_tolerance(self, context: FitContext) -> float:
        return context.stopping_criteria.tolerance

    def get_rank_limits(self, context: FitContext, rank: int) -> RankLimits:
        is_exact = self.get_best_error(context) < context.error_floor
        is_high_cost = context.is_large_dataset or rank >= MAX_SUBSET_SIZE
        return RankLimits(
            max_identifiable_rank=rank if is_exact else budget.compute_max_identifiable_rank(context.state),
            max_budgeted_rank=context.settings.rank_limit or self.get_max_auto_rank(context),
            max_stall_count=0 if is_high_cost else 1,
            gain_ratio=context.policy.rank_gain_ratio,
        )


def _create_initial_penalty(context: FitContext, has_biases: bool, error: float) -> Penalty:
    """Return the penalty for a descent whose initial validation error is `error`."""
    lambda_bias = get_selection(context).baseline.penalty.lambda_bias if has_biases else None
    penalty = replace(Penalty.from_settings(context.settings), lambda_bias=lambda_bias)
    return descent.adapt_lambda(context, penalty, error)


@dataclass(frozen=True)
class ModelSearch(SearchStage):
    """Try PARAFAC if the best candidate has biases, or vice versa, at the same rank. At a low rank, biases
    can cause convergence to a local minimum that PARAFAC does not have."""

    runner: DescentTrialRunner
    needs_strict_criteria: bool  # Whether the stage is skipped for a large tensor or a high rank.

    def create_state(self, context: FitContext) -> ValueTrial | None:
        candidates.restore_best_factors(context)
        has_biases = not get_selection(context).best.penalty.has_biases
        is_allowed = has_biases in self.runner.list_bias_options(context)
        if is_allowed and (context.uses_strict_criteria or not self.needs_strict_criteria):
            return self.runner.start_cold_trial(context, has_biases, context.state.rank)
        return None

    def run_steps(self, context: FitContext, stage_state: ValueTrial | None) -> Iterable[Step]:
        return self.runner.run_trial(context, stage_state) if stage_state else ()
