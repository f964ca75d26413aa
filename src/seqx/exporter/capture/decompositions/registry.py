"""The table of decompositions, by ATen name."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def current_tracer() -> Any:
    """The one that is running this decomposition."""
    return _get_current_dispatch_mode()


def in_floats(function: Callable[..., Any], least: torch.dtype = torch.float32) -> Callable[..., Any]:
    """Integers give float32, and a narrow result is rounded only once, as in PyTorch's own kernels."""

    @functools.wraps(function)
    def widened(x: Tensor, *args: Any, **options: Any) -> Any:
        dtype = x.dtype if x.is_floating_point() else torch.float32
        wide = torch.promote_types(dtype, least)
        result = function(x.to(dtype).to(wide), *args, **options)
        return result.to(dtype) if result is not NotImplemented and result.dtype is wide else result

    return widened
