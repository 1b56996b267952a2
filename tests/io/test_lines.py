"""Each line of a text table becomes an entry, is counted as skipped, or raises an error."""

import gzip

import pytest

from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_store, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
ROWS = ["ann,tea,3.5", "ann,jam,4", "bob,tea,1"]
EXPECTED_CELLS = {("ann", "tea", 3.5), ("ann", "jam", 4), ("bob", "tea", 1)}


@pytest.mark.parametrize("header", [[], ["user,item,rating"], ["taster,food,liking"]])
@pytest.mark.parametrize(
    "preamble",
    [
        "3",
        "3,,",
        "Tasting notes",
        "Tasting notes,, / ,,",
        "Saved by,me",
        "sep=, / ",
        "# a, b, c",
        "Notes on tea, jam, pie, and more / 3 rows",
    ],
)
def test_preamble_lines_are_skipped(preamble, header, shared_directory):
    assert (
        convert_to_cells(
            write_file(shared_directory / "t.csv", " / ".join([preamble, *header, *ROWS])), shared_directory
        )
        == EXPECTED_CELLS
    )


@pytest.mark.parametrize("preamble", ["3", "My small graph / ", "4 2 3", "% a b c", "A graph of 2026"])
def test_preamble_lines_are_skipped_before_triples(preamble, shared_directory):
    graph = write_file(shared_directory / "t.txt", f"{preamble.replace(' 2 ', ' ')} / 1 2 3 / 4 2 5 / 4 6 3")
    assert convert_to_cells(graph, shared_directory, boolean=True) == {(1, 2, 3), (4, 2, 5), (4, 6, 3)}


@pytest.mark.parametrize("header", [[], ["user,item,rating"], ["user,item,rating,"], ["# user,item,rating"]])
@pytest.mark.parametrize("trailing_counts", [(1, 0, 0), (0, 0, 1), (1, 1, 0), (1, 1, 1), (0, 2, 1)])
def test_trailing_separators_are_ignored(header, trailing_counts, shared_directory):
    rows = [row + "," * count for row, count in zip(ROWS, trailing_counts, strict=True)]
    assert (
        convert_to_cells(write_file(shared_directory / "t.csv", " / ".join(header + rows)), shared_directory)
        == EXPECTED_CELLS
    )


@pytest.mark.mpi
def test_nonempty_trailing_field_after_sample_is_rejected(shared_directory):
    with pytest.raises(InputError, match="line 3001"):
        convert_to_store(
            write_file(shared_directory / "t.csv", " / ".join(["a,x,1.5,"] * 3000 + ["a,x,1,5"])), shared_directory
        )


@pytest.mark.parametrize("first_row", ["ann,tea", "ann,tea,3,4", "zoe,pie,3,4"])
def test_malformed_first_row_is_not_skipped_as_title(first_row, shared_directory):
    with pytest.raises(InputError, match="line 1"):
        convert_to_store(write_file(shared_directory / "t.csv", " / ".join([first_row, *ROWS])), shared_directory)


@pytest.mark.parametrize(
    "rows", [["revenue,N,9", "% margin,N,12", "# of orders,N,3"], ["# of orders,N,3", "% margin,N,12", "revenue,N,9"]]
)
@pytest.mark.parametrize("header", [[], ["metric,region,value"]])
def test_label_with_comment_prefix_is_read(header, rows, shared_directory):
    cells = convert_to_cells(write_file(shared_directory / "t.csv", " / ".join(header + rows)), shared_directory)
    assert cells == {("revenue", "N", 9), ("% margin", "N", 12), ("# of orders", "N", 3)}


