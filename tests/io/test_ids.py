"""The ids of a mode: declared shapes, aliases, sort order and time bins."""

import datetime
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpifact
from mpifact import InputError
from mpifact.storage import arrow
from mpifact.storage.ordering import sort_naturally
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file

MATRIX_MARKET = "%%MatrixMarket matrix coordinate real general / % a note / 5 6 2"
pytestmark = pytest.mark.usefixtures("cli_messages")


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "preamble"),
    [("t.txt", "sptensor / 2 / 5 6 / 2"), ("t.tns", "2 / 5 6"), ("t.tns", "2 2 / 5 6"), ("t.mtx", MATRIX_MARKET)],
)
def test_declared_shape_defines_ids_and_bounds(name, preamble, shared_directory):
    def read_labels(entries, **options):
        return convert_to_labels(
            write_file(shared_directory / name, f"{preamble} / {entries}"), shared_directory, **options
        )

    one_based_labels = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]]
    assert read_labels("1 1 1.5 / 5 3 2.5") == one_based_labels
    assert read_labels("1 1 1.5 / 5 3 2.5", shape="5,6") == one_based_labels
    assert read_labels("1 0 1.5 / 4 3 2.5") == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5]]
    for entries in ("1 1 1.5 / 6 3 2.5", "1 0 1.5 / 5 3 2.5"):
        with pytest.raises(InputError, match=f"line {preamble.count('/') + 3}: the id . of mode 1 is beyond"):
            read_labels(entries)


@pytest.mark.mpi
def test_shape_exceeding_memory_is_rejected(shared_directory, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "4000")
    with pytest.raises(InputError, match="exceed the memory"):
        convert_to_store(write_file(shared_directory / "t.tns", "2 / 2000000000 5 / 1 1 1.5"), shared_directory)


FRAME = pd.DataFrame({"shop": list("aabb"), "month": [1, 2, 1, 2], "sales": [5, 6, 7, 8]})
GROUPED = FRAME.groupby(["shop", "month"]).mean()


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    "data",
    [GROUPED, GROUPED["sales"], FRAME.set_index("shop"), GROUPED["sales"].unstack(), FRAME.set_axis([7, 3, 3, 1])],
)
def test_named_index_levels_are_modes(data, as_parquet, shared_directory):
    if as_parquet:
        data = write_file(shared_directory / "t.parquet", pd.DataFrame(data).to_parquet())
    assert convert_to_cells(data, shared_directory) == set(FRAME.itertuples(index=False))
    assert convert_to_store(data, shared_directory).names == ("shop", "month")


@pytest.mark.mpi
def test_parquet_partition_key_is_mode(shared_directory, comm):
    comm.run_on_root(lambda: FRAME.to_parquet(shared_directory / "run=1", partition_cols=["month"], index=False))
    for data in (shared_directory / "run=1", sorted(shared_directory.glob("*/month=*/*"))):
        assert convert_to_cells(data, shared_directory) == set(FRAME.itertuples(index=False))


