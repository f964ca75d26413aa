"""The PyTorch calls that read or write at the step index, or cut a tensor into steps."""

from typing import Any

import torch

from seqx.exporter.capture.loops.steps import LoopRunner, Step, Steps
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.ir import ops
from seqx.exporter.ir.node import Node


class StepIndexing:
    def __init__(self, runner: LoopRunner) -> None:
        super().__init__()
        self.tracer, self.runner = runner.tracer, runner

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


def _has_step(key: Any) -> bool:
    return isinstance(key, Step) or (isinstance(key, slice) and any(map(_has_step, (key.start, key.stop))))
