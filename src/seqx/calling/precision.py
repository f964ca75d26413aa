"""Runs a half-precision model in float32, which holds each of its weights exactly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from seqx.calling.preserving import tensors_of

HALVES = (torch.float16, torch.bfloat16)

_CASTS = "_seqx_casts"  # an attribute of a widened model, so that its copies have it too


@dataclass(slots=True)
class _Casts:
    any: bool | None = None  # whether the model's code asks for a half type; unknown until it has run


def is_widened(model: nn.Module) -> bool:
    return _CASTS in vars(model)


def widen(model: nn.Module) -> tuple[str, ...]:
    """Convert a model that has any half-precision parameter, for good. Returns the notes for its file."""
    found = sorted({str(weight.dtype) for weight in model.parameters() if weight.dtype in HALVES})
    if not found:
        return ()
    wide: dict[Any, Tensor] = {}  # so that two parameters on the same memory stay tied
    halves = _halves(model)
    memories = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in halves]
    for tensor, memory in zip(halves, memories, strict=True):
        if memory not in wide:
            with torch.inference_mode(tensor.is_inference()):
                wide[memory] = tensor.data.float()
        tensor.data = wide[memory]
    vars(model)[_CASTS] = _Casts()
    return (f"The model was converted from {', '.join(found)} to float32, and is checked in float32.",)


@contextmanager
def widened(model: nn.Module) -> Iterator[tuple[str, ...]]:
    """`widen` for the block. Afterwards each tensor has its own memory back, and nothing else was copied."""
    with ExitStack() as stack:
        for tensor in _halves(model):
            stack.callback(setattr, tensor, "data", tensor.data)
        if not is_widened(model):
            stack.callback(vars(model).pop, _CASTS, None)
        yield widen(model)


def _halves(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in tensors_of(model) if tensor.dtype in HALVES]


def as_input(model: nn.Module, value: Tensor) -> Tensor:
    """A file cannot take bfloat16, which NumPy lacks."""
    is_narrow = value.dtype is torch.bfloat16 or (value.dtype is torch.float16 and is_widened(model))
    return value.float() if is_narrow else value


def as_pairs(value: Tensor) -> Tensor:
    """A file holds complex numbers as their real and imaginary parts, on a last axis."""
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def from_pairs(value: Tensor, is_complex: bool) -> Tensor:
    return torch.view_as_complex(value.contiguous()) if is_complex and not value.is_complex() else value


@contextmanager
def without_half_casts(model: nn.Module) -> Iterator[None]:
    """For one call. Watching each operation takes time, so it ends if a model's first call asks for no half type."""
    casts = vars(model).get(_CASTS)
    if casts is None or casts.any is False:
        yield
        return
    with _Widening(casts):
        yield
    casts.any = bool(casts.any)


class _Widening(TorchDispatchMode):
    def __init__(self, casts: _Casts) -> None:
        super().__init__()
        self._casts = casts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.view.dtype and not func._schema.is_mutable:  # the first reads bits
            args, kwargs = tree_map(self._wide, (args, kwargs))
        return func(*args, **kwargs or {})

    def _wide(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in HALVES:
            return value
        self._casts.any = True
        # The default is float64 while the check looks for the model's own rounding.
        wide = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return value.to(wide) if isinstance(value, Tensor) else wide
