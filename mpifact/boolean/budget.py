"""Limits on the length of the Boolean search, at `effort=1`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchLimits:
    base_moves: int = 30  # The base limit on stalled moves. It grows with the rank and the uncovered fraction.
    max_extra_moves: int = 200  # The maximum increase in the limit on stalled moves for a tensor with few ones.
    max_annealing_runs: int = 8


LIMITS = SearchLimits()  # Tests replace it, so read it as `budget.LIMITS` at each use.
