"""`fill` returns the user's table, with only its missing cells changed."""

import csv
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mpifact
from mpifact.cli import fill
from tests.helpers import run_cli, write_file
from tests.tables import TRAITS, compute_relative_error, create_people, create_sales, hide_cells, write_csv

FAST_FIT_OPTIONS = {"rank": 1, "lambda_": 0.1, "iterations": 2}
COMPLETE_NEW_RECORDS = create_people(30, seed=1)
NEW_RECORDS = hide_cells(COMPLETE_NEW_RECORDS, 0.3)


def fill_file(path, *arguments, **options):
    """Fit `path`, delete it, and return the text that the command `fill` writes."""
    result = path.with_name("result")
    output = path.with_name("filled.csv")
    mpifact.sals(path, output=result, force=True, **FAST_FIT_OPTIONS | options)
    path.unlink()
    fill.run_command(["fill", str(result), "-o", str(output), "--force", *map(str, arguments)])
    return output.read_text("utf-8-sig")


def create_random_table(rng):
    """Return a table of text cells, its numeric columns, and its rows that are empty in every column."""
    row_count = int(rng.integers(12, 40))
    rows = np.arange(row_count)
    label_columns = {
        "name": [f"n{row}" for row in rows],
        "code": [f"{row:06}" for row in rows],
        "group": rng.choice(["a b", "c,d", 'e "f"'], row_count),
        "site": [f"s{row % 4}" for row in rows],
        "visit": [f"v{row // 4}" for row in rows],
        "unit": ["mg"] * row_count,
        "sparse": rng.choice(["x", "y", "z", ""], row_count),
    }
    leading_columns = [name for name in label_columns if rng.random() < 0.35]
    numbers = hide_cells(create_people(row_count, int(rng.integers(99))), 0.2, int(rng.integers(99)))
    numbers[rng.random(row_count) < 0.1] = np.nan
    numbers["spare"] = np.nan if rng.random() < 0.4 else rng.random(row_count)
    table = pd.DataFrame({name: label_columns[name] for name in leading_columns}, rows)
    table = table.join(numbers.map(lambda number: "" if np.isnan(number) else f"{number:.3f}"))
    if rng.random() < 0.5:
        table.insert(
            int(rng.integers(len(leading_columns) + 1, table.shape[1])),
            "remark",
            rng.choice(["ok", "", "redo"], row_count),
        )
    table = table.iloc[rng.permutation(row_count)].reset_index(drop=True)
    return table, [name for name in numbers if numbers[name].notna().any()], (table == "").all(axis=1)


@given(seed=st.integers(0, 9999))
def test_fill_preserves_every_observed_cell_row_and_column(seed, tmp_path):
    table, number_columns, is_blank_row = create_random_table(np.random.default_rng(seed))
    path = write_csv(table, tmp_path / "t.csv")
    frame = pd.read_csv(path, dtype={"code": str})
    header, *rows = csv.reader(fill_file(path).splitlines())
    filled = pd.DataFrame(rows, columns=header)
    is_missing = (table == "") & table.columns.isin(number_columns)
    pd.testing.assert_frame_equal(filled.mask(is_missing, ""), table, check_dtype=False)
    assert (filled[number_columns][~is_blank_row] != "").all(axis=None)
    filled_frame = mpifact.sals(frame, **FAST_FIT_OPTIONS).fill()
    pd.testing.assert_frame_equal(filled_frame.mask(is_missing), frame, check_exact=True)
    expected = filled.loc[~is_blank_row, number_columns].astype(float)
    np.testing.assert_allclose(filled_frame.loc[~is_blank_row, number_columns], expected, rtol=0.05)


def test_rows_with_duplicate_labels_get_separate_estimates(tmp_path):
    complete = create_people(80)
    table = hide_cells(complete).assign(sex=["f", "m"] * 40).set_axis(np.arange(80) % 40)
    for data in (table, write_csv(table, tmp_path / "t.csv", index=True)):
        filled = mpifact.sals(data, iterations=3).fill()
        assert list(filled.index) == list(table.index) and list(filled["sex"]) == list(table["sex"])
        assert compute_relative_error(filled, table, complete) < 0.3


