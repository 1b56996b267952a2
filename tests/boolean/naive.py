"""A reference implementation of DBTF as the paper states it, on dense arrays."""

import numpy as np

from tests.helpers import compute_cp_tensor


def compute_row_costs(tensor, factors, mode, one_weight):
    is_covered = compute_cp_tensor(factors) > 0
    cell_costs = one_weight * (tensor & ~is_covered) + (is_covered & ~tensor)
    return np.moveaxis(cell_costs, mode, 0).reshape(tensor.shape[mode], -1).sum(axis=1)


def update_columns(tensor, factors, mode, columns, one_weight=1):
    """Run Algorithm 4 on `columns`, which are constrained to be equal: evaluate 0 and 1 in every row."""
    costs = []
    for value in (False, True):
        factors[mode][:, columns] = value
        costs.append(compute_row_costs(tensor, factors, mode, one_weight))
    factors[mode][:, columns] = (costs[1] < costs[0])[:, None]


def run_sweep(tensor, factors, one_weight=1):
    for mode in range(tensor.ndim):
        for column in range(factors[0].shape[1]):
            update_columns(tensor, factors, mode, [column], one_weight)


def count_errors(tensor, factors):
    return int(((compute_cp_tensor(factors) > 0) != tensor).sum())
