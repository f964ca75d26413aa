"""Spells sizes as only some lengths allow: at multiples of 8, `2 * (time // 2)` is `time`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv

_remainder: ContextVar[tuple[int, int]] = ContextVar("remainder", default=(0, 1))
assumed_remainder = _remainder.get


@contextmanager
def lengths_leaving(remainder: int, period: int) -> Iterator[None]:
    """Nodes that are built within this need a workspace of their own, since their shapes differ."""
    token = _remainder.set((remainder, period))
    try:
        yield
    finally:
        _remainder.reset(token)


def by_remainder(size: Any, length: sympy.Symbol) -> Any:
    remainder, period = _remainder.get()
    return _in_periods(size, length, remainder, period) if period > 1 and isinstance(size, sympy.Expr) else size


@lru_cache(maxsize=4096)
def _in_periods(size: Any, length: sympy.Symbol, remainder: int, period: int) -> Any:
    periods, terms = sympy.Dummy(integer=True, nonnegative=True), []
    size = size.xreplace({length: period * periods + remainder}).replace(FloorDiv, _in_lowest_terms)
    for term in sympy.Add.make_args(sympy.expand(size)):
        while term.as_coeff_Mul()[0] % period == 0 and term.as_powers_dict().get(periods, 0) >= 1:
            term = term / (period * periods) * (length - remainder)
        terms.append(term)
    return sympy.Add(*terms).xreplace({periods: FloorDiv(length, period)})


def _in_lowest_terms(size: Any, divisor: Any) -> Any:
    offset, rest = sympy.expand(size).as_coeff_Add()
    common = sympy.gcd(rest.as_content_primitive()[0], divisor) if divisor.is_Integer else 1
    return FloorDiv(rest / common + offset // common, divisor / common)
