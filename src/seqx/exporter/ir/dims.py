"""Sizes: plain integers, or formulas in batch and time."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

from seqx.errors import ExportError
from seqx.exporter.ir.periods import by_remainder
from seqx.runtime import manifest

BATCH, TIME, CAPACITY = sympy.symbols([manifest.BATCH, manifest.TIME, manifest.CAPACITY], positive=True, integer=True)

Dim = Any  # int or sympy.Expr; sympy has no useful types
Shape = tuple[Dim, ...]
Axes = tuple[int | None, ...]


def capacity_for(window: int | None) -> sympy.Symbol:
    """Caches that keep equally many steps have one size."""
    return CAPACITY if window is None else sympy.Symbol(f"{manifest.CAPACITY}_{window}", positive=True, integer=True)


def tidy(size: Dim) -> Dim:
    """One spelling for each size, so that `==` compares meanings."""
    if isinstance(size, sympy.Basic) and not size.is_Symbol:
        size = by_remainder(size, TIME)
        size = sympy.expand(size.replace(lambda part: type(part).__name__ == "FloorDiv", _with_least_offset))
        return int(size) if size.is_Integer else size
    return size


def _with_least_offset(division: Dim) -> Dim:
    """`(time - 1) // 2` is `(time + 1) // 2 - 1`."""
    (offset, rest), divisor = division.args[0].as_coeff_Add(), division.args[1]
    if not (offset.is_Integer and divisor.is_Integer) or 0 <= offset < divisor:
        return division
    return division.func(rest + offset % divisor, divisor) + offset // divisor


def is_static(*sizes: Dim) -> bool:
    return not any(isinstance(size, sympy.Basic) for size in sizes)


def mentions(size: Dim, symbol: sympy.Symbol) -> bool:
    return isinstance(size, sympy.Basic) and symbol in size.free_symbols


def axes_with(shape: Shape, symbol: sympy.Symbol) -> list[int]:
    return [axis for axis, size in enumerate(shape) if mentions(size, symbol)]


def at_most(small: Dim, large: Dim) -> bool:
    """Whether this is certain, for every batch and length."""
    gap = tidy(large - small)
    return bool(gap >= 0 if is_static(gap) else gap.is_nonnegative)


def product(sizes: Iterable[Dim]) -> Dim:
    return tidy(math.prod(sizes))


def quotient(size: Dim, divisor: Dim) -> Dim | None:
    """The exact quotient, if there always is one."""
    ratio = tidy(sympy.cancel(sympy.sympify(size) / divisor))
    return ratio if is_static(ratio) or ratio.is_integer else None


def floor_div(size: Dim, divisor: Dim) -> Dim:
    from torch.utils._sympy.functions import FloorDiv

    return size // divisor if is_static(size, divisor) else tidy(FloorDiv(sympy.sympify(size), sympy.sympify(divisor)))


def bind(size: Dim, values: Mapping[sympy.Symbol, int]) -> Dim:
    if is_static(size):
        return size
    return tidy(size.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], tidy(size), *shape[axis + 1 :])


class SizeMismatch(Exception):
    """Two sizes that must be equal, and are so only for the example."""


def common_shape(*shapes: Shape) -> Shape:
    result = []
    for sizes in zip(*shapes, strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            raise SizeMismatch(*sorted(distinct, key=str))
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def untranslatable(size: Dim) -> ExportError:
    return ExportError(f"The model computes the size {size}, which seqx cannot translate. Use + - * // and %.")


def spell(shape: Shape) -> manifest.Shape:
    return tuple(size if is_static(size) else str(size) for size in shape)