COLUMNS = {
    "dates": pd.to_datetime(["2024-03-01", "2024-03-02"]),
    "times": pd.to_datetime(["2024-03-01 00:00", "2024-03-01 07:30"]),
    "instants": pd.to_datetime(["2024-03-01 00:00:00.000", "2024-03-01 07:30:00.250"]),
    "zoned": pd.to_datetime(["2024-03-01", "2024-07-01"]).tz_localize("Europe/Oslo"),
    "date objects": [datetime.date(2024, 3, 1), datetime.date(2024, 3, 2)],
    "periods": pd.period_range("2024-03", periods=2, freq="M"),
    "durations": pd.to_timedelta(["1 day", "2 days"]),
    "intervals": pd.interval_range(0, 10, 2),
    "large floats": [1e10, 1e22],
    "fractions": [0.1, 7.0],
    "single": np.array([0.1, 0.25], np.float32),
    "decimals": [Decimal("1.50"), Decimal("2.25")],
    "bool": [True, False],
    "unsigned": np.array([1, 2**63 + 1], np.uint64),
    "mixed": [7, "seven"],
    "mixed floats": [7.0, "seven"],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", COLUMNS)
def test_ids_match_across_dataframe_csv_and_parquet(kind, shared_directory, caplog):
    frame = pd.DataFrame({"key": COLUMNS[kind], "item": ["x", "x"], "value": [2.0, 4.0]})
    inputs = [frame, write_file(shared_directory / "t.csv", frame.to_csv(index=False).encode())]
    if "mixed" not in kind:
        inputs.append(write_file(shared_directory / "t.parquet", frame.to_parquet()))
        assert convert_to_labels(inputs[-1], shared_directory) == convert_to_labels(frame, shared_directory)
    for training_data in inputs:
        model = mpifact.sals(training_data, rank=1)
        for query in [*inputs, list(zip(frame["key"].array, frame["item"], strict=True))]:
            assert model.predict(query) == pytest.approx([2, 4], abs=0.01)
        assert model.top("item", context=[frame["key"].array[1]], seen=True)["score"][0] == pytest.approx(4, abs=0.01)
    assert "unseen" not in caplog.text


def test_exact_id_match_takes_precedence_over_alias(shared_directory):
    model = mpifact.sals(
        write_file(shared_directory / "t.csv", "u,i,value / 7,x,1 / 8,x,2 / 8.0,x,3 / 009,x,10"), rank=1
    )
    query = write_file(shared_directory / "q.csv", "7.0,x / 8.0,x / 8,x / 9,x")
    assert model.predict(query) == pytest.approx([1, 3, 2, 4], abs=0.01)


@pytest.mark.mpi
def test_composed_and_decomposed_unicode_ids_are_merged(shared_directory):
    assert convert_to_labels([("Zoe\u0308", "x"), ("Zoë", "y")], shared_directory) == [["Zoë"], ["x", "y"]]


@pytest.mark.mpi
@pytest.mark.parametrize("unit", ["month", "day"])
def test_date_field_order_is_inferred_from_entire_column(unit, shared_directory):
    rows = ["host,when", *(f"a,01/{month:02}/2024" for month in range(1, 13) for _ in range(2000))]
    log = write_file(shared_directory / "t.csv", " / ".join(rows))
    with pytest.raises(InputError, match="--date-format=%d/%m/%Y or --date-format=%m/%d/%Y"):
        convert_to_store(log, shared_directory, modes=f"host,when:{unit}")
    assert convert_to_store(log, shared_directory, modes="host,when:month", date_format="%d/%m/%Y").shape == (1, 12)
    parts = [log, write_file(shared_directory / "u.csv", "a,13/12/2024 10:30")]
    store = convert_to_store(parts, shared_directory, modes=f"host,when:{unit}", memory=1)
    assert store.entries == (13 if unit == "day" else 12)
    with pytest.raises(InputError, match="line 3: '02/13/2024'"):
        convert_to_store(
            write_file(shared_directory / "t.csv", "host,when / a,13/02/2024 / a,02/13/2024"),
            shared_directory,
            modes="host,when:day",
        )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("13/02/24", "03/02/24"),
        ("2/13/24 1:05 PM", "2/3/24"),
        ("13-Feb-24", "03-Feb-24"),
        ('"Feb 13, 2024"', "3 February 2024"),
        ("2024021310", "2024020300"),
        ("240213", "240203"),
        ("13/Feb/2024:10:00:00 +0000", "03/Feb/2024:10:00:00 +0000"),
    ],
)
def test_one_date_field_order_applies_to_all_rows(first, second, shared_directory):
    log = write_file(shared_directory / "t.csv", f"host,when / a,{first} / b,{second}")
    assert convert_to_cells(log, shared_directory, modes="host,when:day") == {("a", "2024-02-13"), ("b", "2024-02-03")}


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("unit", "bins"),
    [
        ("day", ["2024-03-01", "2024-03-02", "2024-03-03", "2024-03-04"]),
        ("hourofday", [10, 11, 12]),
        ("weekday", ["1-Mon", "2-Tue", "3-Wed", "4-Thu", "5-Fri", "6-Sat"]),
    ],
)
def test_time_mode_has_rows_for_empty_bins(unit, bins, shared_directory):
    log = write_file(
        shared_directory / "t.csv",
        "site,when,level / a,2024-03-01 10:00,1 / a,2024-03-02 10:00,2 / a,2024-03-04 12:00,4",
    )
    assert convert_to_labels(log, shared_directory, modes=f"site,when:{unit}")[1] == bins


@pytest.mark.mpi
@pytest.mark.parametrize("outlier", ["9999-12-31", "1970-01-01"])
def test_outlier_timestamp_requires_empty_bins_option(outlier, shared_directory):
    log = write_file(shared_directory / "t.csv", f"site,when / a,2024-03-01 / a,{outlier} / a,2024-03-04")
    with pytest.raises(InputError, match=f"line 3: .*{outlier}"):
        convert_to_store(log, shared_directory, modes="site,when:day")
    assert convert_to_store(log, shared_directory, modes="site,when:day", empty_bins="drop").shape == (1, 3)


def test_exported_array_and_labels_are_in_natural_order(tmp_path):
    days = [f"d{day}" for day in range(7, 13)]
    model = mpifact.sals(([("a", day) for day in days], np.arange(7.0, 13)), rank=1)
    array_path, labels_path = mpifact.export(model, tmp_path / "filled.npy")
    assert np.load(array_path).tolist() == [[7, 8, 9, 10, 11, 12]]
    assert pd.read_csv(labels_path).query("mode == 'mode 2'")[["id", "index"]].to_numpy().tolist() == [
        [day, index] for index, day in enumerate(days)
    ]


