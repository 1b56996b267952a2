"""Boolean Tucker factorization, represented as a CP model with one component for each cell of the core.

The core cells that are 1 are the active components. Core cells with the same index in a mode share that mode's column.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mpifact.boolean.candidates import compute_candidate_count, propose_candidates
from mpifact.boolean.coverage import Cover
from mpifact.boolean.factors import from_bitset, pack_columns, to_bitset
from mpifact.boolean.moves import DENSE_WEIGHT_SCALE
from mpifact.common import Array

_MAX_CANDIDATE_PATTERNS = 200  # The maximum number of row patterns that `_find_basis` considers.


class Tucker:
    def __init__(self, cover: Cover, core_shape: Sequence[int]) -> None:
        self._cover = cover
        self.core_shape = tuple(core_shape)
        self._cells = list(range(math.prod(core_shape)))
        cell_grid = np.arange(len(self._cells)).reshape(core_shape)
        # The bitset of the cells in each slice of the core, indexed by mode and then by slice index.
        self._slices = [[to_bitset(cells.flat) for cells in np.moveaxis(cell_grid, mode, 0)] for mode in cover.modes]
        self._cell_indices = np.unravel_index(self._cells, core_shape)

    @property
    def initial_cp_rank(self) -> int:
        """The rank of the CP model that `initialize_from_cp` starts from."""
        return min(len(self._cells) // max(self.core_shape), 4 * max(self.core_shape))

    def get_columns(self, mode: int) -> Array:
        """Return the Tucker factor of `mode`, as a Boolean array of shape (core length, rows)."""
        return self._cover.factors.get_columns(mode, [cells.bit_length() - 1 for cells in self._slices[mode]])

    def initialize_from_cp(self) -> None:
        """Reduce each factor of the current CP model to the core's number of columns, and fit the core to them."""
        cover = self._cover
        components = cover.components
        cp_columns = [cover.factors.get_columns(mode, components) for mode in cover.modes]
        cover.set_components([])
        cover.reserve_components(len(self._cells) + compute_candidate_count(cover.factors.shape))
        sizes = np.array([columns.sum(axis=1) for columns in cp_columns], float)
        for mode, columns in enumerate(cp_columns):
            cells_per_row = np.delete(sizes, mode, axis=0).prod(axis=0)
            for index, column in enumerate(_find_basis(columns.T, cells_per_row, self.core_shape[mode])):
                self._set_column(mode, index, column)
        self.run_to_convergence()

    def run_sweep(self) -> bool:
        """Update the core, and then the factor columns that would change. Return whether anything changed."""
        cover = self._cover
        is_changed = self._update_core()
        for mode in cover.modes:
            active_set = cover.active_set
            regions = {
                index: cells & active_set for index, cells in enumerate(self._slices[mode]) if cells & active_set
            }
            updates = cover.evaluate_regions(mode, list(regions.values()))
            for index, region in itertools.compress(regions.items(), updates.changed_row_counts):
                if cover.update_column(mode, region):
                    self._set_column(mode, index, cover.factors.get_columns(mode, [region.bit_length() - 1])[0])
                    is_changed = True
        return is_changed

    def run_to_convergence(self) -> None:
        while self.run_sweep():
            pass

    def apply_move(self, rng: np.random.Generator) -> None:
        """Clear a few factor columns, reinitialize the unused columns from new candidates, and converge."""
        cleared_columns = self._sample_columns(rng)
        for mode, index in cleared_columns:
            self._clear_column(mode, index)
        with self._cover.scale_one_weight(DENSE_WEIGHT_SCALE if rng.random() < 0.5 else 1):
            self._update_core()
            for _ in cleared_columns:
                self._reinitialize_unused_columns(rng)
        self.run_to_convergence()

    def _sample_columns(self, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Return the (mode, index) of a few random factor columns, either of one mode or of one core cell."""
        order = len(self.core_shape)
        if rng.random() < 0.7:
            mode = int(rng.integers(order))
            return [(mode, index) for index in rng.permutation(self.core_shape[mode])[: int(rng.integers(1, 4))]]
        cell = np.unravel_index(rng.choice(self._cover.components or self._cells), self.core_shape)
        return [(mode, int(cell[mode])) for mode in rng.permutation(order)[: int(rng.integers(2, order + 1))]]

    def _reinitialize_unused_columns(self, rng: np.random.Generator) -> None:
        """Copy the columns of one new candidate block into an unused column of each mode that has one, and sweep."""
        cover = self._cover
        unused_indices = [
            [index for index, cells in enumerate(slices) if not cells & cover.active_set] for slices in self._slices
        ]
        if not any(unused_indices):
            return
        slots = range(len(self._cells), len(self._cells) + compute_candidate_count(cover.factors.shape))
        candidates = list(propose_candidates(cover, slots, rng))
        if not candidates:
            return
        candidate = candidates[min(int(rng.geometric(0.3)), len(candidates)) - 1]
        for mode, indices in enumerate(unused_indices):
            if not indices:
                continue
            column = cover.factors.get_columns(mode, [candidate])[0]
            existing_columns = self.get_columns(mode)
            # A block's column is often a union, so also try it without the existing columns that it contains.
            is_contained = (existing_columns & column).sum(axis=1) > 0.8 * existing_columns.sum(axis=1)
            remainder = column & ~existing_columns[is_contained].any(axis=0)
            index = int(rng.choice(indices))
            self._set_column(mode, index, remainder if remainder.any() and rng.random() < 0.7 else column)
        self.run_sweep()

    def _update_core(self) -> bool:
        """Greedily flip the core cell with the highest gain, while a gain is positive. Return whether any flipped.

        A cell whose gain is zero is set to 0.
        """
        cover = self._cover
        is_changed = False
        has_rows = [self.get_columns(mode).any(axis=1)[indices] for mode, indices in enumerate(self._cell_indices)]
        is_active = np.zeros(len(self._cells), bool)
        is_active[cover.components] = True
        cells = np.flatnonzero(np.logical_and.reduce(has_rows) | is_active)
        while len(cells):
            counts = cover.count_exclusive_cells(cells.tolist())
            gains = np.where(is_active[cells], -cover.compute_gain(counts), cover.compute_gain(counts))
            should_flip = (gains > 0) | (is_active[cells] & (gains == 0))
            if should_flip.any():
                best_index = int(np.where(should_flip, gains, -1).argmax())
                cell = int(cells[best_index])
                if is_active[cell]:
                    cover.remove_component(cell, counts[best_index])
                else:
                    cover.add_component(cell, counts[best_index])
                should_flip[best_index] = False
                is_changed = True
            cells = cells[should_flip]
        return is_changed

    def _clear_column(self, mode: int, index: int) -> None:
        for cell in from_bitset(self._slices[mode][index] & self._cover.active_set):
            self._cover.remove_component(cell)
        self._set_column(mode, index, np.zeros(self._cover.factors.shape[mode], bool))

    def _set_column(self, mode: int, index: int, column: Array) -> None:
        factors = self._cover.factors
        cells = self._slices[mode][index]
        factors.set_region_columns(mode, factors.to_masks([cells]), pack_columns(column[None]), cells)


def _find_basis(factor: Array, weights: Array, column_count: int) -> Array:
    """Return `column_count` columns whose unions approximate the columns of `factor`, weighted by `weights`.

    Each column is the set of rows that contain one of the most frequent row patterns. The patterns are selected
    greedily by the weight that they cover, and each pattern is then reselected twice given the other patterns.
    """
    patterns, pattern_by_row, frequencies = np.unique(factor, axis=0, return_inverse=True, return_counts=True)
    candidates = patterns[np.argsort(-frequencies * (patterns @ weights), kind="stable")[:_MAX_CANDIDATE_PATTERNS]]
    is_contained = (candidates.astype(float) @ ~patterns.T == 0) & candidates.any(axis=1, keepdims=True)
    selected: dict[int, int] = {}
    for index in [*range(column_count)] * 3:
        others = [candidate for other_index, candidate in selected.items() if other_index != index]
        is_unexplained = patterns & (is_contained[others].T.astype(float) @ candidates[others] == 0)
        gains = (is_contained @ (is_unexplained * np.outer(frequencies, weights)) * candidates).sum(axis=1)
        selected[index] = int(gains.argmax())
    return is_contained[list(selected.values())][:, pattern_by_row.ravel()]
