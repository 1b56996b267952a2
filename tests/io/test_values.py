"""Detection of the value column, and parsing of its cells."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_store, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
DIAGONAL = {("a", "x"), ("b", "y")}


@pytest.mark.parametrize(("header", "true_token", "false_token", "options"), [
    ("u,i,value / ", "1", "0", {}),
    ("u,i,value / ", "1", "0", {"modes": "u,i"}),
    ("u,i,value / ", "TRUE", "FALSE", {}),
    ("u,i,clicks / ", "3", "0", {}),
    ("u,i,bought / ", "yes", "no", {"value": "bought"}),
    ("u,i,w / ", "0.5", "0.0", {"modes": "u,i"}),
    ("", "1", "0", {"value": 3}),
])  # fmt: skip
def test_zero_value_is_not_boolean_entry(header, true_token, false_token, options, shared_directory):
    table = write_file(
        shared_directory / "t.csv",
        f"{header}a,x,{true_token} / a,y,{false_token} / b,x,{false_token} / b,y,{true_token}",
    )
    model = mpifact.dbtf(table, rank=2, **options)
    assert (model.summary["entries"], model.summary["error"], model.score(table).error) == (2, 0, 0)
    assert "Ones that no block covers: 0" in str(mpifact.explain(model, tensor=table))
    assert mpifact.dbtf(list(DIAGONAL), rank=2).score(table).error == 0


@pytest.mark.parametrize("header", ["user,item,bought / ", ""])
@pytest.mark.parametrize(
    ("true_token", "false_token"), [("1", "0"), ("TRUE", "FALSE"), ("Y", "N"), ("1", "-1"), ("2", "0")]
)
def test_possible_boolean_column_is_ambiguous(header, true_token, false_token, shared_directory):
    table = write_file(
        shared_directory / "t.csv", f"{header}ann,tea,{true_token} / ann,jam,{false_token} / bob,jam,{true_token}"
    )
    with pytest.raises(InputError, match=r"--modes=\S+ or --value="):
        mpifact.dbtf(table)
    assert convert_to_store(table, shared_directory, boolean=True, modes="1,2,3").shape == (2, 2, 2)
    assert convert_to_store(table, shared_directory, boolean=True, modes="1,2", value="none").entries == 3


@pytest.mark.parametrize("data", [
    pd.DataFrame({"user": list("aab"), "item": list("xyy"), "bought": [True, False, True]}),
    pd.DataFrame({"bought": [1, 0, 1], "user": list("aab"), "item": list("xyy")}),
    [("a", "x", 1), ("a", "y", 0), ("b", "y", 1)],
])  # fmt: skip
def test_possible_boolean_column_in_memory_is_ambiguous(data):
    with pytest.raises(InputError, match="--value="):
        mpifact.dbtf(data)


@pytest.mark.mpi
@pytest.mark.parametrize(("last_value", "expected_shape"), [("1", (3000, 7)), ("2", (3000, 7, 2)), ("0", None)])
def test_boolean_detection_scans_entire_column(last_value, expected_shape, shared_directory):
    table = write_file(
        shared_directory / "t.csv",
        " / ".join([*(f"{index},{index % 7},1" for index in range(3000)), f"5,6,{last_value}"]),
    )
    if expected_shape:
        assert convert_to_store(table, shared_directory, boolean=True).shape == expected_shape
    else:
        with pytest.raises(InputError, match="--value=3"):
            convert_to_store(table, shared_directory, boolean=True)


@pytest.mark.mpi
@pytest.mark.parametrize(("mark", "other_mark"), [".,", ",."])
@pytest.mark.parametrize("integer_row_count", [0, 3000])
def test_possible_thousands_separator_requires_decimal_option(mark, other_mark, integer_row_count, shared_directory):
    rows = ["store;month;sales", *["A;Jan;950"] * (integer_row_count + 1), f"A;Feb;1{mark}250", f"B;Jan;12{mark}400"]
    table = write_file(shared_directory / "t.csv", " / ".join(rows))
    with pytest.raises(InputError, match=f"'1{mark}250' could mark decimals or thousands"):
        convert_to_store(table, shared_directory, memory=1)
    assert {cell[-1] for cell in convert_to_cells(table, shared_directory, decimal=other_mark)} == {950, 1250, 12400}
    assert {cell[-1] for cell in convert_to_cells(table, shared_directory, decimal=mark)} == {950, 1.25, 12.4}
    unambiguous_table = write_file(
        shared_directory / "t.csv", " / ".join([*rows, *["A;Jan;950"] * integer_row_count, f"B;Feb;3{other_mark}5"])
    )
    assert {cell[-1] for cell in convert_to_cells(unambiguous_table, shared_directory, memory=1)} == {
        950,
        1250,
        12400,
        3.5,
    }


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1.250,5", 1250.5),
        ("1,250.5", 1250.5),
        ("(3.2)", -3.2),
        ("\u22123.2", -3.2),
        ("3.2-", -3.2),
        ("1\xa0250,5", 1250.5),
        ("1'250.5", 1250.5),
        ("\uff13", 3),
    ],
)
def test_locale_specific_numbers_are_parsed(cell, expected, shared_directory):
    assert convert_to_cells(
        write_file(shared_directory / "t.csv", f"u;i;v / a;x;7 / b;y;{cell}"), shared_directory
    ) == {
        ("a", "x", 7),
        ("b", "y", expected),
    }


@pytest.mark.parametrize("cell", ["12%", "$5", "#DIV/0!", "about 3", "3,5"])
@pytest.mark.parametrize("line", [1, 3])
def test_invalid_value_error_reports_line_and_cell(cell, line, shared_directory):
    rows = ["a;x;1.5", "a;y;2.5", "b;x;3.5"]
    rows.insert(line - 1, f"b;y;{cell}")
    with pytest.raises(InputError) as error_info:
        convert_to_store(write_file(shared_directory / "t.csv", " / ".join(rows)), shared_directory)
    assert f"line {line}: the value '{cell}'" in str(error_info.value)


@pytest.mark.parametrize(
    ("cell", "missing"),
    [("-999", -999), ("-999.0", "-999"), ("0", 0), (".", "."), ("n.a.", "n.a."), ("<NA>", None), ("nUll", None)],
)
def test_missing_values_are_skipped(cell, missing, shared_directory):
    table = write_file(shared_directory / "t.csv", f"u,i,v / a,x,1 / a,y,{cell} / b,y,2")
    assert convert_to_cells(table, shared_directory, missing=missing) == {("a", "x", 1), ("b", "y", 2)}
    assert mpifact.sals(table, missing=missing, rank=1).score(table).entries == 2


def test_missing_option_is_compared_in_array_dtype(shared_directory):
    assert convert_to_store(np.array([[1, -999.9], [2, 3]], np.float32), shared_directory, missing=-999.9).entries == 3


CELLS = np.array([[0, 0], [0, 1], [1, 1]])
INPUTS_WITH_NULLS = {
    "masked values": (CELLS, np.ma.masked_equal([1, 9, 2], 9)),
    "masked ids": (np.ma.array(CELLS, mask=[[0, 0], [0, 1], [0, 0]]), [1, 9, 2]),
    "masked matrix": np.ma.masked_equal([[1, 9], [9, 2]], 9),
    "None": [[1, None], [pd.NA, 2]],
    "nullable values": (CELLS, pd.Series([1, None, 2], dtype="Int64")),
    "nullable column": pd.DataFrame({"u": [0, 0, 1], "i": [0, 1, 1], "value": pd.array([1, None, 2], "Float64")}),
    "nullable id": pd.DataFrame({"u": pd.array([0, None, 1], "Int64"), "i": [0, 1, 1], "value": [1, 9, 2]}),
    "NaN id": pd.DataFrame({"u": [0, np.nan, 1], "i": [0, 1, 1], "value": [1, 9, 2]}),
    "object ids": ([(0, 0), (pd.NaT, 1), (pd.NA, 1), (np.nan, 1), (1, 1)], [1, 9, 9, 9, 2]),
    "category": pd.DataFrame({"u": pd.Categorical([0, None, 1], [0, 1, 5]), "i": [0, 1, 1], "value": [1, 9, 2]}),
    "object values": pd.DataFrame({"u": [0, 0, 1], "i": [0, 1, 1], "value": ["1", pd.NA, 2.0]}),
    "sparse": pd.DataFrame({"u": [0, 0, 1], "i": [0, 1, 1], "value": pd.arrays.SparseArray([1, np.nan, 2])}),
}


@pytest.mark.parametrize("name", INPUTS_WITH_NULLS)
def test_numpy_and_pandas_nulls_are_missing(name, shared_directory):
    assert convert_to_cells(INPUTS_WITH_NULLS[name], shared_directory) == {(0, 0, 1), (1, 1, 2)}


@pytest.mark.parametrize("modes", [None, "user,item", "user,item,date"])
@pytest.mark.parametrize(
    ("name", "true_token", "false_token"), [("bought", "TRUE", "FALSE"), ("seen", "3", "0"), ("clicks", "3", "0")]
)
def test_value_column_is_detected_before_last_column(name, true_token, false_token, modes, shared_directory):
    rows = [f"a,x,{true_token},2024-01-01", f"a,y,{false_token},2024-01-01", f"b,y,{true_token},2024-01-02"]
    table = write_file(shared_directory / "t.csv", " / ".join([f"user,item,{name},date", *rows]))
    if name == "clicks":
        assert convert_to_store(table, shared_directory, boolean=True, modes=modes).entries == 2
    else:
        with pytest.raises(InputError, match=f"--value={name}"):
            convert_to_store(table, shared_directory, boolean=True, modes=modes)


def test_last_column_with_id_name_requires_value_option(shared_directory):
    with pytest.raises(InputError, match="--value"):
        mpifact.sals(
            write_file(shared_directory / "t.csv", "program,threads,time / a,1,950 / a,2,510 / b,1,800 / b,2,430")
        )
