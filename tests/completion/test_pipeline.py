"""Every stage resumes from its serialized state at every step."""

import itertools
import json

import numpy as np
import pytest

from mpifact.completion.assembly import assemble_fit
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.settings import CompletionSettings
from mpifact.io.evaluation_data import EvaluationData
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.serialization import deserialize, serialize
from mpifact.runtime.state import FINAL_PHASE
from tests.helpers import convert_to_store, create_planted_values

VALUES = create_planted_values((9, 10, 11), 2, 0.6, 0.1, seed=0)[0]
HEAVY_TAILED = VALUES + 0.1 * np.random.default_rng(0).standard_t(1.5, VALUES.shape).clip(-15, 15)
EVENTS = create_planted_values((40, 30), 3, 1, 0.3, seed=0)[0] > 0.8
# For each fit type: the data, the settings, and the stages that must yield a step.
FITS = {
    "default": (VALUES, {}, {"InitialTrial", "RankSearch", "ModelSearch", "Calibration"}),
    "heavy tails": (HEAVY_TAILED, {"rank": 2}, {"NoiseSearch"}),
    "tuned": (VALUES, {"rank": "auto", "pooling": 0.0}, {"RankSearch", "LineSearch: lambda"}),
    "events": (EVENTS, {"implicit": True}, {"InitialTrial", "LineSearch: penalty", "LineSearch: lower rank"}),
}


def restore_in_new_pipeline(pipeline, inputs):
    """Return a new pipeline that has only the state and arrays of a checkpoint of `pipeline`."""
    arrays = {name: np.array(array.local_rows) for name, array in pipeline.get_arrays().items()}
    state = deserialize(json.loads(json.dumps(serialize(pipeline.state))))
    restored = assemble_fit(inputs, None, None).pipeline
    restored.restore_state(state, arrays)
    return restored


@pytest.mark.parametrize("name", FITS)
def test_search_resumed_at_every_step_matches_uninterrupted_search(name, tmp_path):
    data, options, expected_stages = FITS[name]
    store = convert_to_store(data, tmp_path, implicit=options.get("implicit", False))
    settings = CompletionSettings(iterations=6, **options)
    inputs = FitInputs([store], 0, EvaluationData(), settings, Communicator.create_serial())
    pipeline = assemble_fit(inputs, None, None).pipeline
    expected_steps = list(pipeline.run_preparation())
    expected_steps.append(pipeline.run_iteration(lambda: None))

    pipeline = assemble_fit(inputs, None, None).pipeline
    steps = []
    stage_names = set()
    while pipeline.state.phase != FINAL_PHASE:
        steps += itertools.islice(pipeline.run_preparation(), 1)
        stage_names.add(pipeline.state.stage_name)
        pipeline = restore_in_new_pipeline(pipeline, inputs)
    steps.append(pipeline.run_iteration(lambda: None))

    assert stage_names >= expected_stages
    for step, expected_step in zip(steps, expected_steps, strict=True):
        assert step.metrics == pytest.approx(expected_step.metrics)


def create_inputs(data, directory, **options):
    store = convert_to_store(data, directory)
    return FitInputs([store], 0, EvaluationData(), CompletionSettings(**options), Communicator.create_serial())


def test_load_entries_clears_correlations(tmp_path):
    """A checkpoint omits the correlations, so stale correlations would make a resumed fit's baseline errors differ."""
    state = assemble_fit(create_inputs(VALUES, tmp_path, rank=2), None, None).pipeline.context.state
    state.load_entries()
    state.restore_snapshot(state.create_snapshot(), correlations=[0.9, 0.0, 0.0])
    assert state.factors.is_interpolated(state.modes[0])
    state.load_entries()
    assert not state.factors.is_interpolated(state.modes[0])


def test_unknown_stage_name_discards_earlier_stage_results(tmp_path):
    inputs = create_inputs(VALUES, tmp_path, rank=2, iterations=6)
    pipeline = assemble_fit(inputs, None, None).pipeline
    for _ in pipeline.run_preparation():
        if pipeline.state.stage_name == "Calibration":
            break
    assert pipeline.state.schedule
    assert pipeline.state.validation_result
    pipeline.state.is_baseline = True
    pipeline.state.stage_name = "RemovedStage"

    restored = restore_in_new_pipeline(pipeline, inputs)
    assert not restored.state.is_baseline
    assert restored.state.schedule is None
    assert restored.state.validation_result is None
    list(restored.run_preparation())
    assert restored.context.posterior
