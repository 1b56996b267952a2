"""A cover of undirected pairs.

The store has each pair in both orders. Each component is an even column, and the next column is its transpose, which
is activated and deactivated with it. So the kernels need no change, and every count is twice the count of pairs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifact.boolean.coverage import ColumnUpdates, Cover
from mpifact.common import Array
from mpifact.storage.unknown_cells import swap_modes


class UndirectedCover(Cover):
    multiplicity = 2

    def __init__(self, undirected_modes: Sequence[int], *cover_arguments: Any) -> None:
        super().__init__(*cover_arguments)
        self._undirected_modes = undirected_modes

    @property
    def components(self) -> list[int]:
        return [column for column in super().components if column % 2 == 0]

    @property
    def inactive_components(self) -> list[int]:
        capacity = self.factors.capacity
        return [column for column in super().inactive_components if column % 2 == 0 and column + 1 < capacity]

    def _update_transpose(self, component: int) -> None:
        for mode, columns in enumerate(swap_modes(self.factors.columns, self._undirected_modes)):
            self.factors.set_packed_columns(mode, [component + 1], columns[[component]])

    def _evaluate_as_inactive(
        self, component: int, mode: int, apply: bool = False, only_members: bool = False
    ) -> ColumnUpdates:
        """Return `Cover.evaluate_regions` for `component`, with the component and its transpose deactivated."""
        active_set = self.active_set
        self.active_set &= ~(3 << component)
        updates = super().evaluate_regions(mode, [1 << component], apply, only_members)
        self.active_set = active_set
        return updates

    def evaluate_regions(
        self, mode: int, regions: Sequence[int], apply: bool = False, only_members: bool = False
    ) -> ColumnUpdates:
        """Evaluate each active component without its transpose, which would make every row of a clique redundant."""
        if not any(region & self.active_set for region in regions):
            return super().evaluate_regions(mode, regions, apply, only_members)
        updates = [self._evaluate_as_inactive(region.bit_length() - 1, mode, apply, only_members) for region in regions]
        return ColumnUpdates(
            np.concatenate([update.current_counts for update in updates]),
            np.concatenate([update.updated_counts for update in updates]),
            np.concatenate([update.changed_row_counts for update in updates]),
        )

    def update_column(self, mode: int, region: int) -> bool:
        """Keep the new column only if it lowers the cost or the old column was too small. Return whether it was kept.

        The check is needed because `evaluate_regions` counts a pair twice where a block overlaps its transpose.
        """
        component = region.bit_length() - 1
        old_column = self.factors.columns[mode][[component]]
        [old_counts] = self.count_exclusive_cells([component])
        if not self._evaluate_as_inactive(component, mode, apply=True).changed_row_counts[0]:
            return False
        [new_counts] = self.count_exclusive_cells([component])
        was_too_small = np.bitwise_count(old_column).sum() < self._min_sizes[mode]
        if self.compute_gain(new_counts) > self.compute_gain(old_counts) or was_too_small:
            self.covered_counts = self.covered_counts + new_counts - old_counts
            return True
        self.factors.set_packed_columns(mode, [component], old_column)
        self._update_transpose(component)
        return False

    def count_exclusive_cells(self, components: Sequence[int]) -> Array:
        """Update the transpose of each of `components`, and return the counts of the two blocks combined."""
        mode = self._shortest_mode
        active_set = self.active_set
        counts = []
        for component in components:
            self._update_transpose(component)
            block_counts = self._evaluate_as_inactive(component, mode, only_members=True).current_counts[0]
            self.active_set = active_set & ~(3 << component) | 1 << component
            transpose_counts = super().evaluate_regions(mode, [2 << component], only_members=True).current_counts[0]
            self.active_set = active_set
            counts.append(block_counts + transpose_counts)
        return np.reshape(counts, (-1, 2))

    def compute_exclusive_gains(self, components: Sequence[int], updates: ColumnUpdates) -> list[float]:
        return self.compute_gain(self.count_exclusive_cells(components)).tolist()

    def add_component(self, component: int, exclusive_counts: Array | None = None) -> None:
        super().add_component(component)
        self.active_set |= 2 << component

    def remove_component(self, component: int, exclusive_counts: Array | None = None) -> None:
        super().remove_component(component)
        self.active_set &= ~(2 << component)
