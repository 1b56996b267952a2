"""The rule tables of schema inference, and their output in `mpifact info --verbose`."""

import contextlib

import pytest

from mpifact.errors import AmbiguousInputError, InputError, require
from mpifact.io.inference.header_row import HEADER_DECISION
from mpifact.io.inference.label_columns import LABEL_DECISION
from mpifact.io.inference.rules import Decision, DecisionRecord, Question, Rule, Verdict, apply_rules, trace_decisions
from mpifact.io.inference.table_form import FORM_DECISION
from mpifact.io.inference.value_column import VALUE_DECISION
from tests.helpers import convert_to_store, run_cli, write_file

RATINGS = "user,item,rating / ann,x,3.5 / ann,y,4 / bob,x,2"
SIGN_DECISION = Decision(
    "sign",
    (
        Rule("range", lambda number: require(abs(number) < 100, "it is out of range")),
        Rule("zero", lambda number: Question("it is zero") if number == 0 else None),
        Rule("negative", lambda number: Verdict(False, "it is below 0") if number < 0 else None),
        Rule("default", lambda _: Verdict(True, "it is above 0")),
    ),
    lambda _, is_positive: "positive" if is_positive else "negative",
)


def test_first_applicable_rule_decides():
    records = []
    with trace_decisions(records.append):
        assert apply_rules(SIGN_DECISION, -1) is False
        assert apply_rules(SIGN_DECISION, 1, is_traced=False) is True
    assert apply_rules(SIGN_DECISION, 1) is True
    assert records == [DecisionRecord("sign", "negative", "negative", "it is below 0")]


@pytest.mark.parametrize(
    ("number", "error_type", "expected_record"),
    [
        (0, AmbiguousInputError, DecisionRecord("sign", "zero", "ambiguous", "it is zero")),
        (100, InputError, DecisionRecord("sign", "range", "invalid", "it is out of range")),
    ],
)
def test_error_is_traced_and_raised(number, error_type, expected_record):
    records = []
    with trace_decisions(records.append), pytest.raises(error_type, match=expected_record.reason):
        apply_rules(SIGN_DECISION, number)
    assert records == [expected_record]


@pytest.mark.parametrize("decision", [HEADER_DECISION, FORM_DECISION, LABEL_DECISION, VALUE_DECISION])
def test_rule_names_are_unique(decision):
    assert len({rule.name for rule in decision.rules}) == len(decision.rules)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (RATINGS, {}, ("header", "text-above-numbers", "yes")),
        (RATINGS, {"header": True}, ("header", "header-option", "yes")),
        ("ann,x,3.5 / bob,y,4", {}, ("header", "data-row", "no")),
        ("who,what / ann,tea / bob,tea", {}, ("header", "default", "no")),
        ("shop,2020,2021 / a,1.5,2.5 / b,3.5,4.25", {}, ("header", "numeric-header", "yes")),
        (RATINGS, {}, ("form", "default", "long")),
        (RATINGS, {"long": True}, ("form", "form-options", "long")),
        ("shop,Jan,Feb / a,1,2 / b,3,4", {}, ("form", "matrix", "wide")),
        ("shop,Jan,Feb / a,1,2 / b,3,4", {}, ("labels", "leading-columns", "shop")),
        (RATINGS, {}, ("value", "value-name", "column rating")),
        (RATINGS, {"value": "none"}, ("value", "value-option", "none")),
        ("ann,x,3.5 / bob,y,4", {}, ("value", "last-column", "column 3")),
        ("5,6,1 / 7,8,0", {"boolean": True}, ("value", "boolean-columns", "ambiguous")),
    ],
)
def test_expected_rule_decides(content, options, expected, shared_directory):
    records = []
    with trace_decisions(records.append), contextlib.suppress(InputError):
        convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory, **options)
    assert expected in [(record.decision, record.rule, record.verdict) for record in records]


def test_info_verbose_prints_decisions_before_report(shared_directory):
    path = write_file(shared_directory / "t.csv", RATINGS)
    default_lines = run_cli("info", path).stdout.splitlines()
    assert run_cli("info", "--verbose", path).stdout.splitlines() == [
        "header   yes (rule text-above-numbers): the first row has text above a column of numbers or dates",
        "form     long (rule default): nothing indicates more than one column of values",
        "value    column rating (rule value-name): it is the only numeric column with a name such as rating",
        *default_lines,
    ]


def test_info_verbose_prints_decisions_of_ambiguous_input(shared_directory):
    path = write_file(shared_directory / "t.csv", "5,6,1 / 7,8,0")
    lines = run_cli("info", "-v", "--boolean", path, expected_status=2).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["header", "form", "value"]
    assert lines[-1].startswith("value    ambiguous (rule boolean-columns): column 3 holds only 0 and 1")
