"""Each table row is a record, and a label column is a mode only if it is crossed with the other label columns."""

import itertools

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file
from tests.tables import TRAITS, create_people, create_sales, hide_cells, write_csv

pytestmark = pytest.mark.usefixtures("cli_messages")
RNG = np.random.default_rng(0)
PEOPLE = hide_cells(create_people())
TOWNS = RNG.choice(["North", "South"], 60)


def insert_labels(table, **labels):
    return pd.concat([pd.DataFrame(labels, table.index), table], axis=1)


RECORDS = {
    "leading text": insert_labels(PEOPLE, town=TOWNS),
    "trailing text": PEOPLE.assign(sex=RNG.choice(["f", "m"], 60)),
    "text with blanks": insert_labels(PEOPLE, town=TOWNS).assign(sex=RNG.choice(["f", "m", None], 60)),
    "two texts": insert_labels(PEOPLE, town=TOWNS, job=RNG.choice(["cook", "nurse", "pilot"], 60)),
    "name pairs that are unique by chance": insert_labels(
        PEOPLE, given=[f"g{row % 29}" for row in range(60)], family=[f"f{row % 31}" for row in range(60)]
    ),
    "a missing label": insert_labels(PEOPLE, name=[None, *(f"p{row}" for row in range(59))]),
    "a label with a line break": insert_labels(PEOPLE, address=["a\nb", *(f"p{row}" for row in range(59))]),
    "ticket codes": PEOPLE.assign(ticket=[f"PC {row}x{row}" if row % 4 == 0 else str(1000 + row) for row in range(60)]),
    "a repeated index": PEOPLE.set_axis(pd.Index(np.arange(60) % 30, name="sample")),
}


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("name", RECORDS)
def test_rows_without_identifying_labels_are_numbered(name, as_file, shared_directory):
    data = write_csv(RECORDS[name], shared_directory / "t.csv") if as_file else RECORDS[name]
    expected = {(*cell, value) for cell, value in PEOPLE.stack().dropna().items()}
    assert convert_to_cells(data, shared_directory) == expected


def test_integer_column_before_text_column_is_value_column(shared_directory):
    table = insert_labels(PEOPLE.assign(sex=TOWNS), age=RNG.integers(18, 90, 60))
    path = write_csv(table, shared_directory / "t.csv")
    assert convert_to_labels(path, shared_directory)[1] == sorted(["age", *TRAITS])


def test_integer_records_are_detected_without_options(shared_directory):
    table = insert_labels(PEOPLE.round().astype("Int64"), town=TOWNS)
    assert convert_to_store(write_csv(table, shared_directory / "t.csv"), shared_directory).shape == (60, 5)


@pytest.mark.mpi
@pytest.mark.parametrize(("last_label", "first_id"), [("p2999", "p0"), ("p5", 0), ("", 0)])
def test_label_uniqueness_is_checked_on_all_rows(last_label, first_id, shared_directory):
    table = insert_labels(create_people(3000), name=[*(f"p{row}" for row in range(2999)), last_label])
    store = convert_to_store(write_csv(table, shared_directory / "t.csv"), shared_directory, memory=1)
    assert (store.shape, store.entries, store.ids[0][0].as_py()) == ((3000, 5), 15000, first_id)


@pytest.mark.mpi
def test_crossed_labels_are_modes_despite_constant_sample(shared_directory):
    stations, times = zip(*itertools.product(["east", "west"], [f"t{time}" for time in range(2100)]), strict=True)
    table = insert_labels(create_people(4200), network="air", station=stations, time=times)
    path = write_csv(table, shared_directory / "t.csv")
    assert convert_to_store(path, shared_directory, memory=1).shape == (2, 2100, 5)


def test_column_blank_in_sample_may_contain_text(shared_directory):
    table = create_people(2500).assign(remark=[None] * 2400 + ["checked"] * 100)
    assert convert_to_labels(write_csv(table, shared_directory / "t.csv"), shared_directory)[1] == sorted(TRAITS)


