"""Gibbs sampling: an epoch, called a sweep, that draws each row instead of solving for it."""

from dataclasses import dataclass

from mpifact.common import Array
from mpifact.completion.distribution import Mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.kernels.columns import accumulate_columns
from mpifact.completion.likelihoods import Likelihood
from mpifact.completion.optimizers import sals
from mpifact.completion.optimizers.base import EpochProgress, Optimizer
from mpifact.completion.priors import HierarchicalPrior
from mpifact.completion.rows import RowUpdate, Subset
from mpifact.storage.randomness import create_rng


@dataclass(frozen=True)
class GibbsOptimizer(Optimizer[HierarchicalPrior]):
    """Each sweep adds the conditional mean of every row to `mean_sums`. That has less variance than the draw."""

    subsets: list[Subset]
    seed: int
    mean_sums: list[Array]  # The sums of the conditional means, laid out as `Factors.local_columns`.

    def run_epoch(
        self, state: FactorState, likelihood: Likelihood, prior: HierarchicalPrior, progress: EpochProgress
    ) -> None:
        def accumulate_means(mode: Mode, subset: Subset, update: RowUpdate) -> None:
            first_row = (update.parity - mode.owned_rows.start) % update.step
            columns = state.factors.get_column_indices(subset)
            accumulate_columns(self.mean_sums[mode.index], update.centers, columns, first_row, update.step)

        rng = create_rng(self.seed, "sweep", progress.index)
        sals.run_epoch(state, self.subsets, likelihood, prior, rng, sals.EpochOptions(after_update=accumulate_means))
        progress.index += 1