def test_fill_preserves_preamble_cell_text_separator_and_decimal_mark(tmp_path):
    lines = ["Sales;2026", "", "code;b;a;note", "009;1,50;3;=1+1", "001001;;4,5;-7", "002;1.002,5;NA;@x"]
    filled = fill_file(write_file(tmp_path / "t.csv", " / ".join(lines))).splitlines()
    assert filled[:4] == [*lines[:3], "009;1,50;3;'=1+1"]
    assert filled[4].startswith("001001;") and filled[4].endswith(";4,5;-7") and "." not in filled[4]
    assert filled[5].startswith("002;1.002,5;") and filled[5].endswith(";'@x") and "NA" not in filled[5]


@pytest.mark.parametrize("input_format", ["xlsx", "parquet", "csv.gz", "parts", "store", "frame"])
def test_saved_model_fills_every_table_format(input_format, tmp_path):
    table = hide_cells(create_sales()).iloc[::-1].assign(owner=["Ann", None] * 10)
    path = tmp_path / f"t.{input_format}"
    writers = {
        "xlsx": lambda: table.to_excel(path),
        "parquet": lambda: table.to_parquet(path),
        "csv.gz": lambda: table.to_csv(path),
        "parts": lambda: [write_csv(table[:9], tmp_path / "a.csv"), write_csv(table[9:], tmp_path / "b.csv")],
        "store": lambda: mpifact.convert(table, tmp_path / "t.h5").path,
    }
    data = table if input_format == "frame" else writers[input_format]() or path
    mpifact.sals(data, **FAST_FIT_OPTIONS).save(tmp_path / "saved")
    filled = mpifact.load(tmp_path / "saved").fill()
    pd.testing.assert_frame_equal(filled, mpifact.sals(table, **FAST_FIT_OPTIONS).fill(), check_names=False)


def test_fill_preserves_frame_dtypes_and_unused_columns(caplog):
    people = hide_cells(create_people())
    table = people.astype({"mass": "float32", "waist": "Float64"}).assign(
        notes=np.nan,
        iron=np.nan,
        tags=[["a"], None] * 30,
        smoker=np.where(people["arm"].isna(), None, np.where(people["height"] > 170, "yes", "no")),
        tall=(people["height"] > 170).astype("boolean").mask(people["pulse"].isna()),
    )
    filled = mpifact.sals(table, iterations=2).fill()
    pd.testing.assert_series_equal(filled.dtypes, table.dtypes)
    pd.testing.assert_frame_equal(filled[["notes", "iron", "tags"]], table[["notes", "iron", "tags"]])
    assert set(filled["smoker"]) == {"yes", "no"} and filled["tall"].notna().all()
    assert "not filling 1 column with no value in training: iron" in caplog.text


def test_identifier_columns_are_excluded_from_fit_and_preserved(tmp_path):
    table = hide_cells(create_people()).assign(
        zip=[f"{1000 + row:05}" for row in range(59)] + [None], account=[str(10**17 + row) for row in range(60)]
    )
    filled = mpifact.sals(write_csv(table, tmp_path / "t.csv"), **FAST_FIT_OPTIONS).fill()
    assert list(filled["zip"].fillna("")) == list(table["zip"].fillna(""))
    assert list(filled["account"].astype(str)) == list(table["account"])


def test_long_table_is_filled_in_input_layout_or_pivoted(tmp_path):
    rows = ["shop,item,value", "b,y,6", "a,x,1", "b,x,", "a,y,2", "c,x,4"]
    filled = fill_file(write_file(tmp_path / "t.csv", " / ".join(rows)), lambda_=1e-6, iterations=200).splitlines()
    assert (filled[:3], filled[4:], float(filled[3][4:])) == (rows[:3], rows[4:], pytest.approx(3, abs=0.5))
    pivoted = fill_file(write_file(tmp_path / "t.csv", " / ".join(rows)), "--pivot")
    assert pivoted == fill_file(write_file(tmp_path / "t.csv", " / ".join(rows[:3] + rows[4:])))
    assert pivoted.splitlines()[:2] == ["shop,x,y", "a,1.0,2.0"]


