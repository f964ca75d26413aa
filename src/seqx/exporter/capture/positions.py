"""Finds the numbers that a function measures its sizes and positions against, such as a window or a period."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from seqx.calling.namespaces import Namespace, with_builtins
from seqx.exporter.capture.python_builtins import posing_as

_numbers: ContextVar[set[float]] = ContextVar("numbers")
_GIVEN_SHAPES = ("view", "reshape", "unflatten", "layer_norm", "rms_norm")  # they fail on any other, and hide nothing


def _note(value: Any, kinds: tuple[type, ...] = (int, float)) -> None:
    if isinstance(value, slice):
        for bound in (value.start, value.stop, value.step):
            _note(bound)
    elif type(value) in kinds and math.isfinite(value) and abs(value) != sys.maxsize:
        _numbers.get(set()).add(abs(value))


class Position(int):
    """A size, or a whole number computed from one."""


def _noting(name: str) -> Callable[..., Any]:
    def method(self: Position, *others: Any) -> Any:
        for other in others:
            _note(other)
        result = getattr(int, name)(self, *others)
        return Position(result) if type(result) is int else result

    return method


for _name in "add sub mul floordiv truediv mod divmod pow and or xor lshift rshift".split():  # noqa: SIM905
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Position, _method, _noting(_method))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"):
    setattr(Position, f"__{_name}__", _noting(f"__{_name}__"))


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in () if getattr(func, "__name__", "") in _GIVEN_SHAPES else tree_leaves((args, kwargs)):
            _note(value, (int,))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size(map(Position, result))
        return Position(result) if func in (torch.Tensor.size, torch.Tensor.numel) else result


class _Range(list[Position]):
    def __init__(self, *bounds: Any) -> None:
        for bound in bounds:
            _note(bound)
        super().__init__(map(Position, range(*map(operator.index, bounds))))


_BUILTINS = {
    "range": posing_as(range, _Range),
    "len": lambda items: Position(len(items)),
    "int": posing_as(int, lambda *args: args[0] if args and type(args[0]) is Position else int(*args)),
    "enumerate": posing_as(enumerate, lambda items, start=0: ((Position(i), v) for i, v in enumerate(items, start))),
}


@contextmanager
def numbers_that_meet_positions(namespaces: list[Namespace], numbers: set[float]) -> Iterator[None]:
    """Adds to `numbers` what the code combines with a size or an index, and each whole number that it gives PyTorch."""
    token = _numbers.set(numbers)
    try:
        with with_builtins(namespaces, _BUILTINS), _Sizes():
            yield
    finally:
        _numbers.reset(token)
