"""The objects that the stages of one fit share."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mpifact.common import Array
from mpifact.completion.budget import SamplingBudget, estimate_sweep_seconds
from mpifact.completion.dataset import Dataset
from mpifact.completion.factor_state import FactorState
from mpifact.completion.likelihoods import create_likelihood
from mpifact.completion.optimizers.als import AlsOptimizer
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalty import Penalty
from mpifact.completion.policy import SearchPolicy, StoppingCriteria
from mpifact.completion.posterior import Posterior
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.priors import PenaltyPrior
from mpifact.completion.run_state import RunState
from mpifact.completion.selection.split import TRAINING, ValidationSplit
from mpifact.completion.settings import INITIAL_AUTO_RANK
from mpifact.completion.validation import ValidationSet
from mpifact.storage.store import Chunk


class FitContext:
    """`state` (the factors), `run` (the scalar progress) and `posterior` change during a fit, and a checkpoint saves
    them. The other attributes are derived from those and from the inputs."""

    def __init__(
        self, inputs: FitInputs, dataset: Dataset, optimizer: AlsOptimizer, policy: SearchPolicy, batch_width: int
    ) -> None:
        self.settings = inputs.settings
        self.comm = inputs.comm
        self.evaluation_data = inputs.evaluation_data
        self.dataset = dataset
        self.optimizer = optimizer
        self.policy = policy
        self.state = FactorState(dataset.tensors, self.initial_rank, self.settings, batch_width, self.comm)
        self.run = RunState(value_scales=dataset.value_scales)
        self.posterior: Posterior | None = None  # None unless a chain is running.
        test_data = self.evaluation_data.test
        self.test_set = self.create_validation_set(test_data.entries) if test_data else None
        self.validation_set: ValidationSet  # `load_entries` sets it, given a split.

    @property
    def initial_rank(self) -> int:
        """The requested rank, or the initial rank of a rank search."""
        rank = self.settings.rank
        return rank if isinstance(rank, int) and not self.settings.rank_limit else INITIAL_AUTO_RANK

    @property
    def is_large_dataset(self) -> bool:
        return self.dataset.store.entries > self.policy.large_entry_count

    @property
    def uses_strict_criteria(self) -> bool:
        """Whether descents at the current rank run to convergence: see `large_entry_count`, `max_strict_rank`."""
        return not self.is_large_dataset and self.state.rank <= self.policy.max_strict_rank

    @property
    def stopping_criteria(self) -> StoppingCriteria:
        return self.policy.strict_criteria if self.uses_strict_criteria else self.policy.loose_criteria

    @property
    def sampling_budget(self) -> SamplingBudget:
        """The chain lengths at the current rank."""
        return SamplingBudget(estimate_sweep_seconds(self.state, self.state.rank), self.policy)

    @property
    def error_floor(self) -> float:
        """The latent error below which a search terminates."""
        return self.policy.error_floor * self.dataset.latent_scale

    @cached_property
    def training_sample(self) -> ValidationSet:
        """This process's fraction of the dataset's sample, without outliers. The first access is collective."""
        sample = self.dataset.sample
        local_entries = sample.select(np.arange(self.comm.index, len(sample), self.comm.size))
        return self.create_validation_set(self.dataset.main.remove_outliers(local_entries))

    def compute_data_lambda(self, penalty: Penalty) -> float:
        """Return the lambda of `penalty`, converted from latent units to the data's units."""
        dataset = self.dataset
        return penalty.lambda_ * penalty.compute_lambda_scale(dataset.main.transform.scale, dataset.store.order)

    def create_validation_set(self, entries: Chunk) -> ValidationSet:
        return ValidationSet(entries, self.dataset.main, self.state.modes)

    def load_entries(self, split: ValidationSplit | None) -> None:
        """Load the training entries of `split` and set `validation_set`, or load all the entries if it is None."""
        self.run.split = split
        main = self.dataset.main
        validation_data = self.evaluation_data.validation
        if split is None:
            self.state.load_entries()
        elif validation_data:
            self.state.load_entries()
            self.validation_set = self.create_validation_set(main.remove_outliers(validation_data.entries))
        else:
            entries = self.state.load_entries(self.classify_entries)
            gap_kinds = self.classify_entries(entries)
            self.validation_set = ValidationSet(entries, main, self.state.modes, gap_kinds, split.block_query_fraction)

    def classify_entries(self, chunk: Chunk) -> Array:
        """Return TRAINING for each training entry of `chunk`, and the kind of gap for each validation entry."""
        assert self.run.split
        kinds = self.run.split.classify_entries(chunk, self.dataset.store.has_duplicates, self.settings.seed)
        for mode, value_ranges in self.dataset.main.value_ranges.items():
            kinds[~np.isnan(value_ranges[chunk.coordinates[mode], 0])] = TRAINING
        return kinds

    def run_epoch(
        self,
        penalty: Penalty,
        progress: EpochProgress,
        validation_set: ValidationSet | None = None,
        checkpoint_callback: Callable[[], None] | None = None,
    ) -> float:
        """Run an epoch of `optimizer` with the likelihood and the prior of `penalty`, and return the loss."""
        likelihood = create_likelihood(penalty, self.dataset)
        prior = PenaltyPrior(penalty)
        return self.optimizer.run_epoch(self.state, likelihood, prior, progress, validation_set, checkpoint_callback)
