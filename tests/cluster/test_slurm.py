import json
import mmap
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import mpifact
from mpifact.boolean.dbtf import MAX_REPLICATED_ENTRIES
from mpifact.common import ceil_div
from mpifact.storage.store import Store
from tests.cli.test_manual_scripts import write_coordinate_file
from tests.cluster.cluster import Cluster, wait_until
from tests.helpers import BIN_DIRECTORY, ROOT, compute_cp_tensor, create_planted_values, list_entries

pytestmark = pytest.mark.cluster
SCRIPTS = ROOT / "jobscripts"
DELAYS = ROOT / "data/delays.train.csv"
PUBLISHED_OPTIONS = ["--model=parafac", "--lambda=9", "--init=random", "--tolerance=0"]
AVX2_VARIABLES = (
    "NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt,+sse4.2 "
    "OPENBLAS_CORETYPE=Haswell NPY_DISABLE_CPU_FEATURES=X86_V4,AVX512_ICL,AVX512_SPR"
)


@pytest.fixture(scope="module")
def cluster():
    site_environment = {"MPIFACT_BIN": str(BIN_DIRECTORY), "MPIFACT_SBATCH": "--nodes=2", "SBATCH_EXPORT": "NONE"}
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), os.environ | site_environment).start_nodes() as started_cluster,
    ):
        yield started_cluster
        started_cluster.run_command("scancel", "--user=root")
        wait_until(lambda: not started_cluster.run_command("squeue", "-h"), "the queue to empty")


def submit_job(cluster, directory, *arguments, **environment):
    return cluster.run_command(SCRIPTS / "submit", "--parsable", "--ntasks=2", *arguments, cwd=directory, **environment)


def install_wrapper_script(directory, script):
    """Install the shell `script` as `bin/mpifact` in `directory`, and return the environment that selects it."""
    program = directory / "bin/mpifact"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"MPIFACT_BIN": str(program.parent)}


def test_requeued_job_matches_uninterrupted_fit(cluster, tmp_path):
    store = mpifact.generate("blocks", tmp_path / "t.h5", shape=(220,) * 3, rank=40, factor_density=0.15)
    assert store.entries > MAX_REPLICATED_ENTRIES  # The tensor is partitioned, so counts are reduced over the link.
    initial_bytes = cluster.bytes_sent
    job_id = submit_job(cluster, tmp_path, "dbtf.sbatch", store.path, "--rank=12", "--verbose", "-o", "out")
    log = tmp_path / f"slurm-{job_id}.out"
    wait_until(lambda: log.exists() and "components 3" in log.read_text(), "seeding")
    cluster.run_command("scancel", "--signal=USR1", job_id)
    wait_until(lambda: not cluster.run_command("squeue", "-h"), "the job")
    assert "checkpoint saved" in log.read_text()
    assert "resuming" in log.read_text()
    assert "Restarts=1" in cluster.run_command("scontrol", "show", "job", job_id)
    assert cluster.bytes_sent - initial_bytes > 10**6
    resumed = mpifact.load(tmp_path / "out")
    uninterrupted = mpifact.dbtf(store.path, rank=12)
    assert resumed.summary["processes"] == 2
    assert all(map(np.array_equal, resumed.factors, uninterrupted.factors, strict=True))


def test_manual_slurm_script_matches_python_api(cluster, tmp_path):
    write_coordinate_file(tmp_path / "x.csv", create_planted_values((7, 8, 9), 3, 0.6, 0.1, seed=0)[0])
    arguments = "x.csv out 2 3 1 3 4 2 0 0.1 5 7 8 9 1000 x.csv".split()  # noqa: SIM905
    cluster.run_command(SCRIPTS / "run_sals_bias_slurm.sh", *arguments, cwd=tmp_path)
    options = {"rank": 4, "subset": 2, "lambda_": 0.1, "lambda_bias": 5, "iterations": 3}
    expected = mpifact.sals(tmp_path / "x.csv", model="bias", init="random", **options)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out/bias_terms/3", delimiter=",")[:, 1], expected.biases[2])


