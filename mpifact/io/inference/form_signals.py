"""Evidence for the rules of table_form.py, computed on demand from a table's sampled rows.

A signal is a phrase that says why the table may be wide, or None if that indication is absent.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from mpifact.io.inference.column_sample import SCATTERED_FRACTION, Column
from mpifact.io.inference.label_columns import (
    MAX_TYPICAL_ORDER,
    find_label_columns,
    have_common_pattern,
    is_named_as_ids,
    is_series,
)
from mpifact.io.inference.name_matching import TOTAL_NAMES, VALUE_NAMES, is_generic_value_name, normalize_name
from mpifact.io.inference.summary_evidence import has_summary_hint
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.table import Table
from mpifact.storage import arrow, limits

_MAX_FRACTIONAL_IDS = 100  # The maximum length of a mode with non-integer ids, unless the ids form a dense grid.
_UNIQUE_IDS_SIGNAL = "each row has unique ids"


@dataclass(frozen=True)
class FormEvidence:
    table: Table
    read_options: ReadOptions
    input_spec: InputSpec

    @cached_property
    def label_indices(self) -> list[int]:
        return find_label_columns(self.table, self.input_spec)

    @cached_property
    def data_indices(self) -> list[int]:
        """The indices of the columns that would hold values if the table were wide."""
        table = self.table
        indices = [
            index
            for index in table.long_form_columns
            if index not in self.label_indices and not table.is_timestamp(index)
        ]
        if self.input_spec.kind == "ones":
            return indices
        non_categorical_indices = [index for index in indices if not table.columns[index].is_categorical]
        return non_categorical_indices if len(non_categorical_indices) > 1 else indices

    @cached_property
    def data_columns(self) -> list[Column]:
        return [self.table.columns[index] for index in self.data_indices]

    @cached_property
    def _value_name_indices(self) -> list[int]:
        """The indices of the data columns with a name such as "value" or "rating"."""
        return [index for index in self.data_indices if normalize_name(self.table.columns[index].name) in VALUE_NAMES]

    @cached_property
    def _measurement_indices(self) -> list[int]:
        """The numeric or empty data columns that are not named as ids, or whose cells cannot be ids."""
        indices = []
        for index, column in zip(self.data_indices, self.data_columns, strict=True):
            is_empty = not any(column.cells) or (bool(self.label_indices) and not column.counts)
            if not (column.is_numeric or is_empty):
                continue
            if not is_named_as_ids(self.table, index) or column.has_scattered_fractions:
                indices.append(index)
        return indices

    @cached_property
    def _value_index(self) -> int | None:
        """The index of the column that would hold the values if the table were long."""
        if len(self._value_name_indices) == 1:
            return self._value_name_indices[0]
        return self._measurement_indices[-1] if self._measurement_indices else None

    @cached_property
    def _ambiguous_indices(self) -> list[int]:
        """The numeric columns that a long table would read as ids, although their names do not imply ids."""
        return [index for index in self._measurement_indices if index != self._value_index]

    @cached_property
    def _has_unique_text_labels(self) -> bool:
        """Whether a text column is a unique key of many rows. This evidence overrides a value-like column name."""
        table = self.table
        if not table.has_header or table.sample_row_count < 10:
            return False
        return any(table.columns[index].is_text and table.columns[index].is_unique for index in self.label_indices)

    @cached_property
    def has_column_named_value(self) -> bool:
        if self._value_index is None or self._has_unique_text_labels:
            return False
        return is_generic_value_name(self.table.columns[self._value_index].name)

    @cached_property
    def _has_single_value(self) -> bool:
        """Whether one column is the value and the other columns are auxiliary, as in ratings by user and item."""
        has_rating = any(normalize_name(column.name) == "rating" for column in self.data_columns)
        is_rating_table = has_rating and len(self.label_indices) > 1 and not self._has_unique_text_labels
        return self.has_column_named_value or is_rating_table

    @cached_property
    def _is_valid_matrix(self) -> bool:
        """Whether there are several data columns, none is text, and the labels identify the rows."""
        is_numeric = len(self.data_columns) > 1 and not any(column.is_text for column in self.data_columns)
        return is_numeric and self.table.is_unique_key(self.label_indices)

    @property
    def _has_many_columns(self) -> bool:
        return len(self._ambiguous_indices) > MAX_TYPICAL_ORDER

    @cached_property
    def has_strong_signal(self) -> bool:
        """Whether the signals exclude a long table."""
        if self._measurement_signal:
            return not self._may_have_fractional_ids()
        if self._header_signal or (self._boolean_signal and not self._may_have_boolean_ids()):
            return True
        has_row_labels = len(self.label_indices) == 1 and self.table.has_header
        return has_row_labels and bool(self._missing_cell_signal and self._unique_id_signal)

    @property
    def appears_matrix(self) -> bool:
        return self.has_strong_signal and self._is_valid_matrix

    @cached_property
    def appears_records(self) -> bool:
        """Whether the table has a row for each record and a named column for each variable."""
        table = self.table
        if len(self.data_indices) < 2 or not table.has_header or self.input_spec.kind == "ones":
            return False
        if self._has_single_value:
            return False
        if self.has_strong_signal and (self._measurement_signal or self._header_signal):
            return True
        has_text = any(table.columns[index].is_text for index in table.long_form_columns)
        return bool((has_text and self._missing_cell_signal) or (self._has_many_columns and self._unique_id_signal))

    @property
    def appears_wide(self) -> bool:
        return self.appears_matrix or self.appears_records

    @property
    def first_signal(self) -> str | None:
        """The first of the signals that can make a table wide, in order of strength."""
        return (
            self._measurement_signal
            or self._header_signal
            or self._boolean_signal
            or self._missing_cell_signal
            or self._unique_id_signal
        )

    @cached_property
    def _measurement_signal(self) -> str | None:
        """Evidence for wide form: a column has non-integer numbers. Such numbers may be ids, as doses are, only if they
        repeat and have few combinations."""
        table = self.table
        row_count = table.sample_row_count
        fractional_indices = [index for index in self._ambiguous_indices if table.columns[index].has_fractions]
        if not fractional_indices:
            return None
        lengths = [len(table.columns[index].counts) for index in fractional_indices]
        grid_size = math.prod(
            len(table.columns[index].counts) for index in table.long_form_columns if index != self.data_indices[-1]
        )
        is_complete = all(table.columns[index].counts.total() > 0.95 * row_count for index in fractional_indices)
        max_length = row_count / 2 if self.has_column_named_value else min(row_count / 2, _MAX_FRACTIONAL_IDS)
        has_repeats = max(lengths) <= max_length or (grid_size <= 2 * row_count and max(lengths) < row_count)
        if is_complete and has_repeats and (self.has_column_named_value or math.prod(lengths) <= 10 * row_count):
            return None
        return f"column {table.get_column_name(fractional_indices[0])} holds measurements"

    def _may_have_fractional_ids(self) -> bool:
        """Return whether the data columns before the last could be ids, although some have fractions.

        Ids need few distinct values; more are allowed if the last column rarely repeats or is named as a value. Three
        or more fractional columns must not have far more combinations than there are rows.
        """
        row_count = self.table.sample_row_count
        *leading_columns, last_column = self.data_columns
        is_last_named_value = self._value_name_indices == self.data_indices[-1:]
        if is_last_named_value or len(last_column.counts) >= SCATTERED_FRACTION * row_count:
            max_length = SCATTERED_FRACTION * row_count
        else:
            max_length = row_count / 5
        are_short = all(not column.has_missing_cells and len(column.counts) < max_length for column in leading_columns)
        lengths = [len(column.counts) for column in leading_columns if column.has_fractions]
        is_grid = len(lengths) < 3 or math.prod(lengths) <= 100 * row_count
        return (are_short and is_grid) or self._has_single_value

    @cached_property
    def _header_signal(self) -> str | None:
        """Evidence for wide form: the header holds the ids of one mode, and not the names of modes."""
        if not self._ambiguous_indices:
            return None
        names = arrow.from_strings(column.name for column in self.data_columns)
        series = arrow.filter_by_mask(names, ~has_summary_hint(names)).to_pylist()
        if self.label_indices and is_series(series):
            return f"its header is a series from {series[0]} to {series[-1]}"
        if self.label_indices == [0] and self.table.has_row_names and self.table.columns[0].is_text:
            return "it has row names"
        if len(self.data_columns) > limits.MAX_ORDER:
            return f"it has {len(self.data_columns)} columns"
        return None

    @cached_property
    def _boolean_signal(self) -> str | None:
        """Evidence for wide form: all data columns are Boolean. Mixed number formats may instead indicate a long table
        with the ids 0 and 1 and the value 1.0."""
        table = self.table
        columns = self.data_columns
        if not self._ambiguous_indices or table.sample_row_count < 2:
            return None
        if not all(column.is_boolean or not column.counts for column in columns):
            return None
        has_one_format = len({column.has_decimal_marks for column in columns}) == 1
        is_uniform = has_one_format or table.has_header or len(columns) > MAX_TYPICAL_ORDER
        distinct_cells = {cell for column in columns for cell in column.counts}
        is_varied = len(distinct_cells) > 1 or any(column.has_missing_cells for column in columns)
        # Constant rows without labels would be a long table that lists a single cell repeatedly.
        is_unlabelled = len(table.long_form_columns) == len(columns) and table.sample_row_count > 2
        is_significant = (is_uniform or columns[0].has_missing_cells) and (self._is_valid_matrix or len(columns) > 3)
        return "its columns hold only 0 and 1" if (is_varied or is_unlabelled) and is_significant else None

    def _may_have_boolean_ids(self) -> bool:
        """Return whether a few unnamed columns of 0 and 1 could list the cells of a very small tensor."""
        table = self.table
        if table.has_header or len(self.data_columns) + 2 * len(self.label_indices) > 4:
            return False
        has_missing_cells = any(column.has_missing_cells for column in self.data_columns)
        return not has_missing_cells and table.is_unique_key(table.long_form_columns)

    @cached_property
    def _missing_cell_signal(self) -> str | None:
        """Evidence for wide form: a numeric column has missing cells, outside total rows and rows with no ids, such as
        a row of units."""
        table = self.table
        id_columns = [table.columns[index].cells for index in table.long_form_columns[:-1]]
        if not id_columns:
            return None
        is_small_matrix = self._is_valid_matrix and table.sample_row_count <= 50
        for index in self._ambiguous_indices:
            column = table.columns[index]
            rows = [row for row, cell in enumerate(column.cells) if cell not in column.counts]
            rows = [row for row in rows if normalize_name(id_columns[0][row]) not in TOTAL_NAMES]
            missing_count = sum(len(id_columns) < 3 or any(cells[row] for cells in id_columns) for row in rows)
            if missing_count >= max(2, 0.02 * table.sample_row_count) or (missing_count and is_small_matrix):
                return f"column {table.get_column_name(index)} has missing cells"
        return None

    @cached_property
    def _unique_id_signal(self) -> str | None:
        """Evidence for wide form: in long form each id would have one entry, too few to estimate factors."""
        if not (self._is_valid_matrix and self._ambiguous_indices) or self.has_column_named_value:
            return None
        columns = [self.table.columns[index] for index in self._ambiguous_indices]
        is_scattered = [len(column.counts) >= SCATTERED_FRACTION * column.counts.total() for column in columns]
        if self.label_indices:
            return _UNIQUE_IDS_SIGNAL if self._has_unique_labelled_rows(columns, is_scattered) else None
        if self._value_name_indices or self.input_spec.kind == "ones":
            return None
        if self.table.has_header and have_common_pattern([column.name for column in self.data_columns]):
            return f"its last column, {self.data_columns[-1].name}, is named like the others"
        return _UNIQUE_IDS_SIGNAL if self._has_unique_unlabelled_rows(is_scattered) else None

    def _has_unique_labelled_rows(self, ambiguous_columns: list[Column], is_scattered: list[bool]) -> bool:
        has_one_label = len(self.label_indices) == 1
        is_varied = any(len(column.counts) > 1 or column.has_missing_cells for column in ambiguous_columns)
        min_row_count = 5 if self._value_name_indices or not has_one_label else 2
        is_significant = (self.table.has_header or len(self.data_indices) > 2) and (has_one_label or any(is_scattered))
        return is_varied and is_significant and self.table.sample_row_count >= min_row_count

    def _has_unique_unlabelled_rows(self, is_scattered: list[bool]) -> bool:
        table = self.table
        last_column = self.data_columns[-1]
        is_last_like_others = len(self.data_indices) > 3 and not last_column.has_decimal_marks
        if any(is_scattered) and is_last_like_others and table.has_header and table.sample_row_count >= 50:
            return True
        has_enough_rows = (table.has_header or is_last_like_others) and table.sample_row_count >= 5
        return all(is_scattered) and table.is_fully_sampled and (last_column.has_missing_cells or has_enough_rows)

    @property
    def extra_column_signal(self) -> str | None:
        """Evidence for wide form: the table has many numeric columns, or its leading columns are a unique key although
        random combinations of their ids would have duplicates."""
        table = self.table
        if self._value_name_indices:
            return None
        key = self._find_leading_key()
        if key:
            combination_count = math.prod(len(table.columns[index].counts) for index in key)
            are_duplicates_expected = table.sample_row_count**2 >= 3 * combination_count
            is_varied = any(
                len(table.columns[index].counts) > 1 for index in self._ambiguous_indices if index not in key
            )
            if are_duplicates_expected and (len(key) > 1 or table.is_fully_sampled) and is_varied:
                return f"each row has a unique {' and '.join(map(table.get_column_name, key))}"
        return f"it has {len(self.data_indices)} numeric columns" if self._has_many_columns else None

    def _find_leading_key(self) -> list[int] | None:
        """Return the shortest prefix of up to 3 columns that identifies the rows and leaves 2 or more columns."""
        table = self.table
        if not table.has_header or table.sample_row_count <= 2:
            return None
        for length in range(1, min(len(table.long_form_columns) - 1, 4)):
            if table.is_unique_key(table.long_form_columns[:length]):
                return table.long_form_columns[:length]
        return None

    @cached_property
    def blank_text_signal(self) -> str | None:
        """Evidence for wide form: a text column has many empty cells, as in a matrix of check marks or in padded
        transaction rows."""
        for index in self.table.long_form_columns:
            if self.table.columns[index].has_many_blanks:
                return f"column {self.table.get_column_name(index)} has many blanks"
        return None
