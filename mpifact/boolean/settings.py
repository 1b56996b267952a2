"""The settings of a Boolean fit."""

import math
from dataclasses import dataclass
from typing import Literal

from mpifact.errors import require
from mpifact.runtime.settings import FitSettings
from mpifact.settings import to_option_name
from mpifact.storage import limits

MAX_CACHE_RANK = 20  # The upper bound on `cache_rank`. A cache table has 2**cache_rank rows.


@dataclass(frozen=True)
class BooleanSettings(FitSettings):
    iterations: int = 50
    init: Literal["fibers", "random"] = "fibers"
    starts: int = 1
    cache_rank: int | None = None
    one_weight: float = 1.0
    effort: float = 1.0
    core: tuple[int, ...] | None = None
    exact: bool = False
    min_size: tuple[int, ...] | None = None
    undirected: tuple[str, ...] | None = None

    def validate(self) -> None:
        super().validate()
        self.require_at_least(1, "starts", "cache_rank")
        self.require_at_least(0, "effort")
        require(self.one_weight > 0, f"--one-weight must be > 0, got {self.one_weight}")
        require(
            (self.cache_rank or 0) <= MAX_CACHE_RANK, f"--cache-rank must be <= {MAX_CACHE_RANK}, got {self.cache_rank}"
        )
        if self.core:
            require(min(self.core) > 0, f"--core must be >= 1 in every mode, got {_format_values(self.core)}")
            cell_count = math.prod(self.core)
            require(
                cell_count <= limits.MAX_RANK, f"--core must have at most {limits.MAX_RANK} cells, got {cell_count}"
            )
        if self.min_size:
            require(
                min(self.min_size) > 0, f"--min-size must be >= 1 in every mode, got {_format_values(self.min_size)}"
            )
        if self.undirected:
            require(
                len(self.undirected) == 2,
                f"--undirected requires two modes, as in --undirected=1,2; got {_format_values(self.undirected)}",
            )
        self._validate_combinations()

    def _validate_combinations(self) -> None:
        if self.rank == "auto":
            require(self.core is None, "--rank=auto cannot be combined with --core, which sets the size of the model")
            require(self.init == "fibers", f"--rank=auto requires --init=fibers, got {self.init}")
            require(self.starts == 1, f"--rank=auto grows a single model and requires --starts=1, got {self.starts}")
        for name in ("exact", "min_size", "undirected"):
            if getattr(self, name):
                option = to_option_name(name)
                require(self.init == "fibers", f"{option} requires --init=fibers, got {self.init}")
                require(not self.core, f"{option} applies to CP models and cannot be combined with --core")
        if self.exact:
            require(
                self.one_weight == 1,
                f"--exact allows no false positives and cannot be combined with --one-weight={self.one_weight}",
            )


def _format_values(values: tuple[int | str, ...]) -> str:
    return ",".join(map(str, values))
