"""Imputation of the missing cells of a table, in blocks of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from mpifact.common import Array, format_count, format_truncated_list, log, mute_log
from mpifact.errors import require
from mpifact.io import batches
from mpifact.io.formats import table_copies
from mpifact.io.inference.label_columns import have_common_pattern
from mpifact.io.inference.schema import Schema
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.table_reader import RecordBlock, TableReader
from mpifact.io.tensor_input import Data, TensorInput
from mpifact.models import folded_text
from mpifact.models.fitted_model import CELLS_PER_BATCH, Estimator, FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids
from mpifact.storage.randomness import hash_coordinates

_MAX_LISTED_RECORDS = 8  # The maximum number of row labels in a warning.


@dataclass(frozen=True)
class FilledBlock:
    """Consecutive rows of a table. The arrays have a column for each value column of its schema."""

    values: Array  # Observed values and estimates. A cell that cannot be filled is NaN.
    is_filled: Array
    # Standard deviations of the estimates: 0 in observed cells, and in all cells without `with_deviations`.
    deviations: Array
    read_text: Callable[[Sequence[int]], list[pa.Array]]  # Returns the original text of the columns at these indices.


def create_estimator(model: FittedModel, with_deviations: bool) -> Estimator:
    """Return a function that computes each cell's estimate and standard deviation, which is 0 unless `with_deviations`.

    The estimate of a cell that was folded in is its observed value.
    """
    estimate_with_std = model.create_std_estimator() if with_deviations else None
    has_folded_values = "folded_values" in model.arrays.unverified
    folded_keys = hash_coordinates(0, model.arrays["folded"].T) if has_folded_values else np.empty(0, np.uint64)
    keys, key_indices = np.unique(folded_keys, return_inverse=True)
    if has_folded_values:
        folded_means = np.bincount(key_indices, model.arrays["folded_values"]) / np.bincount(key_indices)

    def estimate(rows: Sequence[Array]) -> Array:
        if estimate_with_std:
            estimates = estimate_with_std(rows)
        else:
            estimates = np.c_[model.estimate_cells(rows), np.zeros(len(rows[0]))]
        if len(keys):
            cell_keys = hash_coordinates(0, rows)
            indices = keys.searchsorted(cell_keys).clip(max=len(keys) - 1)
            is_folded = keys[indices] == cell_keys
            estimates[is_folded, 0] = folded_means[indices[is_folded]]
            estimates[is_folded, 1] = 0
        return estimates

    return estimate


def find_empty_columns(model: FittedModel) -> Array:
    """Return whether each id of the last mode is a column that cannot be estimated.

    Such a column has no value in the training data, and the other columns may be in different units.
    """
    last_mode = len(model.shape) - 1
    original = model
    while "original" in original.cache:  # Only the model before any fold-in has the same ids as the store.
        original = original.cache["original"]
    training = original.find_training_tensor() if model.input_spec.kind == "values" else None
    if training is None or not training.store.has_dense_origin:
        return np.zeros(model.shape[last_mode], bool)
    is_empty = np.ones(model.shape[last_mode], bool)
    model_rows = ids.find_rows(model.ids[last_mode], training.store.ids[last_mode])
    is_empty[model_rows] = np.diff(training.store.read_offsets(last_mode)) == 0
    if "folded" in model.arrays.unverified:
        is_empty[model.arrays["folded"][:, last_mode]] = False
    is_standardised = f"scales/{last_mode + 1}" in model.arrays.unverified
    has_common_unit = (
        is_empty.any() and not is_standardised and have_common_pattern(list(map(str, model.labels[last_mode])))
    )
    return is_empty & (not has_common_unit)


def warn_empty_columns(column_names: list[str]) -> None:
    if column_names:
        log.warning(
            f"not filling {format_count(len(column_names), 'column')} with no value in training: "
            f"{format_truncated_list(column_names)}"
        )


class TableFiller:
    """Fills a table row by row, so that time and memory are proportional to the table's size and not the tensor's."""

    def __init__(self, model: FittedModel, source: TensorInput, appends_folded_rows: bool = False) -> None:
        first_source = source.first_source
        require(source.is_one_table, f"{source.name} is not a table, so it has no rows to fill; see predict")
        self._model = model
        self._wide_reader = first_source.wide_reader
        self._appends_folded_rows = appends_folded_rows
        self.reader: TableReader = first_source.reader
        self.schema: Schema = (first_source.wide_reader or first_source.reader).schema
        require(self.schema.value_columns, f"{source.name} has no column of values to fill")
        self.filled_count = 0
        self._empty_record_count = 0
        self._empty_record_labels: list[str] = []
        # For each mode that the header encodes, the model row of each value column.
        self._column_rows: list[Array] = []
        self._is_fillable = np.ones(len(self.schema.value_columns), bool)
        if self._wide_reader:
            header_modes = range(len(model.shape) - len(self.schema.levels), len(model.shape))
            pairs = zip(header_modes, self._wide_reader.column_ids, strict=True)
            self._column_rows = [ids.find_rows(model.ids[mode], labels) for mode, labels in pairs]
            is_known = np.min(self._column_rows, axis=0) >= 0
            self._is_fillable = is_known & ~find_empty_columns(model)[self._column_rows[-1]]
            unfilled = np.array(self.schema.value_columns)[~self._is_fillable]
            warn_empty_columns([self.reader.table.get_column_name(column_index) for column_index in unfilled.tolist()])

    @classmethod
    def open_training_table(cls, model: FittedModel, table: Data = None) -> TableFiller | None:
        """Return a filler for `table`, the object that was fitted.

        If `table` is None, use the store's copy of the training table, and return None if there is no such copy.
        """
        origin = model.reference_schema.origin
        is_folded = "folded" in model.arrays.unverified
        read_options = model.apply_training_options(ReadOptions())
        if table is None:
            table = table_copies.open_copy(model.get_training_tensor().store)
            if table is None or (is_folded and origin.form != "wide"):
                return None
            read_options = replace(table.read_options, missing=origin.missing)
        input_spec = InputSpec("values", model.reference_schema, row_id_policy="training")
        with mute_log():
            source = TensorInput(table, read_options, input_spec, Communicator.create_serial())
        return cls(model, source, is_folded)

    def fill_blocks(self, with_deviations: bool) -> Iterator[FilledBlock]:
        """Yield the filled rows of the table, in input order. Call this at most once."""
        estimate = create_estimator(self._model, with_deviations)
        blocks = (
            self._wide_reader.iterate_records() if self._wide_reader else self.reader.iterate_records(CELLS_PER_BATCH)
        )
        for records in blocks:
            yield self._fill_records(records, estimate)
        if self._empty_record_count:
            log.warning(
                f"filled {format_count(self._empty_record_count, 'row')} with no observed value: "
                f"{format_truncated_list(self._empty_record_labels, _MAX_LISTED_RECORDS)}"
            )
        if self._appends_folded_rows:
            yield self._fill_folded_rows(estimate)

    def _fill_records(self, records: RecordBlock, estimate: Estimator) -> FilledBlock:
        model = self._model
        is_data = ~batches.find_rows_with_ids(records.record_ids, model.reference_schema.origin.summary_ids)
        pairs = zip(model.ids, records.record_ids, strict=False)
        model_rows = [ids.find_column_rows(mode_ids, column)[is_data] for mode_ids, column in pairs]
        if self._wide_reader:
            self._count_empty_records(records)
        read_text = partial(self.reader.read_text, records.part, records.span, row_count=len(records.values))
        return self._fill_values(records.values.copy(), records.record_rows[is_data], model_rows, estimate, read_text)

    def _count_empty_records(self, records: RecordBlock) -> None:
        """Count the `records` with no observed value, for a warning that such a row may be a section heading."""
        empty_indices = np.flatnonzero(np.isnan(records.values).all(axis=1)[records.record_rows])
        self._empty_record_count += len(empty_indices)
        for index in empty_indices[: max(0, _MAX_LISTED_RECORDS + 1 - len(self._empty_record_labels))].tolist():
            self._empty_record_labels.append(" ".join(str(column[index].as_py()) for column in records.record_ids))

    def _fill_folded_rows(self, estimate: Estimator) -> FilledBlock:
        """Return a row for each record that was folded in and that the training table lacks."""
        model = self._model
        row_mode_count = len(model.shape) - len(self._column_rows)
        records = np.unique(model.arrays["folded"][:, :row_mode_count], axis=0)
        stored_rows = model.get_training_tensor().model_rows
        is_new = np.any([~np.isin(records[:, mode], stored_rows[mode]) for mode in range(row_mode_count)], axis=0)
        model_rows = list(records[is_new].T)
        row_count = int(is_new.sum())
        labels = {
            label.column: model.ids[mode].take(arrow.from_numpy(model_rows[mode])).cast(arrow.TEXT)
            for mode, label in enumerate(self.schema.modes)
        }

        text_blocks = model.cache.get(folded_text.MEMO_KEY, [])

        def read_column(column_index: int) -> pa.Array:
            if column_index in labels:
                return labels[column_index]
            return folded_text.get_folded_cells(
                text_blocks, self.reader.table.get_column_name(column_index), model.ids, model_rows
            )

        values = np.full((row_count, len(self.schema.value_columns)), np.nan)
        return self._fill_values(
            values, np.arange(row_count), model_rows, estimate, lambda columns: list(map(read_column, columns))
        )

    def _fill_values(
        self,
        values: Array,
        record_rows: Array,
        model_rows: list[Array],
        estimate: Estimator,
        read_text: Callable[[Sequence[int]], list[pa.Array]],
    ) -> FilledBlock:
        """Return a block of `values` with its missing cells imputed. `record_rows` indexes the rows of `values` to
        impute, and `model_rows` has their model rows in each row mode."""
        records, columns = np.nonzero(np.isnan(values[record_rows]) & self._is_fillable)
        cells = record_rows[records], columns
        deviations = np.where(np.isnan(values), np.nan, 0.0)
        if len(records):
            coordinates = [*(rows[records] for rows in model_rows), *(rows[columns] for rows in self._column_rows)]
            values[cells], deviations[cells] = estimate(coordinates).T
        is_filled = np.zeros(values.shape, bool)
        is_filled[cells] = True
        self.filled_count += len(records)
        return FilledBlock(values, is_filled, deviations, read_text)
