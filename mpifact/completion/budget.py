"""The sweep counts and rank limits of the sampler.

Costs are estimated from the size of the problem, in seconds of one core. They are never timed, so no result depends on
the machine or on the process count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mpifact.common import ceil_div
from mpifact.completion.factor_state import FactorState
from mpifact.completion.policy import SearchPolicy
from mpifact.completion.settings import INITIAL_AUTO_RANK, MAX_SUBSET_SIZE


def estimate_sweep_seconds(state: FactorState, rank: int) -> float:
    """Return the estimated duration of a sweep at `rank`, from a cost model with empirical coefficients.

    In each subset, an entry costs an outer product per mode, a row costs a Cholesky factorization and a draw, and a
    mode costs a fixed overhead and a draw of its hyperparameters.
    """
    subset_size = min(rank, MAX_SUBSET_SIZE)
    entry_visits = sum(tensor.store.entries * tensor.store.order for tensor in state.tensors)
    row_count = sum(mode.length for mode in state.modes)
    entry_nanoseconds = entry_visits * (6 + subset_size**2 / 70)
    row_nanoseconds = row_count * (subset_size**3 / 25 + 40 * subset_size)
    mode_nanoseconds = len(state.modes) * (2e5 + 150 * subset_size**2)
    return 1e-9 * rank / subset_size * (entry_nanoseconds + row_nanoseconds + mode_nanoseconds)


def compute_max_sampled_rank(state: FactorState, policy: SearchPolicy) -> int:
    """Return the highest rank of a search by sampling, which depends on the estimated duration of a sweep."""
    is_within_budget = estimate_sweep_seconds(state, 2 * policy.max_auto_rank) < policy.max_extended_sweep_seconds
    return 2 * policy.max_auto_rank if is_within_budget else policy.max_auto_rank


def compute_max_tensor_rank(shape: Sequence[int]) -> int:
    """Return an upper bound on the rank of any tensor of `shape`."""
    return math.prod(shape) // max(shape)


def compute_max_identifiable_rank(state: FactorState) -> int:
    """Return the highest rank that the data could use: enough for any tensor of its shape, and not far more than the
    entries in a row.

    Above Ledermann's bound, a matrix's components are not separable from its columns' noise, unless cells repeat.
    """
    stores = [tensor.store for tensor in state.tensors]
    max_rank = sum(compute_max_tensor_rank(store.shape) for store in stores)
    if len(state.modes) == 2 and not stores[0].metadata["repeats"]:
        max_rank = max(math.ceil(max_rank + (1 - math.sqrt(8 * max_rank + 1)) / 2), 1)
    entries_per_row = sum(state.entry_counts) / sum(mode.length for mode in state.modes)
    return min(max_rank, max(2 ** math.ceil(math.log2(4 * entries_per_row)), 2 * INITIAL_AUTO_RANK))


@dataclass(frozen=True)
class SamplingBudget:
    """Chain lengths for sweeps that cost `sweep_seconds`."""

    sweep_seconds: float
    policy: SearchPolicy

    @property
    def window_sweeps(self) -> int:
        budgeted_sweep_count = int(self.policy.window_seconds / self.sweep_seconds)
        return min(max(budgeted_sweep_count, self.policy.min_window_sweeps), self.policy.max_window_sweeps)

    @property
    def tolerance_factor(self) -> float:
        """The factor on the convergence tolerance, which exceeds 1 if windows are shorter than `max_window_sweeps`."""
        return self.policy.max_window_sweeps / self.window_sweeps

    @property
    def burn_in_windows(self) -> int:
        return self._count_scaled_windows(self.policy.burn_in_sweeps)

    @property
    def min_trial_windows(self) -> int:
        return self._count_scaled_windows(self.policy.min_trial_sweeps)

    @property
    def max_trial_windows(self) -> int:
        return ceil_div(self.policy.max_trial_sweeps, self.window_sweeps)

    def _count_scaled_windows(self, sweep_count: int) -> int:
        """Return the number of full-length windows in `sweep_count`, times the relative length of an actual window."""
        full_length = self.policy.max_window_sweeps
        return sweep_count * self.window_sweeps // full_length**2

    def plan_final_chains(self, trial_windows: int, can_merge_chains: bool) -> tuple[int, int]:
        """Return the number of chains and of windows per chain. The total window count is at least twice
        `trial_windows`, up to the policy's limit."""
        policy = self.policy
        budgeted_window_count = int(policy.final_fit_seconds / self.sweep_seconds) // self.window_sweeps
        max_windows = policy.max_chains * policy.chain_sweeps // self.window_sweeps
        window_count = min(max(budgeted_window_count, 2 * trial_windows), max_windows)
        chain_count = max(window_count * self.window_sweeps // policy.chain_sweeps, 1) if can_merge_chains else 1
        return chain_count, ceil_div(window_count, chain_count)
