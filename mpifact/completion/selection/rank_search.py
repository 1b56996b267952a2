"""Select the rank: double it while that lowers the validation error, and stop once components can be pruned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mpifact.common import log
from mpifact.completion.context import FitContext
from mpifact.completion.selection.trials import TrialRunner
from mpifact.completion.stage import SearchStage
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Step


@serializable("completion.rank_search")
@dataclass
class RankSearchState:
    rank: int  # The highest rank that has been tried, or is being tried.
    previous_errors: list[float]  # `get_min_errors` before the trial at `rank`.
    trial: Any = None
    is_pruning: bool = False  # Whether `trial` is the pruned version of the trial at `rank`.
    stall_count: int = 0  # The number of rank doublings that did not improve any error.


@dataclass(frozen=True)
class RankSearch(SearchStage):
    runner: TrialRunner[Any]

    def is_needed(self, context: FitContext) -> bool:
        return super().is_needed(context) and context.settings.has_rank_search

    def create_state(self, context: FitContext) -> RankSearchState:
        """Return the initial state. The current factors are the result of the latest trial, at the initial rank."""
        return RankSearchState(context.state.rank, [math.inf] * len(self.runner.get_min_errors(context)))

    def run_steps(self, context: FitContext, stage_state: RankSearchState) -> Iterator[Step]:
        search = stage_state
        while True:
            if search.trial:
                yield from self.runner.run_trial(context, search.trial)
            if not search.is_pruning:
                search.stall_count += not self._has_improved(context, search)
                if self._start_pruning(context, search):
                    continue
            next_rank = self._select_next_rank(context, search)
            if next_rank is None:
                return
            search.rank = next_rank
            search.is_pruning = False
            search.previous_errors = self.runner.get_min_errors(context)
            search.trial = self.runner.start_higher_rank_trial(context, next_rank)

    def _has_improved(self, context: FitContext, search: RankSearchState) -> bool:
        gain_ratio = self.runner.get_rank_limits(context, search.rank).gain_ratio
        error_pairs = zip(self.runner.get_min_errors(context), search.previous_errors, strict=True)
        return any(error < gain_ratio * previous_error for error, previous_error in error_pairs)

    def _start_pruning(self, context: FitContext, search: RankSearchState) -> bool:
        """Start a pruned trial if the highest rank is the best and has redundant components. Returns whether it did."""
        if self.runner.get_best_rank(context) == search.rank:
            search.trial = self.runner.start_pruned_trial(context)
            search.is_pruning = search.trial is not None
        return search.is_pruning

    def _select_next_rank(self, context: FitContext, search: RankSearchState) -> int | None:
        """Return the rank to try next, or None if the search is complete."""
        limits = self.runner.get_rank_limits(context, search.rank)
        was_pruned = search.is_pruning and self.runner.get_best_rank(context) < search.rank
        if was_pruned or search.stall_count > limits.max_stall_count or search.rank >= limits.max_identifiable_rank:
            return None
        if search.rank < limits.max_budgeted_rank:
            return min(2 * search.rank, limits.max_budgeted_rank, limits.max_identifiable_rank)
        if not search.stall_count and not context.settings.rank_limit:
            context.run.summary["rank_capped"] = True
            log.warning(
                f"validation error was still decreasing at rank {search.rank}, the search limit; pass a higher --rank"
            )
        return None
