"""Handles the calls that PyTorch itself cannot take with a step index or a symbolic count."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from seqx.exporter.capture.location import user_site
from seqx.exporter.capture.loops.step_lists import Watched
from seqx.exporter.capture.loops.steps import LoopRunner, Step, Steps
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import KEEPS_STATE, READS_A_VALUE
from seqx.exporter.ir import ops
from seqx.exporter.ir.node import Node

_MEASURES = frozenset({"get_shape", "size", "numel", "len", "getitem", "narrow", "split", "unfold", "tril", "triu"})


class Interceptor(TorchFunctionMode):
    """A method named `on_NAME` takes the PyTorch call NAME, or declines it with NotImplemented."""

    def __init__(self, runner: LoopRunner) -> None:
        super().__init__()
        self.tracer, self.runner = runner.tracer, runner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tuple(map(self._plain, args)), {key: self._plain(v) for key, v in (kwargs or {}).items()}
        name = _name_of(func)
        self.tracer.ledger.visited.add(user_site())
        if self.tracer.loop and name in _MEASURES and args and isinstance(args[0], Traced):
            self.tracer.loop.measured.add(args[0].cell.node)
        if name in ("numpy", "tolist", "array", "format"):
            return self._value_of(func, name, *args, **kwargs)
        handler = getattr(self, f"on_{name}", None)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is not NotImplemented:
            return result
        if self.tracer.loop:
            args, kwargs = tree_map(lambda x: x.tensor() if isinstance(x, Step) else x, (args, kwargs))
        return func(*args, **kwargs)

    def _plain(self, value: Any) -> Any:
        return self.runner.lists.whole(value) if isinstance(value, Watched) else value

    def _value_of(self, func: Any, name: str, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self.tracer.building(name):
            if name != "format" and not self.tracer.guesses and not self.tracer.is_constant(x):
                self.tracer.refuse(READS_A_VALUE)
            value = func(self.tracer.real(x), *args, **kwargs)
        if isinstance(value, np.ndarray) and isinstance(x, Traced):
            value.flags.writeable = False  # the graph would miss the write
        return value

    def slice_at(self, x: torch.Tensor, axis: int, step: Any) -> torch.Tensor:
        if not isinstance(step, Step):
            return x.select(axis, step)
        axis, place = axis % x.dim(), (step.sign, step.offset)

        def recipe(source: Node) -> Node:
            return ops.Take(axis, *place)(source, step.loop.index)

        with self.tracer.building("indexing by the step"):
            twin = self.tracer.real(x)
            twin = twin.select(axis, step.position() % twin.shape[axis])
            return self.tracer.wrap(recipe(self.tracer.read(x)), twin, x, recipe)

    def on_select(self, input: torch.Tensor, dim: int, index: Any) -> Any:
        return self.slice_at(input, dim, index)

    def on_narrow(self, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
        if not isinstance(start, Step):
            return NotImplemented
        if not isinstance(length, int):
            self.tracer.refuse("takes a slice that grows with the step. Carry a running value, or use cumsum")
        parts = [self.slice_at(input, dim, start + shift).unsqueeze(dim) for shift in range(length)]
        return parts[0] if length == 1 else torch.cat(parts, dim)

    def on_getitem(self, x: torch.Tensor, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple) else [key]
        place = next((place for place, part in enumerate(keys) if _has_step(part)), None)
        if place is None:
            return NotImplemented
        part, from_end = keys[place], any(other is Ellipsis for other in keys[:place])
        passed = sum(other is not None for other in (keys[place:] if from_end else keys[:place]))
        axis = x.dim() - passed if from_end else passed
        if isinstance(part, Step):
            x, keys[place : place + 1] = self.slice_at(x, axis, part), []
        else:
            bounded = isinstance(part.start, Step) and isinstance(part.stop, Step) and part.step is None
            start = part.start if bounded else Step(self.tracer, self.tracer.loop)  # type: ignore[arg-type]
            x, keys[place] = self.on_narrow(x, axis, start, part.stop - start if bounded else None), slice(None)
        rest = self.on_getitem(x, tuple(keys))
        return x[tuple(keys)] if rest is NotImplemented else rest

    def on_setitem(self, x: torch.Tensor, key: Any, value: Any) -> Any:
        target = self.on_getitem(x, key)
        if target is NotImplemented:
            return NotImplemented
        if not isinstance(x, Traced) or target.cell is not x.cell:
            self.tracer.refuse("writes more than one step at once, or into a weight. Write `y[:, t] = value`")
        target[...] = value.tensor() if isinstance(value, Step) else value
        return None

    def on_unbind(self, input: torch.Tensor, dim: int = 0) -> Any:
        if not self.runner.follows_time(input.shape[dim]):
            return NotImplemented
        with self.tracer.building("unbind"):
            counts = self.tracer.read(input).is_(ops.Iota)
        self.tracer.ledger.counts_with_tensors |= counts
        return Steps(self.runner, input.shape[dim], lambda step: step if counts else self.slice_at(input, dim, step))

    def on_split(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        size, dim = [*args, *(value for name, value in kwargs.items() if name != "dim"), kwargs.get("dim", 0)][:2]
        if not isinstance(size, int) or size != 1:
            return NotImplemented
        return self.on_chunk(input, input.shape[dim], dim)

    def on_chunk(self, input: torch.Tensor, chunks: Any, dim: int = 0) -> Any:
        if not (self.runner.follows_time(chunks) and chunks == input.shape[dim]):
            return NotImplemented
        return Steps(self.runner, chunks, lambda step: self.slice_at(input, dim, step).unsqueeze(dim))

    def on_is_contiguous(self, x: torch.Tensor, **options: Any) -> bool:
        return self.tracer.real(x).is_contiguous(**options)

    def on_contiguous(self, x: torch.Tensor, **options: Any) -> Any:
        return x if self.tracer.real(x).is_contiguous() else x.clone()

    def on_tensor(self, data: Any, dtype: Any = None, **options: Any) -> Any:
        if isinstance(data, list | tuple) and any(isinstance(item, (Step, Traced, *SYMBOLIC)) for item in data):
            return torch.stack([self._any_tensor(item, dtype) for item in data])
        if isinstance(data, SYMBOLIC):
            data = torch.scalar_tensor(data, dtype=torch.int64 if isinstance(data, torch.SymInt) else torch.float32)  # type: ignore[arg-type]
        data = data.tensor() if isinstance(data, Step) else data
        return data.to(dtype or data.dtype, copy=True) if isinstance(data, Traced) else NotImplemented

    def on_as_tensor(self, data: Any, dtype: Any = None, *device: Any, copy: bool | None = None, **options: Any) -> Any:
        if isinstance(data, Traced):
            return data.to(dtype or data.dtype, copy=bool(copy))
        return self.on_tensor(data, dtype)

    on_asarray = on_as_tensor

    def on_set_data(self, x: torch.Tensor, value: torch.Tensor) -> None:
        if not isinstance(x, Traced):
            self.tracer.refuse(KEEPS_STATE)
        alias = value.detach()
        if self.tracer.loop:  # the step has noted the alias, and x is about to take its place
            self.tracer.loop.touched[-1] = x
        vars(x).update(vars(alias))
        torch.Tensor.data.__set__(x, alias)  # type: ignore[attr-defined]

    def _any_tensor(self, data: Any, dtype: Any) -> torch.Tensor:
        tensor = self.on_tensor(data, dtype)
        return torch.tensor(data, dtype=dtype) if tensor is NotImplemented else tensor


def _has_step(key: Any) -> bool:
    return isinstance(key, Step) or (isinstance(key, slice) and any(map(_has_step, (key.start, key.stop))))


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "").strip("_")
    return (
        f"{name}_{getattr(func.__self__, '__name__', '')}"
        if name in ("get", "set") and hasattr(func, "__self__")
        else name
    )
