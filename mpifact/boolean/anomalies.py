"""Anomaly scores: the surprisal of each 1-valued cell, given the blocks and the frequencies of its ids.

If ids co-occurred independently, a cell's rate would be N times the product of its ids' fractions of the N ones. Above
order 2, the fractions are conditional on the cell's context: its id in the shortest mode, such as a relation or a port.
Ones exceed this rate inside a block, and adjacent to a block (the block contains all but one of the cell's ids). So
each cell has a category, the first block that it is inside or adjacent to, and its rate is multiplied by the ratio of
the category's observed ones to its expected ones. The surprisal of a one is -log2(1 - exp(-rate)) bits.

Inside a block the probability is at least the block's density, unless the block is a single fiber or spans a single
time. A fit builds such blocks from the anomalous cells themselves, so the blocks must not lower those cells' scores.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from mpifact.boolean.model import FittedBooleanModel
from mpifact.common import Array
from mpifact.models.contexts import find_time_modes
from mpifact.models.tensor_view import TensorView
from mpifact.storage.randomness import create_rng

_SAMPLE_SIZE = 2**18  # The number of random cells that estimate each category's expected count.
# The index of each byte's first set bit, from the most significant. For 0, a value beyond any block index.
_LEADING_BIT_INDEX = np.array([2**30] + [8 - byte.bit_length() for byte in range(1, 256)], np.int32)
_PSEUDOCOUNT = 0.5  # The smoothing constant that is added to each id's count of ones.
_MAX_CONTEXT_PAIRS = 2**24  # The maximum number of (id, context) pairs. Above it, contexts are not used.


class IdFrequencies:
    """The count of ones for each context and each id of one mode. The last index on each axis is for unseen ids."""

    def __init__(self, id_count: int, context_count: int) -> None:
        self._counts = np.zeros((context_count + 1, id_count + 1))

    def add_ones(self, rows: Array, contexts: Array) -> None:
        flat_indices = np.ravel_multi_index((contexts, rows), self._counts.shape, "wrap")
        np.add.at(self._counts.reshape(-1), flat_indices, 1.0)

    def compute_totals(self) -> None:
        """Compute the marginal totals. Call this after the last `add_ones`."""
        self._id_totals = self._counts.sum(axis=0, dtype=float)
        self._context_totals = self._counts.sum(axis=1, dtype=float)
        self._one_count = self._id_totals.sum()
        # Good-Turing estimate: a context's mass for new ids is its number of ids with a count of 1.
        self._unseen_masses = 1 + np.count_nonzero(self._counts == 1, axis=1)

    def compute_fractions(self, rows: Array, contexts: Array, leave_one_out: bool) -> Array:
        """Return the smoothed conditional probability of each id in `rows`, given its context in `contexts`."""
        marginal_fractions = (self._id_totals[rows] - leave_one_out + _PSEUDOCOUNT) / self._one_count
        unseen_masses = self._unseen_masses[contexts]
        smoothed_counts = self._counts[contexts, rows] - leave_one_out + unseen_masses * marginal_fractions
        return smoothed_counts / (self._context_totals[contexts] - leave_one_out + unseen_masses)

    def compute_relative_frequencies(self, rows: Array) -> Array:
        """Return the count of ones of each id in `rows`, divided by the mean count."""
        return (self._id_totals[rows] + _PSEUDOCOUNT) * (len(self._id_totals) - 1) / self._one_count

    def sample_rows(self, contexts: Array, rng: np.random.Generator) -> Array:
        """Return a random row for each of `contexts`, sampled in proportion to the row's count in that context."""
        context_ends = np.cumsum(self._context_totals)[contexts]
        offsets = context_ends - rng.random(len(contexts)) * self._context_totals[contexts]
        return np.searchsorted(self._counts.cumsum(dtype=float), offsets) % self._counts.shape[1]


