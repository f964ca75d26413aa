"""Sees where a real run cuts time into chunks: it divides the length, strides over it, or splits or slices by a size.

A width that happens to equal the length looks the same. Only a cut whose length changes with the run's is of time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqx.calling.namespaces import Namespace, with_builtins
from seqx.exporter.capture.location import Site, user_site
from seqx.exporter.capture.python_builtins import posing_as


class Cut(NamedTuple):
    site: Site
    size: int


Report = Callable[[Cut, int], None]  # is also given the length that was cut


class _Watcher(TorchFunctionMode):
    def __init__(self, length: int, report: Report) -> None:
        super().__init__()
        self._length, self._lengths, self._report = length, {length}, report

    def cut(self, length: int, size: Any) -> None:
        if type(size) is int and size > 1:
            self._lengths.add(self._length + -self._length % size)  # to which the model may now pad
            self._report(Cut(user_site(), size), int(length))

    def _marked(self, size: int) -> int:
        return _Length(size) if size in self._lengths else size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if isinstance(result, torch.Size):
            return torch.Size(map(self._marked, result))
        if func is Tensor.size:
            return self._marked(result)
        if name in ("view", "reshape", "unflatten", "split", "unfold") and args and isinstance(args[0], Tensor):
            self._note_split(name, args[0].shape, [*args[1:], *(kwargs or {}).values()], result)
        if name == "__getitem__" and type(args[1]) is tuple:
            self._note_slices(args[0].shape, args[1])
        return result

    def _note_slices(self, shape: torch.Size, keys: tuple[Any, ...]) -> None:
        """`x[:, start : start + size]` where a loop begins."""
        axis = 0
        for place, key in enumerate(keys := tuple(key for key in keys if key is not None)):
            is_first = type(key) is slice and type(key.start) is int and key.start == 0
            if is_first and shape[axis] in self._lengths:
                self.cut(shape[axis], key.stop)
            axis = len(shape) - len(keys) + place + 1 if key is Ellipsis else axis + 1

    def _note_split(self, name: str, before: torch.Size, options: list[Any], result: Any) -> None:
        if name == "split":
            axis = options[1] if len(options) > 1 else 0
            if type(axis) is int and before[axis] in self._lengths:
                self.cut(before[axis], options[0])
            return
        after = result.shape
        for axis, size in enumerate(before):
            if size in self._lengths and len(after) > len(before) and after[:axis] == before[:axis]:
                inner = after[-1] if name == "unfold" else after[axis + 1]
                self.cut(size, inner if after[axis] * inner == size else None)


_watcher: ContextVar[_Watcher | None] = ContextVar("watcher", default=None)


class _Length(int):
    """The length, or a whole number computed from it."""


def _keeping(name: str, divides: bool) -> Callable[..., Any]:
    def method(self: _Length, *others: Any) -> Any:
        if divides and (watcher := _watcher.get()):
            watcher.cut(self, others[0])
        result = getattr(int, name)(self, *others)
        return _Length(result) if type(result) is int and not divides else result

    return method


_DIVISIONS = ("floordiv", "truediv", "mod", "divmod")
for _name in ("add", "radd", "sub", "rsub", "neg", *_DIVISIONS):
    setattr(_Length, f"__{_name}__", _keeping(f"__{_name}__", _name in _DIVISIONS))


def _range(*bounds: Any) -> range:
    if len(bounds) == 3 and type(bounds[1]) is _Length and (watcher := _watcher.get()):
        watcher.cut(bounds[1], bounds[2])
    return range(*bounds)


@contextmanager
def watching_cuts(namespaces: list[Namespace], length: int, report: Report) -> Iterator[None]:
    watcher = _Watcher(length, report)
    token = _watcher.set(watcher)
    try:
        with with_builtins(namespaces, {"range": posing_as(range, _range)}), watcher:
            yield
    finally:
        _watcher.reset(token)
