"""Kernels that iterate over the entries of a partition, and the memory layout that they use.

`table` holds the active columns for the stacked rows of all modes. `other_rows` holds each entry's table rows in the
other modes, and p is the elementwise product of those rows. With r as the entry's residual, a row's `equations` are
the lower triangle of the sum of (p, r)(p, r)' over its entries: the Gram matrix, then the right-hand side and sum r^2.

The SIMD lane that holds r is padding in the table. It stores the id's noise precision while entries are weighted.
`other_rows` and `residuals` are padded by TILE_SIZE entries, which kernels may read and write back.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.jit.compiler import compile_helper, compile_kernel
from mpifact.jit.gram import add_outer_products
from mpifact.jit.vectors import (
    convert_to_float64,
    extract_lane,
    insert_lane,
    load,
    prefetch,
    prefetch_nontemporal,
    reduce_add,
    select_if_greater,
    select_minimum,
    splat,
    sqrt,
    store,
    transpose_4x4,
)

TILE_SIZE = 64  # The number of entries whose vectors (p, r) are buffered before their outer products are summed.
_ROW_PREFETCH_DISTANCE = 32  # The number of entries between the prefetch of a table row and its use.
_ENTRY_PREFETCH_DISTANCE = 256  # The same for an entry's residual and indices, which are read sequentially.

COLUMN_LANES = 4  # The table width for CDTF. Lane 0 holds the active column.
_PREVIOUS_LANE = 1  # Holds the previously active column.
_INITIAL_LANE = 2  # Holds the active column's values before its update.
_LANE_INDICES = np.arange(4.0)  # Masks the four entries whose products are transposed together.


@cache
def create_equation_kernel(
    order: int, component_count: int, is_biased: bool, width: int, is_weighted: bool, has_absent: bool
) -> Callable[..., None]:
    """Return a kernel that accumulates the normal equations of every `step`-th row.

    If `is_biased`, lane `component_count` holds biases: the row's bias is one more unknown, and the other modes' biases
    are subtracted from r. If `is_weighted`, each entry is weighted by its ids' precisions and by its Student-t weight
    (see `likelihoods.py`). If `has_absent`, each entry adds only its difference from an absent cell (see `absent.py`).
    """
    size = component_count + is_biased + 1
    other_mode_count = order - 1

    @compile_kernel
    def add_equations(
        equations: Array, offsets: Array, other_rows: Array, residuals: Array, table: Array, first_row: int, step: int,
        tile: Array, bias_weight: float, tensor_precision: float, inverse_dof: float, max_precision: float,
        entry_weights: Array, entry_values: Array, absent_weight: float,
    ) -> None:  # fmt: skip
        tile_weights = tile[TILE_SIZE * width :]
        tile_errors = tile[TILE_SIZE * (width + 1) :]
        for row in range(len(equations)):
            start, stop = offsets[row * step], offsets[row * step + 1]
            if is_weighted:
                factor_row = load(table, (first_row + row * step) * width, width)
                row_precision = extract_lane(factor_row, size - 1)
                factor_row = insert_lane(factor_row, size - 1, -1)
            absent_correction = splat(0, load(tile, 0, width))
            while start < stop:
                entry_count = min(stop - start, np.uint64(TILE_SIZE))
                for index in range(entry_count):
                    entry = start + index
                    entry_offset = np.intp(entry) * other_mode_count
                    row_offset = np.intp(other_rows[np.uint64(entry_offset)]) * width
                    product = load(table, row_offset, width)
                    bias_sum = table[np.uint64(row_offset + component_count)]
                    for mode in range(1, other_mode_count):
                        row_offset = np.intp(other_rows[np.uint64(entry_offset + mode)]) * width
                        product *= load(table, row_offset, width)
                        bias_sum += table[np.uint64(row_offset + component_count)]
                    residual = residuals[entry]
                    if is_biased:
                        product = insert_lane(product, component_count, bias_weight)
                        residual = residual - bias_weight * bias_sum
                    augmented = insert_lane(product, size - 1, residual)  # (p, r)
                    if is_weighted:
                        tile_weights[index] = extract_lane(product, size - 1)
                        tile_errors[index] = reduce_add(factor_row * augmented)
                    if has_absent:
                        absent_term = splat(absent_weight * get_entry_value(entry_values, entry), augmented)
                        absent_correction += absent_term * insert_lane(product, size - 1, 2 * residual)
                        augmented *= splat(np.sqrt(get_entry_value(entry_weights, entry) - absent_weight), augmented)
                    store(tile, np.intp(index) * width, augmented)
                if is_weighted:
                    for index in range(0, np.intp(entry_count), 4):
                        id_precision = load(tile_weights, index, 4)
                        error = load(tile_errors, index, 4)
                        id_precision = id_precision * splat(row_precision, id_precision)
                        capped_precision = select_minimum(
                            splat(tensor_precision, error) * id_precision, splat(max_precision, error)
                        )
                        numerator = id_precision * splat(1 + inverse_dof, error)
                        denominator = splat(1, error) + splat(inverse_dof, error) * capped_precision * error * error
                        store(tile_weights, index, sqrt(numerator / denominator))
                    for index in range(np.intp(entry_count)):
                        augmented = load(tile, index * width, width)
                        store(tile, index * width, augmented * splat(tile_weights[np.uint64(index)], augmented))
                prefetch_offset = (np.intp(start) + TILE_SIZE) * other_mode_count
                add_outer_products(
                    equations, row * size * width, tile, entry_count, size, width,
                    table, other_rows, prefetch_offset, other_mode_count,
                )  # fmt: skip
                start += entry_count
            if has_absent:
                right_side_offset = ((row + 1) * size - 1) * width
                store(equations, right_side_offset, load(equations, right_side_offset, width) + absent_correction)

    return add_equations


@compile_helper
def get_entry_value(values: Array, entry: int) -> float:
    """Return `values[entry]`. An array of length 1 is broadcast to all entries."""
    return values[min(np.uint64(entry), np.uint64(len(values) - 1))]


@cache
def create_column_equation_kernel(order: int) -> Callable[..., None]:
    """Return a kernel that accumulates CDTF's single-column equations, four entries at a time.

    If its `swap` is 1, the same pass subtracts the previous column from `residuals` and adds the active one back.
    """

    @compile_kernel
    def add_column_equations(
        equations: Array, offsets: Array, other_rows: Array, residuals: Array, table: Array, first_row: int, swap: float
    ) -> None:
        other_mode_count = order - 1
        lane_indices = load(_LANE_INDICES, 0, 4)
        for row in range(len(offsets) - 1):
            factor_row = load(table, (first_row + row) * COLUMN_LANES, COLUMN_LANES)
            previous_value = splat(swap * extract_lane(factor_row, _PREVIOUS_LANE), factor_row)
            initial_value = splat(swap * extract_lane(factor_row, _INITIAL_LANE), factor_row)
            start, stop = np.intp(offsets[row]), np.intp(offsets[row + 1])
            gram = right_side = residual_squares = splat(0, lane_indices)
            remaining_count = splat(stop - start, lane_indices)  # Lanes from this index belong to later rows.
            for entry in range(start, stop, 4):
                prefetch_nontemporal(residuals, entry + _ENTRY_PREFETCH_DISTANCE)
                prefetch_nontemporal(other_rows, (entry + _ENTRY_PREFETCH_DISTANCE) * other_mode_count)
                for index in range(4 * other_mode_count):
                    prefetch_index = np.uint64((entry + _ROW_PREFETCH_DISTANCE) * other_mode_count + index)
                    prefetch(table, np.intp(other_rows[prefetch_index]) * COLUMN_LANES, 1)
                product, previous_product, initial_product, _ = transpose_4x4(
                    _multiply_other_rows(table, other_rows, entry, other_mode_count),
                    _multiply_other_rows(table, other_rows, entry + 1, other_mode_count),
                    _multiply_other_rows(table, other_rows, entry + 2, other_mode_count),
                    _multiply_other_rows(table, other_rows, entry + 3, other_mode_count),
                )
                change = initial_value * initial_product - previous_value * previous_product
                masked_change = select_if_greater(remaining_count, lane_indices, change)
                residual = load(residuals, entry, 4) + masked_change
                store(residuals, entry, residual)
                p = select_if_greater(remaining_count, lane_indices, convert_to_float64(product))
                r = select_if_greater(remaining_count, lane_indices, convert_to_float64(residual))
                gram = gram + p * p
                right_side = right_side + p * r
                residual_squares = residual_squares + r * r
                remaining_count -= splat(4, remaining_count)
            equations[row, 0, 0] += reduce_add(gram)
            equations[row, 1, 0] += reduce_add(right_side)
            equations[row, 1, 1] += reduce_add(residual_squares)

    return add_column_equations


@compile_helper
def _multiply_other_rows(table: Array, other_rows: Array, entry: int, other_mode_count: int) -> Any:
    """Return p for `entry`, from a single-column table."""
    entry_offset = entry * other_mode_count
    product = load(table, np.intp(other_rows[np.uint64(entry_offset)]) * COLUMN_LANES, COLUMN_LANES)
    for mode in range(1, other_mode_count):
        product *= load(table, np.intp(other_rows[np.uint64(entry_offset + mode)]) * COLUMN_LANES, COLUMN_LANES)
    return product


@compile_kernel
def store_column(table: Array, column: Array, swap: bool) -> None:
    """Store `column` in lane 0 of `table`. If `swap`, also set the lanes for the previous and the initial values."""
    for row in range(len(table)):
        if swap:
            table[row, _PREVIOUS_LANE] = table[row, 0]
            table[row, _INITIAL_LANE] = column[row, 0]
        table[row, 0] = column[row, 0]


@cache
def create_estimate_kernel(indices_per_entry: int, width: int) -> Callable[..., None]:
    """Return a kernel that adds the active columns' estimate of each entry to `targets`.

    An entry has `indices_per_entry` table rows in `other_rows`. Unless `first_row` < 0, `offsets` gives it one more.
    """

    @compile_kernel
    def add_estimates(
        targets: Array, offsets: Array, other_rows: Array, table: Array, first_row: int,
        column_weights: Array, bias_lane: int, bias_weight: float,
    ) -> None:  # fmt: skip
        for row in range(len(offsets) - 1):
            weighted_row = load(column_weights, 0, width)
            row_bias = bias_weight - bias_weight  # Zero, in the table's dtype.
            if first_row >= 0:
                weighted_row *= load(table, (first_row + row) * width, width)
                row_bias = table[(first_row + row) * width + bias_lane]
            for entry in range(offsets[row], offsets[row + 1]):
                product = weighted_row
                bias_sum = row_bias
                for mode in range(indices_per_entry):
                    index = np.intp(entry) * indices_per_entry + mode
                    prefetch_index = np.uint64(index + _ROW_PREFETCH_DISTANCE * indices_per_entry)
                    prefetch(table, np.intp(other_rows[prefetch_index]) * width, width)
                    row_offset = np.intp(other_rows[np.uint64(index)]) * width
                    product *= load(table, row_offset, width)
                    bias_sum += table[np.uint64(row_offset + bias_lane)]
                targets[entry] += reduce_add(product) + bias_weight * bias_sum

    return add_estimates
