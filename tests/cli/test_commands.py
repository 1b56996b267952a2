import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, SEVEN_ENTRY_TENSOR, run_cli, write_file

DEPARTURES = ROOT / "data/departures.tsv"
TRAIN = ROOT / "data/delays.train.csv"
TEST = ROOT / "data/delays.test.csv"


def read_csv_rows(path, **dialect):
    with path.open(newline="") as file:
        return list(csv.reader(file, **dialect))


def read_factors(result_directory):
    """Return the factor rows of each mode by id, from the text files in `result_directory`."""
    paths = sorted((result_directory / "factor_matrices").iterdir())
    return [{row[0]: np.array(row[1:], float) for row in read_csv_rows(path)} for path in paths]


@pytest.mark.slow
def test_dbtf_output_is_independent_of_process_count(tmp_path):
    for processes in (1, 2):
        run_cli("dbtf", DEPARTURES, "-o", tmp_path / str(processes), processes=processes)
    for mode in "123":
        assert len({(tmp_path / name / "factor_matrices" / mode).read_text() for name in "12"}) == 1
    a, b, c = read_factors(tmp_path / "2")
    covered_cells = {(i, j, k) for i in a for j in b for k in c if a[i] * b[j] @ c[k]}
    error = len(covered_cells ^ set(map(tuple, read_csv_rows(DEPARTURES, delimiter="\t")[1:])))
    summary = json.loads((tmp_path / "2/summary.json").read_text())
    assert (summary["error"], summary["processes"], summary["rank"]) == (error, 2, 10)
    performance = read_csv_rows(tmp_path / "2/performance.out")
    assert performance[0] == ["iteration", "elapsed_time", "error"]
    assert int(performance[-1][2]) == error


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["sals", "cdtf"])
def test_completion_output_files_are_consistent(solver, tmp_path):
    run_cli("convert", TRAIN, "-o", tmp_path / "t.h5", processes=2)
    options = ["--model=parafac", "--lambda=300", "--rank=4", f"--test={TEST}", f"--query={TEST}"]
    process = run_cli(solver, tmp_path / "t.h5", *options, "-o", tmp_path, processes=2)
    test_rows = read_csv_rows(TEST)[1:]
    estimates = read_csv_rows(tmp_path / "estimate.out")
    factors = read_factors(tmp_path)
    assert [row[:3] for row in estimates] == [row[:3] for row in test_rows]
    for *ids, estimate in estimates:
        if all(name in factor for name, factor in zip(ids, factors, strict=True)):
            rows = [factor[name] for name, factor in zip(ids, factors, strict=True)]
            assert float(estimate) == pytest.approx(np.prod(rows, axis=0).sum())
    errors = [
        float(observed[3]) - float(estimated[3]) for observed, estimated in zip(test_rows, estimates, strict=True)
    ]
    rmse = np.sqrt(np.mean(np.square(errors)))
    performance = read_csv_rows(tmp_path / "performance.out")
    assert performance[0] == ["iteration", "elapsed_time", "training_rmse", "test_rmse"]
    assert rmse == pytest.approx(float(performance[-1][3]))
    assert rmse == pytest.approx(json.loads((tmp_path / "summary.json").read_text())["test_rmse"])
    assert process.stderr.count("iteration ") == 1


def test_info_prints_shape_density_and_memory(tmp_path):
    text = run_cli("info", write_file(tmp_path / "t.tns", f"{SEVEN_ENTRY_TENSOR} / 1 1 1 3"), "--shape=2,2,5").stdout
    for expected_text in ("2 x 2 x 5", "entries  8", "density  0.4", "repeats  1", "3 empty", "MB on 4"):
        assert expected_text in text


def test_parse_error_is_printed_once_on_three_processes(tmp_path):
    path = write_file(tmp_path / "t.tns", f"{SEVEN_ENTRY_TENSOR} / 2 2 x 1")
    process = run_cli("sals", path, "-o", tmp_path / "out", "--quiet", processes=3, expected_status=2)
    assert process.stderr.count("mpifact:") == 1
    assert f"{path}, line 8" in process.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("fit", "unknown command 'fit'"),
        ("sals t.tns", "-o DIR"),
        ("sals t.tns -o out --rnak=3", "did you mean --rank?"),
        ("sals t.tns -o out --tolerance --rank=3", "--tolerance requires a value"),
        ("sals t.tns -o out --header --no-header", "--no-header cannot be combined with --header"),
        ("sals t.tns -o out --rank=0", "--rank must be >= 1, got 0"),
        ("sals t.tns -o out --rank=ten", "--rank must be an integer or 'auto', got 'ten'"),
        ("sals t.tns -o out --lambda=nan", "--lambda must be a number"),
        ("sals t.tns -o out --test=absent.tns", "absent.tns: there is no such file"),
        ("sals t.tns -o t.tns/out", "cannot write to the directory"),
        ("convert t.tns -o t.csv", "must end in .h5"),
    ],
)
def test_invalid_usage_exits_2_with_message(arguments, expected_message, tmp_path):
    write_file(tmp_path / "t.tns", SEVEN_ENTRY_TENSOR)
    assert expected_message in run_cli(*arguments.split(), expected_status=2, cwd=tmp_path).stderr.splitlines()[-1]


@pytest.mark.slow
def test_result_directory_is_rejected_as_input_and_closed_pipe_is_silent(tmp_path):
    result_directory = tmp_path / "blocks"
    run_cli("dbtf", DEPARTURES, "--rank=2", "-o", result_directory)
    assert "is an output directory, not data" in run_cli("info", result_directory, expected_status=2).stderr
    for list_options in ([], ["--list=uncovered"]):
        read_fd, write_fd = os.pipe()
        os.close(read_fd)
        command = [sys.executable, "-m", "mpifact", "explain", result_directory, *list_options]
        assert subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE, check=False).stderr == b""
        os.close(write_fd)
