"""Fold-in of records that are not in the training data: their factor rows are solved from their observed values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mpifact.common import mute_log
from mpifact.completion.fold_in import fold_entries, get_record_mode, has_training_conflicts
from mpifact.completion.model import FittedCompletionModel
from mpifact.errors import require
from mpifact.io.inference.missing_codes import find_missing_codes, report_codes
from mpifact.io.tensor_input import NoEntriesError, TensorInput
from mpifact.models.fitted_model import CELLS_PER_BATCH
from mpifact.storage import arrow, ids
from mpifact.storage.store import Chunk


@dataclass(frozen=True)
class Observations:
    """The observed values of a table. The coordinates of `entries` index the table's `mode_ids`, not a model's ids."""

    mode_ids: list[ids.Ids]
    entries: Chunk
    missing_codes: list[float]  # The sentinel values that were inferred to denote missing data.


def read_observations(source: TensorInput) -> Observations:
    """Return the observed values of the data that `source` reads, on every process."""
    order = len(source.first_source.names)
    with mute_log():
        try:
            local_batches = [
                batch for batch in source.reopen("values").iterate_batches(CELLS_PER_BATCH) if batch is not None
            ]
        except NoEntriesError:
            local_batches = []
    batches = [batch for process_batches in source.comm.allgather(local_batches) for batch in process_batches]
    vocabularies = [ids.Vocabulary() for _ in range(order)]
    coordinates = [
        np.concatenate([np.empty(0, np.int64), *vocabulary.encode_columns([batch.ids[mode] for batch in batches])])
        for mode, vocabulary in enumerate(vocabularies)
    ]
    entries = Chunk(coordinates, np.concatenate([np.empty(0), *(batch.values for batch in batches)]))
    mode_ids = [vocabulary.distinct_ids for vocabulary in vocabularies]
    should_infer_codes = len(entries) and source.read_options.infers_codes
    codes: list[float] = []
    if should_infer_codes:
        codes = find_missing_codes(entries, mode_ids, source.name, source.first_source.variable_modes)
    is_code = np.isin(entries.values_or_ones, codes)
    report_codes(codes, int(is_code.sum()), source.name)
    return Observations(mode_ids, entries.select(~is_code), codes)


def adapt_model(
    model: FittedCompletionModel, source: TensorInput, observations: Observations, are_all_new: bool
) -> FittedCompletionModel:
    """Return a model that has rows for the records of `source` which `model` lacks.

    A label that also occurs in training denotes a new record if `are_all_new`, or if it is an integer and the values in
    `observations` conflict with the training values. The returned model then has only the new records in that mode.
    """
    mode_ids = observations.mode_ids
    entries = observations.entries
    is_matrix = source.first_source.origin.form != "long"
    record_mode = get_record_mode(model, source.first_source.origin)
    if is_matrix:  # Columns that are not in the model have no factor rows, so their entries are dropped.
        is_known_column = ids.find_rows(model.ids[len(mode_ids) - 1], mode_ids[-1]) >= 0
        require(is_known_column.any() or not len(entries), f"{source.name}: none of its columns occurs in the model")
        entries = entries.select(is_known_column[entries.coordinates[-1]])
    has_numbered_records = is_matrix and mode_ids[record_mode].type == pa.int64()
    if not (are_all_new or (has_numbered_records and has_training_conflicts(model, mode_ids, entries))):
        return fold_entries(model, mode_ids, entries)
    if not len(entries):  # A mode needs at least one row. The empty label cannot collide with a real label.
        mode_ids = [arrow.from_strings([""]) if mode == record_mode else labels for mode, labels in enumerate(mode_ids)]
    return fold_entries(model, mode_ids, entries, replaced_mode=record_mode)
