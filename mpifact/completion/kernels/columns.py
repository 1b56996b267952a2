"""Kernels on the factor rows that a process owns.

`table` holds those rows in row-major order, for the active columns only. `local_columns` holds all their columns, in
column-major order. `columns[j]` is the index in `local_columns` of the table's column j.
"""

from mpifact.common import Array
from mpifact.jit.compiler import compile_kernel


@compile_kernel
def copy_columns(table: Array, local_columns: Array, columns: Array, to_table: bool) -> None:
    """Copy `columns` from `local_columns` to `table` if `to_table`, and otherwise in the opposite direction."""
    for row in range(len(table)):
        for j in range(len(columns)):
            if to_table:
                table[row, j] = local_columns[columns[j], row]
            else:
                local_columns[columns[j], row] = table[row, j]


@compile_kernel
def accumulate_columns(local_columns: Array, table: Array, columns: Array, first_row: int, step: int) -> None:
    """Add the rows `first_row::step` of `table` to `columns` of `local_columns`."""
    for row in range(first_row, len(table), step):
        for j in range(len(columns)):
            local_columns[columns[j], row] += table[row, j]


@compile_kernel
def accumulate_weighted_rows(sums: Array, table: Array, weights: Array) -> None:
    """Add the weighted sums of the leading columns of `table` to `sums[:-1]`, and sum(`weights`) to `sums[-1]`."""
    for row in range(len(table)):
        for j in range(len(sums) - 1):
            sums[j] += weights[row] * table[row, j]
        sums[-1] += weights[row]


@compile_kernel
def extrapolate_columns(
    local_columns: Array, previous_columns: Array, columns: Array, momentum: float, lower_bound: float
) -> None:
    """Apply a momentum step to `columns`, clipped at `lower_bound`, and save their values in `previous_columns`."""
    for column in columns:
        for row in range(local_columns.shape[1]):
            value = local_columns[column, row]
            local_columns[column, row] = max(value + momentum * (value - previous_columns[column, row]), lower_bound)
            previous_columns[column, row] = value


@compile_kernel
def accumulate_column_moments(sums: Array, local_columns: Array, weights: Array) -> None:
    """Set `sums[:, k]` to the weighted sums of 1, a, a^2 and |a|, over the values a of `local_columns[k]`."""
    for column in range(sums.shape[1]):
        weight_sum = value_sum = square_sum = absolute_sum = 0.0
        for row in range(len(weights)):
            weighted_value = weights[row] * local_columns[column, row]
            weight_sum += weights[row]
            value_sum += weighted_value
            square_sum += weighted_value * local_columns[column, row]
            absolute_sum += abs(weighted_value)
        sums[0, column] = weight_sum
        sums[1, column] = value_sum
        sums[2, column] = square_sum
        sums[3, column] = absolute_sum
