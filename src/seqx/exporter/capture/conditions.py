"""From the conditions that a trace relies on to the limits within which they all hold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy

from seqx.errors import ExportError
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.runtime.size_limits import SizeLimits

HUGE = 2**31
_DENSE = 2**16  # every size below this is tried
_LONGEST_PERIOD = 4096
_DIVISIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
}
NUMPY_FORMS = {
    **_DIVISIONS,
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
    "TruncToInt": np.trunc,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "ToFloat": np.float64,
}
_ADVICE = (
    "\nTo let it vary, use `x.shape[i]` as a number: not for `[item] * length`, `.tolist()` or a NumPy array. "
    "Loop with `for t in range(length)`."
)
_SUBJECTS = {
    "min_length": "The length is at least",
    "max_length": "The length is at most",
    "min_batch": "The batch size is at least",
    "max_batch": "The batch size is at most",
}


class Tied(ExportError):
    """The trace does not hold for other sizes of this axis. It may for lengths that differ by the `period`."""

    def __init__(self, message: str, axis: str, period: int = 1) -> None:
        super().__init__(message)
        self.axis, self.period = axis, period


@dataclass(frozen=True, kw_only=True)
class Limits(SizeLimits):
    causes: dict[str, str] = field(default_factory=dict)  # by the name of each limit that is set
    branches: frozenset[str] = field(default=frozenset(), compare=False)  # the causes that are an `if` of the model's
    asks_remainder: bool = field(default=False, compare=False)  # in such an `if`
    needs: Mapping[Any, str] = field(default_factory=dict, compare=False)  # the conditions of the graph's own ops
    assumed: tuple[int, int] | None = None  # the remainder and period by which the graph's sizes were simplified

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.causes.values())

    def taking(self, other: "Limits", name: str) -> "Limits":
        """With one limit, and its cause, from the other."""
        causes = {
            key: note
            for source in (self, other)
            for key, note in source.causes.items()
            if (key == name) == (source is other)
        }
        names = (name, "length_remainders") if name == "length_period" else (name,)
        return replace(self, causes=causes, **{each: getattr(other, each) for each in names})

    def __and__(self, other: "Limits") -> "Limits":
        result = self
        for name in ("min_length", "min_batch"):
            if getattr(other, name) > getattr(self, name):
                result = result.taking(other, name)
        for name in ("max_length", "max_batch"):
            if (getattr(other, name) or HUGE) < (getattr(self, name) or HUGE):
                result = result.taking(other, name)
        both = self._remainders(other, all)
        return result if both == _rule_of(self) else replace(result.taking(other, "length_period"), **both)

    def with_remainders_of(self, other: "Limits") -> "Limits":
        """With the other's remainders as well as its own."""
        either = replace(self, **self._remainders(other, any))
        return either if either.remainder_rule else either.taking(Limits(), "length_period")

    def _remainders(self, other: "Limits", combine: Callable[[list[bool]], bool]) -> dict[str, Any]:
        period = math.lcm(self.length_period, other.length_period)
        return _shortest_rule(
            np.array([combine([self.has_remainder(n), other.has_remainder(n)]) for n in range(period)])
        )

    def other_remainder(self, near: int) -> int | None:
        """A length within its bounds, and near this one, that only its remainder rules out."""
        lengths = (near + sign * gap for gap in range(1, self.length_period) for sign in (1, -1))
        bounds = replace(self, length_period=1, length_remainders=(0,))
        return next((n for n in lengths if n > 1 and bounds.takes_length(n) and not self.has_remainder(n)), None)


def _rule_of(limits: SizeLimits) -> dict[str, Any]:
    return {"length_period": limits.length_period, "length_remainders": limits.length_remainders}


def _shortest_rule(allowed: np.ndarray) -> dict[str, Any]:
    """From whether each length of one period, counted from 0, is allowed."""
    period = next(n for n in sympy.divisors(len(allowed)) if (allowed == np.roll(allowed, n)).all())
    return {"length_period": period, "length_remainders": tuple(np.flatnonzero(allowed[:period]).tolist())}