def test_fill_memory_scales_with_table_size_not_label_product(tmp_path):
    table = hide_cells(create_people(10_000))
    table.index = pd.MultiIndex.from_arrays(
        [[f"{prefix}{row}" for row in table.index] for prefix in "kn"], names=["sku", "name"]
    )
    model = mpifact.sals(write_csv(table, tmp_path / "t.csv"), **FAST_FIT_OPTIONS)
    tracemalloc.start()
    filled = model.fill()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert filled.shape == (10_000, 6) and peak_bytes < 30e6


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    """Return the result directory of a fit to a table of people with a default index."""
    directory = tmp_path_factory.mktemp("people") / "result"
    mpifact.sals(hide_cells(create_people(120)), iterations=5, output=directory)
    return directory


def test_new_records_are_filled_from_observed_values(result_directory):
    model = mpifact.load(result_directory)
    for table in (NEW_RECORDS, NEW_RECORDS[TRAITS[::-1]].assign(town="North"), NEW_RECORDS.set_axis([5] * 30)):
        filled, deviations = model.fill(table, return_std=True)
        pd.testing.assert_frame_equal(filled.mask(table.isna()), table)
        assert compute_relative_error(filled, NEW_RECORDS, COMPLETE_NEW_RECORDS) < 0.3
    errors = np.abs(filled.to_numpy() - COMPLETE_NEW_RECORDS.to_numpy())
    assert np.mean((errors < 1.645 * deviations.to_numpy())[NEW_RECORDS.isna()]) > 0.7
    np.testing.assert_allclose(model.fill(NEW_RECORDS[:1]), filled[:1])
    np.testing.assert_allclose(model.fill(NEW_RECORDS[:1] * np.nan).iloc[0], create_people(120).mean(), rtol=0.03)


def test_array_columns_map_to_training_columns(result_directory):
    model = mpifact.load(result_directory)
    np.testing.assert_allclose(model.fill(NEW_RECORDS.to_numpy()), model.fill(NEW_RECORDS))
    with pytest.raises(mpifact.InputError, match="has 4 columns"):
        model.fill(NEW_RECORDS.to_numpy()[:, 1:])


def test_new_records_with_duplicate_labels_are_not_merged():
    people = create_people().set_axis(pd.Index([f"p{row}" for row in range(60)], name="name"))
    model = mpifact.sals(people, iterations=3)
    query = NEW_RECORDS.set_axis(pd.Index(["x"] * 30, name="name"))
    estimates = pd.DataFrame(model.predict(query).reshape(NEW_RECORDS.shape), columns=TRAITS)
    assert compute_relative_error(estimates, NEW_RECORDS, COMPLETE_NEW_RECORDS) < 0.3
    assert model.fold_in(query).shape == (90, 5)


def test_wide_query_of_new_records_uses_observed_values(result_directory):
    model = mpifact.load(result_directory)
    for estimator, query in [
        (model, NEW_RECORDS),
        (model, NEW_RECORDS.set_axis(range(500, 530))),
        (model.fold_in(NEW_RECORDS), NEW_RECORDS),
    ]:
        estimates = pd.DataFrame(estimator.predict(query).reshape(NEW_RECORDS.shape), columns=TRAITS)
        assert compute_relative_error(estimates, NEW_RECORDS, COMPLETE_NEW_RECORDS) < 0.3


def test_wide_query_of_training_rows_ignores_query_values(result_directory):
    model = mpifact.load(result_directory)
    complete = create_people(120)
    held_out = complete.where(hide_cells(complete).isna())
    expected = model.predict([(row, trait) for row in range(120) for trait in TRAITS])
    for query in (complete, held_out):
        np.testing.assert_array_equal(model.predict(query), expected)


