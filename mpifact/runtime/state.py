"""The progress of a run. A checkpoint consists of this state and the solver's arrays."""

from dataclasses import dataclass, field

from mpifact.runtime.solver import History

FINAL_PHASE = "iterations"  # The last phase of every run.


@dataclass
class State:
    """The state fields that both model families share. Each family has a `serializable` subclass."""

    phase: str = ""  # The name of the current phase, which is empty until the first step.
    preparation: History = field(default_factory=list)
    history: History = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # The loss after each iteration.
    has_converged: bool = False  # The convergence flag, set by a solver that reports no loss.
    ranks: History = field(default_factory=list)  # The score of each candidate rank in a rank search.
    rng_stream_count: int = 0  # The number of random streams that have been used.