class SurprisalModel:
    """The rate model of the module docstring, estimated from the ones of `training`."""

    def __init__(self, model: FittedBooleanModel, training: TensorView) -> None:
        self._model = model
        self._block_count = model.expanded_factors[0].shape[1]
        self._category_count = (len(model.shape) + 1) * self._block_count + 1
        time_modes = find_time_modes(model.reference_schema.origin, model.reference_schema.ids)
        self._min_probabilities = _compute_min_probabilities(model, time_modes)
        self._context_mode = _select_context_mode(model, time_modes)
        context_count = 0 if self._context_mode is None else model.shape[self._context_mode]
        self._frequencies = [
            IdFrequencies(length, 0 if mode == self._context_mode else context_count)
            for mode, length in enumerate(model.shape)
        ]
        self._observed_counts = np.zeros(self._category_count)
        for cells in map(training.to_model_rows, training.iterate_chunks()):
            self._observed_counts += self._count_categories(cells)
            for mode, frequencies in enumerate(self._frequencies):
                frequencies.add_ones(cells[mode], self._get_contexts(cells, mode))
        for frequencies in self._frequencies:
            frequencies.compute_totals()
        sample_counts = self._count_categories(self._sample_cells())
        self._expected_counts = 1 + sample_counts * self._observed_counts.sum() / _SAMPLE_SIZE

    def _sample_cells(self) -> list[Array]:
        """Return random cells whose ids are independent given the context, which is sampled first."""
        rng = create_rng(0, "random cells")
        cells = [np.zeros(_SAMPLE_SIZE, int) for _ in self._model.shape]
        for mode in sorted(range(len(cells)), key=lambda mode: mode != self._context_mode):
            cells[mode] = self._frequencies[mode].sample_rows(self._get_contexts(cells, mode), rng)
        return cells

    def _get_contexts(self, cells: Sequence[Array], mode: int) -> Array:
        if self._context_mode is None or self._context_mode == mode:
            return np.zeros(len(cells[0]), int)
        return cells[self._context_mode]

    def _count_categories(self, cells: Sequence[Array]) -> Array:
        return np.bincount(self._classify_cells(cells), minlength=self._category_count)

    def _classify_cells(self, cells: Sequence[Array]) -> Array:
        """Return the category of each of `cells`.

        The category is b inside block b, (m + 1) * block_count + b adjacent to block b in mode m, and
        otherwise the last category.
        """
        masks = [row_masks.take(rows, axis=0) for row_masks, rows in zip(self._model.row_masks, cells, strict=True)]
        categories = np.full(len(cells[0]), self._category_count - 1)
        if not self._block_count:
            return categories
        containing_blocks = self._find_first_common_block(masks)
        outside_indices = np.flatnonzero(containing_blocks == self._block_count)
        masks = [mask.take(outside_indices, axis=0) for mask in masks]
        first_adjacent_blocks = containing_blocks[outside_indices]
        for excluded_mode in range(len(masks)):
            blocks = self._find_first_common_block([mask for mode, mask in enumerate(masks) if mode != excluded_mode])
            is_lower = blocks < first_adjacent_blocks
            first_adjacent_blocks = np.minimum(blocks, first_adjacent_blocks)
            categories[outside_indices[is_lower]] = (excluded_mode + 1) * self._block_count + blocks[is_lower]
        return np.where(containing_blocks < self._block_count, containing_blocks, categories)

    def _find_first_common_block(self, masks: list[Array]) -> Array:
        """Return, for each cell, the first block that is set in all of `masks`, or the block count if none is."""
        common_masks = functools.reduce(np.bitwise_and, masks)
        blocks = np.full(len(masks[0]), self._block_count, np.int32)
        for byte_index, byte_values in enumerate(common_masks.T):
            np.minimum(blocks, (8 * byte_index + _LEADING_BIT_INDEX).take(byte_values), out=blocks)
        return blocks

    def compute_surprisal(self, cells: Sequence[Array], leave_one_out: bool, ignored_mode: int | None = None) -> Array:
        """Return the surprisal in bits of a one at each of `cells`.

        With `leave_one_out`, each cell is a 1-valued training cell and is subtracted from the counts. The ids of
        `ignored_mode` are treated as equally frequent.
        """
        categories = self._classify_cells(cells)
        observed_counts = self._observed_counts[categories] - leave_one_out + 1
        rates = self._observed_counts.sum() * observed_counts / self._expected_counts[categories]
        for mode, frequencies in enumerate(self._frequencies):
            rates *= frequencies.compute_fractions(cells[mode], self._get_contexts(cells, mode), leave_one_out)
            if mode == ignored_mode:
                rates /= frequencies.compute_relative_frequencies(cells[mode])
        probabilities = -np.expm1(-rates)
        inside = np.flatnonzero(categories < self._block_count)
        probabilities[inside] = np.maximum(probabilities[inside], self._min_probabilities[categories[inside]])
        return -np.log2(probabilities.clip(min=1e-300)) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def _select_context_mode(model: FittedBooleanModel, time_modes: Sequence[int]) -> int | None:
    """Return the shortest mode that is neither in `time_modes` nor undirected, or None for unconditional fractions."""
    modes = [mode for mode in range(len(model.shape)) if mode not in (*time_modes, *model.undirected_modes)]
    if len(model.shape) <= 2 or not modes:
        return None
    shortest_mode = min(modes, key=model.shape.__getitem__)
    return shortest_mode if model.shape[shortest_mode] * sum(model.shape) < _MAX_CONTEXT_PAIRS else None


