"""Simulated annealing of a small matrix's factors, which finds optima that block-level moves miss.

Only the factor of the shorter mode (the columns) is searched. Each row of the longer mode always takes its optimal
subset of the components, so flipping one entry updates all the affected rows. A flip changes a row's error by at most
1, so the row's optimal subsets alone determine the change.
"""

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import find_lowest_bit, pack_nonzero_bits
from mpifact.jit.compiler import compile_helper, compile_kernel

MAX_COMPONENTS = 10  # Annealed at a time: each row has a table of 2**rank subsets.
ROUNDS_PER_RUN = 60
SWEEPS_PER_ROUND = 25
_INITIAL_SWEEPS = 100  # From a random start.

# Temperatures are in errors, divided by the square root of the row count.
_INITIAL_TEMPERATURE = 0.2
_RESTART_TEMPERATURE = 0.1
_FINAL_TEMPERATURE = 0.025
_ACCEPTANCE_TEMPERATURE = 0.15  # For accepting a round that raises the error.


def anneal_factors(
    costs: Array, column_masks: Array | None, rank: int, round_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the component masks of the columns and of the rows, starting from `column_masks` (random if None).

    `costs[j, i]` is what covering column j of row i adds to the error: -1, 0 or 1. Each of `round_count` rounds
    perturbs the masks and anneals briefly.
    """
    column_count, row_count = costs.shape
    temperature_scale = np.sqrt(row_count)
    row_masks = np.zeros(row_count, np.int64)
    excess_errors = np.empty((row_count, max(1 << rank, 64)), np.int8 if column_count < 127 else np.int16)

    def anneal_masks(masks: Array, start_temperature: float, sweep_count: int) -> int:
        temperatures = np.geomspace(start_temperature, _FINAL_TEMPERATURE, sweep_count)
        noise = rng.gumbel(size=(sweep_count, column_count, rank + 1)) * temperatures[:, None, None]
        return _run_annealing(masks, row_masks, costs, excess_errors, temperature_scale * noise)

    if column_masks is None:
        column_masks = np.left_shift(1, rng.integers(rank, size=column_count))
        error = anneal_masks(column_masks, _INITIAL_TEMPERATURE, _INITIAL_SWEEPS)
    else:
        error = anneal_masks(column_masks, _FINAL_TEMPERATURE, SWEEPS_PER_ROUND)
    best_masks = column_masks
    best_error = error
    error_lower_bound = costs.clip(max=0).sum()
    for _ in range(round_count):
        if best_error == error_lower_bound:
            break
        trial_masks = _perturb_masks(column_masks, costs, rank, rng)
        trial_error = anneal_masks(trial_masks, _RESTART_TEMPERATURE, SWEEPS_PER_ROUND)
        if trial_error <= error + _ACCEPTANCE_TEMPERATURE * temperature_scale * rng.exponential():
            column_masks = trial_masks
            error = trial_error
            if error < best_error:
                best_masks = column_masks
                best_error = error
    anneal_masks(best_masks, _FINAL_TEMPERATURE, 0)  # Zero sweeps only compute `row_masks`.
    return best_masks, row_masks


def _perturb_masks(column_masks: Array, costs: Array, rank: int, rng: np.random.Generator) -> Array:
    """Return a copy of `column_masks` with one or two components reinitialized from a few ones of a random row."""
    masks = column_masks.copy()
    for component in rng.permutation(rank)[: rng.integers(1, 3)]:
        masks &= ~(1 << component)
        one_columns = np.flatnonzero(costs[:, rng.integers(costs.shape[1])] < 0)
        masks[rng.permutation(one_columns)[: rng.integers(1, 4)]] |= 1 << component
    return masks


@compile_kernel
def _run_annealing(column_masks: Array, row_masks: Array, costs: Array, excess_errors: Array, noise: Array) -> int:
    """Overwrite `column_masks` with the best masks visited, and return their error.

    At each column, one bit flip or none is sampled with `noise`, which is Gumbel noise scaled by the temperature.
    `row_masks` receives each row's optimal subset for the last masks visited.
    """
    rank = noise.shape[2] - 1
    row_count = costs.shape[1]
    optimal_subsets = np.empty((row_count, 1 << rank), np.uint16)
    optimal_counts = np.ones(row_count, np.int64)
    is_affected = np.empty(1 << rank, excess_errors.dtype)
    deltas = np.empty(16, np.int32)
    current_masks = column_masks.copy()
    for row in range(row_count):
        optimal_counts[row] = 1 << rank
        for subset in range(1 << rank):
            optimal_subsets[row, subset] = subset
            excess_errors[row, subset] = 0
    error = 0
    for column in range(len(costs)):
        for subset in range(1 << rank):
            is_affected[subset] = -(subset & current_masks[column] != 0)
        error += _update_subset_errors(excess_errors, is_affected, costs[column], 1, optimal_subsets, optimal_counts)
    best_error = error
    for sweep in range(len(noise)):
        for column in range(len(costs)):
            mask = current_masks[column]
            selected = rank  # No flip.
            best_score = noise[sweep, column, rank]
            _compute_flip_deltas(deltas, mask, costs[column], optimal_subsets, optimal_counts)
            for component in range(rank):
                if noise[sweep, column, component] - deltas[component] > best_score:
                    selected = component
                    best_score = noise[sweep, column, component] - deltas[component]
            if selected < rank:
                bit = 1 << selected
                for subset in range(1 << rank):
                    is_affected[subset] = -(subset & (mask | bit) == bit)
                error += _update_subset_errors(
                    excess_errors, is_affected, costs[column], -1 if mask & bit else 1, optimal_subsets, optimal_counts
                )
                current_masks[column] ^= bit
                if error < best_error:
                    best_error = error
                    for index in range(len(column_masks)):
                        column_masks[index] = current_masks[index]
    for row in range(row_count):
        row_masks[row] = optimal_subsets[row, 0]
    return best_error


@compile_helper
def _compute_flip_deltas(deltas: Array, mask: int, costs: Array, optimal_subsets: Array, optimal_counts: Array) -> None:
    """Write to `deltas` the change in error from flipping each bit of a column's `mask`.

    A row's error falls if the flip improves any of its optimal subsets, and rises if the flip worsens all of them.
    """
    for component in range(len(deltas)):
        deltas[component] = 0
    for row in range(len(costs)):
        if costs[row]:
            critical_in_any = 0
            critical_in_all = -1
            for index in range(optimal_counts[row]):
                covering = optimal_subsets[row, index] & mask
                # The components whose flip changes whether this subset covers the cell.
                critical = optimal_subsets[row, index] if covering == 0 else covering * (covering & (covering - 1) == 0)
                critical_in_any |= critical
                critical_in_all &= critical
            improving = ~mask if costs[row] < 0 else mask
            for component in range(16):
                increase = (critical_in_all & ~improving) >> component & 1
                decrease = (critical_in_any & improving) >> component & 1
                deltas[component] += increase - decrease


@compile_helper
def _update_subset_errors(
    excess_errors: Array, is_affected: Array, costs: Array, sign: int, optimal_subsets: Array, optimal_counts: Array
) -> int:
    """Make the subsets in `is_affected` cover (`sign` 1) or uncover (-1) a column, and return the change in error.

    `excess_errors` is each subset's error minus its row's minimum. Each row's `optimal_subsets` are listed again.
    """
    total_delta = 0
    subset_count = len(is_affected)
    for row in range(len(costs)):
        if costs[row]:
            row_errors = excess_errors[row]
            step = excess_errors.dtype.type(sign * costs[row])
            min_error = excess_errors.dtype.type(1)
            for subset in range(subset_count):
                error = excess_errors.dtype.type(
                    row_errors[subset] + excess_errors.dtype.type(is_affected[subset] & step)
                )
                row_errors[subset] = error
                min_error = min(min_error, error)
            if min_error:
                for subset in range(subset_count):
                    row_errors[subset] -= min_error
            total_delta += min_error
            count = 0
            for start in range(0, subset_count, 64):
                bits = ~pack_nonzero_bits(excess_errors, row * excess_errors.shape[1] + start)
                while bits and start + find_lowest_bit(bits) < subset_count:
                    optimal_subsets[row, count] = start + find_lowest_bit(bits)
                    bits &= bits - np.uint64(1)
                    count += 1
            optimal_counts[row] = count
    return total_delta
