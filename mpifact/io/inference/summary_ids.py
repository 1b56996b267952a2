"""Find the summary ids of a long table: ids whose entries are computed from the entries along their mode."""

from collections.abc import Sequence

import numpy as np

from mpifact.common import Array, sort_distinct
from mpifact.io.inference.statistic_rows import NO_STATISTIC, find_statistic_rows, identify_statistics
from mpifact.io.inference.summary_evidence import (
    OperandSums,
    compute_evidence,
    find_common_resolution,
    has_summary_hint,
    is_evidence_sufficient,
)
from mpifact.parallel.communicator import Communicator
from mpifact.storage.ids import Ids
from mpifact.storage.randomness import hash_coordinates
from mpifact.storage.records import to_chunk
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import Chunk

_ENTRIES_PER_ID = 32  # The number of entries that are checked for each candidate id.
_STATISTIC_FIBERS = 6  # The number of fibers on which a statistic is checked.
_RESOLUTION_SAMPLE_SIZE = 200
# The fraction of the sum of all absolute values above which an id is a summary candidate without a label hint. For a
# total, the fraction is 0.5.
_MIN_SUM_FRACTION = 0.3
_MIN_OPERANDS_WITHOUT_HINT = 3


def find_summary_ids(
    shards: Sequence[SpooledArray], mode_ids: Sequence[Ids], sample: Chunk, comm: Communicator
) -> list[Array]:
    """Return whether each id of each mode is a summary, given this process's `shards` and a global `sample`."""
    hints = list(map(has_summary_hint, mode_ids))
    summaries = [_find_statistic_ids(shards, mode_ids, mode, hint, comm) for mode, hint in enumerate(hints)]
    candidates = [hint | _has_dominant_sum(sample, mode, mode_ids[mode]) for mode, hint in enumerate(hints)]
    if not any(mask.any() for mask in candidates):
        return summaries
    entries = _gather_candidate_entries(shards, candidates, comm)
    resolution = find_common_resolution(np.sort(sample.values_or_ones)[:: len(sample) // _RESOLUTION_SAMPLE_SIZE + 1])
    while len(entries):  # A total may match only after another total is excluded from its operands.
        bits = _compute_entry_evidence(shards, entries, hints, candidates, summaries, resolution, comm)
        for rows, hint, is_candidate, is_summary in zip(entries.coordinates, hints, candidates, summaries, strict=True):
            total_bits, matches, mismatches = (
                np.bincount(rows, weights, len(hint)) for weights in (bits.clip(min=0), bits > 0, bits < 0)
            )
            is_summary |= is_candidate & is_evidence_sufficient(total_bits, matches, mismatches, hint)
        is_unresolved = _find_candidate_modes(entries, summaries) == 0
        # An id that occurs only together with a summary, as in a row "All, All", is also a summary.
        for mode, rows in enumerate(entries.coordinates):
            is_orphan = hints[mode] & (np.bincount(rows, is_unresolved, len(hints[mode])) == 0)
            summaries[mode] |= is_orphan & (np.bincount(rows, minlength=len(is_orphan)) > 0)
        if is_unresolved.all():
            break
        entries = entries.select(is_unresolved)
    return summaries


def _gather_candidate_entries(shards: Sequence[SpooledArray], candidates: Sequence[Array], comm: Communicator) -> Chunk:
    """Return up to `_ENTRIES_PER_ID` entries of each candidate id, on every process."""
    order = len(candidates)
    with comm.propagate_errors():
        local_chunks = [_select_entries(to_chunk(shard[:]), candidates) for shard in shards]
        local_entries = _select_entries(Chunk.concatenate(local_chunks, order), candidates)
    return _select_entries(Chunk.concatenate(comm.allgather(local_entries), order), candidates)


def _find_statistic_ids(
    shards: Sequence[SpooledArray], mode_ids: Sequence[Ids], mode: int, has_hint: Array, comm: Communicator
) -> Array:
    """Return whether each id of `mode` is a statistic of the others, such as their median, tested on a few fibers."""
    statistics = identify_statistics(mode_ids[mode])
    is_summary = np.zeros(len(statistics), bool)
    candidates = [np.zeros(len(labels), bool) for labels in mode_ids]
    candidates[mode] = statistics != NO_STATISTIC
    if not candidates[mode].any():
        return is_summary
    other_modes = [other for other in range(len(mode_ids)) if other != mode]
    candidate_entries = _gather_candidate_entries(shards, candidates, comm)
    keys, candidate_counts = np.unique_counts(_compute_fiber_keys(candidate_entries, other_modes))
    keys = np.sort(keys[np.argsort(-candidate_counts, kind="stable")[:_STATISTIC_FIBERS]])
    with comm.propagate_errors():
        chunks = (to_chunk(shard[:]) for shard in shards)
        local_chunks = [chunk.select(np.isin(_compute_fiber_keys(chunk, other_modes), keys)) for chunk in chunks]
    fibers = Chunk.concatenate(comm.allgather(Chunk.concatenate(local_chunks, len(mode_ids))), len(mode_ids))
    rows, row_indices = np.unique_inverse(fibers.coordinates[mode])
    values = np.full((len(rows), len(keys)), np.nan)
    np.fmax.at(
        values, (row_indices, keys.searchsorted(_compute_fiber_keys(fibers, other_modes))), fibers.values_or_ones
    )
    is_summary[rows] = find_statistic_rows(values, statistics[rows], has_hint[rows])
    return is_summary


def _compute_fiber_keys(entries: Chunk, modes: Sequence[int]) -> Array:
    """Return a hash of each entry's coordinates in `modes`."""
    return hash_coordinates(0, [np.zeros(len(entries)), *(entries.coordinates[mode] for mode in modes)])


def _compute_entry_evidence(
    shards: Sequence[SpooledArray],
    entries: Chunk,
    hints: Sequence[Array],
    candidates: Sequence[Array],
    summaries: Sequence[Array],
    resolution: float,
    comm: Communicator,
) -> Array:
    """Return the evidence, in bits, that each of `entries` summarizes cells outside the `summaries` found so far."""
    patterns = _find_candidate_modes(entries, candidates)
    bits = np.full(len(entries), -np.inf)
    for pattern in sort_distinct(patterns).tolist():
        has_pattern = patterns == pattern
        pattern_entries = entries.select(has_pattern)
        is_hinted = _find_candidate_modes(pattern_entries, hints) > 0
        min_operands = np.where(is_hinted, 2, _MIN_OPERANDS_WITHOUT_HINT)
        for count, total, squares in _sum_operands(shards, pattern_entries, pattern, candidates, summaries, comm):
            # A fiber with fewer operands than the maximum may have had more when its summary was computed.
            operands = OperandSums(count, total, squares, (count.max() - count) * is_hinted, is_hinted)
            evidence = compute_evidence(pattern_entries.values_or_ones, operands, resolution)
            bits[has_pattern] = np.maximum(
                bits[has_pattern], np.where(operands.count >= min_operands, evidence, np.minimum(evidence, 0))
            )
    return bits


def _has_dominant_sum(sample: Chunk, mode: int, labels: Ids) -> Array:
    """Return a mask of the ids of the text mode `mode` whose sum of absolute values in `sample` is the largest and
    exceeds `_MIN_SUM_FRACTION` of the sum over all ids."""
    if labels.type != "large_string" or len(labels) <= _MIN_OPERANDS_WITHOUT_HINT:
        return np.zeros(len(labels), bool)
    sums = np.bincount(sample.coordinates[mode], np.abs(sample.values_or_ones), len(labels))
    return (sums == sums.max()) & (sums > _MIN_SUM_FRACTION * sums.sum())


def _find_candidate_modes(entries: Chunk, candidates: Sequence[Array]) -> Array:
    """Return, for each entry, a bit mask of the modes in which its id is a candidate."""
    patterns = np.zeros(len(entries), np.uint32)
    for mode, is_candidate in enumerate(candidates):
        if is_candidate.any():
            patterns |= (is_candidate * np.uint32(1 << mode))[entries.coordinates[mode]]
    return patterns


def _select_entries(entries: Chunk, candidates: Sequence[Array]) -> Chunk:
    """Return up to `_ENTRIES_PER_ID` entries of each candidate id, selected by hash so that the selection is
    independent of the partitioning."""
    entries = entries.select(_find_candidate_modes(entries, candidates) > 0)
    hashes = hash_coordinates(0, [*entries.coordinates, entries.values_or_ones.view(np.uint64)])
    is_selected = np.zeros(len(entries), bool)
    for rows, is_candidate in zip(entries.coordinates, candidates, strict=True):
        order = np.lexsort((hashes, rows))
        ranks = np.arange(len(order)) - rows[order].searchsorted(rows[order])
        is_selected[order[(ranks < _ENTRIES_PER_ID) & is_candidate[rows[order]]]] = True
    return entries.select(is_selected)


def _sum_operands(
    shards: Sequence[SpooledArray],
    entries: Chunk,
    pattern: int,
    candidates: Sequence[Array],
    summaries: Sequence[Array],
    comm: Communicator,
) -> list[Array]:
    """Return the count, the sum and the sum of squares of the cells that agree with each of `entries` outside the modes
    in the bit mask `pattern`: first of the cells with no candidate id in these modes, and then of all cells except
    the entry."""
    other_modes = [mode for mode in range(len(candidates)) if not pattern >> mode & 1]
    keys, key_indices = np.unique(_compute_fiber_keys(entries, other_modes), return_inverse=True)
    sums = np.zeros((2, 3, len(keys)))
    with comm.propagate_errors():
        for shard in shards:
            chunk = to_chunk(shard[:])
            for mode in other_modes:
                chunk = chunk.select(np.isin(chunk.coordinates[mode], entries.coordinates[mode], kind="table"))
            chunk_keys = _compute_fiber_keys(chunk, other_modes)
            indices = keys.searchsorted(chunk_keys).clip(max=len(keys) - 1)
            is_operand = (keys[indices] == chunk_keys) & (_find_candidate_modes(chunk, summaries) == 0)
            is_ordinary = is_operand & (_find_candidate_modes(chunk, candidates) & pattern == 0)
            for variant, mask in enumerate((is_ordinary, is_operand)):
                for power in range(3):
                    sums[variant, power] += np.bincount(indices[mask], chunk.values_or_ones[mask] ** power, len(keys))
    ordinary_sums, all_sums = comm.allreduce_sum(sums)[:, :, key_indices]
    all_sums -= entries.values_or_ones ** np.arange(3)[:, None]
    return [ordinary_sums, all_sums]
