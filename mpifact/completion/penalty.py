"""The hyperparameters of a penalized loss."""

from dataclasses import dataclass, replace
from typing import Any

from mpifact.completion.settings import DEFAULT_POOLING, CompletionSettings
from mpifact.runtime.serialization import serializable

_UNTUNED_LAMBDA = 1e-7  # A lambda that keeps the equations nonsingular, and is too small to bias an exact fit.
_INITIAL_BIAS_LAMBDA = 3.0


@serializable("completion.penalty")
@dataclass(frozen=True)
class Penalty:
    """A column a costs lambda (sum of w a^2 - pooling (sum of w a)^2 / sum of w) or, if `is_l1`, lambda (sum of w |a|).

    A row's w is its entry count to the power `count_exponent`. Pooling shrinks rows towards that fraction of their
    mean, and not towards 0. The last two fields select the likelihood: see `create_likelihood`.
    """

    lambda_: float
    count_exponent: bool | float = False  # The summary's "weighted": False for 0, True for 1, or a fractional exponent.
    lambda_bias: float | None = None  # The lambda of the biases; None for a model with no biases.
    is_bias_weighted: bool = False  # Whether `lambda_bias` is multiplied by a row's entry count.
    pooling: float = 0.0
    is_l1: bool = False
    is_nonnegative: bool = False
    robust_scale: float = 0.0  # If above 0, the scale of a Student-t loss that replaces squared errors.
    absent_weight: float = 0.0

    @classmethod
    def from_settings(cls, settings: CompletionSettings) -> Penalty:
        """Return the penalty that `settings` request, with biases, and with initial values for unset options."""
        is_l1 = settings.penalty == "l1"
        pooling = settings.pooling
        if pooling is None:
            pooling = DEFAULT_POOLING if settings.lambda_ is None and not is_l1 else 0.0
        return cls(
            lambda_=settings.lambda_ or 0.0,
            count_exponent=bool(settings.weighted),
            lambda_bias=_INITIAL_BIAS_LAMBDA if settings.lambda_bias is None else settings.lambda_bias,
            is_bias_weighted=_is_bias_weighted(settings.weighted, settings.lambda_bias),
            pooling=pooling,
            is_l1=is_l1,
            is_nonnegative=settings.nonneg,
        )

    @classmethod
    def create_untuned(cls, settings: CompletionSettings) -> Penalty:
        """Return the penalty of a fit with no search, in which a lambda that is unset in `settings` is negligible."""
        lambda_ = _UNTUNED_LAMBDA if settings.lambda_ is None else settings.lambda_
        lambda_bias = _UNTUNED_LAMBDA if settings.lambda_bias is None else settings.lambda_bias
        has_biases = settings.model == "bias"
        return replace(cls.from_settings(settings), lambda_=lambda_, lambda_bias=lambda_bias if has_biases else None)

    @classmethod
    def from_summary(cls, summary: dict[str, Any]) -> Penalty:
        """Return the penalty in a model's `summary`, with lambda on the data's scale."""
        settings = summary["settings"]
        return cls(
            lambda_=summary["lambda"],
            count_exponent=summary["weighted"],
            lambda_bias=summary["lambda_bias"] if summary["model"] == "bias" else None,
            is_bias_weighted=_is_bias_weighted(settings["weighted"], settings["lambda_bias"]),
            pooling=summary["pooling"],
            is_l1=settings["penalty"] == "l1",
            is_nonnegative=settings["nonneg"],
            absent_weight=summary.get("absent_weight", 0.0),
        )

    @property
    def has_biases(self) -> bool:
        return self.lambda_bias is not None

    def compute_lambda_scale(self, value_scale: float, order: int) -> float:
        """Return the factor on lambda that keeps the solution the same if values are multiplied by `value_scale`."""
        return value_scale ** (2 - (1 if self.is_l1 else 2) / order)


def _is_bias_weighted(weighted: bool | None, lambda_bias: float | None) -> bool:
    """Return whether the option `weighted` applies to the biases, which requires an explicit `lambda_bias`."""
    return bool(weighted) and lambda_bias is not None
