"""The final fit by alternating least squares, and the stages that initialize a final fit of values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from mpifact.completion import initialization, solution
from mpifact.completion.context import FitContext
from mpifact.completion.penalty import Penalty
from mpifact.completion.rows import Subset
from mpifact.completion.selection.candidates import restore_best_factors
from mpifact.completion.selection.descent import describe_penalty, restart_components
from mpifact.completion.settings import MIN_ENTRIES_FOR_VALIDATION
from mpifact.completion.stage import INITIAL_SNAPSHOT, FinalFit, SearchStage, Stage
from mpifact.runtime.solver import Solution, Step

FINAL_FIT_STEP = "fitting all entries"


class StartFromBest(SearchStage):
    """Load all the entries, and start the final fit at the search's best candidate."""

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        selection = context.run.selection
        context.run.penalty = selection.best.penalty
        context.load_entries(None)
        record_baseline_errors(context, selection.baseline.penalty)
        restore_best_factors(context)
        return ()


@dataclass(frozen=True)
class StartWithoutSearch(Stage):
    """If there was no search, load all the entries and start the final fit at restored or random factors."""

    is_published: bool = False  # Whether the random factors are on [0, 1), and not on the scale of the values.

    def is_needed(self, context: FitContext) -> bool:
        return context.run.selection is None

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        state = context.state
        settings = context.settings
        penalty = Penalty.create_untuned(settings)
        context.run.penalty = penalty
        context.load_entries(None)
        record_baseline_errors(context, Penalty.from_settings(settings))
        # Many exact repeats of a few cells cannot be held out either, but they need a rank that can fit those cells.
        has_few_entries = settings.rank == "auto" and context.dataset.store.entries < MIN_ENTRIES_FOR_VALIDATION
        rank = 1 if has_few_entries else settings.rank_limit or context.initial_rank
        state.resize_factors([], rank)
        if INITIAL_SNAPSHOT in state.snapshots:
            state.restore_snapshot(state.snapshots[INITIAL_SNAPSHOT])
        elif self.is_published:
            state.residuals.set_biased(penalty.has_biases)
            initialization.initialize_random(state, range(rank), settings.seed)
        else:
            restart_components(context, range(rank), penalty, power_iterations=0)
        return ()


def record_baseline_errors(context: FitContext, penalty: Penalty) -> None:
    """Add the RMSE of the mean alone and of the biases alone to the summary. This overwrites the biases."""
    state = context.state
    transform = context.dataset.main.transform
    context.optimizer.fit_biases(state, replace(penalty, is_nonnegative=False))
    entries = context.test_set or (context.training_sample if transform.column_scaler else None)
    if entries:
        state.compute_estimates(entries, [])
        mean_rmse = entries.compute_rmse(context.comm)
        state.compute_estimates(entries, [Subset((), 0)])
        bias_rmse = entries.compute_rmse(context.comm)
    else:
        mean_rmse = state.compute_residual_rms() * transform.scale
        bias_rmse = state.compute_training_rmse() * transform.scale
    data_name = "test" if context.test_set else "train"
    context.run.summary |= {f"mean_only_{data_name}_rmse": mean_rmse, f"bias_only_{data_name}_rmse": bias_rmse}


class PenalizedFit(FinalFit):
    """Each iteration is an epoch under `context.run.penalty`."""

    def initialize_fit(self, context: FitContext) -> Step:
        return Step(FINAL_FIT_STEP, describe_penalty(context, get_final_penalty(context)))

    def run_iteration(self, context: FitContext, checkpoint_callback: Callable[[], None]) -> Step:
        run = context.run
        loss = context.run_epoch(get_final_penalty(context), run.epoch, context.test_set, checkpoint_callback)
        training_rmse = context.state.compute_training_rmse() * context.dataset.main.transform.scale
        return record_iteration(context, training_rmse, loss)

    def build_solution(self, context: FitContext) -> Solution:
        return solution.build_solution(context, get_final_penalty(context))


def get_final_penalty(context: FitContext) -> Penalty:
    """Return the penalty of the final fit. A checkpoint from a fit with no search may lack it."""
    return context.run.penalty or Penalty.create_untuned(context.settings)


def record_iteration(context: FitContext, training_rmse: float, loss: float | None = None) -> Step:
    """Put `training_rmse` and the RMSE of the test set's current estimates in the summary, and return the step."""
    test_rmse = context.test_set.compute_rmse(context.comm) if context.test_set else None
    context.run.summary |= {"train_rmse": training_rmse, "test_rmse": test_rmse}
    return Step("iteration", {"training_rmse": training_rmse, "test_rmse": test_rmse}, loss)
