"""Kernels that solve the normal equations of factor rows. Each returns the total squared error at the solution.

The penalty on unknown j of row i is (constant_penalty[j] + per_entry_penalty[j] * counts[i]) (a[j] - centers[j])^2.
`triangle` is a packed lower triangle whose elements are SIMD vectors, with the equations of one row in each lane.
"""

import numpy as np

from mpifact.common import Array
from mpifact.jit.compiler import compile_helper, compile_kernel
from mpifact.jit.vectors import (
    allocate_scratch,
    compute_padded_width,
    convert_to_float64,
    extract_lane,
    load,
    select_if_greater,
    splat,
    store,
    transpose_4x4,
)

BATCH_SIZE = compute_padded_width(1, np.float64)  # The number of rows that are solved at once, one in each SIMD lane.


@compile_kernel
def solve_rows(
    rows: Array, equations: Array, counts: Array, constant_penalty: Array, per_entry_penalty: Array, centers: Array,
    pivot_tolerance: float,
) -> float:  # fmt: skip
    """Solve the penalized equations by LDL' factorization, and write the solutions to `rows`.

    An unknown is set to 0 if its pivot is at most `pivot_tolerance` times its diagonal element. The right-hand side b
    is the last row of the triangle, so the last pivot is r'r - b'a, from which the squared error follows.
    """
    unknown_count = len(constant_penalty)
    size = unknown_count + 1
    total_error = 0.0
    triangle = allocate_scratch(get_offset(size + 1, 0), np.float64)
    penalties = allocate_scratch(BATCH_SIZE * size, np.float64)
    min_pivots = allocate_scratch(BATCH_SIZE * size, np.float64)
    solution = allocate_scratch(2 * BATCH_SIZE * size, np.float64)
    for batch_start in range(0, len(equations), BATCH_SIZE):
        row_count = min(BATCH_SIZE, len(equations) - batch_start)
        pack_triangles(triangle, equations, batch_start)
        for lane in range(row_count):
            row = batch_start + lane
            for i in range(unknown_count):
                penalties[i * BATCH_SIZE + lane] = constant_penalty[i] + per_entry_penalty[i] * counts[row]
        for j in range(unknown_count):
            diagonal = load(triangle, get_offset(j, j), BATCH_SIZE) + load(penalties, j * BATCH_SIZE, BATCH_SIZE)
            store(triangle, get_offset(j, j), diagonal)
            prior_term = load(penalties, j * BATCH_SIZE, BATCH_SIZE) * splat(centers[j], diagonal)
            right_side = load(triangle, get_offset(unknown_count, j), BATCH_SIZE)
            store(triangle, get_offset(unknown_count, j), right_side + prior_term)
            store(min_pivots, j * BATCH_SIZE, diagonal * splat(pivot_tolerance, diagonal))

        factorize_ldl(triangle, size, min_pivots, solution)
        squared_error = load(triangle, get_offset(unknown_count, unknown_count), BATCH_SIZE)
        solve_triangular(triangle, unknown_count, solution)
        for j in range(unknown_count - 1, -1, -1):
            value = load(solution, j * BATCH_SIZE, BATCH_SIZE)
            penalty = load(penalties, j * BATCH_SIZE, BATCH_SIZE)
            squared_error -= penalty * value * (value - splat(2 * centers[j], value))
        for lane in range(row_count):
            total_error += extract_lane(squared_error, lane)
            for j in range(unknown_count):
                rows[batch_start + lane, j] = solution[j * BATCH_SIZE + lane]
    return total_error


@compile_helper
def pack_triangles(triangle: Array, equations: Array, batch_start: int) -> None:
    """Copy BATCH_SIZE systems from `equations[batch_start:]` to the lanes of `triangle`, which needs one extra row."""
    last_index = len(equations) - 1
    size = equations.shape[1]
    width = equations.shape[2]
    for i in range(size):
        for lane in range(0, BATCH_SIZE, 4):
            a = min(batch_start + lane, last_index) * size + i
            b = min(batch_start + lane + 1, last_index) * size + i
            c = min(batch_start + lane + 2, last_index) * size + i
            d = min(batch_start + lane + 3, last_index) * size + i
            for j in range(0, i + 1, 4):  # Elements stored beyond the diagonal are overwritten by the next row.
                columns = transpose_4x4(
                    load(equations, a * width + j, 4), load(equations, b * width + j, 4),
                    load(equations, c * width + j, 4), load(equations, d * width + j, 4),
                )  # fmt: skip
                store(triangle, get_offset(i, j) + lane, convert_to_float64(columns[0]))
                store(triangle, get_offset(i, j + 1) + lane, convert_to_float64(columns[1]))
                store(triangle, get_offset(i, j + 2) + lane, convert_to_float64(columns[2]))
                store(triangle, get_offset(i, j + 3) + lane, convert_to_float64(columns[3]))


