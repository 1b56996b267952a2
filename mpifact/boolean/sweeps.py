"""Coordinate descent on a model's components, one column at a time. The cost never increases."""

import numpy as np

from mpifact.boolean.coverage import Cover
from mpifact.common import Array


def run_sweep(cover: Cover) -> None:
    """Update every active column of `cover` once: UpdateFactors in Algorithm 2."""
    for mode in cover.modes:
        for component in cover.components:
            cover.update_column(mode, 1 << component)


def run_to_convergence(cover: Cover) -> dict[int, float]:
    """Update columns until no column changes, and remove the components that have no positive gain.

    One pass finds the columns of a mode that would change, and only those columns are updated. Returns each
    remaining component's gain over the rest of the model.
    """
    mode = 0
    unchanged_mode_count = 0
    while cover.active_set:
        components = cover.components
        updates = cover.evaluate_regions(mode, [1 << component for component in components])
        is_changed = False
        for index in updates.changed_row_counts.nonzero()[0]:
            is_changed |= cover.update_column(mode, 1 << components[index])
        unchanged_mode_count = 0 if is_changed else unchanged_mode_count + 1
        if unchanged_mode_count == len(cover.modes):
            gains = dict(zip(components, cover.compute_exclusive_gains(components, updates), strict=True))
            for component in components:
                if gains[component] <= 0 and not cover.factors.columns[0][component].any():
                    cover.remove_component(component, np.zeros(2))
                    del gains[component]
            if min(gains.values(), default=1) > 0:
                return gains
            # Remove one component at a time, because two may cover the same cells.
            cover.remove_component(min(gains, key=gains.__getitem__))
            unchanged_mode_count = 0
        mode = (mode + 1) % len(cover.modes)
    return {}


def sort_components_by_gain(cover: Cover) -> list[tuple[int, Array]]:
    """Rebuild the model greedily. Return each component in that order, with the (ones, zeros) that it adds."""
    remaining = cover.components
    sorted_components = []
    cover.set_components([])
    while remaining:
        counts = cover.count_exclusive_cells(remaining)
        best_index = int(cover.compute_gain(counts).argmax())
        component = remaining.pop(best_index)
        cover.add_component(component, counts[best_index])
        sorted_components.append((component, counts[best_index]))
    return sorted_components
