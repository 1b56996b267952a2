"""The tensors of a fit: their stores, their transforms, and which of their entries are fitted."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mpifact.common import Array
from mpifact.completion.transforms import Transform
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk, Store

Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf


@dataclass(frozen=True)
class Tensor:
    """One tensor to fit. An outlier, which is not fitted, is one of `missing_codes`, or is beyond `fences` and has none
    of `outlier_exempt_ids`."""

    store: Store
    modes: list[int]  # The dataset's mode index for each of the tensor's modes.
    mean: float = 0.0  # The mean of the standardized values.
    transform: Transform = field(default_factory=Transform)
    weight: float = 1.0  # The weight of the tensor's squared errors in the loss.
    missing_codes: Sequence[float] = ()
    fences: Bounds = UNBOUNDED  # The outlier thresholds of the standardized values.
    outlier_exempt_ids: Sequence[Array] = ()  # For each mode, the rows whose extreme values are fitted.
    # By mode, the range of each exempt id's values, if the extreme values are few. Such an id's entries are never used
    # for validation: one of them would dominate the validation error, and could not calibrate the others' intervals.
    value_ranges: dict[int, Array] = field(default_factory=dict)
    bounds: Bounds = UNBOUNDED  # The range of the estimates, in the data's units.
    has_absent: bool = False  # Whether the tensor's absent cells count as zeros with a low weight.
    is_events: bool = False  # Whether, with `has_absent`, every entry has the value 1, and its stored value is a count.

    @property
    def latent_mean(self) -> float:
        return self.mean / self.transform.scale

    def standardize_values(self, chunk: Chunk) -> Array:
        """Return the standardized value of each entry of `chunk`."""
        if self.is_events:
            return np.ones(len(chunk))
        return self.transform.standardize_values(chunk.values_or_ones, chunk.coordinates)

    def compute_latent_values(self, chunk: Chunk) -> Array:
        """Return the value that the factors are fitted to, for each entry of `chunk`."""
        return self.standardize_values(chunk) / self.transform.scale

    def is_beyond_fences(self, chunk: Chunk) -> Array:
        values = self.standardize_values(chunk)
        return (values < self.fences[0]) | (values > self.fences[1])

    def is_outlier(self, chunk: Chunk) -> Array:
        is_outlier = self.is_beyond_fences(chunk)
        for rows, exempt_rows in zip(chunk.coordinates, self.outlier_exempt_ids, strict=False):
            is_outlier[is_outlier] = ~np.isin(rows[is_outlier], exempt_rows)
        for code in self.missing_codes:
            is_outlier |= chunk.values_or_ones == code
        return is_outlier

    def remove_outliers(self, chunk: Chunk) -> Chunk:
        if self.fences == UNBOUNDED and not self.missing_codes:
            return chunk
        is_outlier = self.is_outlier(chunk)
        return chunk.select(~is_outlier) if is_outlier.any() else chunk


@dataclass(frozen=True)
class Dataset:
    """The main tensor and then any coupled tensor, which shares one mode with it."""

    tensors: list[Tensor]
    seed: int
    comm: Communicator
    latent_scale: float = 1.0  # The typical magnitude of the main tensor's latent values.
    # For each tensor, the mean square of its observed values if its absent cells count, and otherwise 0.
    observed_mean_squares: Sequence[float] = ()

    @property
    def main(self) -> Tensor:
        return self.tensors[0]

    @property
    def store(self) -> Store:
        """The main tensor's store."""
        return self.main.store

    @property
    def value_scales(self) -> list[float]:
        """The divisor of each tensor's standardized values."""
        return [tensor.transform.scale for tensor in self.tensors]

    @cached_property
    def sample(self) -> Chunk:
        """A random sample of the main tensor's entries, the same on every process. Reading it is collective."""
        return self.store.sample_entries(self.seed, self.comm)


@dataclass(frozen=True)
class Moments:
    value_count: int
    mean: float
    deviation: float
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, local_batches: Iterable[Array], comm: Communicator) -> Moments:
        """Return the moments of the values in all the processes' `local_batches`."""
        with comm.propagate_errors():
            local_moments = [
                (len(values), values.mean(), values.var(), values.min(), values.max())
                for values in local_batches
                if len(values)
            ]
        batch_moments = [moments for process_moments in comm.allgather(local_moments) for moments in process_moments]
        counts, means, variances, minima, maxima = np.array(batch_moments).T
        mean = counts @ means / counts.sum()
        deviation = np.sqrt(counts @ (variances + (means - mean) ** 2) / counts.sum())
        return cls(int(counts.sum()), float(mean), float(deviation), float(minima.min()), float(maxima.max()))

    def compute_scale(self, is_centered: bool) -> float:
        """Return the divisor of the values. Unless `is_centered`, the factors must also hold the mean, which
        limits the ratio of the mean to the scale."""
        if self.deviation <= 1e-14 * abs(self.mean):
            return abs(self.mean) or 1.0
        min_scale = (1e-13 if is_centered else 1e-6) * abs(self.mean)
        return max(self.deviation, min_scale)


def compute_event_weights(counts: Array) -> Array:
    """Return max(log2(1 + counts), 1). The logarithm limits the influence of users with high counts."""
    return np.log2(1 + counts).clip(min=1)
