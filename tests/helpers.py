"""Constants and helper functions that the tests share."""

import itertools
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import mpifact
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.checkpoints import Checkpointer

ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent
MPIRUN = shlex.split(os.environ.get("MPIRUN", str(BIN_DIRECTORY / "mpirun")))
SEVEN_ENTRY_TENSOR = "1 1 1 1 / 1 1 2 2 / 1 2 1 2 / 1 2 2 4 / 2 1 1 2 / 2 1 2 4 / 2 2 1 4"


def write_file(path, content):
    """Write `content` to `path` on process 0, and return `path`. In a string, " / " separates lines. Collective."""
    data = content if isinstance(content, bytes) else (content.replace(" / ", "\n") + "\n").encode()
    comm = Communicator.from_mpi(None)
    comm.allreduce_scalar(0)  # A barrier: no process is still reading a previous file at `path`.
    comm.run_on_root(lambda: path.write_bytes(data))
    return path


def convert_to_store(data, directory, name="tensor.h5", **options):
    """Convert `data` to the store `directory / name`, overwriting any existing store, and return the store."""
    Communicator.from_mpi(options.get("comm")).allreduce_scalar(0)  # A barrier: no process is reading the old store.
    return mpifact.convert(data, directory / name, force=True, **options)


def list_entries(store, unfolding=0):
    """Return the entries of `store` in the order of `unfolding`, as tuples of the ids and then the value, if any."""
    ids_by_mode = [ids.to_pylist() for ids in store.ids]
    entries = []
    for chunk in store.iterate_chunks(unfolding, 0, store.entries):
        columns = [[ids[row] for row in rows] for ids, rows in zip(ids_by_mode, chunk.coordinates, strict=True)]
        if store.has_values:
            columns.append(chunk.values_or_ones.tolist())
        entries.extend(zip(*columns, strict=True))
    return entries


def convert_to_cells(data, directory, **options):
    """Convert `data` to a store, and return the set of its entries."""
    return set(list_entries(convert_to_store(data, directory, **options)))


def convert_to_labels(data, directory, **options):
    """Convert `data` to a store, and return the list of ids of each mode."""
    return [ids.to_pylist() for ids in convert_to_store(data, directory, **options).ids]


def build_cli_command(*arguments, processes=1):
    launcher = [*MPIRUN, "-n", str(processes)] if processes > 1 else []
    return [*launcher, str(BIN_DIRECTORY / "mpifact"), *map(str, arguments)]


def run_cli(*arguments, processes=1, expected_status=0, cwd=ROOT, **environment):
    """Run `mpifact` with `arguments`, assert that it exits with `expected_status`, and return the completed process."""
    result = subprocess.run(
        build_cli_command(*arguments, processes=processes),
        capture_output=True,
        text=True,
        timeout=300,
        cwd=cwd,
        env=os.environ | environment,
    )
    assert result.returncode == expected_status, result.stderr
    return result


def send_signal_every(steps, monkeypatch, comm):
    """Raise SIGUSR1 on the last process of `comm` once every `steps` solver steps."""
    save_if_due = Checkpointer.save_if_due
    step_numbers = itertools.count(1)

    def signal_and_save(self):
        if next(step_numbers) % steps == 0 and comm.index == comm.size - 1:
            signal.raise_signal(signal.SIGUSR1)
        save_if_due(self)

    monkeypatch.setattr(Checkpointer, "save_if_due", signal_and_save)


def simulate_machines(monkeypatch, get_machine_id):
    """Make each process p appear to run on machine `get_machine_id(p)`. Process 0 must be on machine 0."""
    monkeypatch.setattr(Communicator, "machines", property(lambda comm: list(map(get_machine_id, range(comm.size)))))


def compute_cp_tensor(factors):
    """Return the dense tensor of the CP model with `factors`."""
    component_axis = 50  # An einsum subscript that no mode uses.
    operands = []
    for mode, factor in enumerate(factors):
        operands += [np.asarray(factor, float), [mode, component_axis]]
    return np.einsum(*operands, list(range(len(factors))))


def create_planted_blocks(shape, rank, density, noise, seed):
    """Return a Boolean CP tensor with flipped cells, and the number of flipped cells."""
    rng = np.random.default_rng(seed)
    clean = compute_cp_tensor([rng.random((length, rank)) < density for length in shape]) > 0
    noisy = clean ^ (rng.random(shape) < np.where(clean, noise, noise * clean.sum() / (~clean).sum()))
    return noisy, int((noisy != clean).sum())


def create_planted_values(shape, rank, observed, noise, seed, positive=False):
    """Return a noisy low-rank array with only a fraction `observed` of its cells non-NaN, and the complete array."""
    rng = np.random.default_rng(seed)
    draw_factor = rng.random if positive else rng.standard_normal
    clean = compute_cp_tensor([draw_factor((length, rank)) for length in shape])
    complete = clean / clean.std() + noise * rng.standard_normal(shape)
    return np.where(rng.random(shape) < observed, complete, np.nan), complete
