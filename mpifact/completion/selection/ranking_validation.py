"""Held-out events, and their ranks under a fit in progress. Each process scores the items that it owns."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mpifact.common import Array
from mpifact.completion.factor_state import FactorState
from mpifact.completion.partitions import EntryClassifier
from mpifact.completion.selection.split import ISOLATED, TRAINING
from mpifact.io.evaluation_data import TestEntries
from mpifact.io.formats.store_reader import get_origin
from mpifact.io.inference import name_matching
from mpifact.models import metrics
from mpifact.models.contexts import (
    ItemLists,
    compute_context_keys,
    find_longest_history_mode,
    find_time_modes,
    get_history_modes,
    group_items_by_context,
)
from mpifact.models.ranking_score import RankingMetrics
from mpifact.storage.randomness import draw_uniform
from mpifact.storage.store import Chunk, Store

_MIN_EVENTS = 20  # The minimum number of held-out events. With fewer, the NDCG is too noisy for model selection.
_MAX_EVENTS = 20_000  # The maximum number of held-out events, which every process stores.
_MAX_SCORE_COUNT = 5 * 10**7  # The target for held-out events times items, which sets the cost of one evaluation.
_MIN_SAMPLED_CONTEXTS = 1000  # Events are held out from at least this many contexts, so that a few cannot dominate.
# Stems of the mode names that denote the querying side of an event, and so not the items.
_USER_NAMES = ("user", "customer", "client", "person", "visitor", "session", "head", "subject", "source", "sender")


def select_item_mode(store: Store) -> int:
    """Return the mode to rank: the later of the two longest non-time modes, unless its name denotes users."""
    time_modes = find_time_modes(get_origin(store), store.ids)
    modes_by_length = sorted(range(store.order), key=lambda mode: (mode not in time_modes, store.shape[mode]))
    first, second = sorted(modes_by_length[-2:])
    return first if second in time_modes or name_matching.stem_name(store.names[second]) in _USER_NAMES else second


def select_user_mode(store: Store, item_mode: int) -> int:
    """Return the longest mode other than `item_mode`, preferring modes that are not times."""
    context_modes = _list_context_modes(store, item_mode)
    return find_longest_history_mode(context_modes, find_time_modes(get_origin(store), store.ids), store.shape)


def _list_context_modes(store: Store, item_mode: int) -> list[int]:
    return [mode for mode in range(store.order) if mode != item_mode]


def _create_event_classifier(store: Store, item_mode: int, seed: int) -> EntryClassifier:
    """Return a classifier that holds out about a tenth of the items of a sample of contexts.

    Time modes are ignored, so all events of a context with one item are held out together.
    """
    time_modes = find_time_modes(get_origin(store), store.ids)
    history_modes = get_history_modes(_list_context_modes(store, item_mode), time_modes)
    max_event_count = min(max(_MAX_SCORE_COUNT / store.shape[item_mode], _MAX_EVENTS / 10), _MAX_EVENTS)
    min_context_fraction = _MIN_SAMPLED_CONTEXTS / max(store.shape[mode] for mode in history_modes)
    context_fraction = min(max(10 * max_event_count / store.entries, min_context_fraction), 1)
    max_item_fraction = 0.1 if store.entries > _MAX_EVENTS / 10 else 0.2
    item_fraction = min(max_item_fraction, max_event_count / context_fraction / store.entries)

    def classify_events(chunk: Chunk) -> Array:
        contexts = [chunk.coordinates[mode] for mode in history_modes]
        is_held_out = draw_uniform(seed, "owners", contexts) < context_fraction
        cells = [rows[is_held_out] for rows in (*contexts, chunk.coordinates[item_mode])]
        is_held_out[is_held_out] = draw_uniform(seed, "held events", cells) < item_fraction
        return np.where(is_held_out, ISOLATED, TRAINING)

    return classify_events


def _classify_as_training(chunk: Chunk) -> Array:
    return np.full(len(chunk), TRAINING)


class RankingValidationSet:
    """The held-out `events` and the training items of their contexts, replicated on every process."""

    def __init__(self, state: FactorState, item_mode: int, events: Chunk, classify_entries: EntryClassifier) -> None:
        store = state.tensors[0].store
        context_modes = _list_context_modes(store, item_mode)
        time_modes = find_time_modes(get_origin(store), store.ids)
        history_modes = get_history_modes(context_modes, time_modes)
        self.user_mode = select_user_mode(store, item_mode)
        self._state = state
        self._item_mode = item_mode
        self._popularity = metrics.PopularityBaseline(store.shape, item_mode, time_modes)
        history = self._scan_training_events(events, history_modes, classify_entries).coordinates

        # An item that its context has in training is not a target, unless that would leave no target.
        event_keys = compute_context_keys(events.coordinates, [*history_modes, item_mode])
        is_new = ~np.isin(event_keys, compute_context_keys(history, [*history_modes, item_mode]))
        target_events = events.select(is_new | ~is_new.any())
        self._contexts, self._targets = group_items_by_context(target_events.coordinates, context_modes, item_mode)
        self._popularity.set_contexts(self._contexts)

        context_keys = compute_context_keys(self._contexts, history_modes)
        seen_items = ItemLists.from_keys(context_keys, compute_context_keys(history, history_modes), history[item_mode])
        first_owned_item = state.modes[item_mode].owned_rows.start
        self._excluded_items = [items.subtract_offset(first_owned_item) for items in (seen_items, self._targets)]

    def _scan_training_events(
        self, events: Chunk, history_modes: list[int], classify_entries: EntryClassifier
    ) -> Chunk:
        """Count item popularity over the training events, and return those that share a context with `events`."""
        store = self._state.tensors[0].store
        comm = self._state.comm
        context_keys = compute_context_keys(events.coordinates, history_modes)
        local_chunks = []
        with comm.propagate_errors():
            for chunk in store.iterate_local_chunks(comm):
                training_chunk = chunk.select(classify_entries(chunk) == TRAINING)
                training_keys = compute_context_keys(training_chunk.coordinates, history_modes)
                local_chunks.append(training_chunk.select(np.isin(training_keys, context_keys)))
                self._popularity.add_entries(training_chunk.coordinates)
        self._popularity.allreduce_counts(comm)
        return Chunk.concatenate([chunk for chunks in comm.allgather(local_chunks) for chunk in chunks], store.order)

    @classmethod
    def load_events(
        cls, state: FactorState, item_mode: int, validation_data: TestEntries | None, seed: int
    ) -> RankingValidationSet | None:
        """Load the training entries into `state`, and return the validation set, or None if it would be too small.

        The set holds the events of `validation_data` whose ids are known or, if that is None, held-out events.
        """
        store = state.tensors[0].store
        classify_entries = (
            _classify_as_training if validation_data else _create_event_classifier(store, item_mode, seed)
        )
        local_events = state.load_entries(classify_entries)
        min_event_count = _MIN_EVENTS
        if validation_data:
            has_known_ids = np.min(validation_data.entries.coordinates, axis=0) >= 0
            local_events = validation_data.entries.select(has_known_ids)
            min_event_count = 1
        events = Chunk.concatenate(state.comm.allgather(local_events), store.order)
        if len(events) < min_event_count or not state.entry_counts[0]:
            return None
        return cls(state, item_mode, events, classify_entries)

    def score_model(self, user_shifts: Sequence[Array]) -> list[tuple[float, float]]:
        """Return the selection score and NDCG@10 of the current factors, with each of `user_shifts` added to all users.

        The selection score is NDCG@10 + NDCG@100, which is less noisy than NDCG@10 alone.
        """
        context_rows = {mode: self._gather_rows(mode, rows) for mode, rows in self._contexts.items()}
        user_rows = context_rows.pop(self.user_mode)
        item_columns = self._get_local_columns(self._item_mode, slice(None))
        target_rows = self._gather_rows(self._item_mode, self._targets.items)

        def score_shift(shift: Array) -> tuple[float, float]:
            shifted_rows = user_rows + np.append(shift, 0).astype(user_rows.dtype)
            query_rows = math.prod(context_rows.values(), start=shifted_rows)
            target_scores = np.einsum("ek,ek->e", query_rows[self._targets.context_indices], target_rows)
            ranks = self._compute_ranks(lambda span: query_rows[span] @ item_columns, target_scores)
            ndcg_at_10 = self._compute_ndcg(ranks, 10)
            return self._state.comm.broadcast_scalar(ndcg_at_10 + self._compute_ndcg(ranks, 100)), ndcg_at_10

        return [score_shift(shift) for shift in user_shifts]

    def score_popularity(self) -> float:
        """Return NDCG@10 for the popularity baseline."""
        owned_items = self._state.modes[self._item_mode].owned_rows

        def score_owned_items(span: slice) -> Array:
            return np.ascontiguousarray(self._popularity.compute_scores(span)[:, owned_items])

        ranks = self._compute_ranks(score_owned_items, self._popularity.compute_target_scores(self._targets))
        return self._compute_ndcg(ranks, 10)

    def _compute_ndcg(self, ranks: Array, cutoff: int) -> float:
        return RankingMetrics.from_sums(metrics.compute_metric_sums(ranks, self._targets.context_indices, cutoff)).ndcg

    def _compute_ranks(self, score_owned_items: Callable[[slice], Array], target_scores: Array) -> Array:
        """Return each target's rank among all items, from 1. `score_owned_items` takes a slice of the contexts."""
        item_count = self._state.modes[self._item_mode].length
        local_counts = metrics.count_higher_ranked(
            score_owned_items, item_count, self._targets, self._excluded_items, target_scores
        )
        return 1 + self._state.comm.allreduce_sum(local_counts)

    def _get_local_columns(self, mode: int, rows: Array | slice) -> Array:
        """Return the component columns of the owned `rows` of `mode`, followed by a column for the item biases.

        That column holds ones in the other modes, whose biases do not affect the order of the items.
        """
        rank = self._state.factors.rank
        columns = self._state.factors.local_columns[mode][:, rows]
        return np.vstack([columns[:rank], columns[rank] if mode == self._item_mode else np.ones_like(columns[rank])])

    def _gather_rows(self, mode: int, rows: Array) -> Array:
        """Return `rows` of `mode` from the processes that own them, with the columns of `_get_local_columns`."""
        factors = self._state.factors
        owned_rows = self._state.modes[mode].owned_rows
        is_owned = (rows >= owned_rows.start) & (rows < owned_rows.stop)
        values = np.zeros((len(rows), factors.rank + 1), factors.dtype)
        values[is_owned] = self._get_local_columns(mode, rows[is_owned] - owned_rows.start).T
        return self._state.comm.allreduce_sum(values)
