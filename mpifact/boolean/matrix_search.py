"""Searches on a matrix that is small enough for a dense array. Process 0 searches and broadcasts the result."""

import math
from functools import cached_property

import numpy as np

from mpifact.boolean import annealing, budget
from mpifact.boolean.bicliques import find_biclique_cover
from mpifact.boolean.coverage import Cover
from mpifact.common import Array
from mpifact.parallel.communicator import Communicator
from mpifact.storage import limits
from mpifact.storage.store import UNKNOWN_VALUE, Store

_MAX_CELLS = 5 * 10**7  # The maximum cell count of the matrix. The dense array takes a byte for each cell.
_MAX_CELL_VISITS = 10**8  # The maximum number of cell visits in all annealing runs, at effort 1.
_MIN_ANNEALING_ROUNDS = 4  # The minimum number of rounds. With a smaller budget, annealing is skipped.


class MatrixSearch:
    def __init__(self, store: Store, cover: Cover, comm: Communicator) -> None:
        self._store = store
        self._cover = cover
        self._comm = comm
        self._short_mode = int(np.argmin(store.shape))

    @staticmethod
    def is_applicable(store: Store) -> bool:
        return store.order == 2 and math.prod(store.shape) <= _MAX_CELLS

    @cached_property
    def _costs(self) -> Array:
        """The change in error from covering each cell: -1 for a one, 0 for an unknown cell and 1 for a zero."""
        costs = np.ones(self._store.shape, np.int8)
        for chunk in self._store.iterate_chunks(0, 0, self._store.entries):
            costs[*chunk.coordinates] = np.where(chunk.values_or_ones == UNKNOWN_VALUE, 0, -1)
        return costs

    def plan_annealing(self, rank: int, effort: float) -> tuple[int, int]:
        """Return the number of annealing runs and the rounds per run, for `rank` and `effort`."""
        shape = self._store.shape
        # A low rank or a short mode has few local optima, and so needs few rounds.
        max_rounds = min(budget.LIMITS.max_annealing_runs * annealing.ROUNDS_PER_RUN, 2 * rank * min(shape))
        total_rounds = int(effort * min(max_rounds, _MAX_CELL_VISITS / annealing.SWEEPS_PER_ROUND / math.prod(shape)))
        run_count = math.ceil(total_rounds / annealing.ROUNDS_PER_RUN) if total_rounds >= _MIN_ANNEALING_ROUNDS else 0
        return run_count, min(total_rounds, annealing.ROUNDS_PER_RUN)

    def anneal_components(self, rank: int, round_count: int, is_restart: bool, rng: np.random.Generator) -> None:
        """Anneal up to `annealing.MAX_COMPONENTS` of `rank` components, on the cells that no fixed component covers.

        With `is_restart`, the annealed components start from random values, unless some components are fixed.
        """
        cover = self._cover
        count = min(rank, annealing.MAX_COMPONENTS)
        cover.reserve_components(rank)
        active = cover.components
        shuffled = rng.permutation(active + cover.inactive_components[: rank - len(active)]).tolist()
        selected = shuffled[:count]
        fixed = [component for component in shuffled[count:] if component in active]

        def run_annealing() -> tuple[Array, Array]:
            left, right = (cover.factors.get_columns(mode, fixed).astype(np.float32) for mode in cover.modes)
            costs = np.where(left.T @ right, 0, self._costs)
            costs = np.ascontiguousarray(costs.T if self._short_mode else costs)
            columns = cover.factors.get_columns(self._short_mode, selected) & np.isin(selected, active)[:, None]
            initial_masks = None if is_restart and not fixed else (1 << np.arange(count)) @ columns
            return annealing.anneal_factors(costs, initial_masks, count, round_count, rng)

        modes = (self._short_mode, 1 - self._short_mode)
        for mode, masks in zip(modes, self._comm.run_on_root(run_annealing), strict=True):
            cover.factors.set_columns(mode, selected, masks >> np.arange(count)[:, None] & 1 == 1)
        cover.set_components(fixed + selected)

    def try_exact_cover(self, max_rank: int, effort: float, rng: np.random.Generator) -> bool:
        """Replace the model with an exact cover of at most `max_rank` blocks. Return whether such a cover was found."""
        factor_columns = self._comm.run_on_root(lambda: find_biclique_cover(self._costs, effort, rng))
        rank = len(factor_columns[0])
        if rank > min(max_rank, limits.MAX_RANK):
            return False
        self._cover.reserve_components(rank)
        for mode, columns in enumerate(factor_columns):
            self._cover.factors.set_columns(mode, range(rank), columns)
        self._cover.set_components(range(rank))
        return True
