"""Alternating least squares over random subsets of the columns, with optional momentum and norm balancing."""

from collections.abc import Callable
from dataclasses import dataclass

from mpifact.completion import components
from mpifact.completion.factor_state import FactorState
from mpifact.completion.likelihoods import Likelihood
from mpifact.completion.optimizers import sals
from mpifact.completion.optimizers.base import EpochProgress, Optimizer
from mpifact.completion.penalty import Penalty
from mpifact.completion.priors import PenaltyPrior
from mpifact.completion.rows import Subset
from mpifact.completion.settings import CompletionSettings
from mpifact.completion.validation import ValidationSet
from mpifact.storage.randomness import create_rng

_MAX_MOMENTUM = 0.9
_BIAS_EPOCH_COUNT = 3


@dataclass(frozen=True)
class AlsOptimizer(Optimizer[PenaltyPrior]):
    """ALS over subsets of columns. Without `uses_momentum` and `balances_norms`, it is the published algorithm."""

    settings: CompletionSettings
    uses_momentum: bool = False  # Whether to use Nesterov's schedule, which restarts whenever the loss rises.
    balances_norms: bool = False

    def run_epoch(
        self,
        state: FactorState,
        likelihood: Likelihood,
        prior: PenaltyPrior,
        progress: EpochProgress,
        validation_set: ValidationSet | None = None,
        checkpoint_callback: Callable[[], None] | None = None,
    ) -> float:
        """Run an epoch, update the estimates of `validation_set`, and call `checkpoint_callback` between subsets."""
        penalty = prior.penalty
        state.residuals.set_biased(penalty.has_biases)
        if self.uses_momentum and not (progress.is_first or progress.completed_subset_count):
            progress.initial_loss = _compute_loss(state, likelihood, prior)
        decrease_count = progress.consecutive_decrease_count
        momentum = min(decrease_count / (decrease_count + 3), _MAX_MOMENTUM)

        def extrapolate_subset(subset: Subset) -> None:
            if self.uses_momentum:
                state.factors.extrapolate_subset(subset, momentum, penalty.is_nonnegative)

        def save_progress(completed_subset_count: int) -> None:
            assert checkpoint_callback
            progress.completed_subset_count = completed_subset_count
            checkpoint_callback()

        options = sals.EpochOptions(
            inner_iterations=self.settings.inner,
            validation_set=validation_set,
            completed_subset_count=progress.completed_subset_count,
            save_progress=save_progress if checkpoint_callback else None,
            before_subset=extrapolate_subset,
        )
        rng = create_rng(self.settings.seed, "subsets", progress.index)
        component_order = list(range(state.rank))
        subset_size = self.settings.get_subset_size(state.rank)
        if subset_size > 1:
            rng.shuffle(component_order)
        subsets = state.create_subsets(component_order, subset_size, likelihood.is_weighted)
        sals.run_epoch(state, subsets, likelihood, prior, rng, options)
        if self.balances_norms:
            components.balance_norms(state, penalty)

        loss = _compute_loss(state, likelihood, prior)
        progress.consecutive_decrease_count = decrease_count + 1 if loss < progress.initial_loss else 0
        progress.index += 1
        progress.is_first = False
        progress.completed_subset_count = 0
        return loss

    def fit_biases(self, state: FactorState, penalty: Penalty, validation_set: ValidationSet | None = None) -> None:
        """Fit the main tensor's biases with no components, and update the estimates of `validation_set`."""
        state.residuals.set_biased(is_biased=True)
        state.residuals.exclude_all()
        rng = create_rng(self.settings.seed, "biases")
        for epoch in range(1, _BIAS_EPOCH_COUNT + 1):
            options = sals.EpochOptions(validation_set=validation_set if epoch == _BIAS_EPOCH_COUNT else None)
            sals.run_epoch(state, [Subset((), 0)], Likelihood(), PenaltyPrior(penalty), rng, options)
        state.residuals.exclude_all()


def _compute_loss(state: FactorState, likelihood: Likelihood, prior: PenaltyPrior) -> float:
    """Return the penalized loss as process 0 computes it, so that every process takes the same branches."""
    return state.comm.broadcast_scalar(likelihood.compute_loss(state) + prior.compute_loss(state))
