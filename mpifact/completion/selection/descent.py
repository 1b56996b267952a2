"""A descent: accelerated ALS to a low-error local minimum, guided by the validation error.

It starts from eigenvectors of the residuals, lowers lambda as the validation error decreases, and restarts the
components that do not reduce that error.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpifact.completion import components, initialization
from mpifact.completion.context import FitContext
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalty import Penalty
from mpifact.completion.rows import Subset
from mpifact.completion.selection.candidates import create_search_step, get_selection
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Metrics, Step

_LOWEST_ERROR_SNAPSHOT = "lowest"


@serializable("completion.als_run")
@dataclass
class AlsRun:
    """Epochs from one initial point, until the loss or the validation error stops decreasing."""

    penalty: Penalty  # The penalty of the next epoch, or of the last epoch if `is_complete`.
    progress: EpochProgress = field(default_factory=EpochProgress)
    errors: list[float] = field(default_factory=list)  # The validation error after each epoch.
    is_complete: bool = False


@serializable("completion.descent")
@dataclass
class Descent:
    als_run: AlsRun  # The current ALS run.
    is_refinement: bool = False  # Whether the descent is a single ALS run at a fixed lambda, with no restart.
    # The result so far. Its factors are the current factors once `is_complete`.
    penalty: Penalty | None = None
    error: float = math.inf
    failed_restart_count: int = 0
    is_complete: bool = False


def run_descent(context: FitContext, descent: Descent) -> Iterator[Step]:
    """Run `descent` to completion, and yield a step for each epoch."""
    while not descent.is_complete:
        yield from _run_until_converged(context, descent.als_run, adapts_lambda=not descent.is_refinement)
        if descent.is_refinement:
            descent.penalty = descent.als_run.penalty
            descent.error = descent.als_run.errors[-1]
            descent.is_complete = True
        else:
            _restart_or_complete(context, descent)


def _run_until_converged(context: FitContext, als_run: AlsRun, adapts_lambda: bool) -> Iterator[Step]:
    selection = get_selection(context)
    progress = als_run.progress
    errors = als_run.errors
    while not als_run.is_complete:
        criteria = context.stopping_criteria
        penalty = als_run.penalty
        selection.epoch_count += 1
        progress.index = selection.epoch_count
        loss = context.run_epoch(penalty, progress, context.validation_set)
        errors.append(context.validation_set.compute_score(context.comm))

        recent_error = min(errors[-criteria.max_stalled_epochs :])
        older_error = min(errors[: -criteria.max_stalled_epochs], default=math.inf)
        has_error_stalled = recent_error >= older_error * (1 - criteria.tolerance)
        has_loss_converged = 0 <= progress.initial_loss - loss <= criteria.tolerance * loss
        max_epochs = min(criteria.max_epochs, context.settings.iterations)
        als_run.is_complete = has_error_stalled or has_loss_converged or len(errors) >= max_epochs
        if adapts_lambda and not als_run.is_complete:
            als_run.penalty = adapt_lambda(context, penalty, errors[-1])
        yield create_search_step(context, describe_penalty(context, penalty), als_run.is_complete)


def _restart_or_complete(context: FitContext, descent: Descent) -> None:
    """Keep the better of the last ALS run and the earlier runs. Then either restart its least important components,
    more of them after each failure, or complete `descent`."""
    state = context.state
    policy = context.policy
    error = descent.als_run.errors[-1]
    has_improved = error < (1 - policy.restart_tolerance_factor * context.stopping_criteria.tolerance) * descent.error
    descent.failed_restart_count = 0 if has_improved else descent.failed_restart_count + 1
    if error > descent.error:
        state.restore_snapshot(state.snapshots[_LOWEST_ERROR_SNAPSHOT])
    else:
        descent.penalty = descent.als_run.penalty
        descent.error = error
        state.snapshots[_LOWEST_ERROR_SNAPSHOT] = state.create_snapshot()
    assert descent.penalty

    # Rounding keeps the order of near ties independent of the process count.
    importances = [round(value, 9) for value in components.compute_importances(state, context.validation_set).tolist()]
    unused_count = sum(importance < components.MIN_IMPORTANCE for importance in importances)
    max_failed_restarts = _get_max_failed_restarts(context, min(importances), unused_count)
    if descent.failed_restart_count >= max_failed_restarts or descent.error < context.error_floor:
        descent.is_complete = True
        del state.snapshots[_LOWEST_ERROR_SNAPSHOT]
        return
    restart_count = max(unused_count, 1 + 2 * descent.failed_restart_count)
    least_important_components = sorted(range(state.rank), key=importances.__getitem__)[:restart_count]
    power_iterations = policy.power_iterations * (policy.weak_signal_iteration_factor if unused_count else 1)
    restart_components(context, least_important_components, descent.penalty, power_iterations)
    descent.als_run = AlsRun(descent.penalty)


def _get_max_failed_restarts(context: FitContext, min_importance: float, unused_count: int) -> int:
    policy = context.policy
    if not context.is_large_dataset:
        return max(
            context.stopping_criteria.max_failed_restarts, policy.min_restarts_with_unused if unused_count else 0
        )
    has_excess_rank = unused_count > policy.max_degenerate_components
    return int(min_importance < policy.max_replaceable_importance and not has_excess_rank)


def adapt_lambda(context: FitContext, penalty: Penalty, error: float) -> Penalty:
    """Return `penalty` with a lambda in proportion to the square of `error`, unless the settings give lambda or its
    current value, other than 0, is lower."""
    if context.settings.lambda_ is not None:
        return penalty
    policy = context.policy
    store = context.dataset.store
    scale = context.dataset.latent_scale
    lambda_ = max(policy.lambda_per_squared_error * (error / scale) ** 2, policy.min_lambda)
    lambda_ *= penalty.compute_lambda_scale(scale, store.order)
    if penalty.count_exponent:
        lambda_ /= store.entries / math.prod(store.shape) ** (1 / store.order)
    return replace(penalty, lambda_=min(penalty.lambda_ or math.inf, lambda_))


def initialize_model(context: FitContext, rank: int, penalty: Penalty) -> None:
    """Replace the factors by fitted biases, if `penalty` has them, and `rank` new components."""
    context.state.resize_factors([], rank)
    if penalty.has_biases:
        context.optimizer.fit_biases(context.state, penalty)
    restart_components(context, range(rank), penalty)


def restart_components(
    context: FitContext, component_indices: Sequence[int], penalty: Penalty, power_iterations: int | None = None
) -> None:
    """Initialize the selected components, at the scale of the other components' residual RMS.

    They are eigenvectors of the residuals after `power_iterations`, which defaults to the policy's. They are random if
    that is 0 or if `init` is not "spectral".
    """
    state = context.state
    indices = list(component_indices)
    seed = context.settings.seed + context.run.rng_stream_count
    context.run.rng_stream_count += 1
    if power_iterations is None:
        power_iterations = context.policy.power_iterations
    state.residuals.set_biased(penalty.has_biases)
    state.residuals.exclude_all()
    for columns in state.factors.local_columns:
        columns[indices] = 0
    state.residuals.exclude_subset(Subset(()))
    residual_rms = state.compute_residual_rms() or 1.0
    if power_iterations and context.settings.init == "spectral":
        initialization.initialize_spectral(state, indices, seed, residual_rms, power_iterations)
        if penalty.is_nonnegative:
            for columns in state.factors.local_columns:
                columns[indices] = np.abs(columns[indices])
    else:
        initialization.initialize_random(state, indices, seed, residual_rms ** (1 / context.dataset.store.order))
    # The first mode of the new components is still 0, so the residuals remain valid.
    state.factors.set_columns(state.factors.local_columns)


def describe_penalty(context: FitContext, penalty: Penalty) -> Metrics:
    """Return `penalty` for a progress message, in the data's units."""
    return {
        "model": "bias" if penalty.has_biases else "parafac",
        "weighted_lambda" if penalty.count_exponent else "lambda": context.compute_data_lambda(penalty),
        "lambda_bias": penalty.lambda_bias,
        "pooling": penalty.pooling or None,
    }
