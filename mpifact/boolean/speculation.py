"""Speculative parallel evaluation of moves, for a small tensor that is replicated on every process.

Most moves are rejected. So the processes evaluate different moves from the same factors, and all adopt the accepted
move with the lowest index. The result equals that of one process evaluating the moves in order.
"""

from collections.abc import Callable

from mpifact.boolean.coverage import Cover, Snapshot
from mpifact.parallel.communicator import Communicator

# The maximum number of moves per process between synchronizations. A higher limit would balance the load better, but
# discard more work after an accepted move.
_MAX_MOVES_PER_PROCESS = 3


def apply_first_accepted_move(
    cover: Cover, apply_move: Callable[[int], None], stalled_move_count: int, max_moves: int, comm: Communicator
) -> int:
    """Try `apply_move(0)`, `apply_move(1)` and so on, and keep the first that changes the blocks at no higher cost.

    Returns the number of moves consumed, at most `max_moves`. A high `stalled_move_count` gives each process more
    moves before it synchronizes, which balances the load.
    """
    moves_per_process = 1
    if comm.size > 1:
        moves_per_process = min(1 + stalled_move_count // (4 * comm.size), _MAX_MOVES_PER_PROCESS)
    move_count = min(moves_per_process * comm.size, max_moves)
    initial_snapshot = cover.create_snapshot()
    initial_cost = cover.cost
    initial_blocks = _list_block_hashes(cover)
    local_result: tuple[int, Snapshot] | None = None
    for move_index in range(move_count):
        # The assignment rotates, so that each process gets every type of move.
        if (move_index + move_index // comm.size) % comm.size != comm.index:
            continue
        apply_move(move_index)
        if cover.cost < initial_cost or (cover.cost == initial_cost and _list_block_hashes(cover) != initial_blocks):
            local_result = (move_index, cover.create_snapshot())
            break
        cover.restore_snapshot(initial_snapshot)
    accepted = [result for result in comm.allgather(local_result) if result]
    if not accepted:
        return move_count
    move_index, snapshot = min(accepted, key=lambda result: result[0])
    cover.restore_snapshot(snapshot)
    return move_index + 1


def _list_block_hashes(cover: Cover) -> list[tuple[int, ...]]:
    return sorted(cover.factors.get_block_hashes(cover.components))