@pytest.mark.mpi
def test_skipped_lines_are_counted_by_reason(shared_directory, caplog):
    caplog.set_level("INFO")
    header = "user,item,rating"
    lines = [
        header,
        ROWS[0],
        "# a note",
        "",
        header,
        ROWS[1],
        "# ann,pie,2",
        ",tea,2",
        "cy,tea,NA",
        ",,",
        ROWS[2],
        "#x",
    ]
    assert (
        convert_to_cells(write_file(shared_directory / "t.csv", " / ".join(lines)), shared_directory) == EXPECTED_CELLS
    )
    for expected_message in (
        "2 comments",
        "2 empty lines",
        "1 repeated header",
        "1 line that could be a row",
        "1 row with a missing id",
        "1 row with a missing value",
    ):
        assert expected_message in caplog.text


def test_first_row_with_missing_id_is_not_matrix_header(shared_directory):
    table = write_file(shared_directory / "t.csv", ",32,36,8,5.25 / 86,43,40,1,5.5 / 18,9,54,61,-6.5 / 17,48,82,95,4.5")
    with pytest.raises(InputError, match="--header or --no-header"):
        convert_to_store(table, shared_directory)
    assert convert_to_store(table, shared_directory, header=False, long=True).entries == 3


def test_ambiguous_first_row_requires_header_option(shared_directory):
    body = [f"{user},{item}" for user in ("ann", "bob", "cy") for item in ("tea", "jam")]
    table = write_file(shared_directory / "t.csv", " / ".join(["taster,food", *body]))
    with pytest.raises(InputError, match="--header or --no-header"):
        convert_to_store(table, shared_directory)
    assert convert_to_store(table, shared_directory, header=True).entries == 6
    assert convert_to_store(table, shared_directory, header=False).entries == 7


@pytest.mark.mpi
@pytest.mark.openmpi
@pytest.mark.three_processes
@pytest.mark.parametrize("options", [{}, {"header": True}, {"modes": "user,item,year", "value": "rating"}])
def test_multipart_table_aligns_columns(options, shared_directory, comm):
    comm.run_on_root((shared_directory / "parts").mkdir)
    parts = [
        "user,item,rating,year / a,x,1.5,2020",
        "b,y,2,2021",
        "",
        "Year,Rating,ITEM,user / 2022,3,z,c",
        "user,item,rating,year",
    ]
    for index, part in enumerate(parts):
        write_file(shared_directory / f"parts/x{index}", part)
    assert convert_to_cells(shared_directory / "parts", shared_directory, **options) == {
        ("a", "x", 2020, 1.5),
        ("b", "y", 2021, 2),
        ("c", "z", 2022, 3),
    }


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("second_part", "expected_message"), [("b,y,z,2", "4 columns"), ("user,item,stars / b,y,2", "the column stars")]
)
def test_part_with_mismatched_columns_is_rejected(second_part, expected_message, shared_directory):
    with pytest.raises(InputError, match=f"b.csv: .*{expected_message}"):
        convert_to_store(
            [
                write_file(shared_directory / "a.csv", "user,item,rating / a,x,1"),
                write_file(shared_directory / "b.csv", second_part),
            ],
            shared_directory,
        )


@pytest.mark.mpi
@pytest.mark.three_processes
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_quoted_line_breaks_cross_block_boundaries(compress, shared_directory):
    notes = ['5" disk', '"a,"', '"one\n# two, ""2"",\n3,4,5,6\n"']
    rows = [f"{index},{index % 7},{notes[index % 3] if index > 2500 else ''},{index}.5" for index in range(9000)]
    table = write_file(shared_directory / "t.csv", compress("\n".join(["u,i,text,v", *rows]).encode()))
    assert convert_to_cells(table, shared_directory, modes="u,i", value="v", memory=1) == {
        (index, index % 7, index + 0.5) for index in range(9000)
    }


@pytest.mark.mpi
def test_unclosed_quote_is_reported_with_line_number(shared_directory):
    with pytest.raises(InputError, match="line 3: a quoted cell has no closing quote"):
        convert_to_store(
            write_file(shared_directory / "t.csv", 'u,i,v,text / a,x,1,ok / a,y,2,"oh / b,x,3,ok'),
            shared_directory,
            modes="u,i",
            value="v",
        )
