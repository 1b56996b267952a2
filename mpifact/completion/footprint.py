"""Estimate the memory of a completion fit before its entries are loaded."""

from dataclasses import dataclass

from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.settings import BATCH_WIDTH, MAX_AUTO_RANK, CompletionSettings
from mpifact.parallel.memory import MemoryFootprint
from mpifact.storage.store import Store


@dataclass(frozen=True)
class MemoryProfile:
    batch_width: int  # The maximum number of active columns outside epochs: see `FactorState`.
    # The number of copies of a process's rows, for the momentum, the snapshots and the posterior mean.
    factor_copies: int
    is_sampled: bool = False


PUBLISHED_PROFILE = MemoryProfile(batch_width=1, factor_copies=1)
EVENT_PROFILE = MemoryProfile(batch_width=1, factor_copies=2)
TUNED_PROFILE = MemoryProfile(BATCH_WIDTH, factor_copies=4)
DEFAULT_PROFILE = MemoryProfile(BATCH_WIDTH, factor_copies=5, is_sampled=True)


def estimate_footprint(stores: list[Store], settings: CompletionSettings, profile: MemoryProfile) -> MemoryFootprint:
    batch_width = profile.batch_width
    rank = settings.rank if isinstance(settings.rank, int) else MAX_AUTO_RANK
    float_bytes = 4 if settings.single else 8
    row_count = sum(sum(store.shape) for store in stores)
    max_length = max(max(store.shape) for store in stores)
    subset_size = settings.get_sampling_subset_size(rank) if profile.is_sampled else settings.get_subset_size(rank)
    active_column_count = max(subset_size, min(rank, batch_width))
    spectral_column_count = min(rank, batch_width) if batch_width > 1 else 0

    entry_bytes = sum(store.entries * store.order * (4 * (store.order - 1) + float_bytes) for store in stores)
    factor_bytes = row_count * (profile.factor_copies * float_bytes * (rank + 2) + 32)
    id_bytes = 8 * row_count
    scratch_bytes = max_length * (24 + 48 * spectral_column_count)  # One mode's offsets and spectral initialization.
    table_bytes = row_count * float_bytes * (active_column_count + 4)
    message_bytes = max_length * float_bytes * (active_column_count + 2)
    return MemoryFootprint(entry_bytes + factor_bytes, id_bytes + scratch_bytes, table_bytes + message_bytes)


def check_memory(inputs: FitInputs, profile: MemoryProfile) -> None:
    """Raise an error if the fit would exceed the memory limit."""
    footprint = estimate_footprint(inputs.stores, inputs.settings, profile)
    footprint.check_memory_limit("pass a lower --subset, or pass --init=random, --model and --lambda", inputs.comm)
