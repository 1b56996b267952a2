"""The interface between the driver and a solver."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from mpifact.common import Array
from mpifact.storage.hdf5 import DistributedArray

Metrics = dict[str, float | str | None]
History = list[dict[str, Any]]


@dataclass(frozen=True)
class Step:
    """The result of one step of a phase."""

    phase: str
    metrics: Metrics  # The values to log and to record in the model's history.
    loss: float | None = None  # The objective, if the solver minimizes one.
    is_minor: bool = False  # Whether the step is logged only at debug level, and not recorded.
    progress: tuple[int, int] | None = None  # The completed and the expected step count, if known.


@dataclass(frozen=True)
class Solution:
    """The arrays, summary and hyperparameters that a solver contributes to the saved model."""

    arrays: dict[str, DistributedArray]
    summary: dict[str, Any]
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # Warm-start values that `summary` omits.


class Solver(Protocol):
    """A resumable fit. Between any two steps, `state` and `get_arrays()` determine the rest of the run."""

    convergence_window: int  # The number of iterations over which the loss must stay within the tolerance.

    @property
    def state(self) -> Any:
        """The family's subclass of `State`."""

    def run_preparation(self) -> Iterator[Step]:
        """Yield the remaining steps of the phases before the iterations: initialization, search and tuning."""

    def run_iteration(self, checkpoint_callback: Callable[[], None], /) -> Step:
        """Run or finish one outer iteration. It may call `checkpoint_callback` wherever `state` is consistent."""

    def get_arrays(self) -> dict[str, DistributedArray]:
        """Return the factors, with the names and layout of a saved model. A snapshot has a prefix, such as best/."""

    def restore_state(self, state: Any, arrays: Mapping[str, Array]) -> None:
        """Continue from `state` and the global `arrays` of a checkpoint or a model, on any number of processes."""

    def build_solution(self) -> Solution:
        """Return the final arrays and summary."""


def list_snapshot_prefixes(arrays: Mapping[str, Array]) -> list[str]:
    """Return the prefix of each set of factors in `arrays`: "" for the current set, and "NAME/" for a snapshot."""
    return sorted(name.removesuffix("factors/1") for name in arrays if f"/{name}".endswith("/factors/1"))
