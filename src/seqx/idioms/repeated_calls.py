"""The program around a model that keeps state: it calls the model again and again, and joins the results.

Capture follows this as it does a user's code, so the loop over calls is lifted and audited like any other.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqx import calling
from seqx.calling.kept_state import restarting
from seqx.runtime.calls import Calls, Join
from seqx.runtime.manifest import BATCH, TIME, Input, Route

Arguments = Mapping[str, Any]


class Series:
    """Makes one call after another, and hands on the arguments that hold state."""

    def __init__(self, model: nn.Module, calls: Calls, inputs: Sequence[Input], arguments: Arguments) -> None:
        given, starts = dict(calling.leaves(arguments)), {}
        rows = [given[spec.route].shape[spec.shape.index(BATCH)] for spec in inputs if BATCH in spec.shape]
        for start in calls.starts:
            dtype = torch.get_default_dtype() if start.dtype == "float32" else getattr(torch, start.dtype)
            shape = [size if isinstance(size, int) else rows[0] for size in start.shape]
            starts[start.route] = torch.full(shape, start.fill, dtype=dtype, device=given[inputs[0].route].device)
        empties: dict[str, Any] = {name: {} if kind == "dict" else [] for name, kind in calls.empties}
        self.model, self.carried = model, calls.carried
        self.arguments = empties | calling.replace_leaves(dict(arguments), starts)
        self.state = {name: self.arguments.pop(name) for name, _ in calls.carried if name in self.arguments}

    def next_call(self, inputs: Mapping[Route, Tensor]) -> Any:
        result = calling.call(self.model, calling.replace_leaves(self.arguments, inputs) | self.state)
        for name, route in self.carried:
            if route is not None:
                self.state[name] = calling.follow(result, route)
        return result


class Caller(nn.Module):
    """Each run starts from the state that the model holds, and leaves it so. `written` is what it writes in place.

    Where the length of a call matters, the inputs come `in_frames`. Otherwise there is one call, unless `cutting` is
    set. `moving` names the attributes that never settle.
    """

    def __init__(
        self,
        model: nn.Module,
        calls: Calls,
        inputs: Sequence[Input],
        written: Sequence[Tensor] = (),
        moving: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.model, self.calls, self.inputs, self.written = model, calls, tuple(inputs), tuple(written)
        self.moving = tuple(moving)
        self.cutting: Callable[[int, int], list[int]] | None = None

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Only the model's own, so that its layers and weights keep their names."""
        return self.model.named_modules(*args, **kwargs)

    def forward(self, /, **arguments: Any) -> Any:
        calls, given = self.calls, dict(calling.leaves(arguments))
        sequences = {spec.route: spec.shape.index(TIME) for spec in self.inputs if TIME in spec.shape}
        series = Series(self.model, calls, self.inputs, arguments)
        outputs: list[list[Tensor]] = [[] for _ in calls.joins]

        def call(parts: Mapping[Route, Tensor]) -> None:
            result = series.next_call(parts)
            for join, kept in zip(calls.joins, outputs, strict=True):
                kept.append(calling.follow(result, join.route).clone())  # the next call may write into it

        total = next(given[route].shape[axis] for route, axis in sequences.items())
        with restarting(self.model, self.written):
            if not calls.any_multiple:
                for step in range(total):
                    call({route: given[route].select(axis, step) for route, axis in sequences.items()})
            elif self.cutting:
                pieces = [
                    given[route].split(self.cutting(total, calls.length), axis) for route, axis in sequences.items()
                ]
                for parts in zip(*pieces, strict=True):
                    call({route: part.contiguous() for route, part in zip(sequences, parts, strict=True)})
            else:
                call({})
        joined = (self._joined(join, kept) for join, kept in zip(calls.joins, outputs, strict=True))
        return _nested({join.route: value for join, value in zip(calls.joins, joined, strict=True)})

    def _joined(self, join: Join, parts: list[Tensor]) -> Tensor:
        if join.axis is None or (self.calls.any_multiple and not self.cutting):
            return parts[-1]
        if self.calls.any_multiple:
            return torch.cat(parts, join.axis)
        stacked = torch.stack(parts, join.axis)
        return stacked if join.is_new_axis else stacked.flatten(join.axis, join.axis + 1)


def in_frames(steps: Tensor, axis: int, length: int) -> Tensor:
    """With an axis for the calls in front of their steps. Zeros fill the last call."""
    missing = [-size % length if place == axis else size for place, size in enumerate(steps.shape)]
    return torch.cat([steps, steps.new_zeros(missing)], axis).unflatten(axis, (-1, length))


def uneven_cuts(total: int, length: int) -> list[int]:
    """A few calls, each a multiple of the length but for the last."""
    cuts: list[int] = []
    for multiple in (1, 2, 1, total // length // 2):
        if sum(cuts) + (multiple + 1) * length <= total and multiple:
            cuts.append(multiple * length)
    return [*cuts, total - sum(cuts)]


def even_cuts(total: int, length: int) -> list[int]:
    """As many calls as there can be."""
    cuts = [length] * (total // length - 1)
    return [*cuts, total - sum(cuts)]


def run_in_calls(model: nn.Module, calls: Calls, inputs: Sequence[Input], arguments: Arguments) -> Any:
    """The result that a file must give for these arguments, from several calls wherever they are long enough."""
    given = dict(calling.leaves(arguments))
    sequences = {spec.route: spec.shape.index(TIME) for spec in inputs if TIME in spec.shape}
    if calls.any_multiple:
        caller = Caller(model, calls, inputs)
        caller.cutting = uneven_cuts
        return caller(**arguments)
    if not calls.adds_time:
        frames = {route: in_frames(given[route], axis, calls.length) for route, axis in sequences.items()}
        arguments, inputs = calling.replace_leaves(dict(arguments), frames), [framed(spec, calls) for spec in inputs]
    return Caller(model, calls, inputs)(**arguments)


def framed(spec: Input, calls: Calls) -> Input:
    """An input whose time axis counts calls."""
    shape = (part for size in spec.shape for part in ((TIME, calls.length) if size == TIME else (size,)))
    return Input(spec.name, spec.dtype, tuple(shape), spec.route)


def _nested(values: Mapping[Route, Tensor]) -> Any:
    if () in values:
        return values[()]
    keys = dict.fromkeys(route[0] for route in values)
    return {key: _nested({route[1:]: v for route, v in values.items() if route[0] == key}) for key in keys}
