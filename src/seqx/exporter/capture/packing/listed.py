"""Lengths that reach `pack_padded_sequence` by way of `.tolist()` or `.numpy()`. They keep their tensor with them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
from torch import Tensor

from seqx.exporter.capture.tracer import READS_A_VALUE, Tracer


class _List(list[int]):
    source: Tensor


class _Array(np.ndarray):
    source: Tensor

    def tolist(self) -> Any:
        values = super().tolist()
        return _with_source(_List(values), self.source) if hasattr(self, "source") else values


class _Unread:
    """In a trace, they are good for nothing else."""

    def __init__(self, source: Tensor, tracer: Tracer) -> None:
        self.source, self._tracer = source, tracer

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._tracer.refuse(READS_A_VALUE)

    __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __array__ = __add__ = __sub__ = __mul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (lambda: self) if name == "tolist" else self._refuse()


def source_of(lengths: Any) -> Any:
    return getattr(lengths, "source", lengths) if isinstance(lengths, _List | _Array | _Unread) else lengths


@contextmanager
def keeping_sources(tracer: Tracer | None) -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("tolist", "numpy"):
            stack.enter_context(patch.object(Tensor, name, partialmethod(_listed, getattr(Tensor, name), tracer)))
        yield


def _listed(x: Tensor, original: Any, tracer: Tracer | None, **options: Any) -> Any:
    if x.dim() != 1 or x.is_floating_point():
        return original(x, **options)
    if tracer:
        with tracer.building("tolist"):
            is_known = tracer.guesses or tracer.is_constant(x)
        return original(x, **options) if is_known else _Unread(x.clone(), tracer)
    values = original(x, **options)
    return _with_source(_List(values) if isinstance(values, list) else values.view(_Array), x.clone())


def _with_source(values: _List | _Array, source: Tensor) -> _List | _Array:
    values.source = source
    return values
