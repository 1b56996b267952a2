"""Candidate components, built in inactive columns from the fibers through random uncovered ones."""

import math
from collections.abc import Sequence

import numpy as np

from mpifact.boolean.coverage import Cover
from mpifact.common import Array
from mpifact.jit.bits import find_lowest_bit, mix_bits, pack_nonzero_bits
from mpifact.jit.compiler import compile_helper, compile_kernel

_MAX_REFINEMENT_SWEEPS = 4
_SPARSE_DENSITY = 0.01  # Below this density, some candidates sample rows by the fourth power of their counts.


def compute_candidate_count(shape: Sequence[int]) -> int:
    """Return the candidates per pass. Each needs a reduction over all rows, so a long mode in `shape` allows fewer."""
    return int(np.clip(2**21 // max(shape), 8, 28))


def propose_candidates(cover: Cover, slots: Sequence[int], rng: np.random.Generator) -> dict[int, Array]:
    """Overwrite the inactive components `slots` with candidates.

    Returns the distinct candidates by descending gain, each with the (ones, zeros) that it would add.
    """
    if cover.covered_counts[0] == cover.one_count:
        return {}
    fiber_mode = _sample_fiber_mode(cover, rng)
    _initialize_candidates(cover, slots, fiber_mode, rng)
    candidates = _refine_candidates(cover, slots, fiber_mode + 1)
    gains = cover.compute_gain(np.reshape(list(candidates.values()), (-1, 2))).tolist()
    gains_by_slot = dict(zip(candidates, gains, strict=True))
    return {slot: candidates[slot] for slot in sorted(candidates, key=lambda slot: -gains_by_slot[slot])}


def _sample_fiber_mode(cover: Cover, rng: np.random.Generator) -> int:
    """Return a random mode, biased toward those where blocks are long, since a long fiber reveals more of a block."""
    components = cover.components
    sizes = np.array([np.bitwise_count(columns[components]).sum(axis=1) for columns in cover.factors.columns], float)
    weights = (sizes / sizes.sum(axis=0).clip(min=1)).sum(axis=1) + 1 + len(components) / 10
    return int(np.searchsorted(weights.cumsum(), rng.random() * weights.sum()))


def _refine_candidates(cover: Cover, slots: Sequence[int], first_mode: int) -> dict[int, Array]:
    """Run alternating column updates on all `slots` at once, from `first_mode`. Return the nonempty ones' counts."""
    order = len(cover.modes)
    counts = {}
    # Consecutive updates without a change. A column that has just changed is optimal, so order - 1 is convergence.
    unchanged_counts = dict.fromkeys(slots, -1)
    for step in range(_MAX_REFINEMENT_SWEEPS * order):
        unconverged = [slot for slot, count in unchanged_counts.items() if count < order - 1]
        if not unconverged:
            break
        updates = cover.evaluate_regions((first_mode + step) % order, [1 << slot for slot in unconverged], apply=True)
        changed_row_counts = updates.changed_row_counts.tolist()
        for slot, updated_counts, changed in zip(unconverged, updates.updated_counts, changed_row_counts, strict=True):
            counts[slot] = updated_counts
            unchanged_counts[slot] = 0 if changed else unchanged_counts[slot] + 1
        if step % order == order - 1:
            distinct_slots = _deduplicate_slots(cover, list(unchanged_counts))
            unchanged_counts = {slot: unchanged_counts[slot] for slot in distinct_slots}
    return {slot: counts[slot] for slot in unchanged_counts if counts[slot][0]}


def _deduplicate_slots(cover: Cover, slots: list[int]) -> list[int]:
    return list(dict(zip(cover.factors.get_block_hashes(slots), slots, strict=True)).values())


def _initialize_candidates(cover: Cover, slots: Sequence[int], fiber_mode: int, rng: np.random.Generator) -> None:
    """Set each of `slots` to the uncovered ones of a random fiber along `fiber_mode`.

    A candidate starts as the full tensor, and one row is sampled in each other mode in proportion to its uncovered
    ones. That samples an uncovered one uniformly, independently of the process count. Every second candidate uses the
    squares of the counts, or in sparse data also their fourth powers, which favours the long fibers of graphs with
    hubs.
    """
    factors = cover.factors
    order = len(cover.modes)
    regions = [1 << slot for slot in slots]
    is_sparse = cover.one_count < _SPARSE_DENSITY * math.prod(factors.shape)
    exponents = np.array([1, 2, 1, 4 if is_sparse else 2])
    for mode in cover.modes:
        factors.fill_columns(mode, slots, True)
    for step in range(1, order):
        mode = (fiber_mode - step) % order
        columns = np.zeros((len(slots), factors.columns[mode].shape[1]), np.uint64)
        one_counts = cover.count_uncovered_ones(mode, regions if step > 1 else regions[:1])  # All are equal at first.
        _sample_single_rows(columns, one_counts, rng.random(len(slots)), exponents)
        factors.fill_columns(mode, slots, False)
        factors.set_packed_columns(mode, slots, columns)
    # Few rows match all of a fiber that crosses many blocks, so half of the candidates use only 2 to 7 of its ones.
    is_subsampled = np.arange(len(slots)) < len(slots) // 2
    max_sizes = np.where(is_subsampled, rng.integers(2, 8, len(slots)), factors.shape[fiber_mode])
    columns = np.zeros((len(slots), factors.columns[fiber_mode].shape[1]), np.uint64)
    one_counts = cover.count_uncovered_ones(fiber_mode, regions)
    _sample_row_subsets(columns, one_counts, max_sizes, np.uint64(rng.integers(2**63)))
    factors.fill_columns(fiber_mode, slots, False)
    factors.set_packed_columns(fiber_mode, slots, columns)


@compile_kernel
def _sample_single_rows(columns: Array, one_counts: Array, uniforms: Array, exponents: Array) -> None:
    """Set one bit in each of `columns`, with weights `one_counts` raised to one of `exponents` in rotation.

    If `one_counts` has a single row, all candidates use it.
    """
    rows = np.empty(one_counts.shape[1], np.uint32)
    cumulative_weights = np.empty(one_counts.shape[1])
    for exponent_index in range(len(exponents)):
        for candidate in range(exponent_index, len(columns), len(exponents)):
            if candidate == exponent_index or len(one_counts) > 1:
                region = min(candidate, len(one_counts) - 1)
                total = 0.0
                count = _list_nonzero_rows(rows, one_counts, region)
                for index in range(count):
                    weight = float(one_counts[region, rows[index]])
                    weight *= weight if exponents[exponent_index] > 1 else 1.0
                    total += weight * (weight if exponents[exponent_index] > 2 else 1.0)
                    cumulative_weights[index] = total
            index = 0
            while index < count - 1 and cumulative_weights[index] <= total * uniforms[candidate]:
                index += 1
            if count:
                columns[candidate, rows[index] >> 6] = np.uint64(1) << np.uint64(rows[index] & 63)


@compile_kernel
def _sample_row_subsets(columns: Array, one_counts: Array, max_sizes: Array, seed: int) -> None:
    """Set in `columns` the rows with nonzero `one_counts`, or a random `max_sizes[candidate]` of them if more exist."""
    rows = np.empty(one_counts.shape[1], np.uint32)
    for candidate in range(len(columns)):
        count = _list_nonzero_rows(rows, one_counts, candidate)
        for index in range(min(count, max_sizes[candidate])):
            seed = mix_bits(seed + np.uint64(1))
            selected = index + np.intp(seed % np.uint64(count - index)) if count > max_sizes[candidate] else index
            row = rows[selected]
            rows[selected] = rows[index]
            columns[candidate, row >> 6] |= np.uint64(1) << np.uint64(row & 63)


@compile_helper
def _list_nonzero_rows(rows: Array, one_counts: Array, region: int) -> int:
    """Write to `rows` the indices where `one_counts[region]` is nonzero, and return their count."""
    count = 0
    row_count = one_counts.shape[1]
    for start in range(0, row_count, 64):
        bits = pack_nonzero_bits(one_counts, region * row_count + start)
        while bits and start + find_lowest_bit(bits) < row_count:
            rows[count] = start + find_lowest_bit(bits)
            bits &= bits - np.uint64(1)
            count += 1
    return count
