"""Subset alternating least squares (Shin and Kang, ICDM 2014). CDTF is the case of one column, and ALS of all columns.

With equations numbered for this module: it minimizes the penalized loss over the entries x and the factors A(n),

    sum (x - sum_k prod_n A(n)[i_n, k])^2 + lambda sum_n |A(n)|^2                                     (1)

For a subset C of the columns, the residuals that exclude it are

    r = x - sum_{k not in C} prod_n A(n)[i_n, k]                                                      (2)

and with the other modes fixed, each row of A(n) minimizes (1) independently, as `rows.py` describes:

    A(n)[i, C] = (sum p p' + lambda I)^-1 sum r p,    p = prod_{m != n} A(m)[i_m, C]                  (3)

Every optimizer runs this loop. A `RowPrior` replaces lambda, and a `Likelihood` weights the sums. In Gibbs
sampling, (3) is the mean of the row's draw.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpifact.completion.distribution import Mode, update_mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.likelihoods import Likelihood
from mpifact.completion.priors import RowPrior
from mpifact.completion.rows import RowUpdate, Subset
from mpifact.completion.validation import ValidationSet


@dataclass(frozen=True)
class EpochOptions:
    inner_iterations: int = 1  # The number of passes over the modes for each subset.
    validation_set: ValidationSet | None = None  # The epoch updates its estimates.
    completed_subset_count: int = 0  # The number of subsets to skip, if the epoch is resumed.
    # A callback that receives the number of completed subsets wherever the epoch could be resumed.
    save_progress: Callable[[int], None] | None = None
    before_subset: Callable[[Subset], None] = lambda subset: None
    after_update: Callable[[Mode, Subset, RowUpdate], None] = lambda mode, subset, update: None


def run_epoch(
    state: FactorState,
    subsets: list[Subset],
    likelihood: Likelihood,
    prior: RowPrior,
    rng: np.random.Generator,
    options: EpochOptions,
) -> None:
    """Update the columns in each of `subsets` in turn, and then `state.squared_errors`."""
    factors = state.factors
    first_index = options.completed_subset_count
    row_errors = np.zeros(len(state.tensors))
    likelihood.begin_epoch(state)
    if options.validation_set:
        state.compute_estimates(options.validation_set, subsets[:first_index])
    for index, subset in enumerate(subsets[first_index:], first_index):
        # An epoch cannot resume at a subset of one tensor's biases, which would not measure the other tensor's error.
        if options.save_progress and index > first_index and subset.components:
            options.save_progress(index)
        else:
            state.comm.stop_if_grace_expired()
        needs_swap = state.residuals.exclude_subset(subset, is_all=len(subsets) == 1)  # (2)
        options.before_subset(subset)
        factors.activate_subset(subset)
        solver = state.get_row_solver(len(subset.components), subset.bias_tensor, subset.is_weighted)
        modes = [mode for mode in state.sweep_order if subset.components or subset.bias_tensor in mode.tensor_indices]
        for _ in range(options.inner_iterations if subset.components else 1):
            for mode, prior_update in prior.iterate_row_updates(state, modes, subset, rng):
                update = likelihood.add_row_terms(state, mode, subset, prior_update)
                factors.shared_table.fence()
                error = update_mode(mode, factors.table, solver, update, needs_swap, state.comm)  # (3)
                factors.publish_mode(mode)
                likelihood.record_mode_update(state, mode, subset)
                options.after_update(mode, subset, update)
                if len(mode.tensor_indices) == 1:
                    [tensor_index] = mode.tensor_indices
                    # A mode with correlated rows has two updates, of its even and then its odd rows. Sum their errors.
                    is_second_half = update.parity == 1
                    row_errors[tensor_index] = error + (row_errors[tensor_index] if is_second_half else 0)
            needs_swap = False  # The first pass has completed (2).
        factors.store_subset(subset)
        if options.validation_set:
            state.add_estimates(options.validation_set, subset)
    row_errors = state.comm.allreduce_sum(row_errors) / [tensor.weight for tensor in state.tensors]
    likelihood.end_epoch(state, row_errors, rng)
