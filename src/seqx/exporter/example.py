"""The example inputs: their names, which axes are batch and time, and a copy of a size that is fit to trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from seqx import calling
from seqx.errors import InputError
from seqx.exporter.ir import dims
from seqx.idioms.use_cache import without_cache
from seqx.runtime.manifest import BATCH, TIME, Input, Route, Shape

TimeAxis = int | Mapping[str, int | Shape | None]

# With smaller sizes, `time - 3` or a batch could pass for an axis that broadcasts.
_TRACE_BATCH, _SHORTEST_TRACE = 2, 8


@dataclass(frozen=True)
class Example:
    named: dict[str, Any]  # the arguments of `forward`, as given
    inputs: tuple[Input, ...]
    values: tuple[torch.Tensor, ...]
    length: int
    batch: int = _TRACE_BATCH

    @classmethod
    def of(cls, model: torch.nn.Module, given: Any, time_axis: TimeAxis, max_length: int | None) -> "Example":
        named = calling.name_arguments(model, given if isinstance(given, tuple | list | Mapping) else (given,))
        arrays = {route: torch.as_tensor(v) for route, v in calling.leaves(named) if isinstance(v, np.ndarray)}
        named = calling.replace_leaves(named, arrays)
        found = {route: value.detach() for route, value in calling.leaves(named) if torch.is_tensor(value)}
        if not found:
            raise InputError("The example holds no tensor. Pass a tuple of tensors, such as `(tokens,)`.")
        shapes = _symbolic_shapes({_name(route): value for route, value in found.items()}, time_axis)
        inputs = tuple(
            Input(_name(route), dtype_name(value.dtype), shapes[_name(route)], route) for route, value in found.items()
        )
        values = tuple(found.values())
        length = next(v.shape[s.shape.index(TIME)] for s, v in zip(inputs, values, strict=True) if TIME in s.shape)
        example = cls(named, inputs, values, min(max(length, _SHORTEST_TRACE), max(max_length or 2**31, 2)))
        return replace(example, named=without_cache(model, named, lambda: example.arguments(example.first_row())))

    @property
    def fixed_arguments(self) -> tuple[tuple[Route, Any], ...]:
        plain = bool | int | float | str | None
        return tuple((route, value) for route, value in calling.leaves(self.named) if isinstance(value, plain))

    def shape_of(self, spec: Input) -> dims.Shape:
        return tuple({BATCH: dims.BATCH, TIME: dims.TIME}.get(size, size) for size in spec.shape)  # type: ignore[arg-type]

    def tensors(self, batch: int = _TRACE_BATCH) -> Iterator[tuple[Input, torch.Tensor]]:
        """Each input, repeated or cut to the size of the trace."""
        for spec, value in zip(self.inputs, self.values, strict=True):
            for axis, size in enumerate(spec.shape):
                if size in (BATCH, TIME):
                    places = torch.arange(batch if size == BATCH else self.length, device=value.device)
                    value = value.index_select(axis, places % value.shape[axis])
            yield spec, value.clone()

    def first_row(self) -> list[torch.Tensor]:
        return [value for _, value in self.tensors(batch=1)]

    def arguments(self, values: Sequence[torch.Tensor]) -> dict[str, Any]:
        routes = (spec.route for spec in self.inputs)
        return calling.replace_leaves(self.named, dict(zip(routes, values, strict=True)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _name(route: Route) -> str:
    return ".".join(map(str, route))


def _symbolic_shapes(values: dict[str, torch.Tensor], time_axis: TimeAxis) -> dict[str, Shape]:
    stated = dict(time_axis) if isinstance(time_axis, Mapping) else {}
    if unknown := stated.keys() - values.keys():
        raise InputError(f"The model has no input {min(unknown)!r}. It has: {', '.join(values)}.")
    default = time_axis if isinstance(time_axis, int) else 1
    sizes: dict[int | str, int] = {}
    shapes = {}
    # The input with the most axes goes first: it is the sequence, against which the others are read.
    order = sorted(values, key=lambda name: (stated.get(name) is None, _looks_like_state(name), -values[name].dim()))
    for name in order:
        given = tuple(values[name].shape)
        if 0 in given:
            raise InputError(f"The example for {name!r} is empty: its shape is {list(given)}.")
        axis = stated.get(name, default)
        if name not in stated and TIME in sizes:
            fits = -len(given) <= default < len(given) and given[default] == sizes[TIME]
            axis = default if fits and not _looks_like_state(name) else None
        shapes[name] = tuple(axis) if isinstance(axis, tuple | list) else _mark_axes(name, given, axis, sizes)
        if len(shapes[name]) != len(given):
            raise InputError(f"The example for {name!r} has shape {list(given)}, not {list(shapes[name])}.")
        for label, size in zip(shapes[name], given, strict=True):
            if (sizes.setdefault(label, size) if label in (BATCH, TIME) else label) != size:
                raise InputError(
                    f"The example for {name!r} has size {size} where {label} is {sizes.get(label, label)}."
                )
    if TIME not in sizes:
        raise InputError("No input has a time axis. Say where it is with `time_axis=` or `--input`.")
    return shapes


def _looks_like_state(name: str) -> bool:
    first = name.partition(".")[0].lower()
    return first in ("h", "h0", "hx", "c0", "hidden", "prev_hidden") or first.endswith("state")


def _mark_axes(name: str, given: tuple[int, ...], time_axis: int | None, sizes: dict[int | str, int]) -> Shape:
    shape: list[int | str] = list(given)
    if time_axis is not None:
        if not -len(given) <= time_axis < len(given) or len(given) < 2:
            raise InputError(
                f"The example for {name!r} has shape {list(given)}, but needs a batch axis and time on axis "
                f"{time_axis}. Add the missing axis, or set `time_axis=`."
            )
        shape[time_axis] = TIME
    candidates = [axis for axis, size in enumerate(shape[:2]) if size != TIME and size == sizes.get(BATCH, size)]
    if candidates:
        # nn.GRU and nn.LSTM keep their states as [layers, batch, hidden].
        layered = time_axis is None and len(given) == 3 and len(candidates) == 2
        shape[candidates[layered]] = BATCH
    return tuple(shape)
