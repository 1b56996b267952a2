"""Local search at a fixed rank: random moves until they stall, then simulated annealing if the matrix is small."""

import functools
import math
from collections.abc import Iterator

from mpifact.boolean import budget, moves
from mpifact.boolean.search_context import SearchContext
from mpifact.boolean.speculation import apply_first_accepted_move
from mpifact.boolean.state import LocalSearchState
from mpifact.boolean.sweeps import run_to_convergence
from mpifact.runtime.solver import Step
from mpifact.storage.randomness import create_rng

TUCKER_PHASE = "Tucker search"

# The limit on (stalled moves * `one_count`). A large tensor gets fewer moves, since each move reads more entries.
_STALLED_WORK_BUDGET = 4 * 10**7
# The limit on (extra moves * `one_count`). A small tensor has few errors and many ties, so it gets more moves.
_EXTRA_WORK_BUDGET = 3000
# The minimum gain of an improving move, relative to the lower of the cost and the total gain. A move with a smaller
# gain is accepted but counts as stalled.
_MIN_RELATIVE_GAIN = 1e-3
# The maximum number of components that a search adds. Seeding may have found far fewer than the requested rank.
_MAX_ADDED_COMPONENTS = 64
_MAX_MOVES_FACTOR = 6  # The limit on all moves, as a multiple of `max_stalled_moves`.


def run_local_search(context: SearchContext, rank: int | None) -> Iterator[Step]:
    """Improve the CP model of at most `rank` components, or the Tucker model if `rank` is None.

    If the state has a local search in progress, that search is continued.
    """
    search = context.state.local_search or _plan_local_search(context, rank)
    context.state.local_search = search
    yield from _run_moves(context, search)
    yield from _run_annealing(context, search)
    context.state.local_search = None


def _plan_local_search(context: SearchContext, rank: int | None) -> LocalSearchState:
    """Return the initial state, whose move budget grows with `rank` and with the fraction of uncovered ones."""
    cover = context.cover
    if rank:
        rank = min(rank, len(cover.components) + _MAX_ADDED_COMPONENTS)
    model_size = rank or 3 * sum(context.settings.core or ())
    uncovered_fraction = 1 - float(cover.covered_counts[0]) / cover.one_count
    extra_moves = min(_EXTRA_WORK_BUDGET / cover.one_count, budget.LIMITS.max_extra_moves)
    move_budget = (budget.LIMITS.base_moves + 2 * model_size) * (1 + 5 * uncovered_fraction**2) + extra_moves
    move_budget = min(move_budget, 4 + _STALLED_WORK_BUDGET / cover.one_count)
    return LocalSearchState(rank, max_stalled_moves=math.ceil(context.settings.effort * move_budget))


def _compute_move_limit(search: LocalSearchState) -> int:
    """Return the move count at which `search` stops.

    The number of moves allowed after the last improving move is max(`max_stalled_moves`, `last_improving_move`).
    """
    stall_limit = max(search.max_stalled_moves, search.last_improving_move)
    return min(search.last_improving_move + stall_limit, _MAX_MOVES_FACTOR * search.max_stalled_moves)


def _run_moves(context: SearchContext, search: LocalSearchState) -> Iterator[Step]:
    cover = context.cover
    while cover.cost and search.move_count < _compute_move_limit(search):
        previous_cost = cover.cost
        if search.rank is not None:
            # Reserve first. Otherwise a rejected move could change the capacity on only some processes.
            moves.reserve_with_candidates(cover, search.rank + moves.MAX_EXTRA_COMPONENTS - 1)
        consumed_count = apply_first_accepted_move(
            cover,
            functools.partial(_apply_move, context, search.rank),
            stalled_move_count=search.move_count + 1 - search.last_improving_move,
            max_moves=_compute_move_limit(search) - search.move_count,
            comm=context.move_comm,
        )
        context.state.rng_stream_count += consumed_count
        search.move_count += consumed_count
        total_gain = float(cover.compute_gain(cover.covered_counts))
        is_improvement = previous_cost - cover.cost > _MIN_RELATIVE_GAIN * min(previous_cost, total_gain)
        if is_improvement:
            search.last_improving_move = search.move_count
        yield context.create_step(
            "search" if search.rank else TUCKER_PHASE,
            progress=(search.move_count, _compute_move_limit(search)),
            is_minor=not is_improvement,
            move=search.move_count,
        )


def _apply_move(context: SearchContext, rank: int | None, stream_offset: int) -> None:
    """Apply the move of the random stream that is `stream_offset` after the next unused stream."""
    stream_index = context.state.rng_stream_count + stream_offset
    rng = create_rng(context.settings.seed, "move", stream_index)
    if rank is not None:
        moves.MOVES[stream_index % len(moves.MOVES)](context.cover, rank, rng)
    elif context.tucker:
        context.tucker.apply_move(rng)


def _run_annealing(context: SearchContext, search: LocalSearchState) -> Iterator[Step]:
    """Anneal a small unweighted matrix. The first run starts from the current factors, and later runs are restarts."""
    cover = context.cover
    settings = context.settings
    if not search.rank or not context.matrix_search or context.tucker or cover.one_weight != 1:
        return
    effort = settings.effort / 3 if settings.rank == "auto" else settings.effort
    run_count, round_count = context.matrix_search.plan_annealing(search.rank, effort)
    while cover.cost and search.annealing_run_count < run_count:
        snapshot = cover.create_snapshot()
        previous_cost = cover.cost
        rng = create_rng(settings.seed, "anneal", search.rank, search.annealing_run_count)
        context.matrix_search.anneal_components(search.rank, round_count, search.annealing_run_count > 0, rng)
        run_to_convergence(cover)
        if cover.cost >= previous_cost:
            cover.restore_snapshot(snapshot)
        search.annealing_run_count += 1
        yield context.create_step(
            "annealing", progress=(search.annealing_run_count, run_count), is_minor=cover.cost == previous_cost
        )
