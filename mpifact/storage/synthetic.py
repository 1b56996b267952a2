"""Generate synthetic tensors in parallel, one shard at a time. The result does not depend on the process count."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mpifact.common import Array
from mpifact.errors import require
from mpifact.parallel.communicator import Communicator
from mpifact.settings import Settings
from mpifact.storage import ids, limits
from mpifact.storage.progress import ConversionState, Shard
from mpifact.storage.randomness import create_rng, draw_uniform
from mpifact.storage.records import get_record_dtype, to_chunk, to_records
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import Store
from mpifact.storage.store_writer import EncodedTensor, Workspace, write_store

_SHARD_SIZE = 2**19  # The number of cells that one task generates.
_EVALUATION_BATCH_SIZE = 2**13  # The number of cells whose factor rows are gathered at a time.
_DEFAULT_CORE_LENGTH = 4

_ShardTask = Callable[[], Array]  # A function that returns the records of one shard.


@dataclass(frozen=True)
class SyntheticSettings(Settings):
    """The options of `generate`. The defaults match the DBTF paper's reconstruction error experiments."""

    kind: Literal["random", "blocks", "tucker", "values"] = "blocks"
    shape: tuple[int, ...] = (100, 100, 100)
    density: float = 0.01
    rank: int = 10
    factor_density: float | tuple[float, ...] = 0.1
    added: float = 0.1
    deleted: float = 0.1
    core: tuple[int, ...] | None = None
    core_density: float = 0.25
    noise: float = 0.1
    seed: int = 0

    def validate(self) -> None:
        order = len(self.shape)
        require(2 <= order <= limits.MAX_ORDER, f"--shape must have 2 to {limits.MAX_ORDER} lengths, got {order}")
        require(
            min(self.shape) > 0 and sum(self.shape) <= limits.MAX_ROWS,
            f"--shape must have lengths >= 1 whose sum is <= {limits.MAX_ROWS:,}, got {self.shape}",
        )
        require(1 <= self.rank <= limits.MAX_RANK, f"--rank must be 1 to {limits.MAX_RANK}, got {self.rank}")
        self.require_at_least(0, "added", "deleted", "noise", "seed")
        require(0 < self.density < 1, f"--density must be > 0 and < 1, got {self.density}")
        require(self.deleted < 1, f"--deleted must be < 1, got {self.deleted}")
        factor_densities = np.ravel(self.factor_density).tolist()
        require(
            len(factor_densities) in (1, order),
            f"--factor-density must have 1 value, or {order} (one per mode), got {len(factor_densities)}",
        )
        for density in factor_densities:
            require(0 < density <= 1, f"--factor-density must be > 0 and <= 1, got {density}")
        require(0 < self.core_density <= 1, f"--core-density must be > 0 and <= 1, got {self.core_density}")
        if self.core:
            require(
                len(self.core) == order and min(self.core) > 0,
                f"--core must have a length >= 1 for each of the {order} modes, got {self.core}",
            )
            cell_count = math.prod(self.core)
            require(cell_count <= limits.MAX_RANK, f"--core must have <= {limits.MAX_RANK} cells, got {cell_count}")


def generate_store(settings: SyntheticSettings, path: Path, workspace: Workspace, comm: Communicator) -> Store:
    """Write the tensor that `settings` describes to `path`, with its planted factors, and return the store."""
    has_values = settings.kind == "values"
    generator = _ValuedGenerator(settings) if has_values else _BooleanGenerator(settings)
    shards = []
    for records in generator.generate_records(comm):
        comm.stop_if_signalled()
        with comm.propagate_errors():
            if records is None:
                records = np.empty(0, get_record_dtype(settings.shape, has_values))
            shards.append(Shard(workspace.spool.add(records)))
    record_count = comm.allreduce_scalar(sum(len(shard.records) for shard in shards))
    require(record_count, "the generated tensor is empty; increase --density, --factor-density or --shape")

    def compute_metadata(merged_records: list[SpooledArray]) -> dict[str, Any]:
        planted_error = generator.compute_planted_error(merged_records, comm)
        return {"repeats": 0, "planted": dataclasses.asdict(settings) | {"error": planted_error}}

    mode_ids = [ids.create_range(0, length) for length in settings.shape]
    mode_names = [str(mode + 1) for mode in range(len(settings.shape))]
    arrays = {f"planted/{name}": array for name, array in generator.arrays.items()}
    tensor = EncodedTensor(ConversionState(shards), mode_ids, mode_names, has_values, compute_metadata, arrays)
    return write_store(path, tensor, "last", workspace, comm)


