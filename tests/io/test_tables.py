"""Reading long tables in various dialects, and errors for invalid input."""

import gzip
import tracemalloc

import pytest

import mpifact
from mpifact import InputError
from tests.helpers import SEVEN_ENTRY_TENSOR, convert_to_store, list_entries, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
EXPECTED_ENTRIES = [("Zoë", 1, 3.5), ("ann", 2, 4.0), ("bob", 1, -2.25)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("user,item,rating / Zoë,1,3.5 / ann,2,4 / bob,1,-2.25", {}),
        ("\ufeffUSER;Item;RATING\r / Zoë;1;3,5\r / \r / ann;2;4\r / ;;\r / bob;1;-2,25\r", {}),
        ("Ratings of 2026 /  / user,item,rating / Zoë,1,3.5 / ann,2,4 / bob,1,-2.25", {}),
        ("Ratings,, / Saved on,Monday, / ,, / user,item,rating / Zoë,1,3.5 / ann,2,4 / bob,1,-2.25", {}),
        ('"user","item","rating" / "Zoë","1","3,5" / "ann","2","4" / "bob","1","-2,25"', {}),
        ("Zoë, 1, 3.5 / ann , 2, 4 / # a note, with, commas / bob,1,-2.25", {}),
        ("user,item,rating, / Zoë,1,3.5, / ann,2,4, / bob,1,-2.25,", {}),
        (",user,item,rating / 0,Zoë,1,3.5 / 1,ann,2,4 / 2,bob,1,-2.25", {}),
        ("user|item|rating|timestamp / Zoë|1|3.5|964982703 / ann|2|4|964981247 / bob|1|-2.25|964982224", {}),
        ("Zoë::1::3.5::964982703 / ann::2::4::964981247 / bob::1::-2.25::964982224", {"value": 3}),
        ('x,who,note,what / 3.5,Zoë,"a\nb",1 / 4,ann,,2 / -2.25,bob,c,1', {"modes": "WHO,4", "value": "x"}),
        ("Zoë\t1\t3.5\nann\t2\t4\nbob\t1\t-2.25".encode("utf-16"), {"encoding": "utf-16"}),
        ("Zoë,1,3.5\nann,2,4\nbob,1,-2.25".encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_dialects_and_layouts_yield_same_entries(content, options, shared_directory):
    assert (
        sorted(
            list_entries(convert_to_store(write_file(shared_directory / "t.csv", content), shared_directory, **options))
        )
        == EXPECTED_ENTRIES
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-01-31", "2024-02-01 10:00:00"),
        ("2024-01-31T23:59:00Z", "2024-02-01T00:00:00Z"),
        ("31/01/2024", "01/02/2024"),
        ("1/31/2024", "2/1/2024"),
        ("31.01.2024 23:00", "01.02.2024 01:00"),
        ("31 Jan 2024", "1 Feb 2024"),
        ("45322", "45323.5"),
        ("20240131", "20240201"),
        ("1706700000", "1706790000"),
        ("1706700000000", "1706790000000"),
    ],
)
def test_time_binning_supports_all_date_formats(first, second, shared_directory):
    log = write_file(shared_directory / "t.csv", f"host,when / a,{first} / a,{second} / b,{second} / b,")
    assert list_entries(convert_to_store(log, shared_directory, modes="host,when:month")) == [
        ("a", "2024-01"),
        ("a", "2024-02"),
        ("b", "2024-02"),
    ]
    units = {"day": "2024-01-31", "week": "2024-W05", "year": 2024, "weekday": "3-Wed"}
    for unit, label in units.items():
        assert list_entries(convert_to_store(log, shared_directory, modes=f"host,when:{unit}"))[0] == ("a", label)


@pytest.mark.mpi
def test_graph_labels_are_preserved_and_shareable(shared_directory):
    graph = write_file(shared_directory / "g.tsv", '007\tNA\t7\r / 7\tnull\t"x\r / #tag\tnan\t007\r')
    assert sorted(list_entries(convert_to_store(graph, shared_directory, boolean=True))) == [
        ("#tag", "nan", "007"),
        ("007", "NA", "7"),
        ("7", "null", '"x'),
    ]
    assert convert_to_store(graph, shared_directory, boolean=True, same_ids="1,3").shape == (4, 3, 4)


def test_no_header_assumption_is_logged_and_overridable(shared_directory, caplog):
    caplog.set_level("INFO")
    table = write_file(shared_directory / "t.csv", "who,what / ann,tea / bob,tea")
    assert (
        convert_to_store(table, shared_directory).entries,
        convert_to_store(table, shared_directory, header=True).entries,
    ) == (3, 2)
    assert "no header (assumed; see --header)" in caplog.text


@pytest.mark.mpi
@pytest.mark.parametrize("noncanonical_id", ["007", "0x7", "-0", "NA", "+7", "7.0"])
def test_noncanonical_integer_id_beyond_sample_is_preserved(noncanonical_id, shared_directory):
    store = convert_to_store(
        write_file(shared_directory / "t.csv", " / ".join(["7,1,2", "0,1,2"] * 2000 + [f"{noncanonical_id},1,2"])),
        shared_directory,
    )
    assert set(store.ids[0].to_pylist()) == {"0", "7", noncanonical_id}


@pytest.mark.mpi
def test_rows_with_missing_cells_are_skipped_and_counted(shared_directory, caplog):
    assert convert_to_store(
        write_file(shared_directory / "t.csv", "a,1,2 / b,1,NA / ,1,3 / c,2, / d,2,5"), shared_directory
    ).shape == (2, 2)
    assert "skipped 3 rows" in caplog.text


def test_large_ids_are_exact_and_use_bounded_memory(shared_directory):
    mpifact.sals(write_file(shared_directory / "warm.csv", "1,1,1 / 2,2,2"))
    tracemalloc.start()
    model = mpifact.sals(
        write_file(shared_directory / "t.csv", "7,9007199254740992,3.0 / 4000000000,9007199254740993,4.0")
    )
    assert mpifact.sals(write_file(shared_directory / "t.tns", "1 1 1 1 / 100000 100000 100000 2")).shape == (2, 2, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [list(ids) for ids in model.labels] == [[7, 4000000000], [2**53, 2**53 + 1]]
    assert peak < 60e6


@pytest.mark.mpi
@pytest.mark.slow
def test_cell_count_may_exceed_64_bits(shared_directory):
    shape = (1605, 4198, 1631, 4209, 868131)
    tensor = write_file(shared_directory / "t.tns", f"1 1 1 1 1 2 / {' '.join(map(str, shape))} 3")
    assert mpifact.dbtf(tensor, shape=shape, rank=2).summary["error"] == 0
    assert mpifact.sals(tensor, shape=shape, rank=2, iterations=2).summary["train_rmse"] < 0.01


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "content", "options", "expected_message"),
    [
        ("t.tns", f"{SEVEN_ENTRY_TENSOR} / 2 2 x 1", {}, "line 8: the id 'x'"),
        (
            "t.tns",
            f"# note /  / {SEVEN_ENTRY_TENSOR} / 2 2 3 1",
            {"shape": "2,2,2"},
            "line 10: the id 3 of mode 3 is beyond --shape",
        ),
        ("t.tns", f"{SEVEN_ENTRY_TENSOR} / 2 2 2 inf", {}, "line 8: the value inf"),
        ("t.tns", f"{SEVEN_ENTRY_TENSOR} / 2 2 2", {}, "line 8: '2 2 2' has 3 fields, but the table has 4 columns"),
        ("t.tns", f"1 1 / {SEVEN_ENTRY_TENSOR}", {}, "line 1: '1 1' has 2"),
        ("t.tns", " / ".join([SEVEN_ENTRY_TENSOR] * 9000 + ["2 2 2 x"]), {"memory": 1}, "line 63001: the value 'x'"),
        ("t.csv", b"", {}, "no entries"),
        ("t.csv", "a,b,value", {"value": "value"}, "a header and no entries"),
        ("t.csv.gz", gzip.compress(b"1,2,3.5\n" * 9000, mtime=0)[:-20], {}, "truncated"),
        ("t.txt", "sptensor / 2 / 2 2 / 3 / 1 1 1.0 / 2 2 1.0", {}, "declares 3 entries and lists 2"),
        ("t.h5", b"\x89HDF\r\n", {}, "truncated"),
        ("t.parquet", b"PAR1", {}, "not Parquet"),
        ("t.mtx", "1 2 3", {}, "not MatrixMarket"),
        ("t.csv", "Zoë,1,2".encode("cp1252"), {}, "--encoding"),
        ("t.csv", b"1,2," + b"3" * 2**21, {}, "line exceeds the limit"),
        ("t.csv", ",".join(["1"] * 40), {"long": True}, "the limit is 32"),
        ("t.csv", "1,2,3.5", {"encoding": "klingon"}, "klingon"),
        ("t.tsv", "196\t242\t3\t881250949 / 186\t302\t3\t891717742", {}, "--value"),
        ("t.tsv", "a\tb\t1,234 / c\td\t5,678", {}, "--decimal"),
        ("t.csv", "5,6,1 / 7,8,0", {"boolean": True}, "--modes=1,2,3 or --value=3"),
        ("t.csv", "a,when / x,01/02/2024", {"modes": "a,when:day"}, "--date-format"),
        ("t.csv", "a,when / x,2024-01-01 / y,soon", {"modes": "a,when:day"}, "line 3: 'soon'"),
        ("t.csv", "a,b,value / 1,2,3", {"modes": "a,c"}, "the columns are a, b, value"),
    ],
    ids=lambda parameter: str(parameter)[:20] if isinstance(parameter, str) else "",
)
def test_invalid_input_reports_cause_and_writes_no_files(
    name, content, options, expected_message, shared_directory, comm
):
    with pytest.raises(InputError) as error_info:
        mpifact.convert(write_file(shared_directory / name, content), shared_directory / "out.h5", **options)
    assert name in str(error_info.value) or "encoding" in options
    assert expected_message in str(error_info.value)
    assert comm.run_on_root(lambda: [path.name for path in shared_directory.iterdir()]) == [name]


@pytest.mark.mpi
def test_memory_error_reports_required_process_count(shared_directory, monkeypatch):
    store = mpifact.generate("values", shared_directory / "t.h5", density=0.5)
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "194")
    with pytest.raises(InputError, match=r"it needs \d+ processes"):
        mpifact.sals(store.path)


def test_short_row_below_title_raises_input_error(shared_directory):
    path = write_file(shared_directory / "t.csv", "item,x,y / a,1 / b,1,2,3 / c,4,5,6 / d,7,8,9 / e,1,5,9")
    with pytest.raises(InputError):
        convert_to_store(path, shared_directory)
