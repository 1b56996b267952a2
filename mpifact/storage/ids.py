"""The ids of a mode: a sorted array of distinct values, int64 if all are canonical integers and text otherwise."""

import contextlib
import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.storage import aliases, arrow, ordering

type Ids = pa.Array
UNSEEN = -1  # The row index of an id that a mode does not have.
INTEGER_PATTERN = r"^(0|-?[1-9][0-9]*)$"
_INTEGRAL_NUMBER_PATTERN = r"^(0|-?[1-9][0-9]{0,29})(\.0)?$"
# The minimum number of float aliases. A single pair, such as the versions 1 and 1.0, may be two different ids.
_MIN_FLOAT_ALIAS_COUNT = 2


def compute_union(parts: Iterable[pa.Array]) -> pa.Array:
    """Return the distinct values of `parts`, in order of first appearance."""
    return pc.unique(pa.concat_arrays(cast_to_common_type(parts)))


def merge_distinct(parts: Iterable[pa.Array]) -> Ids:
    """Return the distinct ids of `parts` in natural order. If there is only one part, it must have no duplicates.

    `io.chronology.merge_ids` also sorts dates.
    """
    parts = list(parts)
    if len(parts) == 1 and parts[0].type == pa.int64() and (np.diff(arrow.to_numpy(parts[0])) == 1).all():
        return parts[0]
    distinct_ids = compute_union(parts) if len(parts) > 1 else parts[0]
    return ordering.sort_naturally(try_cast_to_integers(_remove_aliases(distinct_ids)))


def try_cast_to_integers(ids: pa.Array) -> pa.Array:
    """Return `ids` as int64 if all are canonical integers that fit in 64 bits, and unchanged otherwise."""
    if ids.type == arrow.TEXT and not pc.match_substring_regex(ids, INTEGER_PATTERN).false_count:
        with contextlib.suppress(pa.ArrowInvalid):
            return ids.cast(pa.int64())
    return ids


def _remove_aliases(ids: pa.Array) -> pa.Array:
    """Return `ids` without the aliases whose canonical form is also in `ids`.

    Two kinds of alias are removed: Unicode text with decomposed accents, and, among integers, 7.0 for 7. pandas writes
    such float aliases in a partition of a table that has a missing value.
    """
    if ids.type != arrow.TEXT:
        return ids
    if pc.string_is_ascii(ids).false_count:
        candidates = ids.filter(pc.match_substring_regex(ids, aliases.DECOMPOSED_PATTERN))
        canonical_ids = arrow.from_strings(unicodedata.normalize("NFC", label) for label in candidates.to_pylist())
    elif ordering.is_full_match(ids, _INTEGRAL_NUMBER_PATTERN):
        candidates = ids.filter(pc.ends_with(ids, ".0"))
        canonical_ids = pc.utf8_slice_codeunits(candidates, 0, -2)
        if pc.is_in(canonical_ids, ids).true_count < _MIN_FLOAT_ALIAS_COUNT:
            return ids
    else:
        return ids
    is_alias = pc.and_(pc.is_in(canonical_ids, ids), pc.not_equal(canonical_ids, candidates))
    return ids.filter(pc.invert(pc.is_in(ids, candidates.filter(is_alias))))


def cast_to_common_type(parts: Iterable[pa.Array]) -> list[pa.Array]:
    """Return `parts` unchanged if all are int64, and as text otherwise."""
    parts = list(parts)
    if all(part.type == pa.int64() for part in parts):
        return parts
    return [part.cast(arrow.TEXT) for part in parts]


def create_range(first: int, length: int) -> Ids:
    """Return `length` consecutive integer ids, starting at `first`."""
    return arrow.from_numpy(np.arange(first, first + length, dtype=np.int64))