def test_numbered_rows_with_other_labels_are_not_matched_by_position(caplog):
    complete = create_people().assign(town=["North", "South", "East"] * 20)[["town", *TRAITS]]
    model = mpifact.sals(hide_cells(complete), **FAST_FIT_OPTIONS)
    model.score(complete)
    assert "unseen" not in caplog.text
    model.score(complete[::-1].reset_index(drop=True))
    assert "300 of 300 entries of the data have an id unseen" in caplog.text


def test_fill_preserves_folded_in_observations(result_directory):
    model = mpifact.load(result_directory)
    filled = model.fold_in(NEW_RECORDS).fill()
    pd.testing.assert_frame_equal(filled[:120], model.fill())
    np.testing.assert_array_equal(
        filled[120:].to_numpy()[NEW_RECORDS.notna()], NEW_RECORDS.to_numpy()[NEW_RECORDS.notna()]
    )
    ratings = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
    assert ratings.fold_in([("c", "x", 5), ("c", "y", 7)]).fill().loc["c"].tolist() == [5, 7]


def test_fill_command_fills_new_records(result_directory, tmp_path):
    path = write_csv(
        NEW_RECORDS.fillna(-999).set_axis(pd.Index([f"p{row % 7}" for row in range(30)], name="name")),
        tmp_path / "new.csv",
    )
    run_cli("fill", result_directory, path, "-o", tmp_path / "f.tsv", f"--std={tmp_path}/s.csv")
    filled = pd.read_csv(tmp_path / "f.tsv", sep="\t", index_col=0)
    np.testing.assert_allclose(filled, mpifact.load(result_directory).fill(NEW_RECORDS))
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "s.csv", index_col=0) > 0, NEW_RECORDS.isna())


@pytest.mark.parametrize("wrap", [np.asarray, lambda cells: xr.DataArray(cells, dims=["person", "trait"])])
def test_array_of_new_records_is_filled(wrap):
    model = mpifact.sals(wrap(hide_cells(create_people(120)).to_numpy()), iterations=3)
    filled = pd.DataFrame(np.asarray(model.fill(wrap(NEW_RECORDS.to_numpy()))), columns=TRAITS)
    assert compute_relative_error(filled, NEW_RECORDS, COMPLETE_NEW_RECORDS) < 0.3


def test_new_dates_of_known_stations_are_filled():
    rng = np.random.default_rng(0)
    values = np.einsum("i,j,k->ijk", rng.uniform(1, 3, 6), rng.uniform(1, 3, 30), rng.uniform(1, 3, 5))
    index = pd.MultiIndex.from_product([list("abcdef"), range(30)], names=["station", "day"])
    complete = pd.DataFrame(values.reshape(180, 5), index, TRAITS)
    model = mpifact.sals(complete.query("day < 20"), rank=1, lambda_=1e-6, model="parafac")
    later = complete.query("day >= 20")
    np.testing.assert_allclose(model.fill(hide_cells(later, 0.3)), later, rtol=1e-3)


@pytest.mark.parametrize("has_names", [False, True])
def test_fill_preserves_text_columns_of_folded_records(has_names):
    table = hide_cells(create_people(90)).assign(town=["North", "South", "East"] * 30)
    if has_names:
        table.insert(0, "name", [f"p{row}" for row in range(90)])
    model = mpifact.sals(table[:60], **FAST_FIT_OPTIONS)
    filled = model.fold_in(table[60:75].reset_index(drop=True)).fold_in(table[75:]).fill()
    assert list(filled["town"]) == list(table["town"])


def test_fill_warns_about_rows_without_values(caplog):
    table = create_sales()
    table.loc["SOUTH REGION"] = np.nan
    mpifact.sals(table, **FAST_FIT_OPTIONS).fill()
    assert "filled 1 row with no observed value: SOUTH REGION" in caplog.text
