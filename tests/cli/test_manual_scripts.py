"""The scripts with the CDTF/SALS manual's command lines produce the same results as the Python API."""

import os
import subprocess

import numpy as np
import pytest

import mpifact
from tests.helpers import BIN_DIRECTORY, ROOT, create_planted_values

COUPLED_OPTIONS = {"coupled": "y.csv", "coupled_shape": (8, 6)}


def write_coordinate_file(path, tensor):
    cells = np.argwhere(~np.isnan(tensor))
    np.savetxt(path, np.c_[cells, tensor[tuple(cells.T)]], fmt=["%d"] * tensor.ndim + ["%.4f"], delimiter=",")


def run_script(name, arguments, directory):
    environment = os.environ | {"MPIFACT_BIN": str(BIN_DIRECTORY)}
    command = [ROOT / "jobscripts" / name, *arguments.split()]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("cdtf", "out 2 3 2 3 4 1 1 1 0.01 8 8 9", {"penalty": "l1", "weighted": True, "nonneg": True}),
        ("sals", "out 2 3 2 3 4 2 0 0.01 8 8 9", {"subset": 2}),
        ("cdtf_bias", "out 2 3 2 3 4 2 0 0 0.01 5 8 8 9", {"lambda_bias": 5}),
        ("sals_bias", "out 1 3 2 3 4 2 1 0.01 5 8 8 9", {"subset": 2, "weighted": True, "lambda_bias": 5}),
        ("cdtf_coupled", "y.csv out 2 3 2 3 2 4 0 0.01 8 8 9 8 6", COUPLED_OPTIONS),
        ("sals_coupled", "y.csv out 2 3 2 3 2 4 2 1 0.01 8 8 9 8 6", COUPLED_OPTIONS | {"subset": 2, "weighted": True}),
    ],
)
def test_single_machine_script_matches_python_api(name, arguments, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coordinate_file("x.csv", create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=0, positive=True)[0])
    write_coordinate_file("y.csv", create_planted_values((7, 5), 3, 0.9, 0.1, seed=1, positive=True)[0])
    process = run_script(f"run_{name}_single.sh", f"x.csv {arguments} x.csv x.csv", tmp_path)
    assert process.returncode == 0, process.stderr
    model = getattr(mpifact, name[:4])(
        "x.csv", shape=(8, 8, 9), rank=4, iterations=3, inner=2, lambda_=0.01, init="random", tolerance=0,
        model="bias" if "bias" in name else "parafac", **options,
    )  # fmt: skip
    arrays_by_directory = {
        "factor_matrices": model.factors,
        "coupled_factor_matrices": model.coupled_factors,
        "biased_terms": model.biases,
        "bias_terms": model.biases,
    }
    for directory, arrays in arrays_by_directory.items():
        for mode, array in enumerate(arrays, 1):
            expected = np.c_[np.arange(len(array)), array]
            np.testing.assert_allclose(np.loadtxt(f"out/{directory}/{mode}", delimiter=","), expected, atol=1e-7)
    assert np.loadtxt("out/performance.out", delimiter=",", skiprows=1).shape == (3, 4)
    assert np.loadtxt("out/estimate.out", delimiter=",").shape == np.loadtxt("x.csv", delimiter=",").shape


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [("x out 2 3 2 3 4 1 1 1 0.01 8 8", "I is missing"), ("x out 2 3 2 3 4 7", "cannot be 7")],
)
def test_invalid_arguments_print_usage(arguments, expected_message, tmp_path):
    process = run_script("run_cdtf_single.sh", arguments, tmp_path)
    assert process.returncode == 2
    assert expected_message in process.stderr
    assert "usage:" in process.stderr
