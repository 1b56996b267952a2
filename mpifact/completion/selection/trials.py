"""The interface between the searches and a kind of fit. A trial fits one or a few candidates and scores them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mpifact.completion.context import FitContext
from mpifact.completion.stage import SearchStage
from mpifact.runtime.solver import Step


class TrialRunner[T](ABC):
    """Each `start_` method prepares the factors and returns the state of a trial, which is of type T and serializable.
    `run_trial` then runs it, and keeps the best candidate in `context.run.selection` and in the best snapshot."""

    @abstractmethod
    def start_initial_trial(self, context: FitContext) -> T: ...

    @abstractmethod
    def start_higher_rank_trial(self, context: FitContext, rank: int) -> T:
        """Return a trial at `rank`, which is above the best candidate's."""

    @abstractmethod
    def start_scaled_trial(self, context: FitContext, parameter: str, factor: float) -> T:
        """Return a trial of the best candidate with one `parameter` multiplied by `factor`."""

    def start_pruned_trial(self, context: FitContext) -> T | None:
        """Return a trial of the best candidate without its redundant components, or None if it has none."""
        return None

    @abstractmethod
    def run_trial(self, context: FitContext, trial: T) -> Iterator[Step]:
        """Run `trial` to completion, and update it in place before each step is yielded."""

    @abstractmethod
    def get_best_rank(self, context: FitContext) -> int: ...

    @abstractmethod
    def get_best_error(self, context: FitContext) -> float:
        """Return the best candidate's validation error, or another measure for which lower is better."""

    def get_min_errors(self, context: FitContext) -> list[float]:
        """Return the lowest value so far of each measure by which ranks are compared."""
        return [self.get_best_error(context)]

    def get_tolerance(self, context: FitContext) -> float:
        """Return the relative decrease in `get_best_error` that counts as an improvement in a line search."""
        return 0.0

    @abstractmethod
    def get_rank_limits(self, context: FitContext, rank: int) -> RankLimits:
        """Return the limits of a rank search whose highest rank so far is `rank`."""


@dataclass(frozen=True)
class RankLimits:
    max_identifiable_rank: int  # The rank above which the error could not decrease.
    max_budgeted_rank: int
    max_stall_count: float  # The maximum number of doublings without an improvement.
    gain_ratio: float = 1.0  # A ratio of errors that counts as an improvement.


@dataclass(frozen=True)
class InitialTrial(SearchStage):
    """Fit the first candidate."""

    runner: TrialRunner[Any]

    def create_state(self, context: FitContext) -> Any:
        return self.runner.start_initial_trial(context)

    def run_steps(self, context: FitContext, stage_state: Any) -> Iterable[Step]:
        return self.runner.run_trial(context, stage_state)
