"""The memory limit of each process, and the check that a job's footprint is within it."""

import contextlib
import os
import resource
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mpifact.common import ceil_div, format_bytes, format_count, get_physical_memory
from mpifact.errors import InputError
from mpifact.parallel.communicator import Communicator

_BASELINE_BYTES = 200 * 10**6  # The memory use of the interpreter, the libraries and the compiled kernels.
_MPI_RESERVED_BYTES = 2**24  # The number of bytes of shared memory that are reserved for the MPI library.
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_SHARED_MEMORY_PATH = Path("/dev/shm")


def get_memory_per_process(comm: Communicator) -> int:
    """Return the minimum memory limit over the processes of `comm`, in bytes."""
    return min(_compute_process_limits(comm))


def _count_local_processes(comm: Communicator) -> int:
    """Return the number of processes of `comm` on this machine."""
    return comm.machines.count(comm.machines[comm.index])


def _compute_process_limits(comm: Communicator) -> list[int]:
    """Return the memory limit of each process, in bytes.

    Each limit (physical, SLURM, cgroup, address space) is divided evenly among the processes that it applies to, and
    a process gets the minimum of its quotients.
    """
    local_process_count = _count_local_processes(comm)
    local_limits = {"machine": get_physical_memory()} | _read_slurm_limits(local_process_count) | _read_cgroup_limits()
    address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space_limit != resource.RLIM_INFINITY:
        local_limits[f"address space of process {comm.index}"] = address_space_limit
    machine = comm.machines[comm.index]
    limits_by_process = comm.allgather({(machine, name): limit for name, limit in local_limits.items()})
    process_counts = Counter(key for limits in limits_by_process for key in limits)
    return [min(limit // process_counts[key] for key, limit in limits.items()) for limits in limits_by_process]


def _read_slurm_limits(local_process_count: int) -> dict[str, int]:
    """Return SLURM's memory limit on this node in bytes, if any. --mem-per-cpu is summed over the job's local CPUs."""
    megabytes_per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    megabytes_per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    megabytes = megabytes_per_node or megabytes_per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", local_process_count))
    return {"SLURM": megabytes * 2**20} if megabytes else {}


def _read_cgroup_limits() -> dict[str, int]:
    """Return the memory limits in bytes of this process's cgroup and its ancestors, by path, for cgroup v1 or v2."""
    if not _CGROUP_MEMBERSHIP_PATH.exists():
        return {}
    limits = {}
    for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:
            mount_point = _CGROUP_ROOT
            limit_filename = "memory.max"
        elif "memory" in controllers.split(","):
            mount_point = _CGROUP_ROOT / "memory"
            limit_filename = "memory.limit_in_bytes"
        else:
            continue
        cgroup_path = Path(cgroup_name.lstrip("/"))
        for relative_path in (cgroup_path, *cgroup_path.parents):
            directory = mount_point / relative_path
            with contextlib.suppress(OSError, ValueError):  # The cgroup is not mounted, or its limit is "max".
                limits[str(directory)] = int((directory / limit_filename).read_text())
    return limits


def has_shared_memory_capacity(byte_count: int, comm: Communicator) -> bool:
    """Return whether each multi-process machine has `byte_count` bytes free in /dev/shm. Overflow causes SIGBUS."""
    is_insufficient = (
        _SHARED_MEMORY_PATH.exists() and shutil.disk_usage(_SHARED_MEMORY_PATH).free < byte_count + _MPI_RESERVED_BYTES
    )
    uses_shared_memory = _count_local_processes(comm) > 1
    return not comm.allreduce_scalar(is_insufficient and uses_shared_memory)


@dataclass(frozen=True)
class MemoryFootprint:
    """The estimated memory use of a job."""

    partitioned_bytes: int  # The size of the data that is divided among the processes.
    replicated_bytes: int  # The size of the data that has one copy per process.
    shared_bytes: int = 0  # The size of the data that has one copy per machine.

    def compute_bytes_per_process(self, process_count: int) -> int:
        """Return the memory use of each of `process_count` processes, excluding `shared_bytes`."""
        return _BASELINE_BYTES + self.replicated_bytes + self.partitioned_bytes // process_count

    def check_memory_limit(self, hint: str, comm: Communicator) -> None:
        """Raise `InputError` if the footprint exceeds the memory limit of any process of `comm`.

        `hint` names the options that reduce the non-partitioned memory. It is shown if more processes cannot help.
        """
        can_share = has_shared_memory_capacity(self.shared_bytes, comm)
        processes_per_machine = Counter(comm.machines)
        processes_per_copy = [processes_per_machine[machine] if can_share else 1 for machine in comm.machines]
        private_bytes = self.compute_bytes_per_process(comm.size)
        requirements = [private_bytes + self.shared_bytes // count for count in processes_per_copy]
        required_bytes, available_bytes = max(
            zip(requirements, _compute_process_limits(comm), strict=True), key=lambda pair: pair[0] - pair[1]
        )
        if required_bytes <= available_bytes:
            return
        fixed_bytes = required_bytes - self.partitioned_bytes // comm.size
        partition_capacity = available_bytes - fixed_bytes
        if partition_capacity > 0:
            hint = f"it needs {ceil_div(self.partitioned_bytes, partition_capacity)} processes at that limit"
        if not can_share:
            hint = (
                f"enlarge {_SHARED_MEMORY_PATH} to hold {format_bytes(self.shared_bytes)} of shared memory, or {hint}"
            )
        raise InputError(
            f"the job needs about {format_bytes(required_bytes)} per process on {format_count(comm.size, 'process')}, "
            f"but the memory limit per process is {format_bytes(available_bytes)}; {hint}"
        )
