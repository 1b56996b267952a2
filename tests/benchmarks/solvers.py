"""Solvers that run in the calling process, for the benchmarks that inspect solver state."""

from pathlib import Path

import numpy as np

from mpifact.boolean.dbtf import BooleanSolver
from mpifact.boolean.settings import BooleanSettings
from mpifact.completion.assembly import create_published_pipeline
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.settings import CompletionSettings
from mpifact.io.evaluation_data import EvaluationData
from mpifact.storage.store import Store


def create_sals_solver(store_path, rank, subset, comm):
    """Return a solver for the published SALS that has completed its first iteration."""
    settings = CompletionSettings(rank=rank, subset=subset, model="parafac", lambda_=10, init="random")
    solver = create_published_pipeline(FitInputs([Store(Path(store_path))], 0, EvaluationData(), settings, comm))
    _run_first_iteration(solver)
    return solver


def create_dbtf_solver(store_path, rank, comm):
    """Return a solver for DBTF, initialized from fibers with no search, that has completed its first iteration."""
    solver = BooleanSolver(Store(Path(store_path)), BooleanSettings(rank=rank, effort=0), comm)
    _run_first_iteration(solver)
    return solver


def _run_first_iteration(solver):
    list(solver.run_preparation())
    solver.run_iteration(lambda: None)


def compute_sweep_bytes(cover):
    """Return the byte counts of local nonzero entries that a sweep of `cover` reads, with shape (modes, components).

    A column update reads only the fibers that lie inside its component's block.
    """
    factors = cover.factors
    component_masks = factors.to_masks([1 << component for component in cover.components])
    sweep_bytes = np.zeros((len(cover.modes), len(component_masks)))
    for mode, partition in enumerate(cover.partitions):
        packed_fiber_bytes = partition.bits[:1].nbytes  # All packed fibers have the same size.
        sparse_fiber_bytes = np.diff(partition.sparse_offsets) * partition.rows.itemsize
        for fibers, fiber_bytes in ((partition.packed, packed_fiber_bytes), (partition.sparse, sparse_fiber_bytes)):
            fiber_masks = _compute_fiber_masks(factors, fibers)
            sweep_bytes[mode] += [np.sum((fiber_masks & mask).any(axis=1) * fiber_bytes) for mask in component_masks]
    return sweep_bytes


def _compute_fiber_masks(factors, fibers):
    """Return, for each of `fibers`, the mask of the components that contain all its fixed coordinates."""
    run_lengths = np.diff(fibers.run_offsets).astype(int)
    fiber_masks = np.repeat(factors.masks[fibers.run_rows], run_lengths, axis=0)
    for rows in fibers.middle_rows.T:
        fiber_masks &= factors.masks[rows]
    return fiber_masks
