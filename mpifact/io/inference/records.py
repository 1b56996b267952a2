"""Determine which rows of a wide table are records, and which of its label columns are modes.

Every row is one record, except blank separator rows, footnotes and summaries. Two records never share their ids: if the
labels do not identify the rows, the record's number does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.io.batches import create_id_column, find_blank_rows, has_line_break
from mpifact.io.inference.statistic_rows import NO_STATISTIC, identify_statistics
from mpifact.io.inference.summary_evidence import has_summary_hint
from mpifact.io.inference.summary_rows import find_summary_rows
from mpifact.io.source import SkipReason
from mpifact.storage import arrow, ids

_FOOTNOTE_PATTERN = r"(?i)^(\*|(source|note)s? ?:)"
# The maximum word count of a label. A last row with no value is a footnote if its label has more words than this
# limit and than any other label.
_MAX_LABEL_WORDS = 2
# The minimum fraction of label combinations that must occur for several label columns to be separate modes.
MIN_CROSSED_DENSITY = 0.2


@dataclass(frozen=True)
class RowDigest:
    """The data that the first pass retains for a range of rows."""

    labels: list[pa.DictionaryArray]
    sampled_values: Array  # The values of a few sampled columns, used to detect summary rows.
    has_value: Array
    has_text: Array  # Whether each row has text in a non-label column. Set only for rows with no value.


class LabelColumn:
    """The dictionary-encoded labels of one column, for all rows."""

    def __init__(self, chunks: Sequence[pa.DictionaryArray]) -> None:
        vocabulary = ids.Vocabulary()
        self.codes = np.concatenate(vocabulary.encode_columns(list(chunks)))
        self.distinct = vocabulary.distinct_ids
        self.is_blank = np.broadcast_to(find_blank_rows(create_id_column(self.distinct, self.codes)), len(self.codes))

    def match(self, pattern: str) -> Array:
        """Return whether each row's label matches `pattern`."""
        if self.distinct.type != arrow.TEXT:
            return np.zeros(len(self.codes), bool)
        return arrow.to_numpy(pc.match_substring_regex(self.distinct, pattern))[self.codes]

    def count_words(self) -> Array:
        """Return the number of words in each row's label."""
        return arrow.to_numpy(pc.count_substring_regex(self.distinct.cast(arrow.TEXT), r"\S+"))[self.codes]

    def compute_checksum(self, is_record: Array) -> str:
        """Return a checksum of the labels of the rows with `is_record`, in row order."""
        return ids.compute_checksum([self.distinct.cast(arrow.TEXT).take(arrow.from_numpy(self.codes[is_record]))])

    def get_label(self, row: int) -> str:
        return str(self.distinct[int(self.codes[row])].as_py())


class TableRows:
    """All rows of a table, built from a sequence of `RowDigest` objects in row order."""

    def __init__(self, digests: Sequence[RowDigest]) -> None:
        self.labels = [LabelColumn(chunks) for chunks in zip(*(digest.labels for digest in digests), strict=True)]
        self._sampled_values = np.concatenate([digest.sampled_values.T for digest in digests], axis=1).T
        self._has_value = np.concatenate([digest.has_value for digest in digests])
        self._has_text = np.concatenate([digest.has_text for digest in digests])

    def __len__(self) -> int:
        return len(self._has_value)

    def describe_row(self, row: int) -> str:
        """Return the row's labels, or its 1-based row number if it has no labels."""
        return " ".join(filter(None, (column.get_label(row) for column in self.labels))) or f"row {row + 1}"

    def find_summaries(self) -> Array:
        """Return the indices of the summary rows. A blank label is a hint, as is a word such as "total"."""
        has_hint = np.zeros(len(self), bool)
        statistics = np.full(len(self), NO_STATISTIC, np.int8)
        for column in self.labels:
            has_hint |= has_summary_hint(column.distinct)[column.codes]
            statistics = np.maximum(statistics, identify_statistics(column.distinct)[column.codes])
            if column.is_blank.mean() < 0.5:
                has_hint |= column.is_blank
        return np.flatnonzero(find_summary_rows(self._sampled_values, has_hint & self._has_value, statistics))

    def find_non_records(self, summary_rows: Array, has_text_columns: bool, is_text: bool) -> dict[SkipReason, Array]:
        """Return a mask of the rows that are not records, for each reason to skip them.

        With no labels and no `has_text_columns`, a blank row is a record whose values are all missing, unless it is
        at the end of a text file (`is_text`).
        """
        has_no_data = ~self._has_value & ~self._has_text
        is_blank = np.all([has_no_data, *(column.is_blank for column in self.labels)], axis=0)
        last_data_row = np.flatnonzero(~has_no_data).max(initial=len(self) if has_no_data.all() else 0)
        is_trailing = np.arange(len(self)) > last_data_row
        is_separator = is_blank if self.labels or has_text_columns else is_blank & is_trailing & is_text
        is_summary = np.zeros(len(self), bool)
        is_summary[summary_rows] = True
        is_footnote = np.zeros(len(self), bool)
        if self.labels and has_no_data.any():
            is_below_table = np.logical_or.accumulate(is_separator & is_trailing & is_text)
            is_footnote = has_no_data & ~is_separator & (self.labels[0].match(_FOOTNOTE_PATTERN) | is_below_table)
            if is_text and is_trailing.any():
                word_counts = self.labels[0].count_words()
                is_footnote |= is_trailing & (word_counts > max(_MAX_LABEL_WORDS, word_counts[~has_no_data].max()))
        return {SkipReason.EMPTY: is_separator, SkipReason.COMMENT: is_footnote, SkipReason.TOTAL: is_summary}

    def choose_modes(self, is_record: Array, min_density: float) -> list[int]:
        """Return the indices of the label columns that identify the records: one, several or none.

        Several qualify only if a fraction `min_density` of their combinations occurs in the rows with `is_record`.
        """
        record_count = int(is_record.sum())
        codes = {}
        lengths = {}
        for index, column in enumerate(self.labels):
            if not (column.is_blank | has_line_break(column.distinct)[column.codes])[is_record].any():
                codes[index] = column.codes[is_record]
                lengths[index] = np.count_nonzero(np.bincount(codes[index]))
                if lengths[index] == record_count:
                    return [index]
        modes = list(codes)
        if not _are_rows_distinct([codes[mode] for mode in modes]):
            return []
        # Try to drop columns in ascending order of id count, for example a region column before a store column.
        for mode in sorted(modes, key=lambda mode: (lengths[mode], -mode)):
            if _are_rows_distinct([codes[other] for other in modes if other != mode]):
                modes.remove(mode)
        is_crossed = record_count >= min_density * math.prod(lengths[mode] for mode in modes)
        return modes if is_crossed else []


def _are_rows_distinct(columns: Sequence[Array]) -> bool:
    """Return whether no two rows have the same codes in all of `columns`."""
    if not columns:
        return False
    keys = columns[0].astype(np.int64)
    for column in columns[1:]:
        if keys.max(initial=0) >= 2**31:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * (int(column.max(initial=0)) + 1) + column
    keys.sort()
    return bool(np.diff(keys).all())
