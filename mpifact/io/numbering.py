"""Assign rows to the ids that occur in the input, and to the ids that a shape, a row count or a time range implies."""

import shlex
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array, log
from mpifact.errors import raise_if_ambiguous, require
from mpifact.io import bounds
from mpifact.io.chronology import merge_ids
from mpifact.io.inference.column_sample import Column
from mpifact.io.inference.graph_modes import find_graph_modes
from mpifact.io.inference.name_matching import resolve_mode
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing import time_bins
from mpifact.io.source import prefix_errors
from mpifact.io.tensor_input import TensorInput
from mpifact.parallel.memory import get_memory_per_process
from mpifact.storage import arrow, ids, limits

# The limits on empty time bins. If the empty bin count exceeds both _MAX_EMPTY_BINS and _MAX_EMPTY_PER_USED times the
# nonempty bin count, a timestamp is probably invalid.
_MAX_EMPTY_BINS = 1000
_MAX_EMPTY_PER_USED = 10
# The ratio of empty to nonempty time bins above which the time unit is probably too small.
_MAX_EMPTY_PER_USED_WITHOUT_OUTLIER = 100
_BYTES_PER_BIN = 400  # The peak memory in bytes per time bin while the bin labels are formatted.
# The minimum entry count for `_check_cardinality`. In a smaller input, ids may be unique by chance.
_MIN_ENTRIES_FOR_CARDINALITY_CHECK = 50
# The maximum id count for `_warn_about_similar_ids`, which bounds the time of Unicode normalization.
_MAX_IDS_FOR_SIMILARITY_CHECK = 10**5

type IdParts = list[pa.Array]  # Arrays whose union is the ids of one mode.


def build_mode_ids(
    source: TensorInput, observed_ids: list[pa.Array], first_id: int, read_options: ReadOptions, input_spec: InputSpec
) -> list[ids.Ids]:
    """Return the ids of each mode in row order, given the `observed_ids` that occur in `source`.

    A declared shape implies the integer ids from `first_id`.
    """
    shared_modes = find_shared_modes(source, observed_ids, read_options, input_spec)
    mode_parts = list_id_parts(source, observed_ids)
    _apply_declared_shape(source, mode_parts, observed_ids, first_id, read_options)
    add_row_numbers(source, mode_parts, observed_ids)
    if not (source.first_source.store or input_spec.reference or read_options.empty_bins == "drop"):
        for mode, unit in enumerate(source.first_source.origin.units):
            if unit:
                mode_parts[mode].append(_list_time_bins(source, mode, observed_ids[mode], unit, read_options))
    date_format = read_options.date_format or source.first_source.origin.date_format
    return merge_id_parts(mode_parts, shared_modes, partial(_merge_in_row_order, source, date_format))


def find_first_id(source: TensorInput, observed_ids: list[pa.Array]) -> int:
    """Return the index base of the integer ids in `source`. It is 0 if the format declares a shape and a 0 occurs."""
    if source.first_source.declared and any(_has_integer(mode_ids, 0) for mode_ids in observed_ids):
        return 0
    return source.first_source.first_id


def find_shared_modes(
    source: TensorInput, observed_ids: list[pa.Array], read_options: ReadOptions, input_spec: InputSpec
) -> list[int]:
    """Return the modes that share one id list, as set by --same-ids. The default is the two node modes of a graph."""
    first_source = source.first_source
    if read_options.same_ids == ("none",):
        return []
    if read_options.same_ids:
        return [resolve_mode(first_source.names, name, "--same-ids") for name in read_options.same_ids]
    has_fixed_ids = (
        read_options.shape
        or first_source.declared
        or first_source.ids
        or input_spec.reference
        or input_spec.coupled_reference
        or input_spec.row_id_policy == "literal"
    )
    if has_fixed_ids or first_source.origin.form != "long":
        return []
    modes = find_graph_modes(first_source.names, observed_ids)
    if modes is None or any(map(first_source.origin.get_unit, modes)):
        return []
    names = " and ".join(first_source.names[mode] for mode in modes)
    log.info(
        f"modes {names} have mostly the same ids, so they share one id list; pass --same-ids=none to separate them"
    )
    return list(modes)


