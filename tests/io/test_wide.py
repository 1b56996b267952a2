"""Detection of wide tables (matrices), and of long tables (coordinate lists) that resemble them."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
MEASUREMENTS = "a,b,c / 1.1,2.0,3.2 / 2.1,,6.1 / 2.9,6.2,9.0 / 4.2,7.9, / 5.0,10.1,15.2"
ANIMALS = "animal,hair,milk,eggs,fins / cat,1,1,0,0 / dog,1,1,0,0 / cod,0,0,1,1 / eel,0,0,1,1"
TRAITS = {
    (animal, trait)
    for animals, traits in [("cat dog", "hair milk"), ("cod eel", "eggs fins")]
    for animal in animals.split()
    for trait in traits.split()
}


@pytest.mark.parametrize("as_frame", [False, True])
def test_rows_with_missing_values_are_retained(as_frame, shared_directory):
    data = write_file(shared_directory / "t.csv", MEASUREMENTS)
    rows = list("vwxyz") if as_frame else list(range(5))
    model = mpifact.sals(pd.read_csv(data).set_axis(rows) if as_frame else data, rank=1)
    assert [list(ids) for ids in model.labels] == [rows, list("abc")]
    assert model.summary["entries"] == 13
    assert model.predict([(rows[1], "b"), (rows[3], "c")]) == pytest.approx([4.1, 12.2], abs=0.3)


@pytest.mark.parametrize("prefix", ["day ", "item_", "user"])
@pytest.mark.parametrize("count", [3, 12])
def test_numbered_columns_are_wide_for_any_prefix(prefix, count, shared_directory):
    values = np.random.default_rng(0).permutation(8 * count).reshape(8, count) * 0.37
    column_names = [f"{prefix}{index + 1}" for index in range(count)]
    frame = pd.DataFrame(values, pd.Index(list("abcdefgh"), name="site"), column_names)
    path = write_file(shared_directory / "t.csv", frame.to_csv().encode())
    assert convert_to_store(path, shared_directory).shape == (8, count)


@pytest.mark.parametrize(
    "form", ["file", "frame", "indexed", "unnamed index", "bool", "TRUE", "yes", "xlsx", "parquet", "R"]
)
def test_labelled_boolean_matrix_is_read_from_every_format(form, shared_directory, comm):
    frame = pd.read_csv(write_file(shared_directory / "t.csv", ANIMALS), index_col=0)
    comm.run_on_root(lambda: frame.to_excel(shared_directory / "t.xlsx", startrow=2, startcol=1))
    comm.run_on_root(lambda: frame.to_parquet(shared_directory / "t.parquet"))
    data = {
        "file": shared_directory / "t.csv",
        "frame": frame.reset_index(),
        "indexed": frame,
        "unnamed index": frame.rename_axis(None),
        "bool": frame.astype(bool),
        "TRUE": write_file(shared_directory / "u.csv", ANIMALS.replace("1", "TRUE").replace("0", "FALSE")),
        "yes": write_file(shared_directory / "v.csv", ANIMALS.replace("1", "yes").replace("0", "No")),
        "R": write_file(shared_directory / "r.txt", ANIMALS.removeprefix("animal,").replace(",", " ")),
    }.get(form, shared_directory / f"t.{form}")
    assert convert_to_cells(data, shared_directory, boolean=True) == TRAITS
    model = mpifact.dbtf(data, rank=2)
    assert (model.shape, model.summary["error"], model.score(data).error) == ((4, 4), 0, 0)


@pytest.mark.mpi
def test_unlabelled_matrix_marks_nan_as_unknown(shared_directory):
    matrix = write_file(shared_directory / "t.txt", "1.0 0.0 nan 1.0 0.0 / 0.0 0.0 0.0 0.0 0.0 / 1.0 1.0 0.0 0.0 0.0")
    expected = {(0, 0, 1), (0, 2, -1), (0, 3, 1), (2, 0, 1), (2, 1, 1)}
    assert convert_to_cells(matrix, shared_directory, boolean=True) == expected
    assert convert_to_labels(matrix, shared_directory, boolean=True) == [[0, 1, 2], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("store,Jan,Feb,Mar / A,1,2,3 / B,4,5,6", [["A", "B"], ["Jan", "Feb", "Mar"]]),
        ("outlet,Jan,Feb,Mar / 17,1,2,3 / 4,4,5,6", [[4, 17], ["Jan", "Feb", "Mar"]]),
        ("land,2019,2020,2021 / A,1,2,3 / B,4,5,6", [["A", "B"], [2019, 2020, 2021]]),
        (",0,1,2 / 0,1.5,2.5,3 / 1,4.5,,6", [[0, 1], [0, 1, 2]]),
        ("0,1,2 / 1.5,2.5,3 / 4.5,,6", [[0, 1], [0, 1, 2]]),
        ("id,x,y / 7,1.5,2.5 / 3,4.5,", [[3, 7], ["x", "y"]]),
        (",name,x,y / 0,A,1.5,2.5 / 1,B,4.5,", [["A", "B"], ["x", "y"]]),
        ("who,Alien,Heat,Up / ann,5,,3 / bob,,4,1 / cy,,,", [["ann", "bob", "cy"], ["Alien", "Heat", "Up"]]),
        ("1.5,2.5,3 / ,, / 4.5,,6 / ,,", [[0, 1, 2], [0, 1, 2]]),
        (
            "Sales of 2026,,, / ,,, / store,Jan,Feb,Total / A,1,2,3 / B,4,5,9 / Total,5,7,12",
            [["A", "B"], ["Jan", "Feb"]],
        ),
        ("site,year,Jan,Feb / A,2020,1,2 / A,2021,4,5", [[2020, 2021], ["Jan", "Feb"]]),
        ("site,year,Jan,Feb / A,2020,1,2 / A,2021,4,5 / B,2020,7,3", [["A", "B"], [2020, 2021], ["Jan", "Feb"]]),
        ("city,temp,rain / A,1.5,2.5 / A,2.7,3.1 / B,3.9,0.2", [[0, 1, 2], ["rain", "temp"]]),
        (
            "date,north,south / 2024-01-01,1.5,2.5 / 2024-01-02,,3.1 / 2024-01-03,1.7,3",
            [["2024-01-01", "2024-01-02", "2024-01-03"], ["north", "south"]],
        ),
    ],
)
def test_wide_form_is_detected(content, labels, shared_directory):
    assert convert_to_labels(write_file(shared_directory / "t.csv", content), shared_directory) == labels


@pytest.mark.parametrize(
    ("content", "shape"),
    [
        ("drug,dose,response / a,0.5,1.2 / a,1.5,2.1 / b,0.5,3.3 / b,1.5,4.7", (2, 2)),
        ("drug,dose,response / a,0.1,1.2 / a,0.5,2.1 / a,2.5,2.9 / b,0.1,3.3 / b,2.5,4.7", (2, 3)),
        ("0.5,0.25,1.2 / 0.5,0.75,2.1 / 1.5,0.25,3.3 / 1.5,0.75,4.7", (2, 2)),
        ("user,item,stars / 1,10,5 / 2,,4 / 3,30,1", (2, 2)),
    ],
)
def test_long_form_is_detected(content, shape, shared_directory):
    assert convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory).shape == shape


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c / 1,2,3 / 4,,6 / 7,8,9",
        "who,Alien,Heat,Up / ann,5,2,3 / bob,1,4,1",
        "user,item,price,rating / a,x,1.5,2 / a,y,2.7,3 / b,x,3.9,5",
        "0,1,1 / 1,0,1 / 1,1,0",
        "1,2,3,4,5,1,2,3,4 / 5,1,2,3,4,5,1,2,3",
        "animal,hair,eggs / cat,x, / dog,x, / cod,,x",
    ],
)
def test_ambiguous_form_raises_error(content, shared_directory):
    with pytest.raises(InputError, match=r"--wide .* --long"):
        convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory)


def test_wide_and_long_options_resolve_ambiguity(shared_directory):
    table = write_file(shared_directory / "t.csv", "a,b,c / 1,2,3 / 2,,6 / 3,6,9")
    assert convert_to_store(table, shared_directory, wide=True).shape == (3, 3)
    assert convert_to_store(table, shared_directory, long=True).shape == (2, 2)
    assert convert_to_labels(table, shared_directory, wide=True, modes="a") == [[1, 2, 3], ["b", "c"]]


def test_unique_key_column_in_long_table_raises_error(shared_directory):
    rows = [(f"s{row}", row % 7, row % 11, 3) for row in range(60)]
    table = write_file(shared_directory / "t.csv", format_table("serial,user,item,rating", rows))
    with pytest.raises(InputError, match="column serial is unique in every row"):
        convert_to_store(table, shared_directory)
    assert convert_to_store(table, shared_directory, modes="user,item").shape == (7, 11)


@pytest.mark.mpi
def test_text_column_is_one_hot_encoded(shared_directory, caplog):
    table = write_file(shared_directory / "t.csv", "animal,colour,hair / cat,black,1 / cod,grey,0 / eel,,0")
    expected = {("cat", "colour=black"), ("cat", "hair"), ("cod", "colour=grey")}
    assert {cell[:2] for cell in convert_to_cells(table, shared_directory, wide=True, boolean=True)} == expected
    assert "1 missing cell" in caplog.text
    assert mpifact.dbtf(table, wide=True).score(table).error == 0


def test_blanks_without_zeros_require_blank_is_zero(shared_directory):
    table = write_file(shared_directory / "t.csv", ANIMALS.replace("0", ""))
    with pytest.raises(InputError, match="--blank-is-zero"):
        mpifact.dbtf(table)
    assert convert_to_cells(table, shared_directory, boolean=True, blank_is_zero=True) == TRAITS


@pytest.mark.mpi
@pytest.mark.three_processes
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_unlabelled_rows_are_numbered_across_batches(name, shared_directory, comm):
    matrix = np.random.default_rng(0).random((3000, 4)).round(6)
    comm.run_on_root(lambda: np.savetxt(shared_directory / name, matrix, "%.6f", ","))
    expected = {(*cell, value) for cell, value in np.ndenumerate(matrix)}
    assert convert_to_cells(shared_directory / name, shared_directory, memory=1) == expected


@pytest.mark.mpi
@pytest.mark.parametrize(
    "data",
    [
        "tea,jam / pie /  / # none / jam,pie,tea,",
        "tea jam / pie / jam pie tea",
        [["tea", "jam"], ["pie"], {"jam", "pie", "tea"}],
    ],
)
def test_baskets_are_read_only_with_option(data, shared_directory):
    data = write_file(shared_directory / "t.txt", data) if isinstance(data, str) else data
    expected = {(0, "tea"), (0, "jam"), (1, "pie"), (2, "jam"), (2, "pie"), (2, "tea")}
    assert convert_to_cells(data, shared_directory, baskets=True) == expected
    with pytest.raises(InputError, match="baskets"):
        convert_to_store(data, shared_directory, boolean=True)


def test_ambiguous_integer_array_raises_error(shared_directory):
    rng = np.random.default_rng(0)
    entries = np.c_[rng.integers(100, size=3500), rng.integers(50, size=3500), rng.integers(1, 6, 3500)]
    for fit, data in [(mpifact.sals, entries), (mpifact.dbtf, entries[:, :2])]:
        with pytest.raises(InputError, match=r"--long .* --wide"):
            fit(data)
    assert convert_to_store(entries, shared_directory, long=True).shape == (100, 50)
    assert convert_to_store(entries, shared_directory, wide=True).shape == (3500, 3)


@pytest.mark.mpi
def test_detected_form_of_nested_sequences_is_logged(caplog, comm):
    assert mpifact.dbtf([[1, 2, 3], [4, 5, 6]], rank=1).shape == (2, 3)
    assert ("as a matrix" in caplog.text) == comm.is_root
    assert mpifact.dbtf([(1, 2, 3), (4, 5, 6)], rank=1).shape == (2, 2, 2)
    assert ("as a list of cells" in caplog.text) == comm.is_root


def format_table(header, rows):
    """Return CSV text for `write_file`, with `header` as its first line unless that is empty."""
    lines = [",".join(map(str, row)) for row in rows]
    if header:
        lines.insert(0, header)
    return " / ".join(lines)


RNG = np.random.default_rng(1)
PANEL = [(f"c{country}", year, *RNG.random(2).round(4)) for year in (2000, 2001) for country in range(2500)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_table("q1,q2,q3,q4", RNG.integers(1, 6, (300, 4))), {}),
        (
            format_table("age,height,income,steps", RNG.integers([18, 150, 0, 0], [90, 200, 10**5, 10**4], (5000, 4))),
            {},
        ),
        (format_table("", RNG.integers(256, size=(50, 5))), {}),
        ("1,2,3 / 2,4,6 / 3,6,", {}),
        ("age,height,income / 30,170,5 / -999,180,6 / 30,-999,7 / 50,170,-999", {"missing": -999}),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_ambiguous_integer_table_raises_error(content, options, shared_directory):
    with pytest.raises(InputError, match=r"--wide.* --long"):
        convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory, **options)


@pytest.mark.parametrize(
    ("content", "options", "shape"),
    [
        (format_table("country,year,gdp,pop", PANEL), {"wide": True}, (2500, 2, 2)),
        (format_table("country,wave,gdp,pop", PANEL), {}, (5000, 3)),
        (
            format_table("a,b,c,alive", np.c_[RNG.choice([0.01, 0.1, 0.3, 1, 3, 10], (80, 3)), RNG.random(80)]),
            {},
            (6, 6, 6),
        ),
        (format_table("a,b,c,d,e", RNG.choice([0, 1, 9], (200, 5))), {"missing": 9, "boolean": True}, (200, 5)),
        (
            format_table("lat,lon,day,temp", [(n % 41 / 2, n % 37 / 2, n % 30, n / 7) for n in range(500)]),
            {},
            (41, 37, 30),
        ),
        ("user,x,y,All / a,1.5,2,3.5 / b,3,4,7 / All,4.5,6,10.5", {}, (2, 2)),
        ("user,x,y / a,1.5,2 / b,3.1,4 / Total sales,4.6,6", {}, (2, 2)),
        (
            "name,tea,jam,egg / ann,x,,x / bob,,x, / cy,x,x,",
            {"wide": True, "blank_is_zero": True, "boolean": True},
            (3, 3),
        ),
        (format_table("5,6,30", [(i, j, 1.5) for i in range(5) for j in range(6)]), {}, (5, 6)),
        ("CustomerID,Description,Quantity / 1,MUG,2 / 2,PEN,3 / 1,PEN,4", {}, (2, 2)),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_inferred_shape_matches_expected(content, options, shape, shared_directory):
    assert convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory, **options).shape == shape


def test_numeric_header_is_not_read_as_data(shared_directory):
    doses = format_table("compound,0.1,1,10", [(f"c{n}", *(20 * RNG.random(3)).round(2)) for n in range(30)])
    with pytest.raises(InputError, match="--header or --no-header"):
        convert_to_store(write_file(shared_directory / "t.csv", doses), shared_directory)
    parts = [
        write_file(shared_directory / f"{year}.csv", f"store,{year},{year + 1} / A{year},1,2 / B{year},3,4")
        for year in (2020, 2022)
    ]
    with pytest.raises(InputError, match="the column 2022"):
        convert_to_store(parts, shared_directory)


def test_model_inputs_use_training_data_form(shared_directory):
    baskets = write_file(shared_directory / "t.csv", "milk,bread / eggs,jam / milk,bread")
    model = mpifact.dbtf(baskets, baskets=True, rank=1)
    assert model.score(baskets).error == 2
    assert model.score(write_file(shared_directory / "u.csv", "0,milk / 2,jam")).recall == 0.5
    model = mpifact.sals(write_file(shared_directory / "t.csv", "store,Jan,Feb,Mar / A,1,2,3 / B,2,4,6"), rank=1)
    query = write_file(shared_directory / "q.csv", "B,2,,6")
    assert model.predict(query) == pytest.approx([2, 4, 6], abs=0.01)
    query = write_file(shared_directory / "q.csv", "store,Feb / B, / A,")
    assert model.predict(query) == pytest.approx([4, 2], abs=0.01)


@pytest.mark.parametrize("row_count", [12, 300, 4000])
@pytest.mark.parametrize("header", ["lat,lon,value", "lat,lon,rating", "lat,lon,depth", ""])
def test_fractional_id_grid_is_long_or_ambiguous(header, row_count, shared_directory):
    rng = np.random.default_rng(row_count)
    latitudes = 40 + rng.integers(min(60, row_count // 3), size=row_count) / 2
    longitudes = rng.integers(min(120, row_count // 2), size=row_count) / 2
    rows = np.c_[latitudes, longitudes, rng.random(row_count)]
    path = write_file(shared_directory / "t.csv", format_table(header, rows))
    try:
        shape = convert_to_store(path, shared_directory).shape
    except InputError as error:
        assert "--long" in str(error)
        assert not header.endswith("value")
    else:
        assert shape == (len(set(latitudes)), len(set(longitudes)))


SHOPS = "shop,area,temp / a,774.5,-1.817 / b,102.5,5.346 / c,,-2.611 / d,310.25,0.5"


@pytest.mark.mpi
def test_summary_and_footnote_rows_are_excluded(shared_directory):
    expected = convert_to_cells(write_file(shared_directory / "t.csv", SHOPS), shared_directory)
    footer = "Average,395.75,0.355 / Sum,1187.25,1.418 / ,, / Source: a survey,,"
    path = write_file(shared_directory / "u.csv", f"{SHOPS} / {footer}")
    assert convert_to_cells(path, shared_directory) == expected
    assert convert_to_labels(path, shared_directory)[0] == list("abcd")
    path = write_file(shared_directory / "v.csv", f"{SHOPS} / Mean Street,20.5,1.25")
    assert "Mean Street" in convert_to_labels(path, shared_directory)[0]


@pytest.mark.parametrize("options", [{}, {"wide": True}, {"wide": True, "modes": "shop"}])
def test_percent_sign_error_names_column(options, shared_directory):
    rows = " / ".join(f"s{row},{row + 0.25},{row + 10}%,{row * 1.5}" for row in range(12))
    path = write_file(shared_directory / "t.csv", f"shop,area,margin,temp / {rows}")
    with pytest.raises(InputError, match="'10%' in column margin is not a plain number"):
        convert_to_store(path, shared_directory, **options)


def test_duplicate_row_label_causes_numbered_records(shared_directory, caplog):
    caplog.set_level("INFO")
    rows = " / ".join(f"s{row % 19},{row + 0.25},{row * 1.5 + 0.1}" for row in range(20))
    path = write_file(shared_directory / "t.csv", f"shop,area,temp / {rows}")
    assert convert_to_store(path, shared_directory).shape == (20, 2)
    assert "the labels in shop do not identify the rows" in caplog.text


def test_value_column_may_precede_id_columns(shared_directory):
    cells = {(month, city, month * 1.37 + len(city)) for month in range(1, 7) for city in ("Rome", "Turin")}
    rows = " / ".join(f"{delay},{month},{city}" for month, city, delay in cells)
    path = write_file(shared_directory / "t.csv", f"delay,month,destination / {rows}")
    assert convert_to_cells(path, shared_directory) == cells
