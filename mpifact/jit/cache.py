"""The on-disk cache of compiled kernels. This is the only module that uses numba's private cache interface."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from mpifact.common import log

_CHECKSUM_BYTES = hashlib.sha256().digest_size  # A cache file starts with the SHA-256 digest of its payload.


def enable_cache(dispatcher: Any) -> Any:
    """Attach the kernel cache to the numba `dispatcher`, and return the dispatcher."""
    dispatcher._cache = _KernelCache(dispatcher.py_func)
    return dispatcher


def get_cache_directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("MPIFACT_CACHE") or Path(user_cache, "mpifact"))


class _KernelCache(caching.NullCache):
    """A cache with one atomically written file per compiled kernel, named by a hash of the kernel's dependencies.

    numba's built-in cache shares an index file between signatures, which concurrent processes can corrupt, and it
    does not detect edits to the modules that a kernel imports.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._kernel_name = function.__qualname__
        self._source_path = Path(function.__code__.co_filename)

    def _get_path(self, signature: Any, context: Any) -> Path:
        processor = context.codegen().magic_tuple()
        key = (
            _hash_sources(self._source_path.parent),
            self._source_path.name,
            str(tuple(signature)),
            processor,
            numba.__version__,
            sys.version,
        )
        key_digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return get_cache_directory() / f"{self._kernel_name}-{key_digest[:24]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        content = b""
        with contextlib.suppress(OSError):
            content = self._get_path(signature, context).read_bytes()
        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:  # Corrupt machine code would crash the process.
            _log_compilation_once()
            return None
        rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        path = self._get_path(signature, compile_result.target_context)
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):  # If the cache is not writable, the next run recompiles.
            path.parent.mkdir(parents=True, exist_ok=True)
            payload = serialize.dumps(compile_result._reduce())
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            temporary_path.replace(path)


@functools.cache
def _hash_sources(package_directory: Path) -> str:
    """Return a digest of this package's sources and of the modules in `package_directory` that define compiled code."""
    jit_sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    package_sources = [path.read_bytes() for path in sorted(package_directory.glob("*.py"))]
    kernel_sources = [source for source in package_sources if b"jit.compiler" in source]
    return hashlib.sha256(b"".join(jit_sources + kernel_sources)).hexdigest()


@functools.cache
def _log_compilation_once() -> None:
    log.info("compiling kernels for this kind of job; later runs reuse them")
