"""What `.item()` gives during capture: something that acts as a Python number, and stays a tensor."""

import math
import operator
from collections.abc import Callable
from functools import partialmethod, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from seqx.exporter.capture.sizes import SYMBOLIC

if TYPE_CHECKING:
    from seqx.exporter.capture.values.reading import ValueReader

_KINDS = {(bool, torch.SymBool): torch.bool, (int, torch.SymInt): torch.int64, (float, torch.SymFloat): torch.float64}


class Number:
    """Holds a tensor with no axes, in Python's own precision."""

    __array_priority__ = 1000  # so that a NumPy scalar leaves arithmetic to this class

    def __init__(self, reader: "ValueReader", tensor: Tensor) -> None:
        self.reader, self.held, reader.has_numbers = reader, tensor, True

    def tensor(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """For a PyTorch call. `dtype` is for a float, which like Python's must not widen the other operands."""
        with self.reader.ledger.unseen():
            tensor = self.held.to(dtype if self.held.is_floating_point() else self.held.dtype, copy=True)
        return self.reader.ledger.step_index(tensor)

    def _apply(self, function: Callable[..., Any], swapped: bool, other: Any) -> Any:
        if isinstance(other, Tensor):
            operands = self.tensor(torch.promote_types(other.dtype, torch.float32)), other
            return function(*operands[:: -1 if swapped else 1])
        other = other.item() if isinstance(other, np.generic) else other
        if not is_number(other):
            return NotImplemented
        return compute(self.reader, function, *(self, other)[:: -1 if swapped else 1])

    def _alone(self, function: Callable[[Tensor], Tensor]) -> Any:
        return compute(self.reader, function, self)

    def __round__(self, digits: int | None = None) -> Any:
        return self._alone(_whole(torch.round) if digits is None else lambda x: x.double().round(decimals=digits))

    def __bool__(self) -> bool:
        return self.reader.truth(self.held, is_number=True)

    def __index__(self) -> int:
        return operator.index(self.reader.converted(self))

    __int__ = __hash__ = __index__

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        return np.array(float(self) if self.held.is_floating_point() else int(self), *args)

    def __float__(self) -> float:
        return float(self.reader.converted(self))

    def in_example(self) -> Any:
        with self.reader.building("item"):
            return self.reader.real(self.held).item()

    def __format__(self, spec: str) -> str:
        return format(self.in_example(), spec)

    def __repr__(self) -> str:
        return format(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its presence lets a number through PyTorch's argument parser, to `Interceptor`."""
        return NotImplemented


def is_number(value: Any) -> bool:
    return isinstance(value, (Number, int, float, *SYMBOLIC))


def python_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.bool else torch.float64 if dtype.is_floating_point else torch.int64


def held_by(value: Any) -> Tensor:
    """Any number as a tensor with no axes, in Python's precision."""
    if isinstance(value, Number):
        return value.held
    if isinstance(value, Tensor):
        return value.reshape(()).to(python_type(value.dtype), copy=True)
    return torch.scalar_tensor(value, dtype=next(dtype for kinds, dtype in _KINDS.items() if isinstance(value, kinds)))


def compute(reader: "ValueReader", function: Callable[..., Tensor], *numbers: Any) -> Any:
    """A real run does this in Python, so the ledger is not told."""
    with reader.ledger.unseen():
        tensors = list(map(held_by, numbers))
        if function not in (operator.and_, operator.or_, operator.xor):
            tensors = [tensor.long() if tensor.dtype is torch.bool else tensor for tensor in tensors]
        if function is operator.truediv or (function is operator.pow and _gives_a_float(reader, *tensors)):
            tensors = list(map(Tensor.double, tensors))
        return reader.number(function(*tensors))


def _gives_a_float(reader: "ValueReader", base: Tensor, exponent: Tensor) -> bool:
    return base.is_floating_point() or exponent.is_floating_point() or bool(reader.number(exponent < 0))


def _whole(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: (rounding(x) if x.is_floating_point() else x).long()


def _in_doubles(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: function(*map(Tensor.double, tensors))


def _first_that(beats: Callable[[Tensor, Tensor], Tensor], extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Python keeps the earlier of two that do not compare, as with a NaN."""

    def better(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(beats(new, old), new, old) if (old + new).is_floating_point() else extreme(old, new)

    return lambda *tensors: reduce(better, tensors)


_SMOOTH = ("sqrt", "exp", "expm1", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "atan", "erf", "pow")

# The functions that insist on a plain number, each with its form for tensors.
FORMS: dict[Any, Callable[..., Tensor]] = {
    int: Tensor.long,
    float: Tensor.double,
    bool: lambda x: x != 0,
    max: _first_that(operator.gt, torch.maximum),
    min: _first_that(operator.lt, torch.minimum),
    math.log: _in_doubles(lambda x, base=None: x.log() if base is None else x.log() / base.log()),
    math.fabs: _in_doubles(torch.abs),
    **{getattr(math, name): _whole(getattr(torch, name)) for name in ("floor", "ceil", "trunc")},
    **{getattr(math, name): _in_doubles(getattr(torch, name)) for name in (*_SMOOTH, "isnan", "isinf", "isfinite")},
}


def _define_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Number, f"__{name}__", partialmethod(Number._apply, getattr(operator, name), False))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor"):
        for prefix in ("", "r"):
            method = partialmethod(Number._apply, getattr(operator, name), bool(prefix))
            setattr(Number, f"__{prefix}{name.rstrip('_')}__", method)
    for name in ("neg", "pos", "abs"):
        setattr(Number, f"__{name}__", partialmethod(Number._alone, getattr(operator, name)))
    for name in ("floor", "ceil", "trunc"):
        setattr(Number, f"__{name}__", partialmethod(Number._alone, FORMS[getattr(math, name)]))


_define_operators()