@pytest.mark.parametrize("options", [{}, {"wide": True, "modes": "name,code,series,series_code"}])
def test_redundant_and_constant_labels_are_attributes(options, shared_directory):
    sales = create_sales().reset_index(drop=True)
    codes = 7 * np.arange(20)
    table = insert_labels(sales, name=[f"Unit {code}" for code in codes], code=codes, series="Index", series_code="S1")
    store = convert_to_store(write_csv(table, shared_directory / "t.csv"), shared_directory, **options)
    assert (store.shape, store.names) == ((20, 8), ("name", "column"))


def test_functionally_dependent_label_is_not_mode(shared_directory):
    stores, years = zip(*itertools.product(range(10), [2024, 2025]), strict=True)
    labels = {
        "region": [f"r{store // 5}" for store in stores],
        "shop": [f"s{store}" for store in stores],
        "year": years,
    }
    table = insert_labels(create_sales().reset_index(drop=True), **labels)
    assert convert_to_store(table, shared_directory).names == ("shop", "year", "column")


def test_rows_are_merged_only_with_explicit_option(shared_directory):
    table = write_file(
        shared_directory / "t.csv", "day,a,b / 2024-01-01,1.5,2.5 / 2024-01-01,2.5,4.5 / 2024-02-01,7.25,1.75"
    )
    assert convert_to_store(table, shared_directory).shape == (3, 2)
    assert ("2024-01-01", "a", 2.0) in convert_to_cells(table, shared_directory, duplicates="mean")
    assert convert_to_labels(table, shared_directory, wide=True, modes="day:month")[0] == ["2024-01", "2024-02"]


def create_assays(sample_count=12):
    cells = itertools.product(range(sample_count), range(6))
    rows = [(f"s{sample}", f"f{feature}", "rna" if feature < 3 else "lipid") for sample, feature in cells]
    table = pd.DataFrame(rows, columns=["sample", "feature", "view"])
    return table.assign(value=np.random.default_rng(0).random(len(table)).round(3))


@pytest.mark.mpi
@pytest.mark.three_processes
def test_dependent_and_constant_long_columns_are_attributes(shared_directory, caplog):
    assays = insert_labels(create_assays(900), unit="mg")
    path = write_csv(assays, shared_directory / "t.csv")
    expected = set(assays[["sample", "feature", "value"]].itertuples(index=False))
    assert convert_to_cells(path, shared_directory, memory=1) == expected
    assert "column view" in caplog.text and "follows from feature" in caplog.text and "is constant" in caplog.text
    assert convert_to_store(path, shared_directory, modes="sample,feature,view", value="value").shape == (900, 6, 2)
    assays.loc[len(assays) - 1, "view"] = "rna"
    path = write_csv(assays, shared_directory / "t.csv")
    assert convert_to_store(path, shared_directory, memory=1).shape == (900, 6, 2)


@pytest.mark.mpi
def test_blank_attribute_does_not_drop_row(shared_directory):
    assays = create_assays()
    assays.loc[[3, 20], "view"] = None
    expected = set(assays[["sample", "feature", "value"]].itertuples(index=False))
    assert convert_to_cells(write_csv(assays, shared_directory / "t.csv"), shared_directory) == expected


def test_crossed_labels_may_follow_value_column(shared_directory):
    table = create_sales().stack().rename_axis(["store", "month"]).rename("sales").reset_index()
    table.insert(1, "weight", RNG.random(len(table)))
    assert convert_to_store(table, shared_directory).shape == (20, 8, 2)


def test_attribute_column_is_optional_in_query():
    assays = create_assays()
    model = mpifact.sals(assays, rank=1, lambda_=0.1, iterations=2)
    expected = model.predict([("s1", "f4")])
    for query in ([("s1", "f4", "lipid")], assays.iloc[[10]], assays.iloc[[10], :2]):
        assert model.predict(query) == expected


