"""Tagged, versioned serialization of a run's state."""

import json
from dataclasses import dataclass, field

import pytest

import mpifact
from mpifact.errors import InputError, JobInterruptedError
from mpifact.runtime import checkpoints
from mpifact.runtime.serialization import TYPE_KEY, VERSION_KEY, deserialize, serializable, serialize
from tests.helpers import create_planted_values, send_signal_every

VALUES = create_planted_values((3, 4, 5), 2, 0.8, 0.2, seed=0)[0]
OPTIONS = {"rank": 2, "init": "random", "model": "parafac", "lambda_": 1, "iterations": 4, "tolerance": 0}
parametrize_invalid_fields = pytest.mark.parametrize(
    ("invalid_fields", "expected_message"),
    [
        ({TYPE_KEY: "test.unregistered"}, "unknown type 'test.unregistered'"),
        ({VERSION_KEY: 99}, "version 99 of"),
        ({"extra_field": 1}, "unknown or missing field .*extra_field"),
    ],
)


@serializable("test.leaf", version=2)
@dataclass
class Leaf:
    value: float
    label: str | None = None


@serializable("test.tree")
@dataclass
class Tree:
    root: Leaf
    children: list[Leaf] = field(default_factory=list)
    leaves_by_name: dict[str, Leaf] = field(default_factory=dict)


def test_nested_dataclasses_round_trip_through_json():
    tree = Tree(Leaf(0.1, "a"), [Leaf(2), Leaf(float("inf"))], {"b": Leaf(-1)})
    assert deserialize(json.loads(json.dumps(serialize(tree)))) == tree


def test_serialized_dataclass_has_tag_and_version():
    assert serialize(Leaf(1)) == {"@type": "test.leaf", "@version": 2, "value": 1, "label": None}


def test_untagged_values_are_unchanged_except_tuples():
    assert deserialize(serialize({"a": (1, "b", None), "c": {"d": 2.5}})) == {"a": [1, "b", None], "c": {"d": 2.5}}


def test_absent_field_takes_default():
    assert deserialize({TYPE_KEY: "test.leaf", VERSION_KEY: 2, "value": 1}) == Leaf(1)


def test_absent_required_field_is_rejected():
    with pytest.raises(InputError, match=r"missing field in 'test\.leaf'.*value"):
        deserialize({TYPE_KEY: "test.leaf", VERSION_KEY: 2})


def test_duplicate_tag_is_rejected():
    with pytest.raises(AssertionError, match="registered twice"):
        serializable("test.leaf")(Tree)


@parametrize_invalid_fields
def test_nested_value_with_unknown_tag_version_or_field_is_rejected(invalid_fields, expected_message):
    serialized = serialize(Tree(Leaf(1), [Leaf(2)]))
    serialized["children"][0] |= invalid_fields
    with pytest.raises(InputError, match=expected_message):
        deserialize(serialized)


@pytest.mark.mpi
@parametrize_invalid_fields
def test_checkpoint_with_unknown_tag_version_or_field_is_rejected(
    invalid_fields, expected_message, shared_directory, comm, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(JobInterruptedError):
        patch.setattr(checkpoints, "serialize", lambda state: serialize(state) | invalid_fields)
        send_signal_every(2, patch, comm)
        mpifact.sals(VALUES, output=shared_directory, **OPTIONS)
    with pytest.raises(InputError, match=expected_message):
        mpifact.sals(VALUES, output=shared_directory, resume=True, **OPTIONS)
    assert (shared_directory / ".mpifact/checkpoint.h5").exists()
