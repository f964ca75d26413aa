"""How many steps a value has in all, as a function of the sequence's length."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from seqx.exporter.ir.dims import TIME, Dim, is_static
from seqx.exporter.ir.targets import size_source


@dataclass(frozen=True)
class Length:
    """It grows by `rate * period` whenever the sequence grows by `period`."""

    formula: Dim
    rate: Fraction
    period: int

    @classmethod
    def of(cls, formula: Dim) -> "Length | None":
        try:
            return cls(formula, *_growth(formula))
        except _Uneven:
            return None

    def per(self, hop: int) -> int:
        return int(self.rate * hop)

    def over(self, hop: int, first: int = 0) -> np.ndarray:
        """Its values for a hop's worth of lengths. Below the shortest sequence they go on as the formula does."""
        values = eval(size_source(self.formula), {TIME.name: np.arange(first, first + hop)})  # numbers and operators
        return np.broadcast_to(np.floor(values + 1e-6), hop).astype(np.int64)


class _Uneven(Exception):
    pass


def _growth(size: Dim) -> tuple[Fraction, int]:
    if is_static(size) or size.is_Number:
        return Fraction(0), 1
    if size == TIME:
        return Fraction(1), 1
    kind = type(size).__name__
    if kind == "Add":
        rates, periods = zip(*map(_growth, size.args), strict=True)
        return sum(rates, Fraction(0)), math.lcm(*periods)
    if kind == "Mul" and len(size.args) == 2 and size.args[0].is_Rational:
        (rate, period), factor = _growth(size.args[1]), Fraction(size.args[0].p, size.args[0].q)
    elif kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and size.args[1].is_Integer:
        (rate, period), factor = _growth(size.args[0]), Fraction(1, int(size.args[1]))
    else:
        raise _Uneven
    return Fraction(0) if "Mod" in kind else rate * factor, math.lcm(period, (rate * factor).denominator)
