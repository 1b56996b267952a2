"""Tune hyperparameters one at a time: multiply each by a factor for as long as that improves the best candidate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mpifact.completion.context import FitContext
from mpifact.completion.selection.trials import TrialRunner
from mpifact.completion.stage import SearchStage
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Step


@dataclass(frozen=True)
class SearchDirection:
    parameter: str
    factor: float

    @classmethod
    def create_pair(cls, parameter: str, factor: float) -> list[SearchDirection]:
        """Return the directions with `factor` and then with its inverse."""
        return [cls(parameter, factor), cls(parameter, 1 / factor)]


@serializable("completion.line_search")
@dataclass
class LineSearchState:
    direction_index: int = 0
    step_count: int = 0  # The number of steps in the current direction.
    previous_error: float = math.inf  # The best error before the latest step.
    trial: Any = None


@dataclass(frozen=True)
class LineSearch(SearchStage):
    label: str  # Distinguishes the line searches of one pipeline.
    runner: TrialRunner[Any]
    directions: Sequence[SearchDirection]

    @property
    def name(self) -> str:
        return f"LineSearch: {self.label}"

    def create_state(self, context: FitContext) -> LineSearchState:
        return LineSearchState()

    def run_steps(self, context: FitContext, stage_state: LineSearchState) -> Iterator[Step]:
        search = stage_state
        while search.direction_index < len(self.directions):
            if search.trial:
                yield from self.runner.run_trial(context, search.trial)
            error = self.runner.get_best_error(context)
            has_improved = error < search.previous_error * (1 - self.runner.get_tolerance(context))
            if has_improved and search.step_count < context.policy.max_line_search_steps:
                direction = self.directions[search.direction_index]
                search.step_count += 1
                search.previous_error = error
                search.trial = self.runner.start_scaled_trial(context, direction.parameter, direction.factor)
            else:
                search.direction_index += 1
                search.step_count = 0
                search.previous_error = math.inf
                search.trial = None
