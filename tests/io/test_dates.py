"""The sort order of date ids, and time binning."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mpifact
from mpifact import InputError
from mpifact.io.chronology import merge_ids
from mpifact.io.parsing import dates, time_bins
from mpifact.io.parsing.time_binning import TimeBinner
from mpifact.storage import arrow, ids
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
WEEKS = ["1/1/2024", "1/8/2024", "2/5/2024", "2/12/2024", "3/4/2024"]


def write_times(directory, times):
    return write_file(directory / "t.csv", " / ".join(["when,site", *(f"{time},a" for time in times)]))


@pytest.mark.parametrize(
    ("lines", "mode"),
    [
        (["when,site,value", *(f"{week},a,1.5" for week in WEEKS[::-1])], 0),
        (["when,a,b", *(f"{week},1.5,2.5" for week in WEEKS[::-1])], 0),
        ([",".join(["site", *WEEKS[::-1]]), "a,1.5,2.5,3.5,4.5,5.5", "b,1.25,2.5,3.5,4.5,5.5"], 1),
    ],
    ids=["long", "row labels", "header"],
)
def test_ambiguous_date_ids_require_date_format(lines, mode, tmp_path):
    path = write_file(tmp_path / "t.csv", " / ".join(lines))
    with pytest.raises(InputError, match="--date-format=%d/%m/%Y or --date-format=%m/%d/%Y"):
        convert_to_store(path, tmp_path)
    assert convert_to_labels(path, tmp_path, date_format="%m/%d/%Y")[mode] == WEEKS
    assert convert_to_labels(path, tmp_path, date_format="%d/%m/%Y")[mode] == [
        WEEKS[index] for index in (0, 4, 2, 1, 3)
    ]


@pytest.mark.parametrize(
    ("expected", "date_format"),
    [
        (["12/31/99", "1/1/00"], None),
        (["31.12.23", "01.01.24", "15.01.24"], None),
        (["12/1/2023", "1/1/2024", "2/1/2024"], None),
        (["1/13/2024 12:05 AM", "1/13/2024 9:00 AM", "1/13/2024 1:00 PM"], None),
        (["2024-10-27T02:30+02:00", "2024-10-27T02:10+01:00"], None),
        (["Dec-99", "Jan-00", "Feb-00"], None),
        (["30Dec2023", "02Jan2024"], None),
        (["Sun, 31 Dec 2023", "Mon, 1 Jan 2024"], None),
        (["12/31/2023", "1/13/2024", "1/14/2024", "unknown"], None),
        (["1/8/2024", "2/5/2024", "3/4/2024", "13/1/2024"], "%m/%d/%Y"),
        (["Jan-30", "Jan-31", "Feb-01"], "%b-%d"),
        (["02/01/2024 10h", "01/02/2024 09h"], "%d/%m/%Y %Hh"),
        (["1.2.30", "1.10.12", "2.1.11"], None),
        (["d9", "d10"], "%d %b"),
    ],
)
def test_merge_ids_orders_by_parsed_time(expected, date_format):
    assert merge_ids([arrow.from_strings(expected[::-1])], date_format).to_pylist() == expected


def test_month_with_day_or_year_is_ambiguous():
    with pytest.raises(InputError, match="--date-format=%b-%y or --date-format=%b-%d"):
        merge_ids([arrow.from_strings(["Jan-30", "Jan-31", "Feb-01"])], None)


@given(
    st.datetimes(pd.Timestamp("1969-01-02").to_pydatetime(), pd.Timestamp("2068-12-30").to_pydatetime()),
    st.sampled_from(["%m/%d/%y", "%m-%d-%Y", "%Y/%m/%d", "%Y-%m-%d", "%d %B %Y", "%a, %b %d, %y", "%d/%b/%Y"]),
    st.sampled_from([" %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%SZ", " %H:%M:%S +0000"]),
)
def test_parse_dates_inverts_strftime(time, date_layout, time_layout):
    cells = arrow.from_strings([time.strftime(date_layout + time_layout)])
    assert dates.parse_dates(cells, "%m/%d/%Y")[0] == np.datetime64(time, "s")


def test_ordering_dates_does_not_import_pandas(tmp_path):
    path = write_file(
        tmp_path / "t.csv", "a,b,c,value / 12/31/99,2024-03-01,Jan 2024,1.5 / 1/1/00,2024-03-02,Feb 2024,2.5"
    )
    code = "import sys, mpifact; mpifact.convert(*sys.argv[1:]); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path, tmp_path / "t.h5"], check=True)


@pytest.mark.parametrize(
    ("unit", "first_label", "bin_count"),
    [
        ("minute", "2024-03-01T07:40", 41),
        ("15min", "2024-03-01T07:30", 4),
        ("30s", "2024-03-01T07:40:30", 80),
        ("6h", "2024-03-01T06", 1),
        ("2d", "2024-02-29", 1),
        ("2w", "2024-W09", 1),
        ("3mo", "2024-01", 1),
    ],
)
def test_bins_support_multiples_of_units(unit, first_label, bin_count, tmp_path):
    path = write_times(tmp_path, ["2024-03-01 07:40:45", "2024-03-01 08:20:10"])
    labels = convert_to_labels(path, tmp_path, modes=f"when:{unit},site")[0]
    assert (labels[0], len(labels)) == (first_label, bin_count)
    query = arrow.from_strings(["2024-03-01T07:40:45", *labels])
    assert TimeBinner(unit, query.to_pylist(), None, None, list).compute_labels(query).to_pylist() == [
        first_label,
        *labels,
    ]


def test_zero_width_and_ambiguous_suffix_are_not_units():
    assert not any(map(time_bins.is_unit, ["0h", "5m", "1.5h", "2weekday", "h"]))


def test_relative_seconds_require_date_format(tmp_path):
    path = write_times(tmp_path, range(31220, 61201, 600))
    with pytest.raises(InputError, match="--date-format=seconds or --date-format=spreadsheet"):
        convert_to_store(path, tmp_path, modes="when:hourofday,site")
    assert convert_to_store(path, tmp_path, modes="when:hourofday,site", date_format="seconds").shape == (9, 1)
    path = write_times(tmp_path, [45352.25, 45353.5])
    assert convert_to_cells(path, tmp_path, modes="when:hourofday,site") == {("06", "a"), ("12", "a")}


def test_query_inherits_number_format():
    training = TimeBinner("hourofday", ["20", "900", "80000"], None, None, list)
    query = TimeBinner("hourofday", ["36000"], None, training.date_format, list)
    assert query.compute_labels(arrow.from_strings(["36000"])).to_pylist() == ["10"]


def test_periodic_gaps_are_not_outliers(tmp_path):
    times = [f"{day:%Y-%m-%d} {hour}:30" for day in pd.date_range("2024-01-01", periods=90) for hour in (10, 11)]
    path = write_times(tmp_path, times)
    assert convert_to_store(path, tmp_path, modes="when:hour,site").shape == (89 * 24 + 2, 1)
    with pytest.raises(InputError, match=r"t.csv: with when binned by minute.*--empty-bins=keep"):
        convert_to_store(path, tmp_path, modes="when:minute,site")


def test_empty_bin_limit_is_enforced(tmp_path):
    path = write_times(tmp_path, ["1990-01-01", "2024-01-01"])
    with pytest.raises(InputError, match=r"the limit is [\d,]+ empty bins.*--empty-bins=drop"):
        convert_to_store(path, tmp_path, modes="when:second,site", empty_bins="keep")


def test_float32_labels_match_between_xarray_and_pandas(tmp_path):
    coordinates = {"lat": np.float32([0.1, 0.7]), "lon": np.float32([10.1, 20.3])}
    array = xr.DataArray([[1.5, 2.5], [3.5, 4.5]], coordinates, name="value")
    for data in (array, array.to_dataframe(), array.to_pandas()):
        assert convert_to_labels(data, tmp_path) == [["0.1", "0.7"], ["10.1", "20.3"]]
    widened = arrow.from_strings(map(str, coordinates["lat"].tolist()))
    assert ids.find_rows(arrow.from_strings(["0.1", "0.7"]), widened).tolist() == [0, 1]


def test_query_uses_training_bins_and_date_format():
    rows = [("2024-03-01 07:40", "1/13/2024", 1.5), ("2024-03-01 07:50", "1/8/2024", 2.5)]
    rows.append(("2024-03-01 08:05", "2/5/2024", 3.5))
    frame = pd.DataFrame(rows, columns=["when", "day", "value"])
    model = mpifact.sals(frame, modes="when:15min,day", rank=1, lambda_=0.1, iterations=2)
    query = frame[1:].assign(when=["2024-03-01T07:45", "2024-03-01 08:14:59"])
    assert model.predict(query).tolist() == model.predict(frame[1:]).tolist()
    assert model.score(query).rmse == model.score(frame[1:]).rmse
