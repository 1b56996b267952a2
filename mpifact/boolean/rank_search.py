"""The search for `--rank=auto`, which selects the model with the minimum description length."""

import math
from collections.abc import Iterator
from typing import Literal

from mpifact.boolean import moves
from mpifact.boolean.description_length import compute_description_length
from mpifact.boolean.local_search import run_local_search
from mpifact.boolean.search_context import BEST_SNAPSHOT, SearchContext
from mpifact.boolean.state import RankSearchState
from mpifact.common import log
from mpifact.runtime.solver import Step

MAX_AUTO_RANK = 200
_MAX_REFINED_RANKS = 3  # The maximum number of refined ranks. Each rank requires a full local search.
_PHASE = "choosing the rank"


def run_rank_search(context: SearchContext) -> Iterator[Step]:
    """Scan the ranks upward. Then repeat: refine the best model by local search, and scan down and up from it."""
    cover = context.cover
    state = context.state
    if not isinstance(state.search, RankSearchState):
        state.search = _begin_search(context)
    search = state.search

    while True:
        if search.stage == "local_search":
            if search.refined_ranks[-1] > 0:
                yield from run_local_search(context, search.refined_ranks[-1])
            _record_model(context)
            _begin_scan(context, search, "scan_down")
        if search.stage == "scan_down":
            yield from _scan_ranks(context, search, direction=-1)
            _begin_scan(context, search, "scan_up")
        yield from _scan_ranks(context, search, direction=+1)

        cover.restore_named_snapshot(BEST_SNAPSHOT)
        best_rank = len(cover.components)
        if best_rank in search.refined_ranks or len(search.refined_ranks) >= _MAX_REFINED_RANKS:
            break
        search.refined_ranks.append(best_rank)
        search.stage = "local_search"
    if best_rank == MAX_AUTO_RANK:
        log.warning(f"--rank=auto reached its limit of {MAX_AUTO_RANK}; a higher --rank may fit the data better")


def _begin_search(context: SearchContext) -> RankSearchState:
    """Return the initial state. If factors were restored without a search state, continue from the best snapshot."""
    if BEST_SNAPSHOT in context.cover.snapshots:
        context.cover.restore_named_snapshot(BEST_SNAPSHOT)
    context.state.phase = _PHASE
    context.state.ranks = []
    _record_model(context)
    return RankSearchState()


def _begin_scan(context: SearchContext, search: RankSearchState, stage: Literal["scan_down", "scan_up"]) -> None:
    context.cover.restore_named_snapshot(BEST_SNAPSHOT)
    search.stage = stage
    search.stalled_step_count = 0


def _scan_ranks(context: SearchContext, search: RankSearchState, direction: int) -> Iterator[Step]:
    """Add (`direction` +1) or remove (-1) one component at a time, until the description length stops decreasing."""
    cover = context.cover
    while True:
        rank = len(cover.components)
        max_stalled_steps = 3 + rank // 10
        if search.stalled_step_count >= max_stalled_steps or not 0 <= rank + direction <= MAX_AUTO_RANK:
            return
        previous_min_bits = _get_min_bits(context)
        if direction > 0:
            context.grow_model()
        else:
            moves.prune_to_rank(cover, rank - 1)
        bits = _record_model(context)
        search.stalled_step_count = 0 if bits < previous_min_bits else search.stalled_step_count + 1
        yield context.create_step(_PHASE, bits=round(bits))


def _get_min_bits(context: SearchContext) -> float:
    return min((record["bits"] for record in context.state.ranks), default=math.inf)


def _record_model(context: SearchContext) -> float:
    """Return the current model's description length, and update `state.ranks` and the best snapshot with it."""
    cover = context.cover
    rank = len(cover.components)
    bits = compute_description_length(cover, context.known_cell_count)
    if bits < _get_min_bits(context):
        cover.snapshots[BEST_SNAPSHOT] = cover.create_snapshot()
    records = {record["rank"]: record for record in context.state.ranks}
    if rank not in records or bits <= records[rank]["bits"]:
        records[rank] = {"rank": rank, "bits": bits, "error": cover.error}
    context.state.ranks = sorted(records.values(), key=lambda record: record["rank"])
    return bits