def limits_of(conditions: Mapping[Any, str], hints: Mapping[sympy.Symbol, int], start: Limits) -> Limits:
    """`conditions` gives each one's line. The limits lie around the sizes in `hints`."""
    limits = start
    for condition, line in conditions.items():
        symbol = BATCH if condition.free_symbols == {BATCH} else TIME
        alone = sizes_where(condition, symbol, hints[symbol], hints[BATCH])
        said = {name: f"{subject} {getattr(alone, name)}" for name, subject in _SUBJECTS.items()}
        said["length_period"] = f"The length is {(limits & alone).remainder_rule}"
        causes = {name: f"{what}, because {line} relies on {condition}." for name, what in said.items()}
        limits &= replace(alone, causes=causes)
        if is_single(limits, symbol):
            noun = "batch size" if symbol == BATCH else "length"
            advice = _ADVICE if isinstance(condition, sympy.Eq) and symbol in condition.args else ""
            raise Tied(f"{line} relies on {condition}, which holds for one {noun} alone.{advice}", symbol.name)
    unbounded = limits.taking(Limits(), "min_length")  # a multiple of 8 need not be told to be at least 8
    return unbounded if unbounded.fitted_length(1) == limits.fitted_length(1) else limits


def is_single(limits: SizeLimits, symbol: sympy.Symbol) -> bool:
    if symbol == BATCH:
        return limits.min_batch >= (limits.max_batch or HUGE)
    return limits.min_length >= (limits.max_length or HUGE) or limits.fitted_length(1) == limits.fitted_length(HUGE)


@lru_cache(maxsize=1024)
def sizes_where(condition: Any, symbol: sympy.Symbol, hint: int, batch: int) -> Limits:
    """The widest range around the hint in which the condition holds, for all lengths there or for some remainders."""
    function = sympy.lambdify((BATCH, TIME), condition, [NUMPY_FORMS, "numpy"])
    divisions = [part for part in condition.atoms(sympy.Function) if type(part).__name__ in _DIVISIONS]
    least = 2 if symbol == BATCH else max(batch, 2)
    divides_batch = symbol == TIME and any(part.has(BATCH) for part in divisions)
    others = [*range(least, least + (32 if divides_batch else 2 if divisions else 1)), 2**20]

    def holds(sizes: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # a divisor such as `time // 8` is 0 at some of the sizes that are tried
            answers = [function(*((sizes, other) if symbol == BATCH else (other, sizes))) for other in others]
        return np.broadcast_to(reduce(np.logical_and, answers), sizes.shape)

    constants = [min(abs(int(atom)), HUGE) for atom in condition.atoms(sympy.Integer)]  # sys.maxsize would overflow
    near_constants = [constant + shift for constant in constants for shift in range(-8, 9)]
    sizes = np.unique(np.clip([*range(1, _DENSE), *near_constants, hint, HUGE], 1, HUGE))
    try:
        answers = holds(sizes)
    except (NameError, TypeError):
        answers = np.zeros(len(sizes), bool)
    allowed = _pattern(answers[: _DENSE - 1], divisions) if symbol == TIME else np.array([True])
    allowed = allowed if allowed[hint % len(allowed)] else np.array([True])
    failing = sizes[~answers & allowed[sizes % len(allowed)]]
    low = int(failing[failing <= hint].max(initial=0)) + 1
    high, beyond = hint, int(failing[failing > hint].min(initial=HUGE + 1))
    while beyond - high > 1 and low <= hint:
        middle = (high + beyond) // 2
        period = np.arange(max(middle - len(allowed), high) + 1, middle + 1)
        passes = (holds(period) | ~allowed[period % len(allowed)]).all()
        high, beyond = (middle, beyond) if passes else (high, middle)
    if symbol == BATCH:
        return Limits(min_batch=low, max_batch=None if high == HUGE else high)
    return Limits(min_length=low, max_length=None if high == HUGE else high, **_shortest_rule(allowed))


def _pattern(answers: np.ndarray, divisions: list[Any]) -> np.ndarray:
    """Which remainders pass, if among long lengths the answers repeat. `answers` starts at length 1."""
    tail = answers[_DENSE // 2 - 1 :]
    if divisions and tail.any() and not tail.all():
        for period in range(2, _LONGEST_PERIOD + 1):
            if tail[period] == tail[0] and np.array_equal(tail[period:], tail[:-period]):
                return np.roll(tail[:period], _DENSE // 2)
    return np.array([True])
