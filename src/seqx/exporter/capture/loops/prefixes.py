"""`x[:, : t + 1]`, which grows with the step. A sum or mean along it is a step of a running sum."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.ir.dims import is_static

GROWS = (
    "takes a slice that grows with the step, and does more than a sum or a mean along it. "
    "Carry a running value, or use cumsum"
)


def is_prefix(key: slice) -> bool:
    """Whether it runs from the start, and is never empty."""
    stop = key.stop
    if not isinstance(stop, Step) or stop.loop.is_over_rows or isinstance(key.start, Step):
        return False
    return not key.start and key.step is None and stop.sign == 1 and _first_value(stop) >= 1


def _first_value(step: Step) -> int:
    return step.offset if is_static(step.offset) else 0


class Prefix:
    def __init__(self, x: torch.Tensor, axis: int, last: Step) -> None:
        self._x, self._axis, self._last = x, axis, last
        self._contents = self._read()

    def _read(self) -> Any:
        with self._last.tracer.building("sum"):
            return self._last.tracer.read(self._x)

    def sum(self, dim: Any = None, keepdim: bool = False, axis: Any = None) -> torch.Tensor:
        dim = axis if dim is None else dim
        if not isinstance(dim, int) or dim % self._x.dim() != self._axis or self._read() is not self._contents:
            self._refuse()
        total = self._last.slice_of(self._x.cumsum(dim), dim).clone()
        return total.unsqueeze(dim) if keepdim else total

    def mean(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.sum(*args, **kwargs) / (self._last + 1).tensor()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sum, torch.mean) and isinstance(args[0], cls):
            return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})
        return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    def _refuse(self, *args: Any) -> NoReturn:
        self._last.tracer.refuse(GROWS)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __len__ = __iter__ = __bool__ = __neg__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = _refuse
    __hash__ = object.__hash__
