"""Decorators that compile kernels with numba.

A kernel may be a closure over integers, such as a row width, which the compiler treats as constants.
It may call only helpers from its own package and from this one, because the cache key hashes only those sources.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba

from mpifact.jit.cache import enable_cache

_NUMBA_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a cached kernel that Python can call.

    The kernel releases the GIL, so other threads can acknowledge a signal and renew a lease while it runs.
    """
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    # Machine code is linked by symbol name, so each specialisation needs a unique name.
    function.__qualname__ = "_".join([function.__name__, *map(str, constants)])
    return enable_cache(numba.njit(nogil=True, **_NUMBA_OPTIONS)(function))


def compile_helper(function: Callable[..., Any], allocates: bool = False) -> Callable[..., Any]:
    """Return `function` as a helper that is inlined into the kernels that call it.

    Reference counting is disabled unless `allocates` is true: it costs two atomic operations per array per call.
    """
    return numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=allocates, **_NUMBA_OPTIONS)(function)


compile_allocating_helper = functools.partial(compile_helper, allocates=True)
