"""The final fit by Gibbs sampling on all the entries. Each iteration is a window of sweeps.

A chain seldom leaves the local minimum that it starts in. So if the budget allows, several chains run, each from a
separate descent, and the model is the mean of them all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from mpifact.completion import sampling, solution
from mpifact.completion.context import FitContext
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalized_fit import FINAL_FIT_STEP, PenalizedFit, get_final_penalty, record_iteration
from mpifact.completion.penalty import Penalty
from mpifact.completion.posterior import Posterior
from mpifact.completion.run_state import ChainSchedule
from mpifact.completion.selection import descent, trial_chain
from mpifact.completion.stage import FinalFit
from mpifact.runtime.solver import Solution, Step

# The lower bound on the empty block fraction, which limits the variance attributed to empty blocks.
_MIN_EMPTY_BLOCK_FRACTION = 0.1


class SampledFit(FinalFit):
    """Runs the final chains, or a `PenalizedFit` if there was no search or the search selected the baseline."""

    def __init__(self) -> None:
        self._penalized_fit = PenalizedFit()

    def initialize_fit(self, context: FitContext) -> Step:
        schedule = context.run.schedule
        if context.run.is_baseline or not schedule:
            return self._penalized_fit.initialize_fit(context)
        if context.uses_strict_criteria and not schedule.noise.gamma_shapes:
            least_squares_penalty = replace(get_final_penalty(context), robust_scale=0.0)
            _run_epochs(context, [least_squares_penalty] * context.policy.refinement_epochs)
        sampling.begin_sampling(context, schedule.noise)
        context.run.summary["noise"] = schedule.noise_model
        return Step(FINAL_FIT_STEP, {"rank": context.state.rank, "noise": schedule.noise_model})

    def run_iteration(self, context: FitContext, checkpoint_callback: Callable[[], None]) -> Step:
        posterior = context.posterior
        schedule = context.run.schedule
        if not (posterior and schedule):
            return self._penalized_fit.run_iteration(context, checkpoint_callback)
        is_chain_complete = posterior.chain.window_count >= schedule.windows_per_chain
        if is_chain_complete and schedule.started_chain_count < schedule.max_chain_count:
            _start_next_chain(context, posterior, schedule)
        is_first_chain = schedule.started_chain_count == 1
        previous_average = posterior.mean, posterior.variances, posterior.chain.total_weight
        sampling.sample_window(context, posterior, is_first_chain)
        training_rmse = _evaluate_mean(context, posterior)
        if is_first_chain:
            schedule.first_chain_rmse = training_rmse
        elif _is_mean_degraded(context, schedule, training_rmse):
            # The rejected window still counts in `averaged_window_count` and `window_variance`.
            posterior.mean, posterior.variances, posterior.chain.total_weight = previous_average
            training_rmse = _evaluate_mean(context, posterior)
        _shorten_schedule(context, posterior, schedule)
        context.run.has_converged = _is_sampling_complete(context, posterior, schedule)
        return record_iteration(context, training_rmse)

    def build_solution(self, context: FitContext) -> Solution:
        posterior = context.posterior
        if posterior:
            _apply_block_error_floor(context, posterior)
            sampling.end_sampling(context, posterior)
        variances = posterior.variances if posterior else []
        return solution.build_solution(context, get_final_penalty(context), variances, has_learned_priors=True)


def _run_epochs(context: FitContext, penalties: Sequence[Penalty]) -> None:
    """Run an epoch of ALS for each of `penalties`."""
    progress = EpochProgress(index=context.run.sweep_count)
    for penalty in penalties:
        context.run_epoch(penalty, progress)


def _start_next_chain(context: FitContext, posterior: Posterior, schedule: ChainSchedule) -> None:
    """Descend from a new initialization, with lambda decaying to the selected value, and start a chain there."""
    policy = context.policy
    penalty = get_final_penalty(context)
    schedule.started_chain_count += 1
    context.state.factors.noise_precisions = []
    initial_lambda = descent.adapt_lambda(context, replace(penalty, lambda_=0.0), schedule.baseline_error).lambda_
    descent.initialize_model(context, context.state.rank, penalty)
    lambdas = [initial_lambda * policy.restart_lambda_decay**epoch for epoch in range(policy.restart_epochs)]
    _run_epochs(context, [replace(penalty, lambda_=max(lambda_, penalty.lambda_)) for lambda_ in lambdas])
    negligible_components = trial_chain.find_negligible_after_rotation(context, schedule.noise.max_precision**-0.5)
    trial_chain.reinitialize_components(context, negligible_components, penalty)
    posterior.start_chain(schedule.noise)


def _evaluate_mean(context: FitContext, posterior: Posterior) -> float:
    """Return the RMSE of the posterior mean on the training sample, and update the test set's estimates."""
    posterior.compute_mean_estimates(context.training_sample)
    if context.test_set:
        posterior.compute_mean_estimates(context.test_set)
    return context.training_sample.compute_rmse(context.comm)