def list_id_parts(source: TensorInput, observed_ids: list[pa.Array]) -> list[IdParts]:
    """Return, for each mode, its `observed_ids` and the axis labels that any part of `source` has."""
    labelled_sources = [part for part in source.sources if part.ids]
    return [[mode_ids, *(part.ids[mode] for part in labelled_sources)] for mode, mode_ids in enumerate(observed_ids)]


def add_row_numbers(source: TensorInput, mode_parts: list[IdParts], observed_ids: list[pa.Array]) -> None:
    """Extend `mode_parts[0]` with all row numbers up to the maximum, if `source` identifies its rows by number."""
    if source.first_source.has_numbered_rows and observed_ids[0].type == pa.int64():
        mode_parts[0].append(ids.create_range(0, pc.max(observed_ids[0]).as_py() + 1))


def merge_id_parts(
    mode_parts: list[IdParts], shared_modes: list[int], merge: Callable[[IdParts], ids.Ids]
) -> list[ids.Ids]:
    """Return `merge` applied to each of `mode_parts`. The parts of all `shared_modes` are merged into one list."""
    shared_parts = [part for mode in shared_modes for part in mode_parts[mode]]
    shared_ids = merge(shared_parts) if shared_modes else None
    return [shared_ids if mode in shared_modes else merge(parts) for mode, parts in enumerate(mode_parts)]


def _merge_in_row_order(source: TensorInput, date_format: str | None, parts: IdParts) -> ids.Ids:
    if source.has_known_ids:  # The rows are mapped to a model's rows, so their order is irrelevant.
        return ids.merge_distinct(parts)
    with prefix_errors(source.name):
        return merge_ids(parts, date_format)


def _has_integer(mode_ids: pa.Array, value: int) -> bool:
    return bool(ids.find_rows(mode_ids, ids.create_range(value, 1))[0] != ids.UNSEEN)


def _apply_declared_shape(
    source: TensorInput,
    mode_parts: list[IdParts],
    observed_ids: list[pa.Array],
    first_id: int,
    read_options: ReadOptions,
) -> None:
    """Add the declared range of ids to each of `mode_parts`. Raises InputError for an id outside that range."""
    shapes = [bounds.get_declared_shape(part, read_options) for part in source.sources]
    lengths = list(map(max, zip(*filter(None, shapes), strict=True)))
    with prefix_errors(source.name):
        bounds.check_row_memory(sum(lengths), source.comm)
    for mode, length in enumerate(lengths):
        declared_ids = ids.create_range(first_id, length)
        if not all(shapes):
            mode_parts[mode].insert(0, declared_ids)
            continue
        end_id = first_id + length
        if _has_integer(observed_ids[mode], end_id):
            message = bounds.format_bounds_error(end_id, mode, first_id, length, read_options)
            source.raise_id_error(source.batch_size, mode, str(end_id), f"{message}, since the ids include 0")
        mode_parts[mode] = [declared_ids]


