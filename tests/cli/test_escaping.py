"""Control codes and spreadsheet formulas in the input are escaped in the output."""

import os
import pty
import subprocess

import pandas as pd
import pytest

import mpifact
from tests.helpers import build_cli_command, run_cli, write_file

TABLE = "\x1b[31mshop,=product,sales / =1+1,x,1 / =1+1,\x1b[2Jy,2 / -7,x,3"


def test_control_codes_in_header_and_labels_are_escaped(tmp_path):
    table = write_file(tmp_path / "t.csv", TABLE)
    for process in (run_cli("info", table), run_cli("info", table, "--value=price", expected_status=2)):
        assert "\x1b" not in process.stdout + process.stderr
        assert r"\x1b[31mshop" in process.stdout + process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_ids_are_escaped_only_for_csv_files_and_terminals(processes, tmp_path):
    table = write_file(tmp_path / "t.csv", TABLE)
    model = mpifact.sals(table, rank=1, output=tmp_path / "run")
    for arguments, value_column in [
        (["predict", tmp_path / "run", table], "estimate"),
        (["top", tmp_path / "run", "--mode=2", "--seen"], "score"),
    ]:
        for name in ("list.csv", "list.parquet"):
            run_cli(*arguments, "-o", tmp_path / name, "--force", processes=processes)
        csv_table = pd.read_csv(tmp_path / "list.csv", dtype=str)
        assert list(csv_table.columns[1:]) == ["'=product", value_column]
        assert set(csv_table.iloc[:, 0]) == {"'=1+1", "-7"}
        assert model.predict(tmp_path / "list.csv") == pytest.approx(csv_table[value_column].astype(float))
        assert set(pd.read_parquet(tmp_path / "list.parquet").iloc[:, 0]) == {"=1+1", "-7"}
        assert "=1+1,\x1b[2Jy," in run_cli(*arguments, processes=processes).stdout
        controller_fd, terminal_fd = pty.openpty()
        subprocess.run(
            build_cli_command(*arguments, processes=processes),
            stdout=terminal_fd,
            stderr=subprocess.DEVNULL,
            check=True,
        )
        assert rb"=1+1,\x1b[2Jy," in os.read(controller_fd, 4096)
        os.close(controller_fd)
        os.close(terminal_fd)
