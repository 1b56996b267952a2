"""The posterior mean of the factors, and each id's variances, from the draws of one or more Gibbs chains.

Sweeps are averaged a window at a time. Within a window the factors drift so little that their arithmetic mean is valid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpifact.common import Array
from mpifact.completion.averaging import ModelFactors, ModelGeometry
from mpifact.completion.factor_state import FactorState
from mpifact.completion.likelihoods import HierarchicalLikelihood, Noise
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.optimizers.gibbs import GibbsOptimizer
from mpifact.completion.priors import HierarchicalPrior
from mpifact.completion.settings import MAX_SUBSET_SIZE, CompletionSettings
from mpifact.completion.validation import ValidationSet
from mpifact.runtime.serialization import serializable

_PROJECTION_SWEEP_COUNT = 4
_SWEEPS_PER_CORRELATION_DRAW = 5
_MAX_PROJECTED_RANK = 2 * MAX_SUBSET_SIZE  # The maximum rank of a projection, whose cost is cubic in the rank.


@serializable("completion.chain")
@dataclass
class Chain:
    """The scalar state of the sampler."""

    noise: Noise
    window_count: int = 0  # The number of windows in the current chain.
    averaged_window_count: int = 0  # The number of windows after burn-in in all the chains, including rejected ones.
    total_weight: float = 0.0  # The sum of the weights of the windows in the mean, excluding rejected ones.
    # The mean squared distance of a window from the preceding posterior mean, including rejected windows.
    window_variance: float = 0.0
    correlations: Sequence[float] = ()  # Each mode's correlation between adjacent rows.


class Posterior:
    """`variances[m]` has two rows, with a column for each local id of the main tensor's mode m: the variance of that
    id's noise, and of its estimates."""

    def __init__(self, state: FactorState, settings: CompletionSettings, chain: Chain) -> None:
        self.chain = chain
        self.mean: ModelFactors = []
        self.variances: list[Array] = []
        self._state = state
        self._settings = settings

    @property
    def can_project(self) -> bool:
        """Whether a mean of models can be projected to the rank, which merging several chains requires."""
        return not self._settings.nonneg and self._state.rank <= _MAX_PROJECTED_RANK

    def start_chain(self, noise: Noise) -> None:
        """Start a chain at the current factors and at `noise`."""
        factors = self._state.factors
        self.chain.noise = noise
        self.chain.window_count = 0
        self._state.set_factors(factors.local_columns)
        factors.noise_precisions = []
        if noise.gamma_shapes:
            factors.noise_precisions = [np.ones(columns.shape[1], columns.dtype) for columns in factors.local_columns]

    def draw_window(self, first_sweep: int, sweep_count: int) -> ModelFactors:
        """Return the mean factors of `sweep_count` sweeps, whose random numbers are keyed from `first_sweep`."""
        state = self._state
        subset_size = self._settings.get_sampling_subset_size(state.rank)
        subsets = state.create_subsets(range(state.rank), subset_size, is_weighted=True)
        window = [np.zeros_like(columns) for columns in state.factors.local_columns]
        optimizer = GibbsOptimizer(subsets, self._settings.seed, window)
        likelihood = HierarchicalLikelihood(self.chain.noise)
        prior = HierarchicalPrior(self._settings.nonneg)
        progress = EpochProgress(first_sweep)
        for sweep in range(sweep_count):
            if sweep % _SWEEPS_PER_CORRELATION_DRAW == 0:
                prior.correlations.clear()
            optimizer.run_epoch(state, likelihood, prior, progress)
        for columns in window:
            columns /= sweep_count
        self.chain.noise = likelihood.noise
        self.chain.correlations = [prior.correlations[subsets[0], mode.index] for mode in state.modes]
        self.chain.window_count += 1
        return window

    def add_window(self, window: ModelFactors, weight: float, is_first_chain: bool) -> None:
        """Merge `window` into the mean. A burn-in window, of `weight` 0, is the mean only until a window has weight."""
        chain = self.chain
        if chain.total_weight and not weight:
            return
        geometry = ModelGeometry(self._state)
        fraction = 1.0
        if chain.total_weight:
            fraction = weight / (chain.total_weight + weight)
            distance = geometry.compute_distance(window, self.mean)
            chain.window_variance += (distance - chain.window_variance) / chain.averaged_window_count
            # Another chain's components do not correspond to those of the mean, so only the projection can merge it.
            new_weight = fraction if is_first_chain else 0.0
            merged = [(1 - new_weight) * old + new_weight * new for old, new in zip(self.mean, window, strict=True)]
            if self.can_project:
                geometry.project_model(merged, [(1 - fraction, self.mean), (fraction, window)], _PROJECTION_SWEEP_COUNT)
            window = merged
        self.mean = window
        chain.total_weight += weight
        chain.averaged_window_count += weight > 0
        self._update_variances(geometry, fraction)

    def compute_mean_estimates(self, entries: ValidationSet) -> None:
        """Set the estimates of `entries` from the posterior mean."""
        with self._state.use_factors(self.mean, self.chain.correlations):
            self._state.compute_estimates(entries)

    def _update_variances(self, geometry: ModelGeometry, fraction: float) -> None:
        """Interpolate `variances` towards the current draw's variances, with the weight `fraction`."""
        factors = self._state.factors
        draw_variances = []
        for mode_index, distances in enumerate(geometry.compute_slice_distances(factors.local_columns, self.mean)):
            noise_variances = np.ones(len(distances))
            if factors.noise_precisions:
                noise_variances = 1 / factors.noise_precisions[mode_index]
            draw_variances.append(np.stack([noise_variances, distances]))
        pairs = zip(self.variances or draw_variances, draw_variances, strict=True)
        self.variances = [old + fraction * (new - old) for old, new in pairs]
