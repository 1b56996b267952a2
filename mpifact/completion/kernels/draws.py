"""Kernels that draw factor rows from their conditional posteriors.

`equations` holds the normal equations of rows 0, `step`, 2 `step` and so on. Row i has the prior mean `centers[i]`, and
its prior precision divided by the noise precision is `precision_scales[i] * precision`. Its random numbers depend only
on `key` + i. The row kernels overwrite `centers[i]` with the posterior mean, because an average of conditional means
has a much lower variance than an average of draws.
"""

import math

import numpy as np

from mpifact.common import Array
from mpifact.completion.kernels.solves import (
    BATCH_SIZE,
    factorize_ldl,
    get_offset,
    pack_triangles,
    solve_triangular,
)
from mpifact.completion.kernels.variates import COUNTERS_PER_DRAW, draw_gamma, draw_normal, draw_normal_excess
from mpifact.jit.bits import mix_bits
from mpifact.jit.compiler import compile_helper, compile_kernel
from mpifact.jit.vectors import allocate_scratch, extract_lane, load, select_if_greater, splat, sqrt, store

_COORDINATE_PASSES = 4  # Coordinate-wise Gibbs passes over the unknowns of a non-negative row.
_PIVOT_TOLERANCE = 1e-14  # A pivot below this fraction of its diagonal element is rounding error.


@compile_kernel
def draw_rows(
    rows: Array, errors: Array, equations: Array, step: int, precision: Array, precision_scales: Array, centers: Array,
    noise_std: float, key: int,
) -> None:  # fmt: skip
    """Overwrite every `step`-th row of `rows` with a Gaussian draw, and set `errors` to the draws' squared errors.

    With the posterior precision factorized as L D L', a draw is the mean plus L'^-1 D^-1/2 z, for standard normal z.
    """
    unknown_count = len(precision)
    size = unknown_count + 1
    triangle = allocate_scratch(get_offset(size + 1, 0), np.float64)
    batch_scales = allocate_scratch(BATCH_SIZE, np.float64)
    min_pivots = allocate_scratch(BATCH_SIZE * size, np.float64)
    solution = allocate_scratch(2 * BATCH_SIZE * size, np.float64)
    means = allocate_scratch(BATCH_SIZE * size, np.float64)
    prior_terms = allocate_scratch(BATCH_SIZE * size, np.float64)
    for batch_start in range(0, len(equations), BATCH_SIZE):
        row_count = min(BATCH_SIZE, len(equations) - batch_start)
        pack_triangles(triangle, equations, batch_start)
        for lane in range(BATCH_SIZE):
            index = batch_start + min(lane, row_count - 1)
            batch_scales[lane] = precision_scales[index * step]
            for j in range(unknown_count):
                means[j * BATCH_SIZE + lane] = centers[index * step, j]

        # Add the prior to the Gram matrix and to the right-hand side.
        scale = load(batch_scales, 0, BATCH_SIZE)
        _multiply_batch(prior_terms, precision, means)
        for i in range(unknown_count):
            right_side = load(triangle, get_offset(unknown_count, i), BATCH_SIZE)
            prior_term = load(prior_terms, i * BATCH_SIZE, BATCH_SIZE)
            store(triangle, get_offset(unknown_count, i), right_side + scale * prior_term)
            for j in range(i + 1):
                element = load(triangle, get_offset(i, j), BATCH_SIZE)
                store(triangle, get_offset(i, j), element + scale * splat(precision[i, j], scale))
            diagonal = load(triangle, get_offset(i, i), BATCH_SIZE)
            store(min_pivots, i * BATCH_SIZE, diagonal * splat(_PIVOT_TOLERANCE, scale))

        # Solve for the posterior mean, and then again with noise added to the right-hand side.
        factorize_ldl(triangle, size, min_pivots, solution)
        solve_triangular(triangle, unknown_count, means)
        for lane in range(row_count):
            seed = mix_bits(key + np.uint64((batch_start + lane) * step))
            for j in range(unknown_count):
                solution[j * BATCH_SIZE + lane] = noise_std * draw_normal(seed, j)
        squared_error = load(triangle, get_offset(unknown_count, unknown_count), BATCH_SIZE)
        for j in range(unknown_count):
            pivot = load(triangle, get_offset(j, j), BATCH_SIZE)
            min_pivot = load(min_pivots, j * BATCH_SIZE, BATCH_SIZE)
            noise = select_if_greater(pivot, min_pivot, load(solution, j * BATCH_SIZE, BATCH_SIZE))
            shift = select_if_greater(pivot, min_pivot, noise / sqrt(pivot))
            right_side = load(triangle, get_offset(unknown_count, j), BATCH_SIZE)
            store(triangle, get_offset(unknown_count, j), right_side + shift)
            squared_error += noise * noise
        solve_triangular(triangle, unknown_count, solution)

        # Subtract the prior's contribution from the error. `min_pivots` is reused for `precision` times the draw.
        _multiply_batch(min_pivots, precision, solution)
        for j in range(unknown_count):
            prior_term = load(prior_terms, j * BATCH_SIZE, BATCH_SIZE)
            scaled_draw = scale * load(solution, j * BATCH_SIZE, BATCH_SIZE)
            squared_error -= scaled_draw * (load(min_pivots, j * BATCH_SIZE, BATCH_SIZE) - prior_term - prior_term)
        for lane in range(row_count):
            errors[batch_start + lane] = max(extract_lane(squared_error, lane), 0.0)
            for j in range(unknown_count):
                rows[(batch_start + lane) * step, j] = solution[j * BATCH_SIZE + lane]
                centers[(batch_start + lane) * step, j] = means[j * BATCH_SIZE + lane]


