"""Run a command, and then print its peak resident set size in bytes. Under mpirun, each process prints one line.

Usage: peak.py COMMAND [ARGUMENT...]

Only process 0 counts shared memory. The other processes report the maximum sampled size of unshared memory.
"""

import os
import re
import sys
import time
from pathlib import Path

SAMPLE_INTERVAL_SECONDS = 0.01


def read_unshared_kibibytes(pid):
    """Return the resident set size of process `pid` in KiB, excluding shared memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|File):\s+(\d+)", status)))


def main():
    child_pid = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
    max_unshared_kibibytes = 0
    while True:
        exited_pid, wait_status, usage = os.wait4(child_pid, os.WNOHANG)
        if exited_pid:
            break
        max_unshared_kibibytes = max(max_unshared_kibibytes, read_unshared_kibibytes(child_pid))
        time.sleep(SAMPLE_INTERVAL_SECONDS)
    is_root = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0"
    peak_kibibytes = usage.ru_maxrss if is_root else max_unshared_kibibytes
    os.write(2, f"peak bytes: {1024 * peak_kibibytes}\n".encode())  # A single write, so that lines do not interleave.
    sys.exit(os.waitstatus_to_exitcode(wait_status))


if __name__ == "__main__":
    main()