def _is_mean_degraded(context: FitContext, schedule: ChainSchedule, training_rmse: float) -> bool:
    """Return whether a later chain has raised the training error too far. It may be in a poor local minimum, or a low
    rank may not represent the mean of two low-loss minima."""
    policy = context.policy
    first_error = schedule.first_chain_rmse**2
    validation_result = context.run.validation_result
    if not (context.uses_strict_criteria and validation_result):
        return training_rmse**2 > policy.max_chain_error_ratio * first_error
    validation_error = validation_result.rmse_by_gap[0] ** 2
    margin = policy.chain_error_margin * validation_error
    margin += policy.chain_excess_margin * max(validation_error - first_error, 0)
    return training_rmse**2 > first_error + margin


def _compute_max_variance(context: FitContext, schedule: ChainSchedule) -> float:
    """Return the variance of the posterior mean below which it counts as converged."""
    tolerance_factor = context.policy.convergence_tolerance_factor * context.sampling_budget.tolerance_factor
    return tolerance_factor * context.settings.tolerance / schedule.noise.max_precision


def _shorten_schedule(context: FitContext, posterior: Posterior, schedule: ChainSchedule) -> None:
    """Limit every chain to the first chain's current length, if that chain's mean has converged.

    A chain may drift too slowly for `window_variance` to show it, so the later chains still run.
    """
    chain = posterior.chain
    max_variance = _compute_max_variance(context, schedule)
    if schedule.started_chain_count == 1 and chain.window_variance < max_variance * (chain.averaged_window_count - 1):
        schedule.windows_per_chain = chain.window_count


def _is_sampling_complete(context: FitContext, posterior: Posterior, schedule: ChainSchedule) -> bool:
    """Return whether the current chain is complete, and either it is the last or the chains' mean has converged."""
    chain = posterior.chain
    max_variance = _compute_max_variance(context, schedule)
    has_mean_converged = chain.window_variance < max_variance * (schedule.started_chain_count - 1)
    is_last_chain = schedule.started_chain_count == schedule.max_chain_count or has_mean_converged
    return bool(context.settings.tolerance) and chain.window_count >= schedule.windows_per_chain and is_last_chain


def _apply_block_error_floor(context: FitContext, posterior: Posterior) -> None:
    """Raise the reported error in empty blocks to the error that `window_variance` implies. A few blocks can
    cause most of the error, and the validation blocks may miss them."""
    result = context.run.validation_result
    dataset = context.dataset
    transform = dataset.main.transform
    if not result or len(result.rmse_by_gap) < 2 or len(dataset.tensors) > 1 or transform.column_scaler:
        return
    isolated_rmse, block_rmse = result.rmse_by_gap
    empty_fraction = max(result.split.empty_block_fraction, _MIN_EMPTY_BLOCK_FRACTION)
    block_variance = posterior.chain.window_variance * transform.scale**2 / empty_fraction
    result.rmse_by_gap[-1] = max(block_rmse, math.sqrt(isolated_rmse**2 + block_variance))
