"""A tensor store whose rows are mapped to the rows of a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mpifact.common import Array
from mpifact.models.contexts import Contexts, ItemLists, compute_context_keys, group_items_by_context
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids
from mpifact.storage.store import CHUNK_SIZE, Chunk, Store, get_sort_order


class TensorView:
    """Maps between the rows of `store` and the rows of a model. An id that the model lacks has the model row UNSEEN."""

    def __init__(self, store: Store, model_ids: Sequence[ids.Ids], is_training_data: bool) -> None:
        self.store = store
        self.is_training_data = is_training_data
        # For each mode, the model row of each store row.
        self.model_rows = [ids.find_rows(*pair) for pair in zip(model_ids, store.ids, strict=True)]
        self._model_shape = list(map(len, model_ids))

    @cached_property
    def _store_rows(self) -> list[Array]:
        """The inverse of `model_rows`, with an extra last element that maps UNSEEN to UNSEEN."""
        inverses = [np.full(length + 1, ids.UNSEEN) for length in self._model_shape]
        for inverse, rows in zip(inverses, self.model_rows, strict=True):
            inverse[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        return inverses

    def find_store_rows(self, mode: int, contexts: Contexts) -> Array:
        """Return the store row of each of `contexts` in `mode`."""
        if contexts.rows[mode].min(initial=0) < 0:
            return ids.find_rows(self.store.ids[mode], contexts.ids[mode])
        return self._store_rows[mode].take(contexts.rows[mode])

    def count_row_entries(self, mode: int) -> Array:
        """Return the number of entries in each model row of `mode`."""
        return np.append(np.diff(self.store.read_offsets(mode)), 0).take(self._store_rows[mode][:-1])

    def find_seen_items(self, contexts: Contexts, modes: Sequence[int], item_mode: int) -> ItemLists:
        """Return the items of the entries that match each of `contexts` in `modes`."""
        context_rows = {mode: self.find_store_rows(mode, contexts) for mode in modes}
        longest_mode = max(modes, key=self.store.shape.__getitem__)
        rows = np.sort(context_rows[longest_mode])
        cells = self.store.read_row_coordinates(longest_mode, rows[np.diff(rows, prepend=ids.UNSEEN) > 0])
        items = self.model_rows[item_mode].take(cells[item_mode])
        return ItemLists.from_keys(compute_context_keys(context_rows, modes), compute_context_keys(cells, modes), items)

    def contains_cells(self, cells: Sequence[Array]) -> Array:
        """Return whether each of `cells`, given as model rows, is an entry of the store."""
        store_cells = [inverse.take(rows) for inverse, rows in zip(self._store_rows, cells, strict=True)]
        return self.store.has_cells(store_cells)

    def iterate_context_readers(
        self, modes: Sequence[int], item_mode: int, batch_size: int
    ) -> Iterator[Callable[[], tuple[Contexts, ItemLists]]]:
        """Yield functions that each read about `batch_size` non-empty contexts over `modes`, with their items.

        The contexts are sorted, with `modes[0]` as the primary key.
        """
        unfolding = (modes[0] - 1) % self.store.order

        def read_batch(start: int, stop: int) -> tuple[Contexts, ItemLists]:
            cells = self.read_coordinates(unfolding, start, stop)
            store_rows, item_lists = group_items_by_context(cells, modes, item_mode)
            items = self.model_rows[item_mode].take(item_lists.items)
            return self.create_contexts(store_rows), replace(item_lists, items=items)

        max_entries = CHUNK_SIZE if len(modes) == 1 else batch_size
        entry_ranges = self._split_unfolding(unfolding, batch_size, max_entries)
        return (partial(read_batch, start, stop) for start, stop in entry_ranges if start < stop)

    def create_contexts(self, store_rows: Mapping[int, Array]) -> Contexts:
        """Return the contexts that have `store_rows` in each mode."""
        context_ids = {mode: self.store.ids[mode].take(arrow.from_numpy(rows)) for mode, rows in store_rows.items()}
        return Contexts(context_ids, {mode: self.model_rows[mode].take(rows) for mode, rows in store_rows.items()})

    def to_model_rows(self, chunk: Chunk) -> list[Array]:
        """Return the coordinates of `chunk` as model rows."""
        return [rows.take(index) for rows, index in zip(self.model_rows, chunk.coordinates, strict=True)]

    def iterate_chunks(self, comm: Communicator | None = None) -> Iterator[Chunk]:
        """Yield this process's partition of the entries, or all entries if `comm` is None, without unknown cells."""
        chunks = self.store.iterate_local_chunks(comm or Communicator.create_serial())
        return (chunk.select_boolean_cells(False) for chunk in chunks) if self.store.unknown_count else chunks

    def _split_unfolding(self, unfolding: int, max_rows: int, max_entries: int) -> Iterator[tuple[int, int]]:
        """Yield entry ranges of `unfolding` that each cover at most `max_rows` complete rows of its primary sort mode.

        A range exceeds `max_entries` only if it is a single row.
        """
        offsets = self.store.read_offsets(get_sort_order(unfolding, self.store.order)[0])
        start_row = 0
        while start_row < len(offsets) - 1:
            stop_row = int(np.searchsorted(offsets, offsets[start_row] + max_entries, "right")) - 1
            stop_row = min(max(stop_row, start_row + 1), start_row + max_rows)
            yield int(offsets[start_row]), int(offsets[stop_row])
            start_row = stop_row

    def read_coordinates(self, unfolding: int, start: int, stop: int, with_unknown: bool = False) -> list[Array]:
        """Return the store rows, in each mode, of the entries from `start` to `stop` of `unfolding`."""
        chunks = self.store.iterate_chunks(unfolding, start, stop)
        if self.store.unknown_count and not with_unknown:
            chunks = (chunk.select_boolean_cells(False) for chunk in chunks)
        coordinates = [chunk.coordinates for chunk in chunks]
        empty = np.empty(0, np.int64)
        return [np.concatenate([empty, *(rows[mode] for rows in coordinates)]) for mode in range(self.store.order)]
