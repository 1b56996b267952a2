"""Tensor factorization over MPI: Boolean CP (DBTF) and completion (SALS and CDTF)."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from mpifact.api.fits import cdtf, dbtf, sals
    from mpifact.api.models import BooleanModel, CompletionModel
    from mpifact.api.results import explain, export, load, report
    from mpifact.api.stores import convert, generate
    from mpifact.errors import InputError

__all__ = [
    "BooleanModel", "CompletionModel", "InputError",
    "cdtf", "convert", "dbtf", "explain", "export", "generate", "load", "report", "sals",
]  # fmt: skip
_EXPORTS_BY_MODULE = {
    "api.fits": ("cdtf", "dbtf", "sals"),
    "api.models": ("BooleanModel", "CompletionModel"),
    "api.results": ("explain", "export", "load", "report"),
    "api.stores": ("convert", "generate"),
    "errors": ("InputError",),
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that the CLI can set thread counts and signal masks before NumPy is imported.
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"mpifact.{module_name}"), name)
    raise AttributeError(f"module 'mpifact' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