def _create_sampling_tasks(
    settings: SyntheticSettings, density: float, create_records: Callable[[list[Array]], Array]
) -> Iterator[_ShardTask]:
    """Return tasks that draw cells uniformly with replacement, and pass their coordinates to `create_records`.

    The number of draws is such that each cell is drawn at least once with probability `density`.
    """
    draw_count = round(-math.prod(settings.shape) * math.log1p(-density))

    def draw_shard(start: int) -> Array:
        rng = create_rng(settings.seed, "cells", start)
        shard_size = min(_SHARD_SIZE, draw_count - start)
        return create_records([rng.integers(length, size=shard_size) for length in settings.shape])

    return (functools.partial(draw_shard, start) for start in range(0, draw_count, _SHARD_SIZE))


class _BooleanGenerator:
    """Generates a union of blocks, deletes a fraction of its ones, and adds random ones in proportion to its size."""

    def __init__(self, settings: SyntheticSettings) -> None:
        self._settings = settings
        self.arrays: dict[str, Array] = {}  # The planted model, by dataset name.
        rng = create_rng(settings.seed, "planted")
        order = len(settings.shape)
        if settings.kind == "tucker":
            core = rng.random(settings.core or (_DEFAULT_CORE_LENGTH,) * order) < settings.core_density
            tucker_factors = self._draw_factors(rng, core.shape)
            self._factors = [factor[:, columns] for factor, columns in zip(tucker_factors, core.nonzero(), strict=True)]
            for mode, factor in enumerate(tucker_factors, 1):
                self.arrays[f"tucker/{mode}"] = factor.view(np.uint8)
            self.arrays["tucker/core"] = core.view(np.uint8)
        else:
            rank = settings.rank if settings.kind == "blocks" else 0
            self._factors = self._draw_factors(rng, (rank,) * order)
        for mode, factor in enumerate(self._factors, 1):
            self.arrays[f"factors/{mode}"] = factor.astype(np.uint8)
        self._block_count = self._factors[0].shape[1]
        self._row_masks = [_pack_bits(factor) for factor in self._factors]
        self._covered_count = 0  # The number of cells in the union of the blocks.
        self._undeleted_count = 0  # The number of covered cells that are ones in the tensor.

    def _draw_factors(self, rng: np.random.Generator, column_counts: tuple[int, ...]) -> list[Array]:
        shape = self._settings.shape
        densities = np.broadcast_to(self._settings.factor_density, len(shape))
        return [
            rng.random((length, column_count)) < density
            for length, column_count, density in zip(shape, column_counts, densities, strict=True)
        ]

    def generate_records(self, comm: Communicator) -> Iterator[Array | None]:
        """Yield this process's records in each round, or None if it has no task: first the blocks, then the noise."""
        settings = self._settings
        block_tasks = (task for block in range(self._block_count) for task in self._create_block_tasks(block))
        yield from comm.run_round_robin(block_tasks)
        self._covered_count = int(comm.allreduce_scalar(self._covered_count))
        self._undeleted_count = int(comm.allreduce_scalar(self._undeleted_count))
        zero_count = max(math.prod(settings.shape) - self._covered_count, 1)
        density = settings.density if settings.kind == "random" else settings.added * self._covered_count / zero_count
        require(
            density < 1,
            f"the blocks leave too few zeros for --added={settings.added:g}; lower --added or --factor-density",
        )
        yield from comm.run_round_robin(_create_sampling_tasks(settings, density, self._create_noise_records))

    def _create_block_tasks(self, block: int) -> Iterator[_ShardTask]:
        block_rows = [np.flatnonzero(factor[:, block]) for factor in self._factors]
        fiber_count = math.prod(map(len, block_rows[:-1]))
        fibers_per_task = max(1, _SHARD_SIZE // max(len(block_rows[-1]), 1))
        for start in range(0, fiber_count, fibers_per_task):
            fibers = range(start, min(start + fibers_per_task, fiber_count))
            yield functools.partial(self._create_block_records, block, block_rows, fibers)

    def _create_block_records(self, block: int, block_rows: list[Array], fibers: range) -> Array:
        """Return the cells in `fibers` of `block`, except cells that are deleted or that a previous block covers.

        `block_rows` has the block's rows in each mode. The fibers run along the last mode.
        """
        settings = self._settings
        fiber_indices = np.unravel_index(np.array(fibers), [len(rows) for rows in block_rows[:-1]])
        cells = [rows[indices, None] for rows, indices in zip(block_rows[:-1], fiber_indices, strict=True)]
        cells.append(block_rows[-1][None])
        previous_blocks = _pack_bits(np.arange(self._block_count)[None] < block)[0]
        is_new = ~self._find_covered_cells(cells, previous_blocks)
        is_one = is_new & (draw_uniform(settings.seed, "deleted", cells) >= settings.deleted)
        self._covered_count += int(is_new.sum())
        self._undeleted_count += int(is_one.sum())
        return to_records([np.broadcast_to(indices, is_one.shape)[is_one] for indices in cells], None, settings.shape)

    def _create_noise_records(self, cells: list[Array]) -> Array:
        """Return the `cells` that no block covers, as records."""
        all_blocks = ~np.zeros(1, np.uint64)
        return to_records(cells, None, self._settings.shape)[~self._find_covered_cells(cells, all_blocks)]

    def _find_covered_cells(self, cells: list[Array], block_mask: Array) -> Array:
        """Return whether each of `cells` is covered by any block whose bit is set in `block_mask`."""
        for row_masks, indices in zip(self._row_masks, cells, strict=True):
            block_mask = block_mask & row_masks[indices]
        return np.asarray(block_mask.any(axis=-1))

    def compute_planted_error(self, merged_records: list[SpooledArray], comm: Communicator) -> int:
        """Return the number of cells in which the tensor differs from the union of the blocks."""
        entry_count = int(comm.allreduce_scalar(sum(map(len, merged_records))))
        deleted_count = self._covered_count - self._undeleted_count
        added_count = entry_count - self._undeleted_count
        return deleted_count + added_count


def _pack_bits(bits: Array) -> Array:
    """Return each row of the Boolean matrix `bits`, packed into 64-bit words."""
    padded = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64)


