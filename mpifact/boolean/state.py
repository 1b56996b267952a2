"""The checkpointed state of a Boolean fit, and the conversion of its factors to and from named arrays.

The searches are generators. At every `yield`, these dataclasses and the cover's snapshots determine the rest of the
search, so calling the same generator function on a restored state continues it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mpifact.boolean.coverage import Cover, Snapshot
from mpifact.boolean.factors import from_bitset, pack_columns, to_bitset, unpack_columns
from mpifact.common import Array
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import list_snapshot_prefixes
from mpifact.runtime.state import State


@serializable("boolean.fixed_rank_search")
@dataclass
class FixedRankSearchState:
    stage: Literal["starts", "warm_start", "dense_blocks", "local_search", "tucker_search", "done"]
    start_count: int = 0  # The number of starts that have been evaluated.
    best_start_cost: float | None = None
    remaining_seed_attempts: int | None = None  # None unless seeding is in progress.


@serializable("boolean.rank_search")
@dataclass
class RankSearchState:
    stage: Literal["local_search", "scan_down", "scan_up"] = "scan_up"
    stalled_step_count: int = 0  # The number of steps in this scan since the description length last decreased.
    refined_ranks: list[int] = field(default_factory=list)  # The ranks at which a local search has started.


@serializable("boolean.exact_search")
@dataclass
class ExactSearchState:
    target_rank: int | None = None  # The rank being attempted. None until the first exact cover is found.


@serializable("boolean.local_search")
@dataclass
class LocalSearchState:
    rank: int | None  # None for a Tucker model.
    max_stalled_moves: int
    move_count: int = 0
    last_improving_move: int = 0  # The 1-based index of the last move that lowered the cost significantly, or 0.
    annealing_run_count: int = 0


@serializable("boolean.run")
@dataclass
class BooleanState(State):
    # The active columns and the counts of covered (ones, zeros) of each snapshot, keyed by snapshot prefix.
    covers: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)
    # If this is None before the final phase, the search starts from the best saved factors, if there are any.
    search: FixedRankSearchState | RankSearchState | ExactSearchState | None = None
    local_search: LocalSearchState | None = None  # None unless a local search is in progress.


def export_snapshots(cover: Cover, state: BooleanState) -> dict[str, Array]:
    """Return the current factors and the snapshots of `cover` as named arrays, and record their counts in `state`.

    Inactive columns are included, because the search reuses their candidates.
    """
    snapshots = cover.snapshots | {"": cover.create_snapshot()}
    state.covers = {
        prefix: (from_bitset(snapshot.active_set), snapshot.covered_counts.tolist())
        for prefix, snapshot in snapshots.items()
    }
    return {
        f"{prefix}factors/{mode + 1}": unpack_columns(columns, cover.factors.shape[mode]).T.view(np.uint8)
        for prefix, snapshot in snapshots.items()
        for mode, columns in enumerate(snapshot.columns)
    }


def import_snapshots(cover: Cover, state: BooleanState, arrays: Mapping[str, Array]) -> None:
    """Load the `arrays` of a checkpoint or a model into `cover`. All nonempty columns of a model become active."""
    for prefix in list_snapshot_prefixes(arrays):
        columns = [pack_columns(arrays[f"{prefix}factors/{mode + 1}"].T) for mode in cover.modes]
        components, covered_counts = state.covers.get(prefix, ([], [0.0, 0.0]))
        cover.snapshots[prefix] = Snapshot(columns, to_bitset(components), np.array(covered_counts))
    current = cover.snapshots.pop("")
    cover.restore_snapshot(current)
    if not state.covers:
        cover.set_components(np.flatnonzero(current.columns[0].any(axis=1)).tolist())
