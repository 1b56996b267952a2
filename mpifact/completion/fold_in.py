"""Fold new entries into a fitted model with no refit: match their ids, and give the new ids factor rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array, format_count, log, mute_log
from mpifact.completion.model import FittedCompletionModel
from mpifact.completion.new_rows import extend_model, solve_new_rows
from mpifact.errors import AmbiguousInputError
from mpifact.io.chronology import merge_ids
from mpifact.io.formats.store_reader import get_origin
from mpifact.io.options import Origin, ReadOptions
from mpifact.io.tensor_input import Data, TensorInput, get_input_paths
from mpifact.models import folded_text
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids
from mpifact.storage.randomness import hash_coordinates
from mpifact.storage.store import Chunk

_MODE_PASS_COUNT = 5  # The number of passes over the modes, if several modes have new ids.
_MAX_COMPARED_CELL_COUNT = 1000  # The number of cells at which the comparison with the training data stops.
_MAX_CONFLICT_FRACTION = 0.05  # The fraction of conflicting cells above which the records are not the training records.


def fold_in_data(model: FittedCompletionModel, data: Data, read_options: ReadOptions) -> FittedCompletionModel:
    """Return a model that has rows for the new ids in `data`, and that counts its entries as seen. Numbered records
    that are not training records get the numbers after the model's last."""
    order = len(model.shape)
    comm = Communicator.create_serial()
    with model.open_tensor(data, comm, read_options) as tensor:
        table_ids = tensor.store.ids
        entries = Chunk.concatenate(list(tensor.iterate_chunks()), order)
        mode = get_record_mode(model, get_origin(tensor.store))
        is_numbered = tensor.store.has_dense_origin and table_ids[mode].type == model.ids[mode].type == pa.int64()
    mode_ids = list(table_ids)
    if is_numbered and not model.is_implicit and has_training_conflicts(model, mode_ids, entries):
        first_number = pc.max(model.ids[mode]).as_py() + 1
        mode_ids[mode] = ids.create_range(first_number, len(mode_ids[mode]))
        log.warning(f"the record ids conflict with the training ids; renumbering the records from {first_number}")
    _warn_of_uninformative_entries(_find_known_rows(model, mode_ids, entries))

    extended = fold_entries(model, mode_ids, entries)
    arrays = extended.arrays.unverified
    previous_cells = arrays.get("folded", np.empty((0, order), np.int64))
    arrays["folded"] = np.vstack([previous_cells, np.column_stack(_find_known_rows(extended, mode_ids, entries))])
    if not model.is_implicit and ("folded_values" in arrays or not len(previous_cells)):  # Version 2 kept no values.
        arrays["folded_values"] = np.r_[arrays.get("folded_values", []), entries.values_or_ones]
    text_blocks = _read_text_columns(model, data, read_options, table_ids, mode_ids)
    extended.cache[folded_text.MEMO_KEY] = [*model.cache.get(folded_text.MEMO_KEY, []), *text_blocks]
    extended.source_paths = [*model.source_paths, *(get_input_paths(data, comm) or ())]
    return extended


def _warn_of_uninformative_entries(known_rows: list[Array]) -> None:
    """Warn of the entries whose ids are all known, and of the entries whose ids are all new."""
    known_count = int(np.count_nonzero(np.min(known_rows, axis=0) >= 0))
    if known_count:
        log.warning(
            f"{format_count(known_count, 'entry')} with only known ids will be marked as observed and update no factor"
        )
    unknown_count = int(np.count_nonzero(np.max(known_rows, axis=0) < 0))
    if unknown_count:
        log.warning(
            f"found {format_count(unknown_count, 'entry')} with only unknown ids; their rows are poorly determined"
        )


def _read_text_columns(
    model: FittedCompletionModel,
    data: Data,
    read_options: ReadOptions,
    table_ids: Sequence[ids.Ids],
    model_ids: Sequence[ids.Ids],
) -> list[folded_text.FoldedText]:
    """Return the text of the records in `data`, if the training table has columns that are neither modes nor values."""
    origin = model.reference_schema.origin
    if origin.form != "wide" or model.is_implicit or origin.value_columns is None:
        return []
    if origin.width == len(origin.columns or ()) + len(origin.value_columns):
        return []
    with mute_log():
        source = TensorInput(
            data, model.apply_training_options(read_options), model.input_spec, Communicator.create_serial()
        )
    wide_reader = source.first_source.wide_reader
    return folded_text.read_folded_text(wide_reader, table_ids, model_ids) if wide_reader else []


