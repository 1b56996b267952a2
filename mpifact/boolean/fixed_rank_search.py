"""The search for a given rank or Tucker core: the best of several starts, followed by local search."""

import math
from collections.abc import Iterator

from mpifact.boolean import moves
from mpifact.boolean.coverage import compute_exact_one_weight
from mpifact.boolean.local_search import TUCKER_PHASE, run_local_search
from mpifact.boolean.search_context import BEST_SNAPSHOT, SearchContext
from mpifact.boolean.state import FixedRankSearchState
from mpifact.boolean.sweeps import run_sweep, run_to_convergence
from mpifact.runtime.solver import Step
from mpifact.storage.randomness import create_rng

_SEED_ATTEMPTS_PER_COMPONENT = 2  # Convergence may remove a component, so seeding needs more attempts than the rank.
_EXACT_COVER_ERROR_RATIO = 0.05  # The ratio of errors to ones below which the rank may suffice for an exact cover.


def run_fixed_rank_search(context: SearchContext, rank: int) -> Iterator[Step]:
    """Search for a CP model of `rank` components, and for a Tucker model from it if `context` has one.

    With `--init=random`, the paper's method, the best start is the CP model.
    """
    cover = context.cover
    state = context.state
    is_seeded = context.settings.init == "fibers"
    if not isinstance(state.search, FixedRankSearchState):
        state.search = _begin_search(context, rank)
    search = state.search

    if search.stage == "starts":
        yield from _run_starts(context, search, rank)
        search.stage = "dense_blocks"
    if search.stage == "warm_start":
        yield from _seed_components(context, search, rank)
        search.stage = "dense_blocks"
    if search.stage == "dense_blocks":
        search.stage = "local_search"
        if is_seeded and not context.tucker and context.settings.effort and cover.cost and len(cover.components) < rank:
            _try_dense_blocks(context, rank)
            yield context.create_step("seeding")
    if search.stage == "local_search":
        if is_seeded:
            yield from run_local_search(context, rank)
        if context.tucker:
            search.stage = "tucker_search"
            state.phase = TUCKER_PHASE
            context.tucker.initialize_from_cp()
        else:
            search.stage = "done"
            is_nearly_exact = 0 < cover.error < _EXACT_COVER_ERROR_RATIO * cover.one_count
            if is_seeded and context.settings.effort and is_nearly_exact and context.try_exact_matrix_cover(rank):
                yield context.create_step("search")
    if search.stage == "tucker_search":
        yield from run_local_search(context, None)


def _begin_search(context: SearchContext, rank: int) -> FixedRankSearchState:
    """Return the initial state. If factors were restored without a search state, continue from the best snapshot.

    Random starts are instead resampled, which reproduces the same factors.
    """
    cover = context.cover
    if context.state.phase == TUCKER_PHASE:
        return FixedRankSearchState("tucker_search")
    context.state.phase = "search"
    if context.settings.init != "fibers" or not cover.active_set:
        return FixedRankSearchState("starts")
    cover.snapshots["saved/"] = cover.create_snapshot()
    gains = {name: float(cover.compute_gain(snapshot.covered_counts)) for name, snapshot in cover.snapshots.items()}
    cover.restore_named_snapshot(max(gains, key=gains.__getitem__))
    return FixedRankSearchState("warm_start", remaining_seed_attempts=_SEED_ATTEMPTS_PER_COMPONENT * rank)


def _run_starts(context: SearchContext, search: FixedRankSearchState, rank: int) -> Iterator[Step]:
    """Generate `settings.starts` models, and restore the model with the lowest cost after one sweep."""
    cover = context.cover
    settings = context.settings
    while search.start_count < settings.starts:
        if settings.init == "random":
            _initialize_randomly(context, rank, search.start_count)
        else:
            if search.remaining_seed_attempts is None:
                cover.set_components([])
                search.remaining_seed_attempts = _SEED_ATTEMPTS_PER_COMPONENT * rank
            yield from _seed_components(context, search, rank)

        snapshot = cover.create_snapshot()
        if settings.starts > 1:
            with cover.recount_if_rounded():
                run_sweep(cover)
        if search.best_start_cost is None or cover.cost < search.best_start_cost:
            search.best_start_cost = cover.cost
            cover.snapshots[BEST_SNAPSHOT] = snapshot
        search.start_count += 1
        step = Step("start", {"number": search.start_count, "error": cover.error})
        if search.start_count == settings.starts:
            cover.restore_named_snapshot(BEST_SNAPSHOT)
        if settings.starts > 1:
            yield step


def _initialize_randomly(context: SearchContext, rank: int, start_index: int) -> None:
    """Sample `rank` components, at the density that would give the model as many ones as the data."""
    cover = context.cover
    rng = create_rng(context.settings.seed, "start", start_index)
    cover.reserve_components(rank)
    density = (cover.one_count / math.prod(cover.factors.shape) / rank) ** (1 / len(cover.modes))
    for mode, length in enumerate(cover.factors.shape):
        cover.factors.set_columns(mode, range(rank), rng.random((rank, length)) < density)
    cover.set_components(range(rank))


def _seed_components(context: SearchContext, search: FixedRankSearchState, rank: int) -> Iterator[Step]:
    """Add components one at a time, until the model has `rank`, no attempt remains or the cost stops decreasing."""
    cover = context.cover
    while search.remaining_seed_attempts and len(cover.components) < rank:
        previous_cost = cover.cost
        context.grow_model()
        search.remaining_seed_attempts = search.remaining_seed_attempts - 1 if cover.cost < previous_cost else 0
        yield context.create_step("seeding", progress=(len(cover.components), rank))
    search.remaining_seed_attempts = None


def _try_dense_blocks(context: SearchContext, rank: int) -> None:
    """Rebuild the model from up to `rank` blocks without zeros, and keep the result if its cost is lower.

    This can succeed when seeding used fewer than `rank` components.
    """
    cover = context.cover
    snapshot = cover.create_snapshot()
    previous_cost = cover.cost
    moves.remove_blocks_with_zeros(cover)
    with cover.scale_one_weight(compute_exact_one_weight(cover.one_count) / cover.one_weight):
        while len(cover.components) < rank and context.add_best_candidate():
            pass
    run_to_convergence(cover)
    if cover.cost >= previous_cost:
        cover.restore_snapshot(snapshot)
