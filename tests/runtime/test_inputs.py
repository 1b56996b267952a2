"""Commands preserve their inputs, remove stale outputs, and keep a model's data for its lifetime."""

import copy
import gc
import pickle
import subprocess
import sys

import pytest

import mpifact
from mpifact.errors import InputError, JobInterruptedError
from tests.helpers import run_cli, send_signal_every, write_file

SALES = "shop,product,sales / ann,x,1 / ann,y,2 / bob,x,3"


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "dbtf run/tensor.h5 -o run",
        "sals parts/t.csv --test=run/tensor.h5 -o run",
        "sals link.h5 --duplicates=mean -o run",
        "sals parts/t.csv --query=run/estimate.out -o run",
        "convert run/tensor.h5 --boolean -o run/tensor.h5",
        "convert parts -o parts/t.h5",
        "sals parts -o parts/run",
        "predict run parts/t.csv -o parts/t.csv",
        "predict run parts -o parts/t.csv",
        "top run --mode=1 -o run/tensor.h5",
        "report run -o run/model.h5",
        "report run --tensor=parts/t.csv -o parts/t.csv",
    ],
)
def test_command_refuses_to_overwrite_input(arguments, tmp_path):
    def read_all_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "parts").mkdir()
    table = write_file(tmp_path / "parts/t.csv", SALES)
    mpifact.sals(table, query=table, rank=1, output=tmp_path / "run")
    (tmp_path / "link.h5").symlink_to("run/tensor.h5")
    original_contents = read_all_files()
    assert " input" in run_cli(*arguments.split(), "--force", expected_status=2, cwd=tmp_path).stderr
    assert read_all_files() == original_contents


@pytest.mark.mpi
@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_rejects_renamed_ids(is_finished, shared_directory, comm, monkeypatch):
    options = {"rank": 1, "output": shared_directory / "run", "resume": True}
    if is_finished:
        mpifact.sals(write_file(shared_directory / "t.csv", SALES), **options)
    else:
        send_signal_every(2, monkeypatch, comm)
        with pytest.raises(JobInterruptedError):
            mpifact.sals(write_file(shared_directory / "t.csv", SALES), **options)
    with pytest.raises(InputError, match="other data"):
        mpifact.sals(write_file(shared_directory / "t.csv", SALES.replace("ann", "amy")), **options)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("fit", [mpifact.sals, mpifact.dbtf])
def test_copied_or_pickled_model_keeps_training_data(fit, clone, tmp_path):
    model = fit(write_file(tmp_path / "t.csv", SALES), rank=1)
    expected_ranking = model.top("product").to_csv()
    expected_explanation = str(mpifact.explain(model))
    model = clone(clone(model))
    gc.collect()
    assert model.top("product").to_csv() == expected_ranking
    assert str(mpifact.explain(model)) == expected_explanation
    model.save(tmp_path / "saved")
    unpickled_model = pickle.loads(pickle.dumps(mpifact.load(tmp_path / "saved")))
    assert str(mpifact.explain(unpickled_model)) == expected_explanation


@pytest.mark.slow
def test_model_can_be_returned_from_subprocess(tmp_path):
    code = "import mpifact, multiprocessing as m, sys; pool = m.get_context('spawn').Pool(1)"
    code += "; model = pool.apply(mpifact.sals, [sys.argv[1]]); pool.close(); pool.join(); print(len(model.top(2)))"
    process = subprocess.run([sys.executable, "-c", code, write_file(tmp_path / "t.csv", SALES)], capture_output=True)
    assert process.stdout == b"1\n", process.stderr


def test_force_removes_generated_report_with_tilde_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_file(tmp_path / "t.csv", SALES)
    mpifact.report(mpifact.sals("~/t.csv", rank=1, output="~/run"), "~/run/report.html")
    assert (tmp_path / "run/report.html").exists()
    mpifact.sals("~/t.csv", rank=2, output="~/run", force=True)
    assert mpifact.load("~/run").rank == 2
    assert not (tmp_path / "run/report.html").exists()
    write_file(tmp_path / "run/report.html", "unmanaged")
    mpifact.sals("~/t.csv", rank=1, output="~/run", force=True)
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.mpi
def test_training_data_persists_until_last_process_releases_model(comm):
    ones = [(user, item) for user in "abc" for item in "xyz" if (user, item) != ("a", "z")]
    model = mpifact.dbtf(ones, rank=1)
    model_directory = model._fitted.directory
    model = model if comm.index == comm.size - 1 else None
    gc.collect()
    comm.allreduce_scalar(0)  # A barrier: every process has run garbage collection.
    assert model_directory.exists()
    # The block covers all 9 cells, so only the training data can exclude the 8 observed cells from `top`.
    recommendations = [] if model is None else model.top(2).iloc[:, :2].to_numpy().tolist()
    assert [row for rows in comm.allgather(recommendations) for row in rows] == [["a", "z"]]
    del model
    gc.collect()
    comm.allreduce_scalar(0)  # A barrier: every process has released the model.
    assert not model_directory.exists()
