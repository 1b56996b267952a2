"""The `mpifact compile` command."""

import logging

import numpy as np

import mpifact
from mpifact.cli import console, options
from mpifact.common import log
from mpifact.jit.cache import get_cache_directory

USAGE = """Compile the kernels of common jobs for this processor. A job compiles any missing kernel on demand.

Usage:
  mpifact compile [options]
"""


def run_command(arguments: list[str]) -> None:
    options.parse_arguments(USAGE, arguments)
    log.setLevel(logging.ERROR)
    rng = np.random.default_rng(0)
    for boolean_shape, rank in (((130, 130), 10), ((130, 130, 3), 10), ((130, 130, 3), 60)):
        for density in (0.5, 0.002):  # Bit-packed fibers and sparse fibers use different kernels.
            mpifact.dbtf(rng.random(boolean_shape) < density, rank=rank, effort=0)
    for shape in ((12, 12), (6, 6, 6), (4, 4, 4, 4)):
        for fit in (mpifact.sals, mpifact.cdtf):
            tensor = rng.random(shape)
            fit(tensor, test=tensor, iterations=1).to_dense()
    mpifact.dbtf(rng.random((9, 9)) < 0.5, rank=2)  # A small matrix uses the annealing kernels.
    mpifact.sals(rng.random((130, 130)) < 0.1, implicit=True).top(1)
    console.print_result(f"compiled into {get_cache_directory()}")
