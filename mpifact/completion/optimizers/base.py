"""The interface of an optimizer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from mpifact.completion.factor_state import FactorState
from mpifact.completion.likelihoods import Likelihood
from mpifact.completion.priors import RowPrior
from mpifact.runtime.serialization import serializable


@serializable("completion.epoch")
@dataclass
class EpochProgress:
    """The position in a sequence of epochs."""

    index: int = 0  # The index of the next or current epoch. It is the key of that epoch's random numbers.
    is_first: bool = True
    # The number of consecutive epochs that ended below `initial_loss`, which determines the momentum.
    consecutive_decrease_count: int = 0
    completed_subset_count: int = 0  # The number of subsets that the current epoch has updated.
    initial_loss: float = math.inf  # The loss before the latest epoch; infinite without momentum or in the first.


class Optimizer[P: RowPrior](ABC):
    """Selects the subsets of an epoch, and adds its own steps around `sals.run_epoch`."""

    @abstractmethod
    def run_epoch(self, state: FactorState, likelihood: Likelihood, prior: P, progress: EpochProgress) -> float | None:
        """Update every column once and advance `progress`. Returns the loss, if the optimizer minimizes one."""
