"""Convert a wide table's records to entries: one for each cell, with the column name as its last id."""

from collections import Counter

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.io import batches
from mpifact.io.inference.schema import Schema
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing.numbers import is_missing
from mpifact.io.source import Batch, SkipReason
from mpifact.storage import arrow


class Stacker:
    def __init__(self, schema: Schema, read_options: ReadOptions, input_spec: InputSpec) -> None:
        self._schema = schema
        self._read_options = read_options
        self._input_spec = input_spec
        # The id of each value column, for each level of the header.
        self.header = [
            arrow.from_strings(level[column_index] for column_index in schema.value_columns)
            for level in schema.levels.values()
        ]

    def stack_records(
        self,
        record_ids: list[pa.DictionaryArray],
        values: Array,
        categories: list[pa.DictionaryArray],
        skipped: Counter[SkipReason],
    ) -> Batch:
        """Return the cells of `values` and of the one-hot encoded `categories` as entries, in row-major order.

        Every record and every column gets an id, even if it has no entry.
        """
        header = self.header
        input_spec = self._input_spec
        record_count, value_count = values.shape
        # Only value columns can have unknown cells: a missing category corresponds to no single one-hot column.
        matrix = batches.encode_boolean_values(values) if input_spec.keep_unknown else values
        category_columns = []
        category_values = []
        for column_index, category in zip(self._schema.category_columns, categories, strict=True):
            category_header, offsets, indicators = self._encode_one_hot(column_index, batches.clean_ids(category))
            category_columns.append(len(header[0]) + offsets)
            category_values.append(indicators)
            header = list(map(pa.concat_arrays, zip(header, category_header, strict=True)))
        if categories:
            matrix = np.column_stack([matrix, *category_values])
        is_entry = batches.find_entries(matrix, input_spec.kind, skipped)
        entry_counts = np.count_nonzero(is_entry, axis=1)
        columns = np.broadcast_to(np.arange(value_count, dtype=np.int32), (record_count, value_count))
        if categories:
            columns = np.column_stack([columns, *category_columns])
        entry_columns = columns[is_entry]
        has_values = input_spec.kind not in ("ones", "cells") or input_spec.keep_unknown or input_spec.keep_counts
        row_ids = [
            batches.create_id_column(labels.dictionary, arrow.to_numpy(labels.indices).repeat(entry_counts))
            for labels in record_ids
        ]
        column_ids = [batches.create_id_column(level, entry_columns) for level in header]
        return Batch(row_ids + column_ids, matrix[is_entry] if has_values else None, skipped)

    def _encode_one_hot(self, column_index: int, category: pa.DictionaryArray) -> tuple[list[pa.Array], Array, Array]:
        """Expand the text column `category` to one column for each distinct text.

        Return the header levels of the one-hot columns, each row's one-hot column index, and each row's value: 1 for
        a known category, 0 for a blank cell under --blank-is-zero, and NaN for any other missing category.
        """
        texts = category.dictionary.cast(arrow.TEXT).to_pylist()
        codes = arrow.to_numpy(category.indices)
        missing_values = self._read_options.missing or ()
        is_known = np.array([not is_missing(text) and text not in missing_values for text in texts], bool)
        is_zero = [self._read_options.blank_is_zero and not text for text in texts]
        *outer_names, column_name = (level[column_index] for level in self._schema.levels.values())
        one_hot_names = [f"{column_name}={text}" for text in np.array(texts, object)[is_known]]
        header = [arrow.from_strings([name] * len(one_hot_names)) for name in outer_names]
        header.append(arrow.from_strings(one_hot_names))
        offsets = is_known.cumsum() - 1
        indicators = np.where(is_known, 1, np.where(is_zero, 0, np.nan))
        return header, offsets[codes], indicators[codes]
