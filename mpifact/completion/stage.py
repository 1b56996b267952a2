"""The interfaces of the parts that a `Pipeline` runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from mpifact.completion.context import FitContext
from mpifact.runtime.solver import Solution, Step

SEARCH_PHASE = "choosing"  # The phase name in progress messages and in `model.preparation`.
# The names of two snapshots that stages share.
BEST_SNAPSHOT = "best"  # The best candidate so far.
INITIAL_SNAPSHOT = "initial"  # Factors that were restored with no stage to resume.


class Stage(ABC):
    """One part of the work before the final fit.

    A checkpoint may be saved at each step that `run_steps` yields. To resume, the pipeline calls `run_steps` again with
    the saved state. So that state must record all that is complete before each yield.
    """

    @property
    def name(self) -> str:
        """The identifier of the stage in a checkpoint."""
        return type(self).__name__

    def is_needed(self, context: FitContext) -> bool:
        return True

    def create_state(self, context: FitContext) -> Any:
        """Return the initial state: a `serializable` dataclass, or None if the stage yields no step before its end.

        It is called once, before `run_steps`. It may also modify `context`, for example to initialize the factors.
        """
        return None

    @abstractmethod
    def run_steps(self, context: FitContext, stage_state: Any) -> Iterable[Step]:
        """Do the remaining work, and update `stage_state` in place."""


class SearchStage(Stage):
    """A stage that is skipped if there were too few entries for validation."""

    def is_needed(self, context: FitContext) -> bool:
        return context.run.selection is not None


class FinalFit(ABC):
    """The iterations on all the entries, under the hyperparameters in `context.run`."""

    @abstractmethod
    def initialize_fit(self, context: FitContext) -> Step:
        """Prepare the first iteration, and return a step that reports the hyperparameters."""

    @abstractmethod
    def run_iteration(self, context: FitContext, checkpoint_callback: Callable[[], None]) -> Step:
        """Run the rest of one iteration. It may call `checkpoint_callback` wherever it could be resumed."""

    @abstractmethod
    def build_solution(self, context: FitContext) -> Solution:
        """Return the fitted model. This consumes `context.state`."""
