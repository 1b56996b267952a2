"""Random numbers that depend only on a seed, a stream label and coordinates, and never on the process index."""

import zlib
from collections.abc import Iterable

import numpy as np

from mpifact.common import Array


def create_rng(seed: int, label: str, *counters: int) -> np.random.Generator:
    """Return the generator for `seed`, the stream `label` and `counters`. It is identical on all processes."""
    return np.random.default_rng([seed, zlib.crc32(label.encode()), *counters])


def hash_coordinates(salt: int, coordinates: Iterable[Array]) -> Array:
    """Return a 64-bit hash of `salt` and each cell. The arrays in `coordinates` broadcast against each other."""
    hashes = np.array([salt], np.uint64)
    for indices in coordinates:
        hashes = hashes + indices.astype(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0xBF58476D1CE4E5B9)
    hashes ^= hashes >> np.uint64(29)
    hashes *= np.uint64(0x94D049BB133111EB)
    return hashes


def draw_uniform(seed: int, label: str, coordinates: Iterable[Array]) -> Array:
    """Return a uniform number in [0, 1) for each cell of `coordinates`, determined by `seed`, `label` and the cell."""
    salt = int(create_rng(seed, label).integers(2**63))
    return (hash_coordinates(salt, coordinates) >> np.uint64(11)) * 2.0**-53
