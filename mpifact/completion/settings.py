"""The settings of a completion fit."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from mpifact.common import ceil_div
from mpifact.errors import require
from mpifact.runtime.settings import FitSettings

# The default limit on the subset size. The cost per entry is quadratic in that size, so higher ranks are split.
DEFAULT_SUBSET_SIZE = 32
MAX_SUBSET_SIZE = 128  # The maximum number of components in one row solve.
INITIAL_AUTO_RANK = 8  # The first rank that --rank=auto tries.
MAX_AUTO_RANK = 64  # The default limit of the search for --rank=auto.
DEFAULT_POOLING = 0.9  # The prior mean of a row, as a fraction of its mode's mean row.
MIN_ENTRIES_FOR_VALIDATION = 50  # The entry count below which a validation set is too small for model selection.
INTERVAL_Z_SCORE = 1.645  # The half-width of a 90% interval, in standard deviations.
BATCH_WIDTH = 16  # Initialization and model selection may activate this many columns, even if --subset is smaller.


@dataclass(frozen=True)
class CompletionSettings(FitSettings):
    """The options of `sals` and `cdtf`. CDTF is SALS with `subset` = 1."""

    rank: int | Literal["auto"] | None = None  # type: ignore[assignment]
    init: Literal["spectral", "random", "model"] = "spectral"
    implicit: bool | None = None
    absent_weight: float | None = None
    model: Literal["parafac", "bias"] | None = None
    lambda_: float | None = None
    lambda_bias: float | None = None
    weighted: bool | None = None
    pooling: float | None = None
    penalty: Literal["l2", "l1"] = "l2"
    nonneg: bool = False
    subset: int | None = None
    inner: int = 1
    single: bool = False
    coupled_mode: str = "1"
    coupled_shape: tuple[int, ...] | None = None
    coupled_weight: float = 1.0
    range: Literal["none"] | tuple[float | None, ...] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.range, tuple | list):
            bounds = [None if bound in (-math.inf, math.inf) else bound for bound in self.range]
            object.__setattr__(self, "range", bounds)
        super().__post_init__()

    @property
    def has_default_penalty(self) -> bool:
        """Whether no penalty option is set."""
        penalty_options = self.lambda_, self.lambda_bias, self.weighted, self.pooling
        return self.penalty == "l2" and all(option is None for option in penalty_options)

    def can_learn_priors(self, entry_count: int) -> bool:
        """Return whether no penalty option is set, and `entry_count` is large enough for a validation set."""
        return entry_count >= MIN_ENTRIES_FOR_VALIDATION and self.has_default_penalty

    def resolve_rank(self, entry_count: int, saved_rank: object) -> CompletionSettings:
        """Return these settings with the default `rank` resolved: "auto" if priors are learned or absent cells count.

        If the priors are learned, a run whose `saved_rank` is the fixed default keeps it, as every 0.2.0 run must.
        """
        is_auto = (self.can_learn_priors(entry_count) and saved_rank != FitSettings.rank) or self.has_absent
        default_rank: int | Literal["auto"] = FitSettings.rank
        if is_auto and not self.is_published_algorithm:
            default_rank = "auto"
        return replace(self, rank=self.rank or default_rank)

    @property
    def has_rank_search(self) -> bool:
        return self.rank == "auto" or bool(self.rank_limit)

    @property
    def rank_limit(self) -> int | None:
        """`rank` if it is only an upper bound for the rank search, and otherwise None.

        A rank above MAX_SUBSET_SIZE is an upper bound, unless `lambda_` is set or the fit is a warm start. The
        components that the search does not select remain zero.
        """
        can_search = self.lambda_ is None and self.init != "model"
        return self.rank if isinstance(self.rank, int) and self.rank > MAX_SUBSET_SIZE and can_search else None

    @property
    def has_absent(self) -> bool:
        """Whether absent cells contribute to the loss as zeros."""
        return bool(self.implicit) or self.absent_weight is not None

    @property
    def bias_options(self) -> list[bool]:
        """Whether each candidate model has biases, with the candidate that is more likely to be selected first."""
        return [self.model == "bias"] if self.model else [not self.nonneg, self.nonneg]

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.range if isinstance(self.range, tuple) else (None, None)
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def is_published_algorithm(self) -> bool:
        """Whether the options fix every hyperparameter, so that the fit runs only the published algorithm."""
        has_fixed_model = self.model == "parafac" or (self.model is not None and self.lambda_bias is not None)
        return self.lambda_ is not None and has_fixed_model and self.init != "spectral" and self.rank != "auto"

    def get_subset_size(self, rank: int) -> int:
        """Return the number of components in each ALS subset, for a model of `rank` components.

        Unless `subset` is set, the components are split evenly into the minimum number of subsets.

        >>> [CompletionSettings().get_subset_size(rank) for rank in (10, 32, 33, 100)]
        [10, 32, 17, 25]
        """
        if self.subset:
            return min(self.subset, rank)
        return _compute_balanced_size(rank, MAX_SUBSET_SIZE if self.has_absent else DEFAULT_SUBSET_SIZE)

    def get_sampling_subset_size(self, rank: int) -> int:
        """Return the number of components in each Gibbs subset, for a model of `rank` components.

        It is larger than for ALS, because jointly drawn columns mix faster and their prior can model their covariance.
        """
        if self.subset:
            return min(max(self.subset, BATCH_WIDTH), rank)
        return _compute_balanced_size(rank, MAX_SUBSET_SIZE)

    def validate(self) -> None:
        super().validate()
        self.require_at_least(0, "lambda_", "lambda_bias", "pooling")
        if isinstance(self.range, tuple):
            range_text = ",".join("" if bound is None else str(bound) for bound in self.range)
            require(
                len(self.range) == 2 and self.bounds[0] < self.bounds[1],
                f"--range must be 'none' or LOW,HIGH with LOW < HIGH (either may be empty), got '{range_text}'",
            )
        require(
            self.absent_weight is None or 0 < self.absent_weight <= 1,
            f"--absent-weight must be > 0 and <= 1, got {self.absent_weight}",
        )
        require(self.coupled_weight > 0, f"--coupled-weight must be > 0, got {self.coupled_weight}")
        require((self.pooling or 0) < 1, f"--pooling must be < 1, got {self.pooling}")
        require(
            not self.pooling or self.penalty == "l2",
            f"--pooling={self.pooling} cannot be combined with --penalty=l1 because it shifts an L2 penalty",
        )
        self.require_at_least(1, "subset", "inner")
        require((self.subset or 0) <= MAX_SUBSET_SIZE, f"--subset must be <= {MAX_SUBSET_SIZE}, got {self.subset}")
        if self.subset != 1:
            reason = "has a closed-form update only for one column at a time; use cdtf"
            require(self.penalty == "l2", f"--penalty=l1 {reason}")
            require(not self.nonneg, f"--nonneg {reason}")
        require(
            self.model != "parafac" or self.lambda_bias is None,
            f"--lambda-bias={self.lambda_bias} cannot be combined with --model=parafac, which has no biases",
        )


def _compute_balanced_size(rank: int, max_size: int) -> int:
    """Return the size that splits `rank` components evenly into the minimum number of subsets of at most `max_size`."""
    return ceil_div(rank, ceil_div(rank, max_size))