def test_leading_attribute_does_not_shift_coupled_mode():
    assays = create_assays()[["view", "feature", "sample", "value"]]
    traits = create_people(12).round().astype(int).set_axis(pd.Index(assays["sample"].unique(), name="sample"))
    model = mpifact.sals(assays, coupled=traits, coupled_mode="sample", rank=1, lambda_=0.1, iterations=2)
    assert [len(factor) for factor in (*model.factors, *model.coupled_factors)] == [6, 12, 12, 5]


def test_numeric_header_above_timestamp_rows_is_detected(shared_directory):
    times = pd.date_range("2024-05-01", periods=30, freq="h").strftime("%Y/%m/%d %H:%M:%S")
    table = pd.DataFrame(
        RNG.integers(20, 200, (30, 4)), times.rename("datetime"), ["001001", "001002", "001003", "001007"]
    )
    path = write_csv(table, shared_directory / "t.csv")
    assert convert_to_labels(path, shared_directory) == [list(times), list(table.columns)]


def test_long_table_with_constant_last_column_is_not_read_as_matrix(shared_directory):
    path = write_file(
        shared_directory / "t.tsv",
        "3 1 2.5 1 / 3 2 4.0 1 / 4 1 1.5 1 / 4 2 3.5 1 / 5 1 5.0 1".replace(" / ", "\n").replace(" ", "\t"),
    )
    with pytest.raises(InputError, match="--modes=1,2 and --value"):
        convert_to_store(path, shared_directory)
    assert convert_to_store(path, shared_directory, modes="1,2", value=3).shape == (3, 2)


def test_all_ones_matrix_is_read_as_wide(shared_directory):
    path = write_file(shared_directory / "t.txt", " / ".join(["1 1 1 1 1"] * 6))
    assert convert_to_store(path, shared_directory, boolean=True).shape == (6, 5)


def test_query_with_unseen_ids_keeps_column_order(shared_directory):
    ratings = [(user, item, 1.0 + (user * item) % 5) for user in range(1, 41) for item in range(1, 31)]
    content = " / ".join(f"{user},{item},{rating}" for user, item, rating in ratings)
    model = mpifact.sals(write_file(shared_directory / "t.csv", content), rank=1, lambda_=1)
    cells = [(100 + item, item) for item in range(1, 31)]
    query = write_file(shared_directory / "q.csv", " / ".join(f"{user},{item}" for user, item in cells))
    np.testing.assert_array_equal(model.predict(query), model.predict(cells))


def test_integer_array_timestamps_are_binned():
    log = pd.DataFrame({"host": [1, 2, 1], "time": [1706700000, 1706790000, 1706790060]})
    model = mpifact.dbtf(log, modes="host,time:day", rank=2, effort=0)
    assert list(model.predict(np.array([[1, 1706700001], [2, 1706700001]]))) == [1, 0]


@pytest.mark.parametrize("column_names", [["year", "day", "hour", "dose"], ["user", "item", "id", "time"]])
def test_scattered_fractions_are_values_for_any_column_name(column_names, shared_directory):
    table = create_sales(40).iloc[:, :4].set_axis(column_names, axis=1)
    assert convert_to_store(write_csv(table, shared_directory / "t.csv"), shared_directory).shape == (40, 4)


def test_mostly_blank_flag_column_does_not_drop_rows(shared_directory):
    table = create_sales().rename_axis(columns="month").stack().rename("sales").reset_index()
    table["flag"] = np.resize(["p", "", "", "e", "", "", ""], len(table))
    store = convert_to_store(write_csv(table, shared_directory / "t.csv"), shared_directory, long=True)
    assert (store.shape, store.entries) == ((20, 8), 160)


def test_header_without_rows_is_rejected(shared_directory):
    with pytest.raises(mpifact.InputError):
        convert_to_store(write_file(shared_directory / "t.csv", "species,island,height,mass"), shared_directory)