def test_convert_sweep_and_scaling_scripts(cluster, tmp_path):
    submit_job(cluster, tmp_path, "--wait", "convert.sbatch", DELAYS, "-o", "t.h5")
    fit_arguments = ["cdtf", "t.h5", "--model=parafac", "--lambda=9", "--init=random", "--iterations=3"]
    (tmp_path / "lines").write_text("--rank=2\n--rank=3 --nonneg\n")
    submit_job(cluster, tmp_path, "--wait", "--array=1-2", "sweep.sbatch", "lines", "sweep", *fit_arguments)
    summaries = [json.loads((tmp_path / f"sweep/{task}/summary.json").read_text()) for task in (1, 2)]
    assert [summary["rank"] for summary in summaries] == [2, 3]
    submit_job(cluster, tmp_path, "--wait", "scaling.sbatch", "scale", *fit_arguments)
    assert np.loadtxt(tmp_path / "scale/scaling.csv", delimiter=",", skiprows=1)[:, :2].tolist() == [[1, 3], [2, 3]]


def test_fit_with_one_avx2_node_matches_serial_fit(cluster, tmp_path):
    site_environment = install_wrapper_script(
        tmp_path, f'[ "$(hostname)" = n2 ] && export {AVX2_VARIABLES}\nexec {BIN_DIRECTORY}/mpifact "$@"'
    )
    write_coordinate_file(tmp_path / "x.csv", create_planted_values((30, 20), 2, 0.7, 0.1, seed=0)[0])
    submit_job(
        cluster, tmp_path, "--wait", "complete.sbatch", "sals", "x.csv", "--rank=2", "-o", "out", **site_environment
    )
    mixed_cpu_model = mpifact.load(tmp_path / "out")
    serial_model = mpifact.sals(tmp_path / "x.csv", rank=2)
    assert mixed_cpu_model.summary["processes"] == 2
    np.testing.assert_allclose(
        compute_cp_tensor(mixed_cpu_model.factors), compute_cp_tensor(serial_model.factors), atol=1e-4
    )


def test_only_signalled_array_task_is_requeued(cluster, tmp_path):
    (tmp_path / "lines").write_text("--iterations=1\n--iterations=3000 --verbose\n")
    job_id = submit_job(
        cluster, tmp_path, "--array=1-2%1", "sweep.sbatch", "lines", "sweep", "sals", DELAYS, *PUBLISHED_OPTIONS
    )
    first_log = tmp_path / f"slurm-{job_id}_1.out"
    last_log = tmp_path / f"slurm-{job_id}_2.out"
    wait_until(lambda: last_log.exists() and "iteration 3" in last_log.read_text(), "the last task")
    cluster.run_command("scancel", "--signal=USR1", f"{job_id}_2")
    wait_until(lambda: not cluster.run_command("squeue", "-h"), "the array")
    assert first_log.read_text().count("reading") == 1
    assert last_log.read_text().count("resuming from") == 1
    assert "Restarts=0" in cluster.run_command("scontrol", "show", "job", f"{job_id}_1")
    assert mpifact.load(tmp_path / "sweep/2").summary["iterations"] == 3000


def test_conversion_resumes_after_time_limit(cluster, tmp_path):
    delayed_cli_code = (
        "import os, time\n"
        "from mpifact.cli.main import main\n"
        "from mpifact.storage.progress import ConversionProgress\n"
        "save_if_due = ConversionProgress.save_if_due\n"
        "def sleep_and_save(*arguments):\n"
        "    time.sleep(0 if os.getenv('SLURM_RESTART_COUNT') else 2)\n"
        "    save_if_due(*arguments)\n"
        "ConversionProgress.save_if_due = sleep_and_save\n"
        "main()"
    )
    site_environment = install_wrapper_script(tmp_path, f'exec {BIN_DIRECTORY}/python -c "{delayed_cli_code}" "$@"')
    write_coordinate_file(tmp_path / "x.csv", create_planted_values((50, 50, 50), 2, 0.5, 0.1, seed=0)[0])
    time_limit_options = "--time=1", "--signal=USR1@20"
    job_id = submit_job(
        cluster,
        tmp_path,
        *time_limit_options,
        "convert.sbatch",
        "x.csv",
        "--memory=1",
        "-o",
        "t.h5",
        **site_environment,
    )
    wait_until(lambda: not cluster.run_command("squeue", "-h"), "the job")
    assert "resuming the conversion" in (tmp_path / f"slurm-{job_id}.out").read_text()
    assert re.search(
        r"JobState=COMPLETED.*Restarts=1", cluster.run_command("scontrol", "show", "job", job_id), re.DOTALL
    )
    uninterrupted = mpifact.convert(tmp_path / "x.csv", tmp_path / "uninterrupted.h5")
    resumed = Store(tmp_path / "t.h5")
    assert all(list_entries(resumed, unfolding) == list_entries(uninterrupted, unfolding) for unfolding in range(3))


