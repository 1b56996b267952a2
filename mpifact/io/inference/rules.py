"""The rule engine of schema inference.

A decision is an ordered table of named rules. Each rule inspects the evidence and returns a `Verdict`, a `Question`,
or None if it does not apply. The first rule that applies decides, and the last rule of a table always applies.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from mpifact.errors import AmbiguousInputError, InputError


@dataclass(frozen=True)
class Verdict[T]:
    """The result of a decision, and a text description of its evidence."""

    value: T
    reason: str


@dataclass(frozen=True)
class Question:
    """The verdict that the input is ambiguous. `message` names the options that resolve the ambiguity."""

    message: str


type RuleResult[T] = Verdict[T] | Question | None


@dataclass(frozen=True)
class Rule[E, T]:
    """A named check of the evidence. `check` may raise InputError to reject the input."""

    name: str
    check: Callable[[E], RuleResult[T]]


@dataclass(frozen=True)
class Decision[E, T]:
    """Rules in order of precedence, from evidence of type `E` to a value of type `T`."""

    name: str
    rules: tuple[Rule[E, T], ...]
    format_value: Callable[[E, T], str]


@dataclass(frozen=True)
class DecisionRecord:
    """A description of one decision, for display."""

    decision: str
    rule: str
    verdict: str
    reason: str


_listener: ContextVar[Callable[[DecisionRecord], None] | None] = ContextVar("decision_listener", default=None)


@contextlib.contextmanager
def trace_decisions(listener: Callable[[DecisionRecord], None]) -> Iterator[None]:
    """Call `listener` with a record of each decision that is made inside the `with` block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def apply_rules[E, T](decision: Decision[E, T], evidence: E, is_traced: bool = True) -> T:
    """Return the value from the first rule of `decision` that applies to `evidence`.

    Raises AmbiguousInputError if that rule returns a `Question`. If `is_traced`, the result is also passed to the
    listener of `trace_decisions`.
    """
    listener = _listener.get() if is_traced else None
    for rule in decision.rules:
        try:
            result = rule.check(evidence)
            if isinstance(result, Question):
                raise AmbiguousInputError(result.message)
        except InputError as error:
            if listener:
                verdict = "ambiguous" if isinstance(error, AmbiguousInputError) else "invalid"
                listener(DecisionRecord(decision.name, rule.name, verdict, str(error)))
            raise
        if result is not None:
            if listener:
                verdict = decision.format_value(evidence, result.value)
                listener(DecisionRecord(decision.name, rule.name, verdict, result.reason))
            return result.value
    raise AssertionError(f"no rule of the decision {decision.name!r} applies")
