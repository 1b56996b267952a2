"""Error messages name the cause, and the options that they suggest are valid Python or shell syntax."""

import re
import shlex

import pandas as pd
import pytest

import mpifact
from mpifact import InputError

PURCHASES = pd.DataFrame({"user id": [1, 1, 2, 2], "shop's item": [1, 2, 1, 2], "is bought": [1, 0, 0, 1]})


def get_suggested_options():
    """Return the two options that the error for the ambiguous PURCHASES table suggests."""
    with pytest.raises(InputError) as exception_info:
        mpifact.dbtf(PURCHASES, rank=1)
    return re.search("say which with (.*) or (.*)", str(exception_info.value)).groups()


def test_suggested_keywords_are_quoted_for_python():
    assert get_suggested_options() == ('modes="user id,shop\'s item,is bought"', 'value="is bought"')


@pytest.mark.usefixtures("cli_messages")
def test_suggested_options_are_quoted_for_shell():
    assert list(map(shlex.split, get_suggested_options())) == [
        ["--modes=user id,shop's item,is bought"],
        ["--value=is bought"],
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict([("a",)]), "the model has 2 modes, got 1 ids per cell"),
        (lambda model: model.top("colour", 1), "but the modes are"),
        (lambda model: model.save(""), "name is empty"),
        (lambda model: model.score(PURCHASES, header="yes"), "`header` must be True or False"),
    ],
)
def test_invalid_model_argument_error_states_cause(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call(mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1))
