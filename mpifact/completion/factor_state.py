"""The factors of a fit in progress, with the associated entries, residuals and snapshots."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from mpifact.common import Array
from mpifact.completion.dataset import Tensor
from mpifact.completion.distribution import create_modes
from mpifact.completion.factors import Factors
from mpifact.completion.kernels.columns import accumulate_column_moments
from mpifact.completion.partitions import EntryClassifier, load_partitions
from mpifact.completion.penalty import Penalty
from mpifact.completion.residuals import Residuals
from mpifact.completion.rows import RowSolver, Subset
from mpifact.completion.settings import DEFAULT_SUBSET_SIZE, MAX_SUBSET_SIZE, CompletionSettings
from mpifact.completion.validation import ValidationSet
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk


@dataclass(frozen=True)
class Snapshot:
    """A copy of this process's factor rows, laid out as `Factors.local_columns`."""

    columns: list[Array]
    has_biases: bool
    variances: Sequence[Array] = ()  # `Posterior.variances`, if the columns are a posterior mean.


class FactorState:
    """Owns the factors and keeps the residuals consistent with them.

    Operations other than epochs may have `batch_width` columns active at once. If that is above 1, biases are solved
    together with the last components.
    """

    def __init__(
        self, tensors: list[Tensor], rank: int, settings: CompletionSettings, batch_width: int, comm: Communicator
    ) -> None:
        self.tensors = tensors
        self.comm = comm
        self._settings = settings
        self._batch_width = batch_width
        self._has_absent = tensors[0].has_absent
        expected_width = DEFAULT_SUBSET_SIZE if settings.has_rank_search else min(rank, MAX_SUBSET_SIZE)
        self.modes = create_modes(tensors, expected_width, comm)
        self.factors = Factors(self.modes, rank, len(tensors), np.float32 if settings.single else np.float64, comm)
        # A shared mode is updated first, so that the update of each tensor's last mode gives that tensor's error.
        self.sweep_order = sorted(self.modes, key=lambda mode: -len(mode.tensor_indices))
        self.squared_errors = [0.0] * len(tensors)  # Each tensor's sum of squared residuals after the last epoch.
        self.snapshots: dict[str, Snapshot] = {}
        self.get_row_solver = cache(partial(RowSolver, dtype=self.factors.dtype, has_absent=self._has_absent))

    @property
    def rank(self) -> int:
        return self.factors.rank

    def count_components(self, columns: list[Array]) -> int:
        """Return the rank of `columns`, which are laid out as `Factors.local_columns`."""
        return len(columns[0]) - len(self.tensors)

    def load_entries(self, classify_entries: EntryClassifier | None = None) -> Chunk:
        """Load the training entries, and clear the biases and correlations. Return the local validation entries."""
        validation_entries = load_partitions(self.tensors, self.modes, self.factors.dtype, classify_entries, self.comm)
        self.factors.clear_biases()
        self.factors.correlations = ()  # A checkpoint does not save them, so no later result may depend on them.
        self.factors.active_subset = None
        self.residuals = Residuals(self.tensors, self.sweep_order, self.factors, self.list_batches)
        local_counts = [
            self.modes[tensor.modes[0]].entry_counts[index].sum() for index, tensor in enumerate(self.tensors)
        ]
        # The number of training entries in each tensor.
        self.entry_counts = self.comm.allreduce_sum(np.array(local_counts, np.int64)).tolist()
        return validation_entries

    def set_factors(self, columns: list[Array], correlations: Sequence[float] = ()) -> None:
        """Replace the factors by `columns`, of any rank. For `correlations` see `Factors.set_columns`."""
        self.residuals.exclude_all()
        self.factors.set_columns(columns, correlations)

    def resize_factors(self, retained_components: Sequence[int], rank: int) -> None:
        """Keep `retained_components`, and add zero components up to `rank`. If none is kept, the biases become 0."""
        self.residuals.exclude_all()
        self.factors.resize_rank(retained_components, rank)

    def create_snapshot(self, variances: Sequence[Array] = ()) -> Snapshot:
        columns = [mode_columns.copy() for mode_columns in self.factors.local_columns]
        return Snapshot(columns, self.residuals.is_biased, variances)

    def restore_snapshot(self, snapshot: Snapshot, correlations: Sequence[float] = ()) -> None:
        self.residuals.set_biased(snapshot.has_biases)
        self.set_factors([mode_columns.copy() for mode_columns in snapshot.columns], correlations)

    @contextmanager
    def use_factors(self, columns: list[Array], correlations: Sequence[float]) -> Iterator[None]:
        """Compute estimates from `columns`, of the same rank, inside the block. The residuals do not change.

        The momentum and the earlier correlations are discarded.
        """
        current_columns = self.factors.local_columns
        self.factors.set_columns(columns, correlations)
        yield
        self.factors.set_columns(current_columns)

    def create_subsets(self, components: Sequence[int], size: int, is_weighted: bool = False) -> list[Subset]:
        """Return consecutive `components` in subsets of `size`. The biases come last, or join the last subset."""
        groups = [tuple(sorted(components[start : start + size])) for start in range(0, len(components), size)]
        subsets = [Subset(members, None, is_weighted, self._has_absent) for members in groups]
        bias_subsets = [Subset((), index, is_weighted, self._has_absent) for index in self.residuals.biased_tensors]
        # CDTF updates one column at a time, so its biases stay separate, unless it samples a model of rank 1.
        is_cdtf = size == 1 and self._settings.subset == 1
        is_sampling_rank_one = is_weighted and len(components) == 1
        has_separate_biases = self._batch_width <= 1 or (is_cdtf and not is_sampling_rank_one)
        if bias_subsets and not has_separate_biases:
            return [*subsets[:-1], Subset(groups[-1], 0, is_weighted), *bias_subsets[1:]]
        return subsets + bias_subsets

    def list_batches(self) -> list[Subset]:
        """Return all the columns, in the largest subsets that may be active."""
        size = max(self._settings.get_subset_size(self.rank), self._batch_width)
        return self.create_subsets(range(self.rank), size)

    def compute_estimates(self, entries: ValidationSet, subsets: Sequence[Subset] | None = None) -> None:
        """Set the estimates of `entries` from the mean and the columns in `subsets`, which defaults to all."""
        entries.estimates.fill(self.tensors[0].latent_mean if self.residuals.is_biased else 0.0)
        for subset in self.list_batches() if subsets is None else subsets:
            self.add_estimates(entries, subset)

    def add_estimates(self, entries: ValidationSet, subset: Subset) -> None:
        """Add the contribution of the columns in `subset` to the estimates of `entries`."""
        self.factors.activate_subset(subset)
        self.factors.fill_unseen_rows()
        has_main_biases = subset.bias_tensor == 0
        self.factors.add_estimates(entries.estimates, entries.offsets, entries.table_rows, -1, 1, has_main_biases)

    def compute_penalty_terms(self, penalty: Penalty) -> Array:
        """Return the cost under `penalty`, divided by lambda, with a row for each mode and a column per component."""
        sums = np.empty((len(self.modes), 4, self.rank))
        for mode_sums, mode, columns in zip(sums, self.modes, self.factors.local_columns, strict=True):
            accumulate_column_moments(mode_sums, columns, mode.compute_row_weights(penalty.count_exponent))
        weight_sums, value_sums, square_sums, absolute_sums = self.comm.allreduce_sum(sums).transpose(1, 0, 2)
        if penalty.is_l1:
            return absolute_sums
        return square_sums - penalty.pooling * value_sums**2 / weight_sums.clip(min=1e-300)

    def compute_training_rmse(self, tensor_index: int = 0) -> float:
        """Return a tensor's latent RMSE after the last epoch."""
        return float(np.sqrt(self.squared_errors[tensor_index] / self.entry_counts[tensor_index]))

    def recompute_errors(self) -> None:
        """Update `squared_errors` for factors that no epoch has produced."""
        self.residuals.exclude_subset(Subset(()))
        self.squared_errors = [
            self.compute_residual_rms(index) ** 2 * count for index, count in enumerate(self.entry_counts)
        ]

    def compute_residual_rms(self, tensor_index: int = 0) -> float:
        """Return the root mean square of a tensor's residuals, without the columns that are excluded from them."""
        # In the main tensor's first mode, and in the coupled tensor's last, that tensor's partition comes first.
        mode_indices = self.tensors[tensor_index].modes
        mode = self.modes[mode_indices[0] if tensor_index == 0 else mode_indices[-1]]
        residuals = mode.partitions[0].residuals
        square_sum = self.comm.allreduce_scalar(np.einsum("e,e->", residuals, residuals, dtype=float))
        return float(np.sqrt(square_sum / self.entry_counts[tensor_index]))
