"""The serialized state and the arrays of a solver determine the rest of its search."""

import json

import numpy as np
import pytest

from mpifact.boolean.dbtf import BooleanSolver
from mpifact.boolean.settings import BooleanSettings
from mpifact.boolean.state import export_snapshots
from mpifact.runtime.serialization import deserialize, serialize
from tests.helpers import convert_to_store, create_planted_blocks

TENSOR = create_planted_blocks((9, 10, 11), 5, 0.35, 0.2, seed=0)[0]
SMALL_TENSOR = create_planted_blocks((6, 7, 5), 3, 0.5, 0.2, seed=1)[0]
MATRIX = create_planted_blocks((40, 14), 3, 0.45, 0.15, seed=0)[0]
# For each case: the tensor, the settings, and the phases that the search must reach.
CASES = {
    "fixed_rank": (TENSOR, {"rank": 3}, {"seeding", "search"}),
    "seeded_starts": (TENSOR, {"rank": 3, "starts": 3}, {"seeding", "start", "search"}),
    "random_starts": (TENSOR, {"rank": 3, "starts": 3, "init": "random"}, {"start"}),
    "excess_rank": (SMALL_TENSOR, {"rank": 30}, {"seeding"}),
    "tucker": (TENSOR, {"core": (2, 2, 3)}, {"seeding", "search", "Tucker search"}),
    "auto_rank": (TENSOR, {"rank": "auto"}, {"choosing the rank", "search"}),
    "exact": (SMALL_TENSOR, {"rank": "auto", "exact": True}, {"seeding", "search"}),
    "matrix": (MATRIX, {"rank": 3}, {"seeding", "search", "annealing"}),
    "matrix_auto_rank": (MATRIX, {"rank": "auto"}, {"choosing the rank", "search", "annealing"}),
    "matrix_exact": (MATRIX, {"rank": "auto", "exact": True}, {"search"}),
}


def save_checkpoint(solver):
    """Return the state of `solver` after a JSON round trip, and its arrays."""
    arrays = export_snapshots(solver.cover, solver.state)
    return deserialize(json.loads(json.dumps(serialize(solver.state)))), arrays


@pytest.mark.parametrize("case", CASES)
def test_search_resumed_after_every_step_matches_uninterrupted_search(case, shared_directory, comm):
    tensor, options, expected_phases = CASES[case]
    store = convert_to_store(tensor, shared_directory)
    settings = BooleanSettings(effort=0.5, **options)
    uninterrupted = BooleanSolver(store, settings, comm)
    expected_steps = list(uninterrupted.run_preparation())
    assert {step.phase for step in expected_steps} == expected_phases

    solver = BooleanSolver(store, settings, comm)
    for expected_step in expected_steps:
        assert next(solver.run_preparation()) == expected_step
        checkpoint = save_checkpoint(solver)
        solver = BooleanSolver(store, settings, comm)
        solver.restore_state(*checkpoint)
    assert list(solver.run_preparation()) == []
    np.testing.assert_equal(save_checkpoint(solver), save_checkpoint(uninterrupted))


@pytest.mark.parametrize("case", ["fixed_rank", "seeded_starts", "tucker", "matrix"])
def test_search_without_position_restarts_from_saved_factors(case, shared_directory, comm):
    """A migrated checkpoint has factors but no search state."""
    tensor, options, _ = CASES[case]
    store = convert_to_store(tensor, shared_directory)
    settings = BooleanSettings(effort=0.5, **options)
    interrupted = BooleanSolver(store, settings, comm)
    last_phase = "Tucker search" if settings.core else "search"
    saved_error = next(step.metrics["error"] for step in interrupted.run_preparation() if step.phase == last_phase)
    state, arrays = save_checkpoint(interrupted)
    state.search = None
    state.local_search = None

    solver = BooleanSolver(store, settings, comm)
    solver.restore_state(state, arrays)
    assert max(step.metrics["error"] for step in solver.run_preparation()) <= saved_error
