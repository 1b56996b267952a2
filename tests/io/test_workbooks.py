"""Sheet selection, error cells, merged cells and oversized sheets."""

import logging

import openpyxl
import pytest

from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_store, list_entries, write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
HEADER = ["shop", "item", "value"]


def create_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


def save_workbook(workbook, directory):
    workbook.save(directory / "t.xlsx")
    return directory / "t.xlsx"


def test_sheet_defaults_to_first_visible_nonempty_sheet(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mpifact")
    workbook = create_workbook(Old=[HEADER, ["a", "x", 1.5]], Empty=[], Sales=[HEADER, ["b", "y", 2.5]])
    workbook["Old"].sheet_state = "hidden"
    path = save_workbook(workbook, tmp_path)
    assert convert_to_cells(path, tmp_path) == {("b", "y", 2.5)}
    assert "the sheet 'Sales'" in caplog.text
    assert convert_to_cells(path, tmp_path, sheet="old") == {("a", "x", 1.5)}
    with pytest.raises(InputError, match="--sheet names 'New', but the sheets are 'Old', 'Empty', 'Sales'"):
        convert_to_store(path, tmp_path, sheet="New")
    with pytest.raises(InputError, match="'Empty' has no cells"):
        convert_to_store(path, tmp_path, sheet="Empty")


def test_sheet_option_requires_workbook(tmp_path):
    path = write_file(tmp_path / "t.csv", "a,x,1.5")
    for data in (path, [("a", "x")], convert_to_store(path, tmp_path, "input.h5").path):
        with pytest.raises(InputError, match="--sheet applies only to an Excel workbook"):
            convert_to_store(data, tmp_path, sheet="Sales")


@pytest.mark.parametrize("blank_is_zero", [False, True])
def test_error_cells_are_missing_and_counted(blank_is_zero, tmp_path, caplog):
    rows = [["shop", "Jan", "Feb"], ["a", 1.5, "#REF!"], ["b", "#DIV/0!", 2.5], ["#REF!", 3.5, 4.5]]
    path = save_workbook(create_workbook(Sales=rows), tmp_path)
    expected = {(0, "Jan", 1.5), (1, "Feb", 2.5), (2, "Jan", 3.5), (2, "Feb", 4.5)}  # A row label is #REF!.
    assert convert_to_cells(path, tmp_path, wide=True, blank_is_zero=blank_is_zero) == expected
    assert "has 3 error cells (#DIV/0!, #REF!), read as missing" in caplog.text


def test_formulas_without_result_are_counted(tmp_path, caplog):
    path = save_workbook(create_workbook(Sales=[HEADER, ["a", "x", 1.5], ["b", "y", "=C2*2"]]), tmp_path)
    assert convert_to_cells(path, tmp_path) == {("a", "x", 1.5)}
    assert "1 formula with no saved result" in caplog.text


def test_merged_cell_repeats_as_id_but_not_as_value(tmp_path):
    rows = [["year", "item", "value"], [2023, "x", 1.5], [None, "y", 2.5], [2024, "x", 3.5], [None, "y", None]]
    workbook = create_workbook(Sales=rows)
    for cell_range in ("A2:A3", "A4:A5", "C4:C5"):
        workbook["Sales"].merge_cells(cell_range)
    store = convert_to_store(save_workbook(workbook, tmp_path), tmp_path)
    assert sorted(list_entries(store)) == [(2023, "x", 1.5), (2023, "y", 2.5), (2024, "x", 3.5)]


@pytest.mark.parametrize("address", ["A1000000", "XFD1048576"])
def test_distant_cell_is_rejected_unless_empty(address, tmp_path):
    workbook = create_workbook(Sales=[HEADER, ["a", "x", 1.5]])
    workbook["Sales"][address].number_format = "0.00"
    assert convert_to_cells(save_workbook(workbook, tmp_path), tmp_path) == {("a", "x", 1.5)}
    workbook["Sales"][address] = 1
    with pytest.raises(InputError, match=r"reaches row 1,0.*delete the cells outside the table's range"):
        convert_to_store(save_workbook(workbook, tmp_path), tmp_path)