@compile_helper
def _multiply_batch(products: Array, matrix: Array, vectors: Array) -> None:
    """Set `products` to `matrix` times `vectors`, which holds one vector in each SIMD lane.

    Four rows are computed at a time, because independent accumulators hide the latency of the additions.
    """
    last_row = len(matrix) - 1
    for i in range(0, len(matrix), 4):
        j, k, m = min(i + 1, last_row), min(i + 2, last_row), min(i + 3, last_row)
        sum_i = sum_j = sum_k = sum_m = splat(0, load(vectors, 0, BATCH_SIZE))
        for column in range(len(matrix)):
            x = load(vectors, column * BATCH_SIZE, BATCH_SIZE)
            sum_i = sum_i + splat(matrix[i, column], x) * x
            sum_j = sum_j + splat(matrix[j, column], x) * x
            sum_k = sum_k + splat(matrix[k, column], x) * x
            sum_m = sum_m + splat(matrix[m, column], x) * x
        store(products, i * BATCH_SIZE, sum_i)
        store(products, j * BATCH_SIZE, sum_j)
        store(products, k * BATCH_SIZE, sum_k)
        store(products, m * BATCH_SIZE, sum_m)


@compile_kernel
def draw_nonnegative_rows(
    rows: Array, errors: Array, equations: Array, step: int, precision: Array, precision_scales: Array, centers: Array,
    noise_std: float, key: int,
) -> None:  # fmt: skip
    """Draw `rows` as `draw_rows` does, but from the posterior truncated at 0.

    Each unknown is drawn conditionally on the others. The mean over the passes approximates the posterior mean.
    """
    unknown_count = len(precision)
    posterior_precision = np.empty((unknown_count, unknown_count))
    gradient = np.empty(unknown_count)  # Of the log posterior density, divided by the noise precision.
    for index in range(len(equations)):
        row = rows[index * step]
        sums = equations[index]
        seed = mix_bits(key + np.uint64(index * step))
        for i in range(unknown_count):
            gradient[i] = sums[unknown_count, i]
            for j in range(unknown_count):
                prior_precision = precision_scales[index * step] * precision[i, j]
                posterior_precision[i, j] = sums[max(i, j), min(i, j)] + prior_precision
                gradient[i] += prior_precision * centers[index * step, j] - posterior_precision[i, j] * row[j]
        for i in range(unknown_count):
            centers[index * step, i] = 0
        for draw_index in range(_COORDINATE_PASSES * unknown_count):
            i = draw_index % unknown_count
            mean = row[i] + gradient[i] / posterior_precision[i, i]
            std = noise_std / math.sqrt(posterior_precision[i, i])
            previous_value = row[i]
            row[i] = std * draw_normal_excess(seed, draw_index * COUNTERS_PER_DRAW, -mean / std)
            centers[index * step, i] += row[i] / _COORDINATE_PASSES
            for j in range(unknown_count):
                gradient[j] -= posterior_precision[i, j] * (row[i] - previous_value)
        error = np.float64(sums[unknown_count, unknown_count])
        for i in range(unknown_count):
            error += row[i] * (np.float64(row[i]) * sums[i, i] - 2.0 * sums[unknown_count, i])
            for j in range(i):
                error += 2.0 * row[i] * row[j] * sums[i, j]
        errors[index] = max(error, 0.0)


@compile_kernel
def draw_precisions(
    rows: Array, errors: Array, counts: Array, step: int, column: int, shape: float, tensor_precision: float, key: int
) -> None:
    """Draw the noise precision of every `step`-th id into `rows[:, column]`, under a Gamma(`shape`, `shape`) prior.

    `errors` is weighted by the previous precisions on entry, and by the new ones on return.
    """
    for index in range(len(errors)):
        row = index * step
        seed = mix_bits(~(key + np.uint64(row)))
        errors[index] /= rows[row, column]
        rows[row, column] = draw_gamma(seed, shape + counts[row] / 2) / (shape + tensor_precision * errors[index] / 2)
        errors[index] *= rows[row, column]


@compile_kernel
def draw_wishart_root(root: Array, shift: Array, cholesky: Array, degrees_of_freedom: int, key: int) -> None:
    """Draw a precision matrix `root`' `root` from a Wishart distribution, by the Bartlett decomposition.

    The scale matrix is the inverse of `cholesky` `cholesky`'. `root` must be zero on entry. `shift` must be standard
    normal on entry, and is transformed to have the drawn precision.
    """
    size = len(root)
    for i in range(size):  # `root` is upper triangular here: the transpose of the Bartlett factor.
        seed = mix_bits(key + np.uint64(i))
        root[i, i] = math.sqrt(2 * draw_gamma(~seed, (degrees_of_freedom - i) / 2))
        for j in range(i + 1, size):
            root[i, j] = draw_normal(seed, j)
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            shift[i] -= root[i, j] * shift[j]
        shift[i] /= root[i, i]
    for i in range(size - 1, -1, -1):
        shift[i] *= cholesky[i, i]
        for j in range(i):
            shift[i] += cholesky[i, j] * shift[j]
    for row in root:
        for j in range(size - 1, -1, -1):
            value = row[j] / cholesky[j, j]
            row[j] = value
            for k in range(j):
                row[k] -= value * cholesky[j, k]
