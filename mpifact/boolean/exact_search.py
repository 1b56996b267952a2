"""The search for `--rank=auto --exact`: few blocks that cover all the ones and no zero."""

from collections.abc import Iterator

from mpifact.boolean import moves
from mpifact.boolean.local_search import run_local_search
from mpifact.boolean.search_context import BEST_SNAPSHOT, SearchContext
from mpifact.boolean.state import ExactSearchState
from mpifact.boolean.sweeps import run_to_convergence
from mpifact.errors import require
from mpifact.runtime.solver import Step
from mpifact.storage import limits


def run_exact_search(context: SearchContext) -> Iterator[Step]:
    """Find an exact cover. Then, except for a small matrix, decrease the rank until local search leaves errors."""
    cover = context.cover
    state = context.state
    if not isinstance(state.search, ExactSearchState):
        state.phase = "search"
        state.search = ExactSearchState()
        if context.try_exact_matrix_cover(limits.MAX_RANK):
            yield context.create_step("search")
    search = state.search

    if search.target_rank is None:
        yield from _add_blocks_until_exact(context)
        if context.matrix_search:
            return
    else:
        yield from run_local_search(context, search.target_rank)  # Resume the interrupted local search.
    while not cover.error:
        rank = len(run_to_convergence(cover))
        if rank <= 1:
            return
        cover.snapshots[BEST_SNAPSHOT] = cover.create_snapshot()
        search.target_rank = rank - 1
        moves.prune_to_rank(cover, search.target_rank)
        yield from run_local_search(context, search.target_rank)
    cover.restore_named_snapshot(BEST_SNAPSHOT)


def _add_blocks_until_exact(context: SearchContext) -> Iterator[Step]:
    """Add blocks greedily until the error is 0."""
    cover = context.cover
    min_size = context.settings.min_size
    while cover.error:
        require(
            len(cover.components) < limits.MAX_RANK,
            f"--exact with --rank=auto needs more than {limits.MAX_RANK:,} blocks; set --rank to a number",
        )
        previous_error = cover.error
        context.add_best_candidate()
        if min_size:
            require(
                cover.error < previous_error,
                f"no exact cover was found with --min-size={','.join(map(str, min_size))}",
            )
        yield context.create_step("seeding")
