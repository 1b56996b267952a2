"""Item scores for batches of contexts, top-k selection, and nearest-neighbour search."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.models import kernels, metrics
from mpifact.models.contexts import Contexts, ItemLists, compute_context_keys, find_time_modes, get_history_modes
from mpifact.models.fitted_model import FittedModel
from mpifact.models.tensor_view import TensorView
from mpifact.storage import arrow

ScoredCells = tuple[list[pa.Array], Array]  # A column of ids for each mode, and each cell's score.
# The upper bound on the rarity threshold, in entries. An item is rare if its entry count is below
# min(_RARE_ITEM_THRESHOLD, mean entry count of the non-empty items / 3).
_RARE_ITEM_THRESHOLD = 20


class Scorer:
    """Scores the items of `item_mode`. A mode that a context omits is averaged.

    If the model has `demotes_rare_items`, the items that are rare in `training` rank below all others.
    """

    def __init__(self, model: FittedModel, item_mode: int, training: TensorView | None) -> None:
        self.item_mode = item_mode
        self.item_count = model.shape[item_mode]
        self.context_modes = [mode for mode in range(len(model.shape)) if mode != item_mode]
        self.time_modes = find_time_modes(model.reference_schema.origin, model.reference_schema.ids)
        self.empty_list_count = 0  # The number of contexts for which `find_top_items` found no item.
        self._model = model
        self._get_rows = model.create_ranking_row_getter(item_mode)
        self._get_mean_row = cache(lambda mode: self._get_factor(mode).mean(axis=0))
        self._is_rare = np.zeros(self.item_count, bool)
        if model.demotes_rare_items and training:
            counts = training.count_row_entries(item_mode)
            self._is_rare = counts < min(_RARE_ITEM_THRESHOLD, counts.sum() / np.count_nonzero(counts).clip(1) / 3)
        item_factor = self._get_factor(item_mode)
        # A matrix with a column per item: the item's factor row, followed by its `_is_rare` flag as 0 or 1.
        self._item_vectors = np.vstack([item_factor.T, self._is_rare]).copy()
        self._max_item_magnitudes = np.abs(item_factor).max(axis=0)

    @classmethod
    def get_or_create(cls, model: FittedModel, item_mode: int, tensor: TensorView | None) -> Scorer:
        """Return a new scorer with `tensor` as the training data, or the model's cached scorer if `tensor` is None."""
        if tensor:
            return cls(model, item_mode, tensor)
        cache_key = ("scorer", item_mode)
        if cache_key not in model.cache:
            model.cache[cache_key] = cls(model, item_mode, model.find_training_tensor())
        return model.cache[cache_key]

    def _get_factor(self, mode: int) -> Array:
        return self._get_rows(mode, np.arange(self._model.shape[mode]))

    def _compute_context_vectors(self, contexts: Contexts) -> Array:
        """Return a vector for each of `contexts`. Its last element is a rare-item penalty larger than the score
        range."""
        vectors = np.ones((len(contexts), len(self._item_vectors)))
        for mode in self.context_modes:
            if mode in contexts.rows:
                vectors[:, :-1] *= self._get_rows(mode, contexts.rows[mode])
            else:
                vectors[:, :-1] *= self._get_mean_row(mode)
        vectors[:, -1] = -3 * (np.abs(vectors[:, :-1]) @ self._max_item_magnitudes)
        return vectors

    def create_score_function(self, contexts: Contexts) -> Callable[[slice], Array]:
        """Return a function that computes the score matrix of a slice of `contexts`."""
        vectors = self._compute_context_vectors(contexts)
        return lambda span: vectors[span] @ self._item_vectors

    def find_seen_items(self, contexts: Contexts, modes: Sequence[int], training: TensorView) -> list[ItemLists]:
        """Return the items of the `training` entries and the folded-in entries that match `contexts` in `modes`."""
        modes = get_history_modes(modes, self.time_modes)
        seen = [training.find_seen_items(contexts, modes, self.item_mode)]
        if "folded" in self._model.arrays.unverified:
            cells = list(self._model.arrays["folded"].T)
            context_keys = compute_context_keys(contexts.rows, modes)
            seen.append(ItemLists.from_keys(context_keys, compute_context_keys(cells, modes), cells[self.item_mode]))
        return seen

    def find_self_loops(self, contexts: Contexts) -> list[ItemLists]:
        """Return the item that is each context's own node in an undirected graph, which must not be recommended."""
        if self.item_mode not in self._model.undirected_modes:
            return []
        indices = np.arange(len(contexts))
        modes = [mode for mode in self._model.undirected_modes if mode in contexts.rows]
        return [ItemLists(indices, indices + 1, contexts.rows[mode].astype(np.int64)) for mode in modes]

    def find_top_items(self, contexts: Contexts, excluded: Sequence[ItemLists], count: int) -> ScoredCells:
        """Return at most `count` cells for each of `contexts`, by descending score, without the items in `excluded`."""
        model = self._model
        vectors = self._compute_context_vectors(contexts)
        top_items, top_scores = self._select_top_items(vectors, [*excluded, *self.find_self_loops(contexts)], count)
        list_length = top_items.shape[1]
        flat_indices = np.lexsort((top_items, -top_scores)) + np.arange(0, top_items.size, list_length)[:, None]
        flat_indices = flat_indices[top_scores.take(flat_indices) > model.min_score]
        context_indices = flat_indices // list_length
        items = top_items.take(flat_indices)
        self.empty_list_count += len(vectors) - int(np.count_nonzero(top_scores.max(axis=1) > model.min_score))
        columns = {**contexts.select(context_indices).ids, self.item_mode: self._get_item_ids(items)}
        penalties = self._is_rare[items] * vectors[context_indices, -1]
        scores = model.to_score(top_scores.take(flat_indices) - penalties)
        return [model.to_display_labels(mode, columns[mode]) for mode in sorted(columns)], scores

    def _select_top_items(self, vectors: Array, excluded: Sequence[ItemLists], count: int) -> tuple[Array, Array]:
        """Return the top `count` items for each row of `vectors` and their scores, unsorted."""
        top_items = np.zeros((len(vectors), min(count, self.item_count)), np.int64)
        top_scores = np.full(top_items.shape, self._model.min_score)
        for span in metrics.split_contexts(len(vectors), self.item_count):
            scores = vectors[span] @ self._item_vectors
            metrics.exclude_items(scores, span, excluded)
            kernels.select_top_items(top_items[span], top_scores[span], scores)
        return top_items, top_scores

    def find_nearest_items(self, row: int, count: int) -> ScoredCells:
        """Return the `count` items nearest to `row`, by the cosine similarity of their model slices without biases."""
        rank = self._model.rank
        factors = (self._get_factor(mode)[:, :rank] for mode in self.context_modes)
        grams = [factor.T @ factor for factor in factors]
        item_vectors = self._item_vectors[:rank]
        weighted_vectors = np.prod(grams, axis=0) @ item_vectors
        norms = np.sqrt(np.einsum("ki,ki->i", item_vectors, weighted_vectors).clip(min=0))
        cosines = (weighted_vectors[:, row] @ item_vectors / (norms * norms[row]).clip(min=1e-300)).clip(-1, 1)
        items = np.lexsort((-cosines, self._is_rare))
        items = items[(items != row) & (norms[items] * norms[row] > 0)][:count]
        return [self._model.to_display_labels(self.item_mode, self._get_item_ids(items))], cosines[items]

    def _get_item_ids(self, items: Array) -> pa.Array:
        return self._model.ids[self.item_mode].take(arrow.from_numpy(items))
