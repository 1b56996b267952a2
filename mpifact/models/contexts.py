"""Contexts and their item lists. A context is one id in each of a subset of the modes, such as a user and a date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mpifact.common import Array, concatenate_ranges
from mpifact.io.inference.column_sample import Column
from mpifact.io.options import Origin
from mpifact.storage import arrow
from mpifact.storage.ids import Ids
from mpifact.storage.randomness import hash_coordinates

Rows = Mapping[int, Array] | Sequence[Array]  # Row indices, keyed by mode.
_DATE_SAMPLE_SIZE = 20  # The number of ids per mode that are tested for a date format.


@dataclass(frozen=True)
class Contexts:
    """A batch of contexts, as ids and as model rows, both keyed by mode. An unseen id has the row -1."""

    ids: Mapping[int, pa.Array]
    rows: Mapping[int, Array]

    def __len__(self) -> int:
        return len(next(iter(self.rows.values())))

    def select(self, indices: Array) -> Contexts:
        """Return the contexts at `indices`."""
        selected_ids = {mode: mode_ids.take(arrow.from_numpy(indices)) for mode, mode_ids in self.ids.items()}
        selected_rows = {mode: rows.take(indices) for mode, rows in self.rows.items()}
        return Contexts(selected_ids, selected_rows)

    def add_modes(self, fixed_context: Contexts) -> Contexts:
        """Return these contexts, each extended with the modes of the single context in `fixed_context`."""
        repeated = fixed_context.select(np.zeros(len(self), np.int64))
        return Contexts({**self.ids, **repeated.ids}, {**self.rows, **repeated.rows})


def find_time_modes(origin: Origin, mode_ids: Sequence[Ids]) -> list[int]:
    """Return the modes that `origin` records as binned, or whose ids in `mode_ids` are dates."""
    samples = (Column("", list(map(str, labels[:_DATE_SAMPLE_SIZE].to_pylist()))) for labels in mode_ids)
    return [mode for mode, sample in enumerate(samples) if origin.get_unit(mode) or sample.is_date]


def get_history_modes(modes: Sequence[int], time_modes: Sequence[int]) -> list[int]:
    """Return the `modes` that identify a context's history of seen items.

    `time_modes` are excluded unless no other mode remains, so an item seen at one time counts as seen at all times.
    """
    return [mode for mode in modes if mode not in time_modes] or list(modes)


def find_longest_history_mode(modes: Sequence[int], time_modes: Sequence[int], shape: Sequence[int]) -> int:
    """Return the history mode with the greatest length in `shape`, which is treated as the user mode."""
    return max(get_history_modes(modes, time_modes), key=shape.__getitem__)


def compute_context_keys(rows: Rows, modes: Sequence[int]) -> Array:
    """Return a 64-bit key for each context, computed from its `rows` in `modes`."""
    if len(modes) == 1:
        return rows[modes[0]].astype(np.uint64)
    return hash_coordinates(0, [rows[mode] for mode in modes])


@dataclass(frozen=True)
class ItemLists:
    """A list of items for each context: context c has `items[starts[c]:stops[c]]`."""

    starts: Array
    stops: Array
    items: Array

    @classmethod
    def from_keys(cls, context_keys: Array, item_keys: Array, items: Array) -> ItemLists:
        """Return, for each key in `context_keys`, the `items` that have that key in `item_keys`."""
        order = np.argsort(item_keys, kind="stable")
        sorted_keys = item_keys[order]
        starts = sorted_keys.searchsorted(context_keys)
        stops = sorted_keys.searchsorted(context_keys, "right")
        return cls(starts, stops, items[order].astype(np.int64))

    @property
    def context_indices(self) -> Array:
        """The context index of each item, with the lists concatenated in context order."""
        return np.repeat(np.arange(len(self.starts)), self.stops - self.starts)

    def has_items(self, other: ItemLists) -> Array:
        """Return whether each item of `other` is in this object's list for the same context."""
        items = self.items[concatenate_ranges(self.starts, self.stops)]
        other_keys = hash_coordinates(0, [other.context_indices, other.items])
        return np.isin(other_keys, hash_coordinates(0, [self.context_indices, items]))

    def subtract_offset(self, offset: int) -> ItemLists:
        """Return these lists with `offset` subtracted from every item."""
        return replace(self, items=self.items - offset)


def group_items_by_context(
    cells: Sequence[Array], modes: Sequence[int], item_mode: int
) -> tuple[dict[int, Array], ItemLists]:
    """Return the sorted distinct contexts of `cells` over `modes`, and the distinct items of each in `item_mode`."""
    order = np.lexsort([cells[mode] for mode in (item_mode, *reversed(modes))])
    rows = {mode: cells[mode][order].astype(np.int64) for mode in (*modes, item_mode)}
    is_new_context = np.any([np.diff(rows[mode], prepend=-2) != 0 for mode in modes], axis=0)
    is_new_item = is_new_context | (np.diff(rows[item_mode], prepend=-2) != 0)
    offsets = np.r_[np.flatnonzero(is_new_context[is_new_item]), is_new_item.sum()]
    context_rows = {mode: rows[mode][is_new_context] for mode in modes}
    return context_rows, ItemLists(offsets[:-1], offsets[1:], rows[item_mode][is_new_item])