def _list_time_bins(
    source: TensorInput, mode: int, observed_labels: pa.Array, unit: str, read_options: ReadOptions
) -> pa.Array:
    """Return the label of every bin from the earliest to the latest of `observed_labels`."""
    used_bins = np.sort(time_bins.parse_labels(observed_labels.cast(arrow.TEXT).to_pylist(), unit))
    used_count = len(used_bins)
    empty_count = int(used_bins[-1] - used_bins[0]) + 1 - used_count
    max_empty_count = min(limits.MAX_EMPTY_BINS, get_memory_per_process(source.comm) // _BYTES_PER_BIN)
    counts = f"{empty_count:,} bins would be empty and {used_count:,} used"
    options = "--empty-bins=keep or --empty-bins=drop" if empty_count <= max_empty_count else "--empty-bins=drop"
    hint = f"choose a wider unit in --modes, or pass {options}"
    subject = f"{source.name}: with {source.first_source.names[mode]} binned by {unit}, {counts}"
    if empty_count > max(_MAX_EMPTY_BINS, _MAX_EMPTY_PER_USED * used_count) and not read_options.empty_bins:
        for label in time_bins.format_labels(_find_outlier_bin(used_bins), unit):
            message = f"the timestamp in bin {label} is an outlier, so {counts}; correct it, or pass {options}"
            source.raise_id_error(source.batch_size, mode, label, message)
        raise_if_ambiguous(empty_count > _MAX_EMPTY_PER_USED_WITHOUT_OUTLIER * used_count, f"{subject}; {hint}")
    require(empty_count <= max_empty_count, f"{subject}, and the limit is {max_empty_count:,} empty bins; {hint}")
    return arrow.from_strings(time_bins.format_labels(np.arange(used_bins[0], used_bins[-1] + 1), unit))


def _find_outlier_bin(used_bins: Array) -> Array:
    """Return an array with one outlier of the sorted `used_bins`, or an empty array.

    The outliers are at most a quarter of the bins, separated from the other bins by at least a third of the range.
    """
    gaps = np.diff(used_bins)
    index = int(gaps.argmax())
    count_before = index + 1
    count_after = len(used_bins) - count_before
    if 3 * gaps[index] < gaps.sum() or min(count_before, count_after) > max(1, len(used_bins) // 4):
        return used_bins[:0]
    return used_bins[[index if count_before < count_after else index + 1]]


def check_ids(source: TensorInput, mode_ids: list[ids.Ids], entry_count: int) -> None:
    """Run the checks that need the complete `mode_ids` of `source`. Raises AmbiguousInputError, or logs warnings."""
    names = source.first_source.names
    has_inferred_modes = source.first_source.has_default_modes and entry_count >= _MIN_ENTRIES_FOR_CARDINALITY_CHECK
    if has_inferred_modes and min(map(len, mode_ids)) < entry_count // 2:
        for name, labels in zip(names, mode_ids, strict=True):
            _check_cardinality(source, name, labels, entry_count)
    for name, labels in zip(names, mode_ids, strict=True):
        _warn_about_similar_ids(name, labels)


def _check_cardinality(source: TensorInput, name: str, labels: ids.Ids, entry_count: int) -> None:
    """Raise AmbiguousInputError if the column `name` has too many distinct `labels` to be a mode."""
    names = source.first_source.names
    binned_modes = shlex.quote(",".join(f"{name}:day" if mode_name == name else mode_name for mode_name in names))
    raise_if_ambiguous(
        2 * len(labels) > entry_count and _are_timestamps(labels),
        f"{source.name}: column {name} has {len(labels):,} distinct timestamps in {entry_count:,} rows, too many for "
        f"a mode; bin it as in --modes={binned_modes}, omit it from --modes, pass --implicit if each row is an event, "
        "or pass --long to keep it",
    )
    raise_if_ambiguous(
        len(labels) == entry_count and len(names) > 2 and source.first_source.origin.header,
        f"{source.name}: column {name} is unique in every row, so it may be a row label and not a mode; select the "
        f"modes with --modes, bin a time as in --modes={shlex.quote(name + ':day')}, or pass --wide or --long",
    )


def _warn_about_similar_ids(name: str, labels: ids.Ids) -> None:
    """Log one pair of `labels` that differ only in case, Unicode form or trailing periods, if there is one."""
    if labels.type != arrow.TEXT or len(labels) > _MAX_IDS_FOR_SIMILARITY_CHECK:
        return
    normalized = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(labels, "NFKD")), ".").dictionary_encode()
    if len(normalized.dictionary) < len(labels):
        codes = arrow.to_numpy(normalized.indices)
        first, second = arrow.filter_by_mask(labels, codes == np.bincount(codes).argmax())[:2].to_pylist()
        log.warning(
            f"{first!r} and {second!r} are different ids of mode {name}, since they differ in case or formatting"
        )


def _are_timestamps(labels: ids.Ids) -> bool:
    """Return whether the first 20 `labels` are dates, and at least one label has a time of day."""
    column = Column("", list(map(str, labels[:20].to_pylist())))
    return column.is_date and any(":" in cell for cell in column.cells)
