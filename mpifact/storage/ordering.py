"""Natural sort order for ids: numbers by value, months and weekdays by the calendar, and digits in text as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.storage import arrow

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905
_NUMBER_PATTERN = r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"
_SAMPLE_SIZE = 64  # The number of strings that are matched first, to find most mismatches without a full scan.


def find_calendar_indices(labels: list[str]) -> list[int] | None:
    """Return the index of each of `labels` in MONTHS or in WEEKDAYS, or None unless all are in the same list.

    >>> find_calendar_indices(["Feb", "JANUARY", "Sept"]), find_calendar_indices(["May", "Ann"])
    ([1, 0, 8], None)
    """
    for names in (MONTHS, WEEKDAYS):
        index_by_name = {name[:length]: index for index, name in enumerate(names) for length in (3, 4, 9)}
        if all(label.casefold() in index_by_name for label in labels):
            return [index_by_name[label.casefold()] for label in labels]
    return None


def is_full_match(texts: pa.Array, pattern: str) -> bool:
    """Return whether all of `texts` match the regular expression `pattern`."""
    return not any(pc.match_substring_regex(subset, pattern).false_count for subset in (texts[:_SAMPLE_SIZE], texts))


def sort_naturally(ids: pa.Array) -> pa.Array:
    """Return `ids` in natural order. Ties are broken by byte order.

    >>> sort_naturally(arrow.from_strings(["d10", "d9", "d09x", "c"])).to_pylist()
    ['c', 'd9', 'd09x', 'd10']
    >>> sort_naturally(arrow.from_strings(["0.5", "-1", "0.25", "10"])).to_pylist()
    ['-1', '0.25', '0.5', '10']
    """
    if ids.type == pa.int64() or len(ids) < 2:
        return sort_bytewise(ids)
    calendar_indices = find_calendar_indices(ids.to_pylist()) if len(ids) <= len(MONTHS) else None
    if calendar_indices:
        keys = [arrow.from_numpy(np.array(calendar_indices))]
    elif is_full_match(ids, _NUMBER_PATTERN):
        keys = [ids.cast(pa.float64()), _insert_digit_counts(ids)]
    else:
        text_keys = _insert_digit_counts(ids)
        keys = [_compute_prefix_keys(text_keys), text_keys]
    return _sort_by_keys(ids, keys)


def _sort_by_keys(ids: pa.Array, keys: list[pa.Array]) -> pa.Array:
    columns = [*keys, ids]
    table = pa.Table.from_arrays(columns, names=[f"key{index}" for index in range(len(columns))])
    return ids.take(pc.sort_indices(table, [(name, "ascending") for name in table.column_names]))


def sort_bytewise(ids: pa.Array) -> pa.Array:
    """Return `ids` sorted by their UTF-8 bytes, or by value if they are integers."""
    return ids.take(pc.sort_indices(ids))


def _compute_prefix_keys(texts: pa.Array) -> pa.Array:
    """Return the 8 bytes after the common prefix of `texts`, as uint64 keys, which sort much faster than text."""
    min_text, max_text = (text.encode() for text in pc.min_max(texts).as_py().values())
    byte_pairs = enumerate(zip(min_text, max_text, strict=False))
    prefix_length = next((index for index, (left, right) in byte_pairs if left != right), len(min_text))
    data, offsets = arrow.to_text_buffers(texts)
    words = np.ndarray(len(data) + 1, ">u8", np.pad(data, (0, 8)), strides=1)[offsets[:-1] + prefix_length]
    # The number of bits in each key that lie past the end of its text.
    excess_bits = 8 * (8 - np.diff(offsets) + prefix_length).clip(min=0).astype(np.uint64)
    return arrow.from_numpy(words.astype(np.uint64) >> excess_bits << excess_bits)


def _insert_digit_counts(texts: pa.Array) -> pa.Array:
    """Return `texts` with "0" and a length byte before each run of digits, so that a longer number sorts later.

    Leading zeros are removed.
    """
    data, offsets = arrow.to_text_buffers(texts)
    is_digit = np.pad(data - ord("0") < 10, 1)
    continues_run = is_digit[:-1] & is_digit[1:]
    continues_run[offsets] = False
    run_starts = np.flatnonzero(is_digit[1:] & ~continues_run)
    run_lengths = np.flatnonzero(is_digit[:-1] & ~continues_run) - run_starts
    if ((data[run_starts] == ord("0")) & (run_lengths > 1)).any():
        return _insert_digit_counts(pc.replace_substring_regex(texts, r"(^|[^0-9])0+([0-9])", r"\1\2"))
    marker_offsets = run_starts + 2 * np.arange(len(run_starts))
    key_size = len(data) + 2 * len(run_starts)
    is_original = np.ones(key_size, bool)
    is_original[marker_offsets] = False
    is_original[marker_offsets + 1] = False
    keys = np.full(key_size, ord("0"), np.uint8)
    keys[is_original] = data
    keys[marker_offsets + 1] = np.minimum(run_lengths, 127)
    return arrow.from_text_buffers(keys, offsets + 2 * np.searchsorted(run_starts, offsets))
