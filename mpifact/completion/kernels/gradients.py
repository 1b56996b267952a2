"""A conjugate-gradient row update that does not form the normal equations. `absent.py` defines the objective.

A step costs one multiply-add for each entry and column, whereas the normal equations cost one for each entry and pair
of columns. A few warm-started steps are as effective as an exact solve, because the other modes will change again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.completion.kernels.entries import get_entry_value
from mpifact.jit.compiler import compile_helper, compile_kernel
from mpifact.jit.vectors import allocate_scratch, load, prefetch, reduce_add, splat, store

_STEP_COUNT = 3  # Conjugate-gradient steps in each update of a row.
_PREFETCH_DISTANCE = 12  # The number of entries between the prefetch of a table row and its use.
_CACHE_CAPACITY = 2**16  # Up to this many table elements stay in the CPU cache between passes, and need no prefetch.


@cache
def create_conjugate_gradient_kernel(
    order: int, column_count: int, lane_count: int, width: int
) -> Callable[..., float]:
    """Return a kernel that refines table rows in place.

    `lane_count` is `column_count` padded to full SIMD registers. Table rows have the stride `width`, and must be zero
    beyond `column_count`.
    """
    other_mode_count = order - 1

    @compile_kernel
    def refine_rows(
        table: Array, first_row: int, offsets: Array, other_rows: Array, residuals: Array, entry_weights: Array,
        entry_values: Array, absent_weight: float, gram: Array, linear: Array, penalties: Array, center: Array,
    ) -> float:  # fmt: skip
        """Reduce each row's objective, and return the sum of the objectives without their penalty terms.

        For row i, it is the error of the entries plus a' `gram` a + 2 `linear[i]`' a + `penalties[i]` |a - `center`|^2.
        A `linear` with one row is broadcast to all rows.
        """
        buffer = allocate_scratch(lane_count, table.dtype)
        error = 0.0
        prior_mean = load(center, 0, lane_count)
        for row in range(len(penalties)):
            start, stop = np.intp(offsets[row]), np.intp(offsets[row + 1])
            a = load(table, (first_row + row) * width, lane_count)
            penalty = splat(penalties[row], a)
            linear_term = load(linear, min(row, len(linear) - 1) * lane_count, lane_count)
            hessian_product = _multiply_gram(gram, a, buffer, column_count)
            error += reduce_add(
                a * (hessian_product + linear_term + linear_term) + penalty * (a - prior_mean) * (a - prior_mean)
            )
            negative_gradient = penalty * (prior_mean - a) - hessian_product - linear_term
            for entry in range(start, stop):
                _prefetch_other_rows(table, other_rows, entry + _PREFETCH_DISTANCE, other_mode_count, width, lane_count)
                p = _multiply_other_rows(table, other_rows, entry, other_mode_count, width, a)
                residual = residuals[entry]
                residual -= reduce_add(p * a)
                weighted_residual = (get_entry_value(entry_weights, entry) - absent_weight) * residual
                absent_term = absent_weight * get_entry_value(entry_values, entry)
                negative_gradient += splat(weighted_residual + absent_term, p) * p
                error += residual * (weighted_residual + absent_term + absent_term)

            direction = negative_gradient
            squared_norm = reduce_add(negative_gradient * negative_gradient)
            for _ in range(_STEP_COUNT):
                hessian_product = _multiply_gram(gram, direction, buffer, column_count) + penalty * direction
                for entry in range(start, stop):
                    if (stop - start) * width * other_mode_count > _CACHE_CAPACITY:
                        next_entry = entry + _PREFETCH_DISTANCE
                        _prefetch_other_rows(table, other_rows, next_entry, other_mode_count, width, lane_count)
                    p = _multiply_other_rows(table, other_rows, entry, other_mode_count, width, a)
                    weight = get_entry_value(entry_weights, entry) - absent_weight
                    hessian_product += splat(weight * reduce_add(p * direction), p) * p
                curvature = reduce_add(direction * hessian_product)
                if not (squared_norm > 1e-30 and curvature > 0):
                    break
                step_size = splat(squared_norm / curvature, a)
                a = a + step_size * direction
                negative_gradient = negative_gradient - step_size * hessian_product
                error -= squared_norm * squared_norm / curvature
                previous_squared_norm = squared_norm
                squared_norm = reduce_add(negative_gradient * negative_gradient)
                direction = negative_gradient + splat(squared_norm / previous_squared_norm, a) * direction
            error -= reduce_add(penalty * (a - prior_mean) * (a - prior_mean))
            store(table, (first_row + row) * width, a)
        return error

    return refine_rows


@compile_helper
def _multiply_other_rows(
    table: Array, other_rows: Array, entry: int, other_mode_count: int, width: int, like: Any
) -> Any:
    """Return the product of the table rows of `entry` in the other modes, as a vector of the same type as `like`."""
    product = load(table, np.intp(other_rows[np.uint64(entry * other_mode_count)]) * width, like)
    for mode in range(1, other_mode_count):
        product *= load(table, np.intp(other_rows[np.uint64(entry * other_mode_count + mode)]) * width, like)
    return product


@compile_helper
def _prefetch_other_rows(
    table: Array, other_rows: Array, entry: int, other_mode_count: int, width: int, lane_count: int
) -> None:
    for mode in range(other_mode_count):
        prefetch(table, np.intp(other_rows[np.uint64(entry * other_mode_count + mode)]) * width, lane_count)


@compile_helper
def _multiply_gram(gram: Array, vector: Any, buffer: Array, column_count: int) -> Any:
    """Return the symmetric matrix `gram` times `vector`. `buffer` is scratch space for one vector."""
    store(buffer, 0, vector)
    product = splat(0, vector)
    for column in range(column_count):
        product += splat(buffer[column], vector) * load(gram, column * len(buffer), vector)
    return product