class _ValuedGenerator:
    """Generates a CP model with normal factors, scaled to a standard deviation of about 1, plus normal noise."""

    def __init__(self, settings: SyntheticSettings) -> None:
        self._settings = settings
        rng = create_rng(settings.seed, "planted")
        factor_std = settings.rank ** (-0.5 / len(settings.shape))
        self.arrays = {
            f"factors/{mode}": rng.normal(0, factor_std, (length, settings.rank))
            for mode, length in enumerate(settings.shape, 1)
        }

    def generate_records(self, comm: Communicator) -> Iterator[Array | None]:
        """Yield this process's records in each round, or None if it has no task."""
        tasks = _create_sampling_tasks(self._settings, self._settings.density, self._create_records)
        return comm.run_round_robin(tasks)

    def _create_records(self, cells: list[Array]) -> Array:
        values = self._draw_noise(cells)
        factors = self.arrays.values()
        for start in range(0, len(values), _EVALUATION_BATCH_SIZE):
            batch = slice(start, start + _EVALUATION_BATCH_SIZE)
            rows = (factor.take(indices[batch], axis=0) for factor, indices in zip(factors, cells, strict=True))
            values[batch] += functools.reduce(np.multiply, rows).sum(axis=1)
        return to_records(cells, values, self._settings.shape)

    def _draw_noise(self, cells: list[Array]) -> Array:
        """Return Box-Muller noise that is a function of each cell, so a cell that is drawn twice has one value."""
        radius = draw_uniform(self._settings.seed, "noise radius", cells)
        angle = draw_uniform(self._settings.seed, "noise angle", cells)
        return self._settings.noise * np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)

    def compute_planted_error(self, merged_records: list[SpooledArray], comm: Communicator) -> float:
        """Return the planted model's RMSE, rounded to 9 digits so that the order of summation does not affect it."""
        chunks = (to_chunk(records[:]) for records in merged_records)
        squared_error = comm.allreduce_scalar(sum(np.sum(self._draw_noise(chunk.coordinates) ** 2) for chunk in chunks))
        entry_count = comm.allreduce_scalar(sum(map(len, merged_records)))
        return float(f"{math.sqrt(squared_error / entry_count):.9g}")
