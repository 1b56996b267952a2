"""Find a long table's attributes: label columns that are constant or functionally dependent on another column."""

import itertools
from collections.abc import Sequence

import numpy as np

from mpifact.parallel.communicator import Communicator
from mpifact.storage.spool import SpooledArray

# The minimum entry count, excluding the first entry of each id. Below it, a functional dependency or a constant column
# may occur by chance.
_MIN_REPEATS = 20
_PRECHECK_SIZE = 2**12  # The entry count of the precheck, which disproves nearly every false dependency.


def find_attributes(
    shards: Sequence[SpooledArray], shape: Sequence[int], entry_count: int, comm: Communicator
) -> dict[int, int | None]:
    """Return, for each mode that is an attribute, the mode that determines it, or None if it is constant.

    `shards` are this process's records. At least two modes remain. If two modes determine each other, the first
    mode remains.
    """
    attributes: dict[int, int | None] = {}
    for mode in reversed(range(len(shape))):
        if shape[mode] == 1 <= entry_count - _MIN_REPEATS and len(shape) - len(attributes) > 2:
            attributes[mode] = None
    for mode, determinant in itertools.product(reversed(range(len(shape))), range(len(shape))):
        is_unresolved = mode != determinant and attributes.keys().isdisjoint((mode, determinant))
        is_possible = shape[mode] <= shape[determinant] <= entry_count - _MIN_REPEATS
        if (
            is_unresolved
            and is_possible
            and len(shape) - len(attributes) > 2
            and _has_functional_dependency(shards, determinant, mode, shape, comm)
        ):
            attributes[mode] = determinant
    return attributes


def _has_functional_dependency(
    shards: Sequence[SpooledArray], determinant: int, mode: int, shape: Sequence[int], comm: Communicator
) -> bool:
    """Return whether every id of `determinant` occurs with just one id of `mode`, on all processes."""
    dependent_rows = np.full(shape[determinant], -1, np.int32)
    is_consistent = True
    with comm.propagate_errors():
        chunks = itertools.chain((shard[:_PRECHECK_SIZE] for shard in shards[:1]), (shard[:] for shard in shards))
        for records in chunks:
            rows = records[str(determinant)].astype(np.intp)
            shard_rows = records[str(mode)].astype(np.int32)
            previous_rows = dependent_rows[rows]
            dependent_rows[rows] = shard_rows
            has_internal_conflict = (dependent_rows[rows] != shard_rows).any()
            if has_internal_conflict or ((previous_rows >= 0) & (previous_rows != shard_rows)).any():
                is_consistent = False
                break
    if comm.allreduce_scalar(not is_consistent):
        return False
    global_rows = comm.allreduce_objects(dependent_rows, np.maximum)
    return not comm.allreduce_scalar(((dependent_rows >= 0) & (dependent_rows != global_rows)).any())
