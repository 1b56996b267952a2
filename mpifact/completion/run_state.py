"""The state of a completion fit, apart from its arrays. A checkpoint holds both."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mpifact.completion.likelihoods import Noise
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalty import Penalty
from mpifact.completion.posterior import Chain
from mpifact.completion.selection.split import ValidationSplit
from mpifact.completion.validation import combine_rmse
from mpifact.runtime.serialization import serializable
from mpifact.runtime.state import State

NoiseModel = Literal["by id", "uniform"]


@serializable("completion.schedule")
@dataclass
class ChainSchedule:
    """The plan and the progress of the final chains."""

    noise_model: NoiseModel
    noise: Noise  # The noise parameters at the start of each chain.
    baseline_error: float
    max_chain_count: int
    windows_per_chain: int
    started_chain_count: int = 1
    first_chain_rmse: float = 0.0  # The training RMSE of the first chain's mean.


@serializable("completion.validation_result")
@dataclass(frozen=True)
class ValidationResult:
    """The accuracy of the selected model on the validation entries."""

    rmse_by_gap: list[float]  # The RMSE in isolated gaps and then, if any were held out, in empty blocks.
    block_weight: float  # The weight that `rmse` gives to the error in empty blocks.
    variance_coefficients: list[list[float]]  # The [a, b] of `selection/calibration.py` for each kind of gap.
    sample_pairs: list[list[float]]  # Some validation values, each with its estimate, for the report.
    split: ValidationSplit

    @property
    def rmse(self) -> float:
        return combine_rmse(self.rmse_by_gap, self.block_weight)


@serializable("completion.run")
@dataclass
class RunState(State):
    # The stages before the final fit.
    stage_name: str = ""
    stage_state: Any = None  # The result of the current stage's `create_state`.
    split: ValidationSplit | None = None  # None unless validation entries are held out.
    selection: Any = None  # The best candidate so far, which the stages share: a `ValueSelection` or `EventSelection`.
    # The results of the stages.
    penalty: Penalty | None = None
    validation_result: ValidationResult | None = None
    is_baseline: bool = False  # Whether the biases or the mean alone were selected.
    schedule: ChainSchedule | None = None
    # The state of the optimizers.
    epoch: EpochProgress = field(default_factory=EpochProgress)  # The progress of the final fit.
    chain: Chain | None = None  # None unless a chain is running.
    sweep_count: int = 0  # The number of sweeps in all chains. It is the key of the next sweep's random numbers.
    value_scales: list[float] = field(default_factory=list)  # `Dataset.value_scales`. If empty, they are all 1.
    squared_errors: list[float] = field(default_factory=list)  # `FactorState.squared_errors`.
    summary: dict[str, Any] = field(default_factory=dict)