@given(st.lists(st.text("ab 019é", min_size=1, max_size=7), unique=True, min_size=1, max_size=30))
def test_natural_order_compares_runs_of_digits_as_numbers(labels):
    labels = [*labels, "z"]
    padded = {label: re.sub(r"\d+", lambda digits: digits[0].zfill(9), label) for label in labels}
    expected = sorted(labels, key=lambda label: (padded[label], label))
    assert sort_naturally(arrow.from_strings(labels)).to_pylist() == expected


def test_table_containers_yield_same_cells(tmp_path):
    GROUPED.to_excel(tmp_path / "merged.xlsx")
    string_view_table = pa.table(FRAME).set_column(
        0, "shop", pa.DictionaryArray.from_arrays([0, 0, 1, 1], pa.array(["a", "b"], pa.string_view()))
    )
    containers = (
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
        FRAME.to_records(index=False),
        list(FRAME.itertuples(index=False)),
    )
    for data in (tmp_path / "merged.xlsx", string_view_table.replace_schema_metadata(), *containers):
        assert convert_to_cells(data, tmp_path) == set(FRAME.itertuples(index=False))


@pytest.mark.mpi
def test_float_formatted_integer_ids_are_merged_across_files(shared_directory):
    parts = [
        write_file(shared_directory / "a.csv", "shop,item,value / 7,x,1 / 8,x,2"),
        write_file(shared_directory / "b.csv", "7.0,y,3 / 8.0,y,4"),
    ]
    assert convert_to_cells(parts, shared_directory) == {(7, "x", 1), (8, "x", 2), (7, "y", 3), (8, "y", 4)}
    versions = write_file(shared_directory / "v.csv", "version,item,value / 1,x,1 / 1.0,x,2 / 1.1,x,3")
    assert convert_to_labels(versions, shared_directory, long=True)[0] == ["1", "1.0", "1.1"]


def write_click_log(shared_directory, columns):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.sort(rng.integers(10**4, size=300)), "s")
    users = rng.integers(20, size=300)
    items = 1000 + rng.integers(15, size=300)
    log = pd.DataFrame({"when": times, "user": users, "item": items, "price": items / 8})[list(columns)]
    return write_file(shared_directory / "t.csv", log.rename(columns=columns).to_csv(index=False).encode())


@pytest.mark.mpi
@pytest.mark.parametrize("fit", [mpifact.sals, mpifact.dbtf])
def test_high_cardinality_timestamps_are_rejected_as_mode(fit, shared_directory):
    log = write_click_log(shared_directory, {"when": "at", "user": "user", "item": "thing"})
    with pytest.raises(InputError, match="too many for a mode; bin it as in --modes=at:day,user"):
        fit(log)
    assert convert_to_store(log, shared_directory, modes="at:hour,user,thing", boolean=True).shape == (3, 20, 15)


def test_price_column_weights_events_only_with_value_option(shared_directory):
    log = write_click_log(shared_directory, {"user": "user", "item": "item", "price": "price"})
    with pytest.raises(InputError, match="neither ids nor counts"):
        convert_to_store(log, shared_directory, implicit=True)
    assert sum(count for *_, count in convert_to_cells(log, shared_directory, implicit=True, modes="user,item")) == 300
    assert sum(count for *_, count in convert_to_cells(log, shared_directory, implicit=True, value="price")) > 300 * 125


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%m/%d/%y", "%b %Y", "%b-%y", "%B %d, %Y", "%d %b %Y", "%m/%Y"],
)
def test_date_ids_sort_chronologically_in_any_format(date_format, shared_directory):
    labels = list(pd.date_range("2023-08-02", periods=14, freq="37D").strftime(date_format))
    table = pd.DataFrame({"when": labels[::-1], "site": "a", "value": 1.5})
    assert convert_to_labels(table, shared_directory)[0] == labels


def test_version_numbers_are_not_parsed_as_dates(shared_directory):
    labels = ["1.2.30", "1.10.12", "2.1.11"]
    table = pd.DataFrame({"version": labels, "site": "a", "value": 1.5})
    assert convert_to_labels(table, shared_directory, long=True)[0] == labels


@pytest.mark.mpi
def test_order_id_column_is_rejected_as_mode(shared_directory):
    orders = np.arange(300) // 3
    log = pd.DataFrame({"order_id": orders, "customer": orders % 17, "product": np.arange(300) * 7 % 23})
    with pytest.raises(InputError, match="each order_id has just one customer"):
        mpifact.sals(log)
    assert convert_to_store(log, shared_directory, implicit=True, modes="customer,product").shape == (17, 23)


def test_query_value_column_does_not_replace_missing_mode():
    sales = pd.DataFrame({"date": list("aabb"), "shop": list("xyxy"), "item": "tea", "units": [1.5, 2, 3, 4]})
    with pytest.raises(InputError, match="no column matches mode date"):
        mpifact.sals(sales, rank=1).predict(sales.drop(columns="date"))