def find_rows(ids: Ids, query_ids: pa.Array) -> Array:
    """Return the index in `ids` of each of `query_ids`, or UNSEEN.

    An id without an exact match is matched by its normalized form (`aliases.normalize_id`), if exactly one of `ids`
    has that form. It is then matched case-insensitively, unless any two of `ids` are equal in lower case.
    """
    rows = _find_exact_rows(ids, query_ids)
    if ids.type == query_ids.type == pa.int64():
        return rows
    keys = ids
    for ignores_case in (False, True):
        is_unseen = rows == UNSEEN
        if not is_unseen.any():
            break
        query_keys = _normalize_ids(arrow.filter_by_mask(query_ids, is_unseen))
        if ids.type != pa.int64():
            keys = pc.utf8_lower(keys) if ignores_case else _normalize_ids(keys)
        if ignores_case:
            query_keys = pc.utf8_lower(query_keys)
        matched_rows = _find_exact_rows(keys, query_keys)
        if (matched_rows == UNSEEN).all():
            continue
        duplicate_keys = _find_duplicates(keys)
        is_ambiguous = len(duplicate_keys) > 0 if ignores_case else _find_exact_rows(duplicate_keys, query_keys) >= 0
        rows = rows.copy()
        rows[is_unseen] = np.where(is_ambiguous, UNSEEN, matched_rows)
    return rows


def _find_exact_rows(ids: Ids, query_ids: pa.Array) -> Array:
    rows = pc.index_in(*cast_to_common_type([query_ids, ids]))
    return arrow.to_numpy(pc.coalesce(rows, arrow.to_number_scalar(UNSEEN, rows.type)))


def _find_duplicates(keys: pa.Array) -> pa.Array:
    """Return, as text, the values that occur more than once in `keys`."""
    value_counts = pc.value_counts(keys.cast(arrow.TEXT))
    return arrow.filter_by_mask(value_counts.field(0), arrow.to_numpy(value_counts.field(1)) > 1)


def _normalize_ids(ids: pa.Array) -> pa.Array:
    texts = ids.cast(arrow.TEXT)
    may_be_alias = pc.match_substring_regex(texts, aliases.ALIAS_PATTERN)
    normalized = arrow.from_strings(map(aliases.normalize_id, texts.filter(may_be_alias).to_pylist()))
    return pc.replace_with_mask(texts, may_be_alias, normalized)


def find_integer_rows(ids: Ids, query_ids: Array) -> Array:
    """Return `find_rows` for a NumPy array of integers. It builds no hash table if `ids` are consecutive."""
    if ids.type != pa.int64() or ids[-1].as_py() - ids[0].as_py() >= len(ids):
        return find_rows(ids, arrow.from_numpy(query_ids.astype(np.int64)))
    rows = query_ids - np.int64(ids[0].as_py())
    rows[rows.view(np.uint64) >= len(ids)] = UNSEEN
    return rows


def find_column_rows(ids: Ids, column: pa.DictionaryArray) -> Array:
    """Return `find_rows` for a dictionary-encoded `column`, with one lookup per distinct value."""
    return find_rows(ids, column.dictionary).take(arrow.to_numpy(column.indices))


def count_unseen(rows: Iterable[Array]) -> int:
    """Return the number of cells that are UNSEEN in any mode. `rows` has one array of row indices per mode."""
    return int(np.count_nonzero(np.logical_or.reduce([mode_rows == UNSEEN for mode_rows in rows])))


def compute_checksum(mode_ids: Iterable[Ids]) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `mode_ids`."""
    digest = hashlib.sha256()
    for ids in mode_ids:
        buffers = [arrow.to_numpy(ids)] if ids.type == pa.int64() else arrow.to_text_buffers(ids)
        for buffer in buffers:
            digest.update(buffer.data)
    return digest.hexdigest()[:16]


def to_numpy(ids: Ids) -> Array:
    """Return `ids` as an array of int64 or of str objects."""
    return arrow.to_numpy(ids) if ids.type == pa.int64() else np.array(ids.to_pylist(), object)


class Vocabulary:
    """Assigns integer codes to the ids that one process reads, in order of first appearance."""

    def __init__(self) -> None:
        self.distinct_ids = create_range(0, 0)

    def encode_columns(self, columns: list[pa.DictionaryArray]) -> list[Array]:
        """Return the codes of each of `columns`. A call rehashes all of `distinct_ids`, so pass many columns."""
        parts = [self.distinct_ids, *(column.dictionary for column in columns)]
        encoded = pa.concat_arrays(cast_to_common_type(parts)).dictionary_encode()
        self.distinct_ids = encoded.dictionary
        part_ends = np.cumsum([len(part) for part in parts])
        dictionary_codes = np.split(arrow.to_numpy(encoded.indices), part_ends)[1:-1]
        return [
            codes.take(arrow.to_numpy(column.indices)) for codes, column in zip(dictionary_codes, columns, strict=True)
        ]
