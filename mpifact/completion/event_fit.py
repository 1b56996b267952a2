"""The final fit of events, or of any tensor whose absent cells count, and the stages that initialize it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from mpifact.common import log
from mpifact.completion import solution
from mpifact.completion.context import FitContext
from mpifact.completion.penalized_fit import FINAL_FIT_STEP, PenalizedFit, get_final_penalty
from mpifact.completion.selection import event_trials
from mpifact.completion.selection.candidates import restore_best_factors
from mpifact.completion.selection.ranking_validation import select_item_mode, select_user_mode
from mpifact.completion.stage import SearchStage, Stage
from mpifact.runtime.solver import Solution, Step
from mpifact.storage.hdf5 import DistributedArray

_UNVALIDATED_LAMBDA_DIVISOR = 10  # The initial lambda of a search would shrink a tiny tensor's components to 0.


@dataclass(frozen=True)
class StartEventsFromBest(SearchStage):
    """Load all the entries, and start the final fit at the search's best candidate."""

    runner: event_trials.EventTrialRunner

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        selection = context.run.selection
        context.run.summary |= {
            "held_out_ndcg": selection.ndcg,
            "popularity_ndcg": self.runner.get_validation_set(context).score_popularity(),
            "popularity_weight": selection.popularity_weight,
        }
        context.run.penalty = event_trials.create_penalty(context, selection.best)
        context.load_entries(None)
        restore_best_factors(context)
        return ()


class StartEventsWithoutSearch(Stage):
    """If there was no search, load all the entries and initialize the factors, with defaults for unset settings."""

    def is_needed(self, context: FitContext) -> bool:
        return context.run.selection is None

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        settings = context.settings
        candidate = event_trials.create_initial_candidate(context)
        if event_trials.has_unset_hyperparameters(settings):
            entry_count = context.dataset.store.entries
            log.warning(f"using default hyperparameters: too few entries for validation, got {entry_count}")
        if settings.lambda_ is None:
            candidate = replace(candidate, lambda_=candidate.lambda_ / _UNVALIDATED_LAMBDA_DIVISOR)
        if settings.rank == "auto":
            candidate = replace(candidate, rank=min(candidate.rank, context.policy.unvalidated_event_rank))
        elif settings.rank_limit:  # Without validation, only a rank that no data could use is known to be excess.
            candidate = replace(candidate, rank=min(event_trials.get_max_rank(context), context.dataset.store.entries))
        penalty = event_trials.create_penalty(context, candidate)
        context.run.penalty = penalty
        context.load_entries(None)
        event_trials.initialize_event_model(context, candidate.rank, penalty)
        return ()


class EventFit(PenalizedFit):
    """A user with few events in a context is ranked better by the mean user's scores in that context. So a selected
    multiple of the mean user's row, the popularity weight, is added to every user's row at the end."""

    def initialize_fit(self, context: FitContext) -> Step:
        return Step(FINAL_FIT_STEP, event_trials.describe_event_penalty(context, get_final_penalty(context)))

    def run_iteration(self, context: FitContext, checkpoint_callback: Callable[[], None]) -> Step:
        """After a search or a warm start, a fixed number of epochs fits the held-out or new entries."""
        settings = context.settings
        step = super().run_iteration(context, checkpoint_callback)
        reuses_hyperparameters = settings.init == "model" and settings.lambda_ is None
        if "held_out_ndcg" not in context.run.summary and not reuses_hyperparameters:
            return step
        is_complete = context.run.epoch.index >= context.policy.final_event_epochs
        context.run.has_converged = bool(settings.tolerance) and is_complete
        return replace(step, loss=None)

    def build_solution(self, context: FitContext) -> Solution:
        state = context.state
        store = context.dataset.store
        item_mode = select_item_mode(store)
        user_mode = select_user_mode(store, item_mode)
        shift = context.run.summary.get("popularity_weight", 0) * event_trials.compute_mean_row(context, user_mode)
        state.factors.local_columns[user_mode][: state.rank] += shift[:, None]
        penalty = get_final_penalty(context)
        result = solution.build_solution(context, penalty)
        padded_shift = np.pad(shift, (0, state.rank - len(shift)))
        result.arrays[f"shifts/{user_mode + 1}"] = DistributedArray.from_replicated(padded_shift, context.comm)
        result.summary.update(
            absent_weight=penalty.absent_weight,
            implicit=bool(context.settings.implicit),
            ranked_mode=store.names[item_mode],
        )
        return result
