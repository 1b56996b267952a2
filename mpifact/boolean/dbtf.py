"""DBTF (Park, Oh and Kang, ICDE 2017). This module is the paper's Algorithm 2.

Algorithm 3 (Partition) is in `partition.py`, Algorithm 4 (UpdateFactor) is `Cover.evaluate_regions`, and Algorithm 5
(CacheRowSummations) is `Factors.get_cache_tables`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from mpifact.boolean.candidates import compute_candidate_count
from mpifact.boolean.coverage import Cover, compute_exact_one_weight
from mpifact.boolean.decision_cache import MAX_CACHE_BYTES
from mpifact.boolean.exact_search import run_exact_search
from mpifact.boolean.factors import Factors, compute_key_bits
from mpifact.boolean.fixed_rank_search import run_fixed_rank_search
from mpifact.boolean.matrix_search import MatrixSearch
from mpifact.boolean.partition import estimate_partition_bytes, load_partition
from mpifact.boolean.rank_search import MAX_AUTO_RANK, run_rank_search
from mpifact.boolean.search_context import SearchContext
from mpifact.boolean.settings import BooleanSettings
from mpifact.boolean.solution import export_model, warn_if_mostly_fibers
from mpifact.boolean.state import BooleanState, export_snapshots, import_snapshots
from mpifact.boolean.sweeps import run_sweep
from mpifact.boolean.tucker import Tucker
from mpifact.boolean.undirected import UndirectedCover
from mpifact.common import Array, ceil_div
from mpifact.errors import require
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.memory import MemoryFootprint
from mpifact.runtime.solver import Solution, Step
from mpifact.runtime.state import FINAL_PHASE
from mpifact.storage.hdf5 import DistributedArray
from mpifact.storage.store import Store

MAX_REPLICATED_ENTRIES = 10**6  # The maximum entry count at which counting is too fast to benefit from distribution.
# The maximum initial capacity in components. Longer masks slow every count, so further capacity is added on demand.
_MAX_INITIAL_CAPACITY = 512


def _is_replicated(store: Store, settings: BooleanSettings) -> bool:
    """Return whether every process holds the full tensor."""
    return store.entries <= MAX_REPLICATED_ENTRIES and bool(settings.effort) and settings.init == "fibers"


def estimate_footprint(store: Store, settings: BooleanSettings) -> MemoryFootprint:
    """Return the distributed and the per-process memory of a fit of `store` with `settings`."""
    candidate_count = compute_candidate_count(store.shape)
    rank = MAX_AUTO_RANK if settings.rank == "auto" else settings.rank
    if settings.core:
        rank = math.prod(settings.core)
    capacity = rank + candidate_count
    table_bytes = 0
    for length in store.shape:
        key_bits = compute_key_bits(capacity, length, settings.cache_rank)
        table_bytes += (ceil_div(capacity, key_bits) << key_bits) * 8 * ceil_div(length, 64)
    count_bytes = 16 * max(rank, candidate_count) * max(store.shape)
    factor_bytes = (2 * rank + candidate_count) * sum(store.shape)
    replicated_bytes = table_bytes + count_bytes + factor_bytes + store.order * MAX_CACHE_BYTES
    partition_bytes = estimate_partition_bytes(store)
    if _is_replicated(store, settings):
        return MemoryFootprint(0, replicated_bytes + partition_bytes)
    return MemoryFootprint(partition_bytes, replicated_bytes)


def _resolve_min_sizes(store: Store, settings: BooleanSettings) -> list[int]:
    """Return `settings.min_size` with one value for each mode, validated against the shape of `store`."""
    min_sizes = list(settings.min_size or [1])
    if len(min_sizes) == 1:
        min_sizes *= store.order
    require(
        len(min_sizes) == store.order, f"--min-size has {len(min_sizes)} values, but the tensor has {store.order} modes"
    )
    for name, min_size, length in zip(store.names, min_sizes, store.shape, strict=True):
        require(min_size <= length, f"--min-size must be <= {length}, the length of mode {name}, got {min_size}")
    return min_sizes


class BooleanSolver:
    convergence_window = 1

    def __init__(
        self, store: Store, settings: BooleanSettings, comm: Communicator, undirected_modes: Sequence[int] = ()
    ) -> None:
        core_order = len(settings.core or store.shape)
        require(core_order == store.order, f"--core has {core_order} lengths, but the tensor has {store.order} modes")
        estimate_footprint(store, settings).check_memory_limit("lower --rank or --cache-rank", comm)
        min_sizes = _resolve_min_sizes(store, settings)
        self.state = BooleanState()
        self._settings = settings
        self._comm = comm
        self._undirected_modes = list(undirected_modes)
        self._known_cell_count = math.prod(store.shape) - store.unknown_count

        # Either the search moves (replicated tensor) or the cell counting (distributed tensor) run in parallel.
        is_replicated = _is_replicated(store, settings)
        count_comm = Communicator.create_serial() if is_replicated else comm
        self._move_comm = comm if is_replicated else Communicator.create_serial()
        modes = range(store.order)
        with comm.propagate_errors() if is_replicated else contextlib.nullcontext():
            partitions = [load_partition(store, mode, count_comm) for mode in modes]  # Algorithm 2, lines 1 to 3.
            unknown_partitions = []
            if store.unknown_count:
                unknown_partitions = [load_partition(store, mode, count_comm, is_unknown=True) for mode in modes]

        capacity = 1 if settings.rank == "auto" else min(settings.rank, _MAX_INITIAL_CAPACITY)
        factors = Factors(store.shape, capacity, settings.cache_rank)
        one_count = store.entries - store.unknown_count
        one_weight = compute_exact_one_weight(one_count) if settings.exact else settings.one_weight
        arguments = (factors, partitions, one_count, one_weight, count_comm, unknown_partitions, min_sizes)
        self.cover = UndirectedCover(undirected_modes, *arguments) if undirected_modes else Cover(*arguments)
        self._tucker = Tucker(self.cover, settings.core) if settings.core else None
        self._matrix_search = None
        if MatrixSearch.is_applicable(store) and not undirected_modes and max(min_sizes) == 1:
            self._matrix_search = MatrixSearch(store, self.cover, comm)

    def run_preparation(self) -> Iterator[Step]:
        """Select the best of L starts (lines 5 to 9) and, unless they are the paper's random starts, search from it."""
        if self.state.phase == FINAL_PHASE:
            return
        settings = self._settings
        context = SearchContext(
            cover=self.cover,
            state=self.state,
            settings=settings,
            tucker=self._tucker,
            matrix_search=self._matrix_search,
            known_cell_count=self._known_cell_count,
            move_comm=self._move_comm,
        )
        if settings.rank != "auto":
            yield from run_fixed_rank_search(context, self._tucker.initial_cp_rank if self._tucker else settings.rank)
        elif settings.exact:
            yield from run_exact_search(context)
        else:
            yield from run_rank_search(context)
        self.state.phase = FINAL_PHASE
        self.state.search = None
        self.cover.snapshots.clear()

    def run_iteration(self, checkpoint_callback: Callable[[], None]) -> Step:
        """Run one sweep (line 11). `runtime/driver.py` has the loop of line 4 and the convergence test of line 12."""
        self.cover.clear_decision_caches()
        with self.cover.recount_if_rounded():
            if self._tucker:
                self._tucker.run_sweep()
            else:
                run_sweep(self.cover)
        return Step("iteration", {"error": self.cover.error}, self.cover.cost)

    def get_arrays(self) -> dict[str, DistributedArray]:
        return DistributedArray.wrap_replicated_arrays(export_snapshots(self.cover, self.state), self._comm)

    def restore_state(self, state: BooleanState, arrays: Mapping[str, Array]) -> None:
        self.state = state
        import_snapshots(self.cover, state, arrays)

    def build_solution(self) -> Solution:
        settings = self._settings
        arrays, summary = export_model(self.cover, self._tucker, settings.rank)
        if self._undirected_modes:
            summary["undirected"] = self._undirected_modes
        if settings.rank == "auto" and not settings.exact and summary["rank"] == MAX_AUTO_RANK:
            summary["rank_capped"] = True
        if not settings.exact and not self._tucker:
            warn_if_mostly_fibers(arrays, len(self.cover.modes))
        return Solution(DistributedArray.wrap_replicated_arrays(arrays, self._comm), summary)
