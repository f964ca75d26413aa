"""Runs code in float64, whatever it casts to, so that two ways of summing agree even on extreme values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import _lru_cache_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqx.calling.namespaces import Namespace


class InFloat64(TorchDispatchMode):
    """It also notes the tensors that were read, by their ids, and the sizes of their axes."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.sizes: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*map(self._wide, args), **{name: self._wide(value) for name, value in (kwargs or {}).items()})
        return result.double() if isinstance(result, Tensor) and result.dtype is torch.float32 else result

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.read.add(id(value))
            self.sizes.update(value.shape)
            return value.double() if value.dtype is torch.float32 else value
        if isinstance(value, list):
            return list(map(self._wide, value))
        return torch.float64 if value is torch.float32 else value


@contextmanager
def forgetting_caches(namespace: Namespace) -> Iterator[None]:
    """A table that was cached in float64 must not be handed to the model later."""
    known = [(value, set(value)) for name, value in namespace.items() if type(value) is dict and name[:2] != "__"]
    try:
        yield
    finally:
        for table, keys in known:
            for key in table.keys() - keys:
                del table[key]
        for value in namespace.values():
            if type(value) is _lru_cache_wrapper:
                value.cache_clear()
