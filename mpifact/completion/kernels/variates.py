"""Counter-based random variates for kernels. A variate depends only on its seed and counter, not on the process."""

import math
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.jit.bits import mix_bits
from mpifact.jit.compiler import compile_helper

COUNTERS_PER_DRAW = 256  # The number of counter values reserved for each rejection-sampling draw.
_LAYER_COUNT = 256  # The number of ziggurat layers: a power of two, so that a bit mask selects one.
_TAIL_START = 3.6541528853610088  # With the ziggurat's tail starting here, its top layer has zero width.


def _build_ziggurat() -> tuple[Array, Array]:
    """Return the widths and base heights of the equal-area layers under exp(-x^2 / 2), lowest first.

    The lowest layer is widened to include the area of the tail.
    """
    height = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / height, _TAIL_START]
    heights = [0.0, height]
    while len(widths) < _LAYER_COUNT:
        heights.append(heights[-1] + area / widths[-1])
        widths.append(math.sqrt(-2 * math.log(heights[-1])))
    return np.array([*widths, 0.0]), np.array([*heights, 1.0])


_LAYER_WIDTHS, _LAYER_HEIGHTS = _build_ziggurat()


@compile_helper
def _draw_bits(seed: int, counter: int) -> Any:
    return mix_bits(seed + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15))


@compile_helper
def _draw_uniform(seed: int, counter: int) -> float:
    """Return a uniform variate in the open interval (0, 1)."""
    return (np.int64(_draw_bits(seed, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


@compile_helper
def draw_normal(seed: int, counter: int) -> float:
    """Return a standard normal variate, by the ziggurat method of Marsaglia and Tsang.

    About 69 of 70 draws need only one multiplication and one comparison.
    """
    bits = _draw_bits(seed, counter)
    while True:
        layer = bits & np.uint64(_LAYER_COUNT - 1)
        x = (np.int64(bits) >> 11) * 2.0**-52 * _LAYER_WIDTHS[layer]
        if abs(x) < _LAYER_WIDTHS[layer + np.uint64(1)]:
            return x
        if layer == 0:
            return math.copysign(_TAIL_START + _draw_tail_excess(bits, 0, _TAIL_START), x)
        base_height = _LAYER_HEIGHTS[layer]
        y = base_height + _draw_uniform(bits, 1) * (_LAYER_HEIGHTS[layer + np.uint64(1)] - base_height)
        if y < math.exp(-x * x / 2):
            return x
        bits = _draw_bits(bits, 2)


@compile_helper
def draw_gamma(seed: int, shape: float) -> float:
    """Return a Gamma(`shape`, 1) variate for `shape` >= 1, by the method of Marsaglia and Tsang."""
    d = shape - 1 / 3
    for counter in range(0, COUNTERS_PER_DRAW, 2):
        z = draw_normal(seed, counter)
        u = _draw_uniform(seed, counter + 1)
        v = (1 + z / math.sqrt(9 * d)) ** 3
        if v > 0 and (u < 1 - 0.0331 * z**4 or math.log(u) < z * z / 2 + d - d * v + d * math.log(v)):
            return d * v
    return shape


@compile_helper
def draw_normal_excess(seed: int, first_counter: int, lower_bound: float) -> float:
    """Return z - `lower_bound`, where z is a standard normal variate truncated to z >= `lower_bound`."""
    if lower_bound < 0:  # Rejection from the untruncated distribution then accepts over half of the draws.
        for counter in range(first_counter, first_counter + COUNTERS_PER_DRAW):
            excess = draw_normal(seed, counter) - lower_bound
            if excess >= 0:
                return excess
    return _draw_tail_excess(seed, first_counter, lower_bound)


@compile_helper
def _draw_tail_excess(seed: int, first_counter: int, lower_bound: float) -> float:
    """Draw from the distribution of `draw_normal_excess`, by Robert's exponential rejection sampler."""
    rate = (lower_bound + math.sqrt(lower_bound * lower_bound + 4)) / 2
    for counter in range(first_counter, first_counter + COUNTERS_PER_DRAW, 2):
        excess = -math.log(_draw_uniform(seed, counter)) / rate
        if math.log(_draw_uniform(seed, counter + 1)) < -((lower_bound + excess - rate) ** 2) / 2:
            return excess
    return 0.0