def fold_entries(
    model: FittedCompletionModel, mode_ids: Sequence[ids.Ids], entries: Chunk, replaced_mode: int | None = None
) -> FittedCompletionModel:
    """Return a model with rows for the new ids of `entries`, whose coordinates are rows of `mode_ids`. In
    `replaced_mode` every id is new, and the model's ids are dropped."""
    known_rows = _find_known_rows(model, mode_ids, entries)
    extended_ids = list(model.ids[: len(mode_ids)])
    for mode, table_ids in enumerate(mode_ids):
        if mode == replaced_mode:
            known_rows[mode][:] = ids.UNSEEN
        new_rows = np.unique(entries.coordinates[mode][known_rows[mode] < 0])
        new_ids = table_ids.take(arrow.from_numpy(new_rows))
        if mode == replaced_mode:
            extended_ids[mode] = ids.merge_distinct([new_ids if len(new_ids) else table_ids])
        elif len(new_ids):
            extended_ids[mode] = _merge_new_ids(extended_ids[mode], new_ids, model.reference_schema.origin.date_format)
    extended = extend_model(model, extended_ids, replaced_mode)
    extended_entries = Chunk(_find_known_rows(extended, mode_ids, entries), entries.values_or_ones)
    modes = [mode for mode, rows in enumerate(known_rows) if (rows < 0).any()]
    for mode in modes * (_MODE_PASS_COUNT if len(modes) > 1 else 1):
        solve_new_rows(extended, model, mode, extended_entries.select(known_rows[mode] < 0))
    return extended


def _merge_new_ids(known_ids: ids.Ids, new_ids: ids.Ids, date_format: str | None) -> ids.Ids:
    """Return `known_ids` and `new_ids` merged in row order.

    No estimate depends on that order, so ambiguous dates are not an error.
    """
    try:
        return merge_ids([known_ids, new_ids], date_format)
    except AmbiguousInputError:
        return ids.merge_distinct([known_ids, new_ids])


def get_record_mode(model: FittedCompletionModel, origin: Origin) -> int:
    """Return the mode whose ids identify the records of a matrix with this `origin`: the longest that labels rows."""
    return max(range(max(len(origin.columns or ()), 1)), key=model.shape.__getitem__)


def has_training_conflicts(model: FittedCompletionModel, mode_ids: Sequence[ids.Ids], entries: Chunk) -> bool:
    """Return whether `entries` give other values for cells that training has, so that their ids must name other
    records. Without the training data, any entries are assumed to conflict."""
    training = model.find_training_tensor()
    if training is None or not len(entries):
        return bool(len(entries))
    keys = hash_coordinates(0, _find_known_rows(model, mode_ids, entries))
    order = np.argsort(keys)
    keys = keys[order]
    values = entries.values_or_ones[order]
    shared_count = conflict_count = 0
    for chunk in training.iterate_chunks():
        training_keys = hash_coordinates(0, training.to_model_rows(chunk))
        indices = keys.searchsorted(training_keys).clip(max=len(keys) - 1)
        is_shared = keys[indices] == training_keys
        shared_count += int(is_shared.sum())
        conflict_count += int(np.sum(~np.isclose(values[indices[is_shared]], chunk.values_or_ones[is_shared], atol=0)))
        if shared_count >= _MAX_COMPARED_CELL_COUNT:
            break
    return conflict_count > _MAX_CONFLICT_FRACTION * shared_count


def _find_known_rows(model: FittedCompletionModel, mode_ids: Sequence[ids.Ids], entries: Chunk) -> list[Array]:
    """Return the entries' rows in `model`, with UNSEEN for an id that it lacks."""
    triples = zip(model.ids, mode_ids, entries.coordinates, strict=False)
    return [ids.find_rows(model_ids, table_ids).take(rows).astype(np.int64) for model_ids, table_ids, rows in triples]
