"""The settings and output options that all fits share."""

from dataclasses import dataclass
from typing import Literal

from mpifact.errors import require
from mpifact.settings import Settings
from mpifact.storage import limits

DEFAULT_CHECKPOINT_INTERVAL = 300  # The default interval in seconds between checkpoints.


@dataclass(frozen=True)
class FitSettings(Settings):
    rank: int | Literal["auto"] = 10
    iterations: int = 200
    tolerance: float = 1e-4
    seed: int = 0

    def validate(self) -> None:
        self.require_at_least(1, "rank", "iterations")
        self.require_at_least(0, "tolerance", "seed")
        if isinstance(self.rank, int):
            require(self.rank <= limits.MAX_RANK, f"--rank must be <= {limits.MAX_RANK}, got {self.rank}")


@dataclass(frozen=True)
class OutputOptions(Settings):
    """The options that control the writing of a result. They do not affect the model."""

    output: str | None = None
    force: bool = False
    text: bool = True
    resume: bool = False
    checkpoint_interval: float | None = None
    verbose: bool = False

    def validate(self) -> None:
        self.require_at_least(0, "checkpoint_interval")
        require(self.output or not self.resume, "--resume requires --output, the directory of the run to continue")
        require(self.output != "", "--output is empty")