@compile_helper
def factorize_ldl(triangle: Array, size: int, min_pivots: Array, scaled_rows: Array) -> None:
    """Overwrite `triangle` with its factors L and D, two columns at a time.

    Column j of L is set to 0 unless its pivot exceeds `min_pivots[j]`. `scaled_rows` is scratch space for two rows
    of L D.
    """
    for j in range(0, size, 2):
        next_j = min(j + 1, size - 1)
        for k in range(j):
            pivot = load(triangle, get_offset(k, k), BATCH_SIZE)
            store(scaled_rows, 2 * k * BATCH_SIZE, load(triangle, get_offset(j, k), BATCH_SIZE) * pivot)
            store(scaled_rows, (2 * k + 1) * BATCH_SIZE, load(triangle, get_offset(next_j, k), BATCH_SIZE) * pivot)
        for i in range(j, size * (j > 0), 4):  # The range is empty for column 0, which has no preceding columns.
            _subtract_preceding_columns(triangle, scaled_rows, i, j, size - 1)
        if next_j > j:
            pivot = load(triangle, get_offset(j, j), BATCH_SIZE)
            subdiagonal = load(triangle, get_offset(next_j, j), BATCH_SIZE)
            min_pivot = load(min_pivots, j * BATCH_SIZE, BATCH_SIZE)
            inverse = select_if_greater(pivot, min_pivot, splat(1.0, pivot) / pivot)
            pivot = load(triangle, get_offset(next_j, next_j), BATCH_SIZE) - subdiagonal * inverse * subdiagonal
            store(triangle, get_offset(next_j, j), subdiagonal * inverse)
            store(triangle, get_offset(next_j, next_j), pivot)
            min_pivot = load(min_pivots, next_j * BATCH_SIZE, BATCH_SIZE)
            next_inverse = select_if_greater(pivot, min_pivot, splat(1.0, pivot) / pivot)
            for i in range(j + 2, size):
                multiplier = load(triangle, get_offset(i, j), BATCH_SIZE) * inverse
                store(triangle, get_offset(i, j), multiplier)
                element = load(triangle, get_offset(i, next_j), BATCH_SIZE)
                store(triangle, get_offset(i, next_j), (element - multiplier * subdiagonal) * next_inverse)


@compile_helper
def _subtract_preceding_columns(triangle: Array, scaled_rows: Array, i: int, j: int, last_row: int) -> None:
    """Subtract the contribution of columns 0 to `j` - 1 from columns `j` and `j` + 1 of rows `i` to `i` + 3.

    The eight independent accumulators hide the latency of the additions. Row indices are clamped to `last_row`.
    """
    a = get_offset(i, 0)
    b = get_offset(min(i + 1, last_row), 0)
    c = get_offset(min(i + 2, last_row), 0)
    d = get_offset(min(i + 3, last_row), 0)
    left, right = j * BATCH_SIZE, (j + 1) * BATCH_SIZE
    a0, a1 = load(triangle, a + left, BATCH_SIZE), load(triangle, a + right, BATCH_SIZE)
    b0, b1 = load(triangle, b + left, BATCH_SIZE), load(triangle, b + right, BATCH_SIZE)
    c0, c1 = load(triangle, c + left, BATCH_SIZE), load(triangle, c + right, BATCH_SIZE)
    d0, d1 = load(triangle, d + left, BATCH_SIZE), load(triangle, d + right, BATCH_SIZE)
    for k in range(j):
        scaled0 = load(scaled_rows, 2 * k * BATCH_SIZE, BATCH_SIZE)
        scaled1 = load(scaled_rows, (2 * k + 1) * BATCH_SIZE, BATCH_SIZE)
        x, y = load(triangle, a + k * BATCH_SIZE, BATCH_SIZE), load(triangle, b + k * BATCH_SIZE, BATCH_SIZE)
        a0, a1 = a0 - x * scaled0, a1 - x * scaled1
        b0, b1 = b0 - y * scaled0, b1 - y * scaled1
        x, y = load(triangle, c + k * BATCH_SIZE, BATCH_SIZE), load(triangle, d + k * BATCH_SIZE, BATCH_SIZE)
        c0, c1 = c0 - x * scaled0, c1 - x * scaled1
        d0, d1 = d0 - y * scaled0, d1 - y * scaled1
    store(triangle, a + left, a0)
    if i > j:  # Row j has no column j + 1.
        store(triangle, a + right, a1)
    store(triangle, b + left, b0)
    store(triangle, b + right, b1)
    store(triangle, c + left, c0)
    store(triangle, c + right, c1)
    store(triangle, d + left, d0)
    store(triangle, d + right, d1)


@compile_helper
def solve_triangular(triangle: Array, unknown_count: int, solution: Array) -> None:
    """Solve L' `solution` = y by back substitution, where y is row `unknown_count` of `triangle`."""
    for j in range(unknown_count):
        store(solution, j * BATCH_SIZE, load(triangle, get_offset(unknown_count, j), BATCH_SIZE))
    for i in range(unknown_count - 1, 0, -1):
        value = load(solution, i * BATCH_SIZE, BATCH_SIZE)
        for j in range(i):
            partial_sum = load(solution, j * BATCH_SIZE, BATCH_SIZE)
            store(solution, j * BATCH_SIZE, partial_sum - load(triangle, get_offset(i, j), BATCH_SIZE) * value)


@compile_helper
def get_offset(i: int, j: int) -> int:
    """Return the offset of element (`i`, `j`) in a packed lower triangle."""
    return BATCH_SIZE * ((i * (i + 1) >> 1) + j)


@compile_kernel
def solve_scalar_rows(
    rows: Array, equations: Array, counts: Array, constant_penalty: float, per_entry_penalty: float, center: float,
    l1: bool, nonneg: bool,
) -> float:  # fmt: skip
    """Solve rows that have one unknown, under an L1 penalty if `l1` and otherwise L2. If `nonneg`, clip at 0."""
    total_error = 0.0
    for row in range(len(equations)):
        gram = equations[row, 0, 0]
        right_side = equations[row, 1, 0]
        penalty = constant_penalty + per_entry_penalty * counts[row]
        numerator = (
            np.sign(right_side) * max(abs(right_side) - penalty / 2, 0.0) if l1 else right_side + penalty * center
        )
        denominator = gram if l1 else gram + penalty
        value = numerator / denominator if denominator > 1e-300 else 0.0
        value = max(value, 0.0) if nonneg else value
        rows[row, 0] = value
        total_error += equations[row, 1, 1] - value * (2 * right_side - value * gram)
    return total_error
