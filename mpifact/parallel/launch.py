"""Detect the MPI launcher from the environment, and initialize MPI only for a multi-process job.

A single process therefore needs no MPI library, and an interactive command in a SLURM allocation does not consume the
shell's PMI connection.
"""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

from mpifact.errors import InputError, require

# Each launcher's environment variables for the process index and the job size. They take precedence over SLURM's,
# which an mpirun inside a SLURM step inherits.
_INDEX_AND_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "PALS_RANKID": "PMI_SIZE",
    "ALPS_APP_PE": "PMI_SIZE",
}
_MPIRUN_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class LaunchInfo:
    """The index of this process and the size of its job, as the launcher reports them."""

    index: int = 0
    size: int | None = 1  # The process count, or None if the launcher does not export it.

    @classmethod
    def from_environment(cls) -> LaunchInfo:
        environment = os.environ
        if not is_under_mpirun() and _is_interactive_slurm_command():
            return cls()
        for index_variable, size_variable in _INDEX_AND_SIZE_VARIABLES.items():
            if index_variable in environment:
                size = int(environment[size_variable]) if size_variable in environment else None
                return cls(int(environment[index_variable]), size)
        if "SLURM_STEP_NUM_TASKS" in environment:
            return cls(int(environment.get("SLURM_PROCID", 0)), int(environment["SLURM_STEP_NUM_TASKS"]))
        if "PMIX_RANK" in environment:
            return cls(int(environment["PMIX_RANK"]), None)
        return cls()


def is_under_mpirun() -> bool:
    return any(variable in os.environ for variable in _MPIRUN_VARIABLES)


def _is_interactive_slurm_command() -> bool:
    """Return whether this process is a command of an `srun --pty bash` shell.

    The SLURM task is then the shell, which runs each command in a separate process group.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    import psutil

    with contextlib.suppress(KeyError, OSError, psutil.Error):
        task_pid = int(os.environ["SLURM_TASK_PID"])
        return bool(psutil.Process(task_pid).terminal()) and os.getpgid(task_pid) != os.getpgid(0)
    return False


@functools.cache
def import_mpi() -> Any:
    """Return the module `mpi4py.MPI`. The import loads the MPI library and initializes MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            "a multi-process job requires an MPI library, and none could be loaded: load your site's MPI module, "
            f"or run pip install mpich ({str(error).splitlines()[0]})"
        ) from None
    return MPI


def get_world_comm() -> Any:
    """Return `MPI.COMM_WORLD`, or None for a single-process job."""
    launched_count = LaunchInfo.from_environment().size
    if launched_count == 1 and "mpi4py.MPI" not in sys.modules:
        return None
    world_comm = import_mpi().COMM_WORLD
    library, version = import_mpi().get_vendor()
    slurm_plugin = "pmix" if library == "Open MPI" else "pmi2"
    require(
        world_comm.size > 1 or launched_count in (1, None),
        f"the launcher started {launched_count} processes, but MPI_COMM_WORLD has size 1: the launcher does not match "
        f"the loaded MPI library, {library} {version[0]}. Use that library's mpirun or, under SLURM, "
        f"srun '--mpi={slurm_plugin}'. For independent fits in Python, pass comm=MPI.COMM_SELF",
    )
    return world_comm if world_comm.size > 1 else None
