"""Cell lists of a Boolean model: false negatives, false positives, and anomalous cells and ids."""

from collections.abc import Iterator

import numpy as np

from mpifact.boolean import anomalies
from mpifact.boolean.model import FittedBooleanModel
from mpifact.common import Array, log
from mpifact.models.tensor_view import TensorView
from mpifact.reports.cells import CellLabels, get_cell_labels
from mpifact.storage import arrow
from mpifact.storage.ids import UNSEEN
from mpifact.storage.store import CHUNK_SIZE

_MAX_ANOMALIES = 10**7


def iterate_uncovered_ones(model: FittedBooleanModel, tensor: TensorView) -> Iterator[CellLabels]:
    """Yield batches of the false negatives: the 1-valued cells of `tensor` that no block covers."""
    for chunk in tensor.iterate_chunks():
        cells = tensor.to_model_rows(chunk)
        is_listed = (model.estimate_cells(cells) == 0) & model.is_canonical(chunk.coordinates)
        yield get_cell_labels(model, tensor.store.ids, chunk.select(is_listed).coordinates)


def iterate_covered_zeros(model: FittedBooleanModel, tensor: TensorView) -> Iterator[CellLabels]:
    """Yield the zeros of `tensor` that a block covers, in a batch for each block and each of its rows in mode 0.

    A cell is listed only under the first block that covers it.
    """
    offsets = tensor.store.read_offsets(0)
    last_mode = len(model.shape) - 1
    factors = model.expanded_factors
    store_rows = {model_row: store_row for store_row, model_row in enumerate(tensor.model_rows[0].tolist())}
    for block in range(factors[0].shape[1]):
        members = [np.flatnonzero(factor[:, block]) for factor in factors]
        member_indices = [_compute_member_indices(factor[:, block]) for factor in factors]
        for row in members[0].tolist():
            is_zero = np.ones([len(rows) for rows in members[1:]], bool)
            if row in store_rows:
                start, stop = offsets[store_rows[row] : store_rows[row] + 2]
                entries = tensor.read_coordinates(last_mode, start, stop, with_unknown=True)
                indices = np.array(
                    [member_indices[mode][tensor.model_rows[mode][entries[mode]]] for mode in range(1, last_mode + 1)]
                )
                is_zero[tuple(indices[:, (indices != UNSEEN).all(axis=0)])] = False
            cells = [rows[index] for rows, index in zip(members[1:], is_zero.nonzero(), strict=True)]
            cells.insert(0, np.full(len(cells[0]), row))
            memberships = [factor[rows, :block] for factor, rows in zip(factors, cells, strict=True)]
            is_in_previous_block = np.all(memberships, axis=0).any(axis=1)
            is_listed = ~is_in_previous_block & model.is_canonical(cells)
            yield get_cell_labels(model, model.ids, [rows[is_listed] for rows in cells])


def _compute_member_indices(is_member: Array) -> Array:
    """Return each row's index among the `is_member` rows, or UNSEEN. An extra last element maps UNSEEN to UNSEEN."""
    return np.append(np.where(is_member, is_member.cumsum(dtype=int) - 1, UNSEEN), UNSEEN)


def iterate_anomalous_ones(
    model: FittedBooleanModel, tensor: TensorView, max_count: int = _MAX_ANOMALIES, only_uncovered: bool = False
) -> Iterator[tuple[CellLabels, Array]]:
    """Yield batches of the top `max_count` 1-valued cells by descending anomaly score, with the scores in bits."""
    cells, scores = anomalies.find_top_anomalies(model, tensor, max_count, only_uncovered)
    if len(scores) == _MAX_ANOMALIES:
        log.warning(f"listing only the {max_count:,} ones with the highest anomaly scores")
    for start in range(0, max(len(scores), 1), CHUNK_SIZE):
        span = slice(start, start + CHUNK_SIZE)
        yield get_cell_labels(model, tensor.store.ids, [rows[span].copy() for rows in cells]), scores[span, None]


def rank_anomalous_ids(model: FittedBooleanModel, tensor: TensorView, mode: int) -> tuple[CellLabels, Array]:
    """Return the non-empty ids of `mode` by descending anomaly score, with a row of statistics for each id.

    The columns are the count of 1-valued cells, the false negative count and the anomaly score.
    """
    statistics = anomalies.score_ids(model, tensor, mode)
    order = np.argsort(-statistics[:, 2], kind="stable")
    order = order[statistics[order, 0] > 0]
    return [model.to_display_labels(mode, tensor.store.ids[mode].take(arrow.from_numpy(order)))], statistics[order]
