"""Entries of the main tensor on which a fit in progress is evaluated."""

from collections.abc import Sequence

import numpy as np

from mpifact.common import Array, ceil_div
from mpifact.completion.dataset import Tensor
from mpifact.completion.distribution import Mode
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.selection.split import IN_BLOCK, ISOLATED
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk


class ValidationSet:
    """This process's evaluation entries, with their values and current estimates in latent units.

    In `entries`, an unseen id has the row -1. `gap_kinds` holds ISOLATED or IN_BLOCK for each entry.
    `block_query_fraction` is the fraction of the queried cells that lie in empty blocks.
    """

    def __init__(
        self,
        entries: Chunk,
        tensor: Tensor,
        modes: Sequence[Mode],
        gap_kinds: Array | None = None,
        block_query_fraction: float = 0.0,
    ) -> None:
        self.entries = entries
        self.gap_kinds = np.full(len(entries), ISOLATED) if gap_kinds is None else gap_kinds
        self.block_query_fraction = block_query_fraction
        table_rows = [
            rows.astype(np.int64) % (mode.length + 1) + mode.table_offset
            for rows, mode in zip(entries.coordinates, modes, strict=False)
        ]
        self.table_rows = np.pad(np.stack(table_rows, axis=1).astype(np.uint32), ((0, TILE_SIZE), (0, 0))).reshape(-1)
        self.offsets = np.array([0, len(entries)], np.uint64)
        self.values = tensor.compute_latent_values(entries)
        self.estimates = np.zeros(len(entries))
        # The multipliers that convert latent errors to the data's units.
        self.scales = tensor.transform.get_error_scales(entries.coordinates)
        self._bounds = [tensor.transform.compute_latent_values(bound, entries.coordinates) for bound in tensor.bounds]

    @property
    def errors(self) -> Array:
        """The values minus the estimates, after the estimates are clipped to the tensor's bounds."""
        return self.values - self.estimates.clip(self._bounds[0], self._bounds[1])

    def sum_errors(self, in_data_units: bool = True, power: int = 2) -> Array:
        """Return the local sums of |error|^`power` in row 0 and the entry counts in row 1, by kind of gap."""
        errors = self.errors * (self.scales if in_data_units else 1)
        error_sums = np.bincount(self.gap_kinds, np.abs(errors) ** power, minlength=2)
        counts = np.bincount(self.gap_kinds, minlength=2)
        return np.array([error_sums, counts], float)

    def compute_rmse(self, comm: Communicator) -> float:
        """Return the RMSE of all entries, in the data's units."""
        squared_error, count = comm.allreduce_sum(self.sum_errors()).sum(axis=1)
        return float(np.sqrt(squared_error / count))

    def compute_score(self, comm: Communicator, power: int = 2) -> float:
        """Return the model-selection score: a weighted geometric mean of the errors in isolated and in block gaps.

        Each error is the `power`-mean of the absolute errors, in latent units. Few blocks are held out, so their error
        is noisy: its weight is at most 1/2, and is small unless `block_query_fraction` is close to 1.
        """
        error_sums, counts = comm.allreduce_sum(self.sum_errors(in_data_units=False, power=power))
        block_weight = self.block_query_fraction**3 / 2 if counts.all() else float(counts[IN_BLOCK] > 0)
        exponents = np.array([1 - block_weight, block_weight]) / power
        return comm.broadcast_scalar(np.prod((error_sums / counts.clip(min=1)) ** exponents))

    def gather_sample(self, records: Array, max_count: int, comm: Communicator) -> Array:
        """Return at most `max_count` evenly spaced rows of all processes' `records`, which has one row per entry."""
        offset, total_count = comm.compute_offset_and_total(len(records))
        step = ceil_div(total_count, max_count)
        return np.concatenate(comm.allgather(records[-offset % step :: step]))

    def compute_rmse_by_kind(self, comm: Communicator, in_data_units: bool = True) -> list[float]:
        """Return the RMSE in isolated gaps and the RMSE in block gaps, omitting a kind that has no entries."""
        squared_errors, counts = comm.allreduce_sum(self.sum_errors(in_data_units))
        return np.sqrt(squared_errors[counts > 0] / counts[counts > 0]).tolist()


def combine_rmse(rmse_by_kind: Sequence[float], block_fraction: float) -> float:
    """Return the RMSE over cells of which `block_fraction` lie in block gaps, and the rest in isolated gaps."""
    return float(np.sqrt((1 - block_fraction) * rmse_by_kind[0] ** 2 + block_fraction * rmse_by_kind[-1] ** 2))