def _compute_min_probabilities(model: FittedBooleanModel, time_modes: Sequence[int]) -> Array:
    """Return the density of each block and then of each transpose, or 0 for a single fiber or a single time."""
    has_several_ids = np.array([np.count_nonzero(factor, axis=0) > 1 for factor in model.factors])
    is_recurring = has_several_ids[[mode for mode in time_modes if model.shape[mode] > 1]].all(axis=0)
    is_pattern = (has_several_ids.sum(axis=0) > 1) & is_recurring
    densities = model.arrays["blocks"][:, 0] / model.known_cell_counts.clip(min=1)
    return np.tile(np.where(is_pattern, densities, 0), 2)


def _iterate_scored_chunks(
    model: FittedBooleanModel, events: TensorView, ignored_mode: int | None = None, only_uncovered: bool = False
) -> Iterator[tuple[list[Array], Array, Array]]:
    """Yield chunks of the ones of `events`: their rows in its store, their surprisal, and whether each is covered.

    Rates are estimated from the model's training data, or from `events` if the training data is unavailable.
    """
    training = model.find_training_tensor() or events
    surprisal_model = SurprisalModel(model, training)
    leave_one_out = events.store.fingerprint == training.store.fingerprint
    for chunk in events.iterate_chunks():
        chunk = chunk.select(model.is_canonical(chunk.coordinates))
        if only_uncovered:
            chunk = chunk.select(model.estimate_cells(events.to_model_rows(chunk)) == 0)
        cells = events.to_model_rows(chunk)
        surprisal = surprisal_model.compute_surprisal(cells, leave_one_out, ignored_mode)
        yield chunk.coordinates, surprisal, model.estimate_cells(cells) > 0


def find_top_anomalies(
    model: FittedBooleanModel, events: TensorView, max_count: int, only_uncovered: bool = False
) -> tuple[list[Array], Array]:
    """Return the store rows and the surprisal of the `max_count` highest-scoring ones of `events`, highest first."""
    batches = [(np.empty((0, len(model.shape)), np.uint32), np.empty(0))]
    buffered_count = 0
    for cells, surprisal, _ in _iterate_scored_chunks(model, events, only_uncovered=only_uncovered):
        batches.append((np.stack(cells, axis=1, dtype=np.uint32, casting="unsafe"), surprisal))
        buffered_count += len(surprisal)
        if buffered_count > 2 * max_count:
            batches = [_select_top_cells(batches, max_count)]
            buffered_count = max_count
    top_cells, surprisal = _select_top_cells(batches, max_count)
    return list(top_cells.T), surprisal


def _select_top_cells(batches: list[tuple[Array, Array]], max_count: int) -> tuple[Array, Array]:
    cells, surprisal = map(np.concatenate, zip(*batches, strict=True))
    order = np.argsort(-surprisal, kind="stable")[:max_count]
    return cells[order], surprisal[order]


def score_ids(model: FittedBooleanModel, events: TensorView, mode: int) -> Array:
    """Return (count of ones, count of uncovered ones, score) for each id of `mode` in the store of `events`.

    The score is the total surprisal of the id's ones minus the mean for that many ones, so a high count alone does
    not raise it.
    """
    id_count = events.store.shape[mode]
    totals = np.zeros((3, id_count))
    counted_modes = model.undirected_modes if mode in model.undirected_modes else [mode]
    for cells, surprisal, is_covered in _iterate_scored_chunks(model, events, ignored_mode=mode):
        for counted_mode in counted_modes:
            rows = cells[counted_mode]
            totals += [np.bincount(rows, weights, id_count) for weights in (None, ~is_covered, surprisal)]
    totals[2] -= totals[0] * totals[2].sum() / max(totals[0].sum(), 1)
    return totals.T