def iterate_written_pages(trace_text):
    """Yield the file name and page index of each page under out/ that the strace log `trace_text` writes."""
    file_offsets = defaultdict(int)
    for call, file, arguments, result in re.findall(r"(\w+)\(\d+<\S*?/out/([^>]+)>(.*)\) += (\d+)", trace_text):
        assert call in ("lseek", "write", "pwrite64")
        if call == "lseek":
            file_offsets[file] = int(result)
            continue
        start = int(arguments.split()[-1]) if call == "pwrite64" else file_offsets[file]
        file_offsets[file] = start + int(result)
        for page in range(start // mmap.PAGESIZE, ceil_div(file_offsets[file], mmap.PAGESIZE)):
            yield file, page


def test_no_page_is_written_by_two_machines(cluster, tmp_path):
    """The test traces system calls, so it also covers the writes of the HDF5 library."""
    traced_calls = "lseek,write,pwrite64,writev,pwritev,pwritev2"
    site_environment = install_wrapper_script(
        tmp_path, f'exec strace -y -s0 -ff -o "calls.$(hostname)" -e {traced_calls} {BIN_DIRECTORY}/mpifact "$@"'
    )
    write_coordinate_file(tmp_path / "x.csv", create_planted_values((3000, 9, 8), 2, 0.5, 0.1, seed=0)[0])
    (tmp_path / "q.csv").write_text((tmp_path / "x.csv").read_text() * 6)
    fit_arguments = "sals", "x.csv", *PUBLISHED_OPTIONS, "--rank=100", "--iterations=2", "--query=q.csv", "--memory=20"
    submit_job(
        cluster,
        tmp_path,
        "--wait",
        "complete.sbatch",
        *fit_arguments,
        "--checkpoint-interval=0",
        "-o",
        "out",
        **site_environment,
    )
    machines_by_file_and_page = defaultdict(lambda: defaultdict(set))
    for trace in tmp_path.glob("calls.*"):
        machine = trace.name.split(".")[1]
        for file, page in iterate_written_pages(trace.read_text()):
            machines_by_file_and_page[file][page].add(machine)
    assert all(len(machines) == 1 for pages in machines_by_file_and_page.values() for machines in pages.values())
    multi_machine_files = {
        Path(file).name for file, pages in machines_by_file_and_page.items() if len(set().union(*pages.values())) == 2
    }
    assert {"tensor.h5", "checkpoint-1.h5", "model.h5", "1", "estimate.out"} <= multi_machine_files


def test_link_traffic_equals_unpadded_row_size(cluster, tmp_path):
    """Each node has 2 processes. The rows of a subset are sent twice: on activation, and after they are solved."""
    store = mpifact.generate("values", tmp_path / "t.h5", shape=(30_000,) * 3, density=1e-8)
    byte_counts = []
    for iterations in (1, 4):
        fit_arguments = (
            "sals",
            "t.h5",
            *PUBLISHED_OPTIONS,
            "--rank=20",
            "--subset=10",
            f"--iterations={iterations}",
            "--no-text",
        )
        initial_bytes = cluster.bytes_sent
        submit_job(
            cluster,
            tmp_path,
            "--ntasks=4",
            "--ntasks-per-node=2",
            "--wait",
            "complete.sbatch",
            *fit_arguments,
            f"-o{iterations}",
        )
        byte_counts.append(cluster.bytes_sent - initial_bytes)
    assert (byte_counts[1] - byte_counts[0]) / 3 == pytest.approx(2 * sum(store.shape) * 20 * 8, rel=0.1)
