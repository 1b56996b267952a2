"""Ranking metrics for the target items of a batch of contexts.

A target's rank is 1 plus the number of items that score above it, where a tie counts as 0.5. The context's training
items and its other targets are excluded from that count. MRR and hits are means over the targets, computed from those
ranks. Recall and NDCG are means over the contexts, computed from the targets' positions in one list.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mpifact.common import Array
from mpifact.models import kernels
from mpifact.models.contexts import ItemLists, Rows, compute_context_keys
from mpifact.parallel.communicator import Communicator

_SCORES_PER_BLOCK = 2**18  # The number of scores per block, chosen so that a block fits in the CPU cache.
_MIN_CONTEXTS_PER_BLOCK = 16
_EXCLUDED_SCORE = np.array([-np.inf])


def compute_metric_sums(ranks: Array, context_indices: Array, count: int) -> Array:
    """Return the context count, the target count, and the sums of recall, NDCG, reciprocal rank and hits.

    `ranks` and the sorted `context_indices` have an element for each target. `count` is the list length.
    """
    _, starts, contexts, sizes = np.unique(context_indices, return_index=True, return_inverse=True, return_counts=True)
    positions = ranks[np.lexsort((ranks, contexts))] + np.arange(len(ranks)) - starts[contexts]
    is_listed = positions <= count
    ideal_gains = np.cumsum(1 / np.log2(np.arange(min(count, int(sizes.max(initial=1)))) + 2))
    gains = is_listed / np.log2(1 + positions) / ideal_gains[np.minimum(sizes, count) - 1][contexts]
    recall = np.sum(is_listed / sizes[contexts])
    return np.array([len(sizes), len(ranks), recall, gains.sum(), np.sum(1 / ranks), np.sum(ranks <= count)])


def split_contexts(context_count: int, item_count: int) -> Iterator[slice]:
    """Yield slices of `context_count` contexts, sized so that their scores for `item_count` items fit in the cache."""
    step = max(_MIN_CONTEXTS_PER_BLOCK, _SCORES_PER_BLOCK // item_count)
    return (slice(start, min(start + step, context_count)) for start in range(0, context_count, step))


def count_higher_ranked(
    compute_scores: Callable[[slice], Array],
    item_count: int,
    targets: ItemLists,
    excluded: Sequence[ItemLists],
    target_scores: Array | None = None,
) -> Array:
    """Return the number of items that rank above each of `targets`, ignoring the items in `excluded`.

    `compute_scores` returns the score matrix of a slice of the contexts. Pass `target_scores` if that matrix has
    columns for only a subset of the items.
    """
    counts = np.zeros(len(targets.items))
    context_indices = targets.context_indices
    for span in split_contexts(len(targets.starts), item_count):
        scores = compute_scores(span)
        target_span = _get_target_span(targets, span)
        contexts = context_indices[target_span] - span.start
        if target_scores is None:
            thresholds = scores[contexts, targets.items[target_span]]
        else:
            thresholds = target_scores[target_span]
        exclude_items(scores, span, excluded)
        kernels.count_higher_scores(counts[target_span], scores, contexts, thresholds.astype(scores.dtype))
        counts[target_span][np.isnan(thresholds)] = np.inf
    return counts


def exclude_items(scores: Array, span: slice, excluded: Sequence[ItemLists]) -> None:
    """Set the items in `excluded` to -inf in `scores`, the score matrix of the contexts in `span`."""
    for item_lists in excluded:
        _set_scores(scores, span, item_lists, _EXCLUDED_SCORE)


def _set_scores(scores: Array, span: slice, item_lists: ItemLists, values: Array) -> None:
    kernels.set_scores(scores, item_lists.starts[span], item_lists.stops[span], item_lists.items, values)


def _get_target_span(targets: ItemLists, context_span: slice) -> slice:
    return slice(targets.starts[context_span.start], targets.stops[context_span.stop - 1])


class PopularityBaseline:
    """Scores an item by its number of entries that match the context in the key modes.

    The key modes are the context's modes except the longest mode and the time modes. In a knowledge graph, the only key
    mode is the relation.
    """

    def __init__(self, shape: Sequence[int], item_mode: int, time_modes: Sequence[int]) -> None:
        context_modes = (mode for mode in range(len(shape)) if mode != item_mode and mode not in time_modes)
        self._item_mode = item_mode
        self._key_modes = sorted(context_modes, key=shape.__getitem__)[:-1]
        self._item_counts = np.zeros(shape[item_mode])  # The entry count of each item, used if there is no key mode.
        self._count_table = np.empty((0, 3), np.int64)  # A (context key, item, entry count) row for each key-item pair.

    def add_entries(self, cells: Sequence[Array]) -> None:
        """Count the entries at `cells`, skipping those whose item is unseen (negative)."""
        items = cells[self._item_mode].astype(np.int64)
        is_known = items >= 0
        if not self._key_modes:
            self._item_counts += np.bincount(items[is_known], minlength=len(self._item_counts))
        else:
            keys = compute_context_keys(cells, self._key_modes).view(np.int64)
            new_counts = np.c_[keys, items, np.ones(len(items), np.int64)]
            self._count_table = _merge_count_tables(self._count_table, new_counts[is_known])

    def allreduce_counts(self, comm: Communicator) -> None:
        """Sum the counts over `comm`. Call this once, after the last `add_entries`."""
        comm.allreduce_sum(self._item_counts)
        self._keys, self._items, counts = comm.allreduce_objects(self._count_table, _merge_count_tables).T.copy()
        self._counts = counts.astype(float)

    def set_contexts(self, contexts: Rows) -> None:
        """Set the `contexts` that the slices passed to `compute_scores` refer to."""
        if self._key_modes:
            context_keys = compute_context_keys(contexts, self._key_modes).view(np.int64)
            starts = self._keys.searchsorted(context_keys)
            stops = self._keys.searchsorted(context_keys, "right")
            self._item_lists = ItemLists(starts, stops, self._items)

    def compute_scores(self, span: slice) -> Array:
        """Return the score matrix of the contexts in `span`."""
        scores = np.tile(self._item_counts, (span.stop - span.start, 1))
        if self._key_modes:
            _set_scores(scores, span, self._item_lists, self._counts)
        return scores

    def compute_target_scores(self, targets: ItemLists) -> Array:
        """Return the score of each item in `targets` for its context."""
        context_indices = targets.context_indices
        scores = []
        for span in split_contexts(len(targets.starts), len(self._item_counts)):
            target_span = _get_target_span(targets, span)
            contexts = context_indices[target_span] - span.start
            scores.append(self.compute_scores(span)[contexts, targets.items[target_span]])
        return np.concatenate(scores)


def _merge_count_tables(*tables: Array) -> Array:
    """Return the rows of `tables` sorted by key and item, with the counts of duplicate pairs summed."""
    table = np.concatenate(tables)
    if not len(table):
        return table
    table = table[np.lexsort((table[:, 1], table[:, 0]))]
    starts = np.flatnonzero(np.r_[True, np.diff(table[:, :2], axis=0).any(axis=1)])
    return np.c_[table[starts, :2], np.add.reduceat(table[:, 2], starts)]
