"""Operations on dictionary-encoded id columns, and the construction of batches from id and value columns."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.errors import InputError
from mpifact.io.source import Batch, SkipReason
from mpifact.storage import arrow
from mpifact.storage.store import UNKNOWN_VALUE


def replace_labels(column: pa.DictionaryArray, labels: pa.Array) -> pa.DictionaryArray:
    """Return `column` with `labels` as its dictionary."""
    return pa.DictionaryArray.from_arrays(column.indices, labels, safe=False)


def clean_ids(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `column` with whitespace stripped from its ids. Raise InputError if an id contains a line break."""
    return require_single_lines(strip_spaces(column))


def strip_spaces(column: pa.DictionaryArray) -> pa.DictionaryArray:
    if column.dictionary.type == pa.int64():
        return column
    return replace_labels(column, pc.utf8_trim_whitespace(column.dictionary.cast(arrow.TEXT)))


def require_single_lines(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return `column`, or raise InputError if an id in `column` has a line break."""
    invalid_labels = arrow.filter_by_mask(column.dictionary, has_line_break(column.dictionary))
    if len(invalid_labels):
        label = invalid_labels[0].as_py()
        raise InputError(f"the id {label[:40]!r} has a line break or a null byte; correct it, or close its quote")
    return column


def has_line_break(labels: pa.Array) -> Array:
    """Return whether each of `labels` contains a line break or a null byte."""
    # Text rarely has a byte <= 0x0D (carriage return), so the regular expression can usually be skipped.
    if labels.type != arrow.TEXT or arrow.to_text_buffers(labels)[0].min(initial=255) > ord("\r"):
        return np.zeros(len(labels), bool)
    return arrow.to_numpy(pc.match_substring_regex(labels, r"[\n\r\x00]"))


def find_first_match(texts: pa.Array, pattern: str, invert: bool = False) -> str | None:
    """Return the first of `texts` that matches `pattern`, or None. `invert` negates the match."""
    is_match = pc.match_substring_regex(texts, pattern)
    matches = texts.filter(pc.invert(is_match) if invert else is_match)
    return matches[0].as_py() if len(matches) else None


def find_blank_rows(column: pa.DictionaryArray) -> Array:
    """Return whether each row of `column` has an empty id. If no id is empty, return a broadcastable False."""
    if column.dictionary.type == pa.int64():
        return np.zeros(1, bool)
    is_blank = arrow.to_numpy(pc.binary_length(column.dictionary)) == 0
    return is_blank[arrow.to_numpy(column.indices)] if is_blank.any() else np.zeros(1, bool)


def select_rows(column: pa.DictionaryArray, rows: Array) -> pa.DictionaryArray:
    """Return `rows` of `column`, with unreferenced ids removed from the dictionary."""
    reencoded = arrow.dictionary_encode(column.indices.take(arrow.from_numpy(rows)))
    return replace_labels(reencoded, column.dictionary.take(reencoded.dictionary))


def create_id_column(labels: pa.Array, indices: Array) -> pa.DictionaryArray:
    """Return the id column `labels[indices]`. Its dictionary has all `labels`, including unreferenced labels."""
    return pa.DictionaryArray.from_arrays(arrow.from_numpy(indices.astype(np.int32, copy=False)), labels, safe=False)


def create_batch(
    ids: Sequence[pa.DictionaryArray], values: Array | None, skipped: Counter[SkipReason], is_text: bool = False
) -> Batch:
    """Return a batch with an entry for each row of `ids` and `values`.

    Rows with a missing id or value are dropped, and counted together with `skipped`. If `is_text`, a row in which every
    field is missing counts as an empty line.
    """
    missing_masks = [find_blank_rows(column) for column in ids]
    if values is not None:
        missing_masks.append(np.isnan(values))
    if not any(mask.any() for mask in missing_masks):
        return Batch(list(ids), values, skipped)
    is_missing = np.array([np.broadcast_to(mask, len(ids[0])) for mask in missing_masks])
    is_incomplete = is_missing.any(axis=0)
    has_missing_id = is_missing[: len(ids)].any(axis=0)
    is_empty_line = is_missing.all(axis=0) & is_text
    skip_masks = {
        SkipReason.EMPTY: is_empty_line,
        SkipReason.NO_ID: has_missing_id & ~is_empty_line,
        SkipReason.NO_VALUE: is_incomplete & ~has_missing_id,
    }
    skipped = skipped + Counter({reason: int(mask.sum()) for reason, mask in skip_masks.items()})
    rows = np.flatnonzero(~is_incomplete)
    return Batch([select_rows(column, rows) for column in ids], None if values is None else values[rows], skipped)


def drop_ids(batch: Batch, ids_by_mode: Sequence[list[str]], reason: SkipReason) -> Batch:
    """Return `batch` without the entries that have an id in `ids_by_mode`, counting them under `reason`."""
    if not any(ids_by_mode):
        return batch
    is_dropped = find_rows_with_ids(batch.ids, ids_by_mode)
    rows = np.flatnonzero(~is_dropped)
    skipped = batch.skipped + Counter({reason: int(is_dropped.sum())})
    values = None if batch.values is None else batch.values[rows]
    return Batch([select_rows(column, rows) for column in batch.ids], values, skipped)


def find_rows_with_ids(columns: Sequence[pa.DictionaryArray], ids_by_mode: Sequence[list[str]]) -> Array:
    """Return whether each row of `columns` has, in any mode, an id that `ids_by_mode` lists for that mode."""
    has_id = np.zeros(len(columns[0]), bool)
    for column, listed_ids in zip(columns, ids_by_mode, strict=False):
        is_listed = pc.is_in(column.dictionary.cast(arrow.TEXT), arrow.from_strings(listed_ids))
        has_id |= arrow.to_numpy(is_listed)[arrow.to_numpy(column.indices)]
    return has_id


def encode_boolean_values(values: Array) -> Array:
    """Return `values` with NaN mapped to UNKNOWN_VALUE, zero to 0, and every other number to 1."""
    return np.where(np.isnan(values), UNKNOWN_VALUE, values != 0)


def find_entries(values: Array, kind: str, skipped: Counter[SkipReason]) -> Array:
    """Return whether each cell of the dense array `values` is an entry, for the `InputSpec.kind` `kind`.

    For "ones", zeros are not entries, and NaN cells are counted in `skipped`. For "cells", every cell is an entry.
    """
    is_known = ~np.isnan(values)
    if kind == "ones":
        skipped[SkipReason.UNKNOWN] += int(is_known.size - np.count_nonzero(is_known))
        return is_known & (values != 0)
    return is_known | (kind == "cells")
