import numpy as np
import pytest

from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.rows import Partition, RidgeRowUpdate, RowSolver, Subset
from mpifact.jit.vectors import allocate_aligned_zeros


@pytest.mark.parametrize("column_count", [1, 2, 3, 8, 13, 45])
def test_row_update_matches_dense_ridge_solution(column_count):
    rng = np.random.default_rng(0)
    entry_count = 70
    subset = Subset(tuple(range(column_count)))
    table = allocate_aligned_zeros((60, subset.get_table_width(np.float64)), np.float64)
    table[1:, :column_count] = rng.standard_normal((59, column_count))
    other_rows = rng.integers(1, 60, (entry_count + TILE_SIZE, 2), np.uint32)
    values = rng.standard_normal(entry_count + TILE_SIZE)[:entry_count]
    partition = Partition(0, 3, 1.0, 0, np.array([0, entry_count], np.uint64), other_rows.reshape(-1), values)
    update = RidgeRowUpdate(np.full(column_count, 0.5), np.full(column_count, 0.01), rng.standard_normal(column_count))

    solver = RowSolver(column_count, None, False, np.float64)
    equations = solver.equation_buffer[:1]
    solver.accumulate_equations(equations, [partition], range(1), table, 0, False, update.weighting)
    error = update.update_rows(table, equations, np.array([float(entry_count)]), 0)

    products = table[other_rows[:entry_count], :column_count].prod(axis=1)
    penalty = 0.5 + 0.01 * entry_count
    gram = products.T @ products + penalty * np.eye(column_count)
    right_side = products.T @ values + penalty * update.centers
    expected_row = np.linalg.solve(gram, right_side)
    assert table[0, :column_count] == pytest.approx(expected_row)
    assert error == pytest.approx(np.sum((values - products @ expected_row) ** 2))
