"""The objects and the basic operations that all Boolean searches share."""

from dataclasses import dataclass

import numpy as np

from mpifact.boolean import moves
from mpifact.boolean.coverage import Cover
from mpifact.boolean.matrix_search import MatrixSearch
from mpifact.boolean.settings import BooleanSettings
from mpifact.boolean.state import BooleanState
from mpifact.boolean.sweeps import run_to_convergence
from mpifact.boolean.tucker import Tucker
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.solver import Metrics, Step
from mpifact.storage.randomness import create_rng

BEST_SNAPSHOT = "best/"  # A key of `Cover.snapshots`, and so a prefix of array names in a checkpoint.


@dataclass(frozen=True)
class SearchContext:
    cover: Cover
    state: BooleanState
    settings: BooleanSettings
    tucker: Tucker | None
    matrix_search: MatrixSearch | None
    known_cell_count: int
    move_comm: Communicator  # The processes that evaluate different moves in parallel.

    def create_next_rng(self, label: str) -> np.random.Generator:
        """Return a generator for the next unused random stream. `label` is part of its seed."""
        rng = create_rng(self.settings.seed, label, self.state.rng_stream_count)
        self.state.rng_stream_count += 1
        return rng

    def add_best_candidate(self) -> bool:
        """Add the candidate with the highest gain to the model. Return whether a candidate was added."""
        return moves.add_candidate(self.cover, self.create_next_rng("grow"))

    def grow_model(self) -> None:
        """Add the best candidate and converge, which may remove components."""
        self.add_best_candidate()
        run_to_convergence(self.cover)

    def try_exact_matrix_cover(self, max_rank: int) -> bool:
        """Return whether the model was replaced with an exact cover of a small matrix by at most `max_rank` blocks."""
        if not self.matrix_search:
            return False
        return self.matrix_search.try_exact_cover(max_rank, self.settings.effort, self.create_next_rng("cover"))

    def create_step(
        self, phase: str, progress: tuple[int, int] | None = None, is_minor: bool = False, **extra_metrics: int
    ) -> Step:
        metrics: Metrics = {"components": len(self.cover.components), "error": self.cover.error, **extra_metrics}
        return Step(phase, metrics, is_minor=is_minor, progress=progress)
