"""The PyTorch calls that read or write at the step index, or cut a tensor into steps."""

from functools import partial
from typing import Any

import torch

from seqx.exporter.capture.loops.index_steps import is_captured
from seqx.exporter.capture.loops.prefixes import GROWS, Prefix, is_prefix
from seqx.exporter.capture.loops.record import Carried, role
from seqx.exporter.capture.loops.step_index import Step, step_places
from seqx.exporter.capture.loops.steps import LoopRunner, Steps
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import walk


class StepIndexing:
    def __init__(self, runner: LoopRunner) -> None:
        super().__init__()
        self.tracer, self.runner = runner.tracer, runner

    def slice_at(self, x: torch.Tensor, axis: int, step: Any) -> torch.Tensor:
        if not self._is_computed_place(step):
            return step.slice_of(x, axis) if isinstance(step, Step) else x.select(axis, step)
        with self.tracer.building("index"):
            recipe = partial(build.gather, indices=build.cast(self.tracer.read(step), torch.int64), axis=axis % x.dim())
            twin = self.tracer.real(x).select(axis, self.tracer.real(step))
            return self.tracer.ledger.copied(x, self.tracer.wrap(recipe(self.tracer.read(x)), twin, x, recipe))

    def _is_computed_place(self, key: Any) -> bool:
        """One integer in a tensor, which PyTorch would read in Python."""
        if type(key) is not Traced or key.dim() or key.dtype not in (torch.int32, torch.int64):
            return False
        with self.tracer.building("index"):
            return not self.tracer.is_constant(key)

    def on_select(self, input: torch.Tensor, dim: int, index: Any) -> Any:
        return self.slice_at(input, dim, index)

    def on_narrow(self, input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
        if not isinstance(start, Step):
            return NotImplemented
        if not isinstance(length, int):
            self.tracer.refuse(GROWS)
        parts = [self.slice_at(input, dim, start + shift).unsqueeze(dim) for shift in range(length)]
        return parts[0] if length == 1 else torch.cat(parts, dim)

    def on_index_select(self, input: torch.Tensor, dim: int, index: Any) -> Any:
        steps = self._as_steps(input, index)
        if not _has_step(steps):
            return NotImplemented
        return self._listed(input, dim, steps if isinstance(steps, list) else [steps])

    def _listed(self, x: torch.Tensor, axis: int, steps: list[Any]) -> torch.Tensor:
        return torch.stack([self.slice_at(x, axis, step) for step in steps], axis)

    def on_getitem(self, x: torch.Tensor, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple) else [key]
        if sum(not _is_basic(part) for part in keys) <= 1:
            keys = [self._as_steps(x, part) for part in keys]
        elif any(isinstance(part, list) and _has_step(part) for part in keys):  # they broadcast with each other
            return x[tuple(_as_tensor(part) if isinstance(part, list) else part for part in keys)]
        stepped = [place for place, part in enumerate(keys) if _has_step(part)]
        stepped = stepped or [place for place, part in enumerate(keys) if self._is_computed_place(part)]
        if not stepped:
            return NotImplemented
        place = max(stepped, key=lambda place: isinstance(keys[place], Step) and keys[place].loop.is_over_rows)
        part, from_end = keys[place], any(other is Ellipsis for other in keys[:place])
        passed = sum(other is not None for other in (keys[place:] if from_end else keys[:place]))
        axis = x.dim() - passed if from_end else passed
        if isinstance(part, Step | Traced):
            x, keys[place : place + 1] = self.slice_at(x, axis, part), []
        elif isinstance(part, list):
            x, keys[place] = self._listed(x, axis, part), slice(None)
        elif isinstance(part.start, Step) and isinstance(part.stop, Step) and part.step is None:
            x, keys[place] = self.on_narrow(x, axis, part.start, part.stop - part.start), slice(None)
        elif is_prefix(part) and all(other is Ellipsis or other == slice(None) for other in keys if other is not part):
            return Prefix(x, axis, part.stop - 1)
        else:
            self.tracer.refuse(GROWS)
        rest = self.on_getitem(x, tuple(keys))
        return x[tuple(keys)] if rest is NotImplemented else rest

    def on_setitem(self, x: torch.Tensor, key: Any, value: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if not any(map(_has_step, keys)):
            return NotImplemented
        target = self.on_getitem(x, tuple(map(_as_slice, keys)))
        if not isinstance(x, Traced) or type(target) is not Traced or target.cell.memory is not x.cell.memory:
            self.tracer.refuse("writes more than one step at once, or into a weight. Write `y[:, t] = value`")
        target[...] = value.tensor() if isinstance(value, Step) else value
        return None

    def on_unbind(self, input: torch.Tensor, dim: int = 0) -> Any:
        if not self._captures(input, input.shape[dim]):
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
        if not (self._is_size(chunks, input.shape[dim]) and self._captures(input, chunks)):
            return NotImplemented
        return Steps(self.runner, chunks, lambda step: self.slice_at(input, dim, step).unsqueeze(dim))

    def _is_size(self, count: Any, size: Any) -> bool:
        return self.runner.varies(count) == self.runner.varies(size) and count == size

    def _captures(self, x: torch.Tensor, count: Any) -> bool:
        return isinstance(x, Traced) and self.runner.captures(count)

    def _as_steps(self, x: torch.Tensor, index: Any) -> Any:
        """A tensor such as `torch.tensor([t - 1, t])` as a list of steps, so that the loop reads a sequence."""
        loop = self.tracer.loop
        if not loop or type(index) is not Traced or index.dim() > 1 or index.dtype is not torch.int64:
            return index
        with self.tracer.building("indexing by the step"):
            places = step_places(self.tracer.read(index), loop.index)
            changes = any(isinstance(role(node), Carried) for node in walk([self.tracer.read(x)], stop=is_captured))
        if places is None or changes or not isinstance(x, Traced):
            return index
        steps = [Step(self.tracer, loop, *place) for place in places]
        return steps if index.dim() else steps[0]


def _as_slice(key: Any) -> Any:
    """`[t]` names the same place as `t : t + 1`."""
    return slice(key[0], key[0] + 1) if isinstance(key, list) and len(key) == 1 and _has_step(key) else key


def _as_tensor(places: list[Any]) -> torch.Tensor:
    return torch.stack([place.tensor() if isinstance(place, Step) else torch.tensor(place) for place in places])


def _is_basic(key: Any) -> bool:
    is_number = isinstance(key, int | Step | torch.SymInt) or (isinstance(key, torch.Tensor) and not key.dim())
    return is_number or key is None or key is Ellipsis or isinstance(key, slice)


def _has_step(key: Any) -> bool:
    parts = (key.start, key.stop) if isinstance(key, slice) else key if isinstance(key, list) else (key,)
    return any(isinstance(part, Step) for part in parts)
