"""Run a solver to completion, logging its progress and recording its history."""

import logging
import math
import time
from collections.abc import Callable

from mpifact.common import log
from mpifact.errors import JobError
from mpifact.runtime.settings import FitSettings
from mpifact.runtime.solver import Metrics, Solver, Step

# The maximum number of iterations without a new minimum loss, after which the loss varies only by rounding error.
_MAX_STALLED_ITERATIONS = 20
_PROGRESS_INTERVAL = 60  # The interval in seconds between progress messages without --verbose.


class _StepLogger:
    """Logs each step: at info level if `verbose`, and at debug level otherwise.

    Without `verbose`, the latest message is repeated at info level when its phase ends, and every _PROGRESS_INTERVAL.
    """

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._phase: str | None = None
        self._pending_message: str | None = None
        self._flush_time = time.monotonic()

    def log_step(self, step: Step, message: str, progress: tuple[int, int] | None) -> None:
        if step.phase != self._phase or time.monotonic() > self._flush_time + _PROGRESS_INTERVAL:
            self.flush_pending()
        level = logging.INFO if self._verbose and not step.is_minor else logging.DEBUG
        log.log(level, message, extra={"phase": step.phase, "progress": progress})
        self._phase = step.phase
        if not self._verbose:
            self._pending_message = message

    def flush_pending(self) -> None:
        """Repeat the latest message at info level, if it was logged only at debug level."""
        self._flush_time = time.monotonic()
        if self._pending_message is not None:
            log.info(self._pending_message, extra={"is_repeat": True})
            self._pending_message = None


def run_solver(solver: Solver, settings: FitSettings, verbose: bool, checkpoint_callback: Callable[[], None]) -> None:
    """Run `solver` from its current state until it converges or reaches `settings.iterations`.

    `checkpoint_callback` is called after each step, and `solver.state` is consistent at every call.
    """
    logger = _StepLogger(verbose)
    state = solver.state
    for step in solver.run_preparation():
        if not step.is_minor:
            state.preparation.append({"phase": step.phase, **step.metrics})
        logger.log_step(step, f"{step.phase}: {format_metrics(step.metrics)}", step.progress)
        checkpoint_callback()
    elapsed_seconds = state.history[-1]["elapsed_time"] / 1000 if state.history else 0.0
    while len(state.history) < settings.iterations and not has_converged(solver, settings):
        iteration = len(state.history) + 1
        start_time = time.perf_counter()
        step = solver.run_iteration(checkpoint_callback)
        elapsed_seconds += time.perf_counter() - start_time
        if not all(math.isfinite(value) for value in step.metrics.values() if isinstance(value, float)):
            raise JobError(f"the fit overflowed in iteration {iteration}; a higher --lambda may keep it finite")
        if step.loss is not None:
            state.losses.append(step.loss)
        state.history.append({"iteration": iteration, "elapsed_time": 1000 * elapsed_seconds, **step.metrics})
        message = f"iteration {iteration}: {format_metrics(step.metrics)} ({elapsed_seconds:.2f} s)"
        logger.log_step(step, message, (iteration, settings.iterations))
        checkpoint_callback()
    logger.flush_pending()


def has_converged(solver: Solver, settings: FitSettings) -> bool:
    """Return whether the recent losses are within the relative `settings.tolerance`, or the last
    `_MAX_STALLED_ITERATIONS` iterations produced no new minimum loss.

    With no tolerance, or too few losses, the result is `solver.state.has_converged`.
    """
    losses = solver.state.losses
    if not settings.tolerance or len(losses) <= solver.convergence_window:
        return solver.state.has_converged
    recent_losses = losses[-solver.convergence_window - 1 :]
    is_within_tolerance = max(recent_losses) - min(recent_losses) <= settings.tolerance * min(recent_losses)
    return is_within_tolerance or min(losses) in losses[:-_MAX_STALLED_ITERATIONS]


def format_metric_name(name: str) -> str:
    """Return the display form of the summary key `name`."""
    return (
        name.replace("_", " ")
        .replace("held out", "held-out")
        .replace("rmse", "RMSE")
        .replace("mae", "MAE")
        .replace("ndcg", "NDCG")
        .replace("mrr", "MRR")
    )


def format_metrics(metrics: Metrics) -> str:
    """Return `metrics` as one line of text, omitting those that are None.

    >>> format_metrics({"error": 1200, "test_rmse": 0.12345678, "training_rmse": None})
    'error 1,200, test RMSE 0.123457'
    """
    format_specs = {int: ",", float: ".6g"}
    return ", ".join(
        f"{format_metric_name(name)} {value:{format_specs.get(type(value), '')}}"
        for name, value in metrics.items()
        if value is not None
    )
