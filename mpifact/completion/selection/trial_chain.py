"""The trials of a fit that learns its priors, and its search over noise models.

Each descent is followed by a short Gibbs chain, and that chain's mean is the candidate. The best trial also determines
the schedule of the final chains.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpifact.completion import budget, components, sampling
from mpifact.completion.context import FitContext
from mpifact.completion.likelihoods import Noise
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalty import Penalty
from mpifact.completion.posterior import Posterior
from mpifact.completion.run_state import ChainSchedule
from mpifact.completion.selection import candidates, descent
from mpifact.completion.selection.candidates import get_selection
from mpifact.completion.selection.descent import AlsRun, Descent
from mpifact.completion.selection.value_trials import DescentTrialRunner, TrialChain, ValueTrial
from mpifact.completion.stage import SearchStage
from mpifact.runtime.solver import Step

_BEFORE_REINITIALIZATION_SNAPSHOT = "descended"
_TAIL_SAMPLE_SIZE = 20_000


class ChainTrialRunner(DescentTrialRunner):
    """Runs a descent and then a chain, whose mean is the candidate.

    A chain cannot recover a component that lambda has shrunk to 0. A lower lambda lets components fit outliers, which a
    chain cannot reverse either. So negligible components are reinitialized under a robust loss and a lower lambda: for
    a few epochs before the first chain, and then for a second descent and chain.
    """

    def list_bias_options(self, context: FitContext) -> list[bool]:
        """Return whether each candidate model has biases.

        Scaling the columns would turn the other modes' biases into components, so they are fitted as components.
        """
        return [False] if context.dataset.main.transform.column_scaler else super().list_bias_options(context)

    def get_max_auto_rank(self, context: FitContext) -> int:
        return budget.compute_max_sampled_rank(context.state, context.policy)

    def run_trial(self, context: FitContext, trial: ValueTrial) -> Iterator[Step]:
        while True:
            if trial.chain is None:
                yield from descent.run_descent(context, trial.descent)
                if not trial.descent.is_refinement:
                    _reinitialize_after_descent(context, trial)
                trial.chain = _start_chain(context, trial.descent.error)
            assert trial.descent.penalty
            yield from _run_chain(context, trial.chain, trial.descent.penalty)
            if not trial.negligible_components:
                return
            _start_second_descent(context, trial, trial.descent.penalty)


def _reinitialize_after_descent(context: FitContext, trial: ValueTrial) -> None:
    """Reinitialize any negligible components, and after the first descent record them for a second descent."""
    result = trial.descent
    negligible_components = find_negligible_after_rotation(context, result.error)
    if not negligible_components:
        return
    assert result.penalty
    result.penalty = replace(result.penalty, robust_scale=result.error)
    if not trial.is_second_descent:
        trial.negligible_components = negligible_components
        context.state.snapshots[_BEFORE_REINITIALIZATION_SNAPSHOT] = context.state.create_snapshot()
    reinitialize_components(context, negligible_components, result.penalty)


def _start_second_descent(context: FitContext, trial: ValueTrial, first_penalty: Penalty) -> None:
    penalty = _create_reinitialization_penalty(context, first_penalty)
    context.state.restore_snapshot(context.state.snapshots.pop(_BEFORE_REINITIALIZATION_SNAPSHOT))
    descent.restart_components(context, trial.negligible_components, penalty)
    trial.descent = Descent(AlsRun(penalty))
    trial.chain = None
    trial.negligible_components = []
    trial.is_second_descent = True


def find_negligible_after_rotation(context: FitContext, error: float) -> list[int]:
    """Make a matrix's components orthogonal, and return the components that are negligible relative to `error`.

    Without that rotation, lambda could lower the matrix's rank without making any one component negligible.
    """
    if not context.settings.nonneg:
        context.state.residuals.exclude_all()
        components.orthogonalize_components(context.state)
    return components.find_negligible_components(context.state, context.policy.negligible_variance_ratio * error**2)


def reinitialize_components(context: FitContext, component_indices: Sequence[int], penalty: Penalty) -> None:
    """Restart some components, and run a few epochs with no momentum under a lower lambda than that of `penalty`."""
    if component_indices:
        descent.restart_components(context, component_indices, penalty)
        for epoch in range(context.policy.reinitialization_epochs):
            context.run_epoch(_create_reinitialization_penalty(context, penalty), EpochProgress(index=epoch))


def _create_reinitialization_penalty(context: FitContext, penalty: Penalty) -> Penalty:
    return replace(penalty, lambda_=penalty.lambda_ / context.policy.reinitialization_lambda_divisor)


def _start_chain(context: FitContext, descent_error: float) -> TrialChain:
    """Begin sampling at the current factors, with a noise level of `descent_error`."""
    state = context.state
    policy = context.policy
    precisions = [max(descent_error, policy.error_floor) ** -2]
    for entry_count, squared_error in zip(state.entry_counts[1:], state.squared_errors[1:], strict=True):
        precisions.append(entry_count / max(squared_error, policy.error_floor * entry_count))
    noise = Noise(precisions, max_precision=precisions[0])
    if get_selection(context).noise_model == "by id":
        gamma_shapes = [policy.initial_gamma_shape] * len(state.modes)
        noise = replace(noise, inverse_dof=1 / policy.noise_degrees_of_freedom, gamma_shapes=gamma_shapes)
    sampling.begin_sampling(context, noise)
    return TrialChain(noise, descent_error)


def _run_chain(context: FitContext, chain: TrialChain, penalty: Penalty) -> Iterator[Step]:
    """Sample windows until the validation error of their mean stops decreasing, and then complete `chain`."""
    policy = context.policy
    while not chain.is_complete:
        posterior = context.posterior
        assert posterior
        sampling.sample_window(context, posterior, is_first_chain=True)
        posterior.compute_mean_estimates(context.validation_set)
        previous_error = chain.error
        chain.error = context.validation_set.compute_score(context.comm)

        window_count = posterior.chain.window_count
        if window_count > 1:
            has_stalled = chain.error > policy.trial_gain_ratio * previous_error
        else:
            has_stalled = abs(chain.error - previous_error) < policy.first_window_tolerance * previous_error
        sampling_budget = context.sampling_budget
        max_windows = min(sampling_budget.max_trial_windows, context.settings.iterations)
        if (has_stalled and window_count >= sampling_budget.min_trial_windows) or window_count >= max_windows:
            _complete_chain(context, chain, posterior, penalty)
        yield candidates.create_search_step(context, {"noise": get_selection(context).noise_model}, chain.is_complete)


def _complete_chain(context: FitContext, chain: TrialChain, posterior: Posterior, penalty: Penalty) -> None:
    """Score the posterior mean as a candidate, and schedule the final chains if it is the best."""
    selection = get_selection(context)
    chain.is_complete = True
    sampling.end_sampling(context, posterior)
    if candidates.update_best_candidate(context, penalty, posterior.variances, posterior.chain.correlations):
        chain_count, window_count = context.sampling_budget.plan_final_chains(
            posterior.chain.window_count, posterior.can_project
        )
        noise = replace(chain.initial_noise, max_precision=max(chain.error, context.policy.error_floor) ** -2)
        context.run.schedule = ChainSchedule(
            selection.noise_model, noise, selection.baseline.error, chain_count, window_count
        )


@dataclass(frozen=True)
class NoiseSearch(SearchStage):
    """Try uniform Gaussian noise if the validation errors have heavy tails, since noise by id may then have absorbed
    approximation error. That needs the least-squares factors, which at a low rank are in another local minimum."""

    runner: ChainTrialRunner

    def is_needed(self, context: FitContext) -> bool:
        return super().is_needed(context) and candidates.get_best_rank(context) <= context.policy.max_noise_search_rank

    def create_state(self, context: FitContext) -> ValueTrial | None:
        selection = get_selection(context)
        validation_set = context.validation_set
        candidates.restore_best_factors(context)
        context.state.compute_estimates(validation_set)
        errors = np.abs(validation_set.gather_sample(validation_set.errors, _TAIL_SAMPLE_SIZE, context.comm))
        if np.quantile(errors, 0.99) <= context.policy.heavy_tail_ratio * np.median(errors):
            return None
        selection.noise_model = "uniform"
        if context.uses_strict_criteria:
            return self.runner.start_cold_trial(context, selection.best.penalty.has_biases, context.state.rank)
        return ValueTrial.create(replace(selection.best.penalty, robust_scale=0.0), is_refinement=True)

    def run_steps(self, context: FitContext, stage_state: ValueTrial | None) -> Iterable[Step]:
        return self.runner.run_trial(context, stage_state) if stage_state else ()
