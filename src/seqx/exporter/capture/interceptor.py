"""Handles the calls that PyTorch itself cannot take with a step index or a symbolic count."""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.steps import LoopRunner, Step, Steps
from seqx.exporter.capture.stretching import Stretcher
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import READS_A_VALUE, Tracer
from seqx.exporter.graph import recurrent
from seqx.exporter.graph.node import Node


class Interceptor(TorchFunctionMode):
    """A method named `on_NAME` takes the PyTorch call NAME, or declines it with NotImplemented."""

    def __init__(self, tracer: Tracer, stretcher: Stretcher | None) -> None:
        super().__init__()
        self.tracer, self.runner = tracer, LoopRunner(tracer, stretcher)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in ("numpy", "tolist", "array", "format") and isinstance(args[0], Traced):
            with self.tracer.building(name):
                if name != "format" and not self.tracer.is_constant(args[0]):
                    self.tracer.refuse(READS_A_VALUE)
                return func(args[0].twin, *args[1:], **kwargs)
        handler = getattr(self, f"on_{name}", None)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is not NotImplemented:
            return result
        if self.tracer.loop:
            args, kwargs = tree_map(lambda x: x.tensor() if isinstance(x, Step) else x, (args, kwargs))
        return func(*args, **kwargs)

    def slice_at(self, x: torch.Tensor, axis: int, step: Any) -> torch.Tensor:
        if not isinstance(step, Step):
            return x.select(axis, step)
        axis, place = axis % x.dim(), (step.sign, step.offset)

        def recipe(source: Node) -> Node:
            return recurrent.take(source, step.loop.index, axis, *place)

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
            counts = self.tracer.read(input).op == "iota"
        return self._steps(input.shape[dim], lambda step: step if counts else self.slice_at(input, dim, step))

    def on_split(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        size, dim = [*args, *(value for name, value in kwargs.items() if name != "dim"), kwargs.get("dim", 0)][:2]
        if not isinstance(size, int) or size != 1:
            return NotImplemented
        return self.on_chunk(input, input.shape[dim], dim)

    def on_chunk(self, input: torch.Tensor, chunks: Any, dim: int = 0) -> Any:
        if not (self.runner.follows_time(chunks) and chunks == input.shape[dim]):
            return NotImplemented
        return self._steps(chunks, lambda step: self.slice_at(input, dim, step).unsqueeze(dim))

    def on_contiguous(self, x: torch.Tensor, **options: Any) -> Any:
        return x if self.tracer.real(x).is_contiguous() else x.clone()

    def on_tensor(self, data: Any, dtype: Any = None, **options: Any) -> Any:
        if isinstance(data, list | tuple) and any(isinstance(item, (Step, Traced, *SYMBOLIC)) for item in data):
            return torch.stack([self._any_tensor(item, dtype) for item in data])
        if isinstance(data, SYMBOLIC):
            data = torch.scalar_tensor(data, dtype=torch.int64 if isinstance(data, torch.SymInt) else torch.float32)  # type: ignore[arg-type]
        data = data.tensor() if isinstance(data, Step) else data
        return data.to(dtype or data.dtype, copy=True) if isinstance(data, Traced) else NotImplemented

    on_as_tensor = on_tensor

    def _any_tensor(self, data: Any, dtype: Any) -> torch.Tensor:
        tensor = self.on_tensor(data, dtype)
        return torch.tensor(data, dtype=dtype) if tensor is NotImplemented else tensor

    def _steps(self, count: Any, item: Callable[[Any], Any]) -> Steps:
        return Steps(self.runner, self.tracer.sizes.formula(count), item)

    def builtins(self) -> dict[str, Any]:
        """Versions of Python's built-ins that know symbolic lengths, for the model's globals."""

        def steps_of(items: Any) -> Any:
            is_sequence = isinstance(items, Traced) and items.dim() and self.runner.follows_time(items.shape[0])
            return items.unbind(0) if is_sequence else items

        def any_range(*bounds: Any) -> Any:
            if any(isinstance(bound, Step) for bound in bounds):
                self.tracer.refuse("has an inner loop that grows with the step. Carry a running value, or use cumsum")
            if not any(map(self.runner.follows_time, bounds)):
                return range(*bounds)
            start, stop, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
            if stride not in (1, -1):
                self.tracer.refuse("loops over time in strides. Loop over single steps; seqx makes that fast")
            count = (stop - start) * stride
            if isinstance(count, int):
                return [start + stride * step for step in range(count)]
            return self._steps(count, lambda step: (step if stride == 1 else -step) + start)

        def any_len(items: Any) -> Any:
            if isinstance(items, Traced | Steps):
                return items.length if isinstance(items, Steps) else items.shape[0]
            length = self.runner.length_of(items)
            return len(items) if length is None else length

        def any_enumerate(iterable: Any, start: Any = 0) -> Any:
            items = steps_of(iterable)
            if not isinstance(items, Steps):
                return enumerate(items, start)
            return self._steps(items.length, lambda step: (step + start, items[step]))

        def any_zip(*iterables: Any, **options: Any) -> Any:
            columns = list(map(steps_of, iterables))
            if not any(isinstance(column, Steps) for column in columns):
                return zip(*columns, **options)  # noqa: B905
            if not all(isinstance(column, Steps) for column in columns):
                self.tracer.refuse("zips the steps with a Python sequence. Use enumerate, and index a tensor")
            return self._steps(min(c.length for c in columns), lambda step: tuple(c[step] for c in columns))

        def any_list(items: Any = ()) -> Any:
            return items if isinstance(items, Steps) else list(items)

        def any_isinstance(value: Any, kinds: Any) -> bool:
            return isinstance(_of_plain_type(value), kinds)

        def any_type(value: Any, *rest: Any, **options: Any) -> type:
            kind = type(_of_plain_type(value), *rest, **options)
            return next((stand_in for stand_in in posing.values() if stand_in == kind), kind)  # for `type(x) is list`

        classes: dict[str, Any] = {"list": any_list, "range": any_range, "enumerate": any_enumerate, "zip": any_zip}
        classes["type"] = any_type
        posing = {name: _posing_as(getattr(builtins, name), new) for name, new in classes.items()}
        return {"len": any_len, "isinstance": any_isinstance, **posing}


def _of_plain_type(value: Any) -> Any:
    return 0 if isinstance(value, torch.SymInt | Step) else 0.0 if isinstance(value, torch.SymFloat) else value


def _has_step(key: Any) -> bool:
    return isinstance(key, Step) or (isinstance(key, slice) and any(map(_has_step, (key.start, key.stop))))


def _posing_as(original: type, function: Callable[..., Any]) -> type:
    """A function that still works as the class in `isinstance`, comparisons and annotations."""

    class Posing(type):
        __call__ = staticmethod(function)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, original)

        def __getitem__(cls, parameters: Any) -> Any:
            return original[parameters]  # type: ignore[index]

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return Posing(original.__name__, (), {})
