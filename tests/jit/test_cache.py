"""The kernel cache has one entry per source version and CPU type."""

import os
import platform
import subprocess
import sys

import pytest

KERNEL_SOURCE = """
import logging
import numpy as np
from mpifact.jit.compiler import compile_kernel
from mpifact.jit.vectors import load, reduce_add
from helpers import scale_value

@compile_kernel
def sum_first_four(array):
    return scale_value(reduce_add(load(array, 0, 4)))

logging.basicConfig(level="INFO")
print(sum_first_four(np.arange(8.0)))
"""
HELPER_TEMPLATE = """
from mpifact.jit.compiler import compile_helper

@compile_helper
def scale_value(value):
    return {} * value
"""


@pytest.fixture
def run_kernel(tmp_path):
    def run_subprocess(scale=1, **environment):
        """Return the kernel's result in a new process, and whether that process compiled it."""
        (tmp_path / "kernels.py").write_text(KERNEL_SOURCE)
        (tmp_path / "helpers.py").write_text(HELPER_TEMPLATE.format(scale))
        environment = os.environ | environment | {"MPIFACT_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(
            [sys.executable, "-B", "kernels.py"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        return float(result.stdout), "compiling" in result.stderr

    return run_subprocess


@pytest.mark.slow
def test_rerun_hits_cache_and_helper_edit_invalidates_it(run_kernel):
    assert [run_kernel(scale) for scale in (1, 1, 2, 2)] == [(6, True), (6, False), (12, True), (12, False)]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86 CPU names")
def test_cache_has_separate_entries_per_cpu_type(run_kernel):
    sse_environment = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2"}
    results = [run_kernel(**environment) for environment in ({}, sse_environment, {}, sse_environment)]
    assert results == [(6, True), (6, True), (6, False), (6, False)]
