"""The example inputs: their names, which axes are batch and time, and a copy of a size that is fit to trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from seqx import calling
from seqx.calling.precision import as_input, as_pairs, from_pairs
from seqx.errors import InputError
from seqx.exporter.ir import dims
from seqx.idioms.use_cache import without_cache
from seqx.runtime.manifest import BATCH, TIME, Input, Route, Shape

TimeAxis = int | Mapping[str, int | Shape | None] | None
_Key = TypeVar("_Key")

# With smaller sizes, `time - 3` or a batch could pass for an axis that broadcasts.
_TRACE_BATCH, _SHORTEST_TRACE = 2, 8


@dataclass(frozen=True)
class Example:
    named: dict[str, Any]  # the arguments of `forward`, as given
    inputs: tuple[Input, ...]
    values: tuple[torch.Tensor, ...]
    length: int  # of the trace
    batch: int = _TRACE_BATCH
    fixed: frozenset[str] = frozenset()  # the axes that keep their size
    least_batch: int = 1

    @classmethod
    def of(cls, model: torch.nn.Module, given: Any, time_axis: TimeAxis, max_length: int | None) -> "Example":
        named = calling.name_arguments(model, given if isinstance(given, tuple | list | Mapping) else (given,))
        arrays = {route: torch.as_tensor(v) for route, v in calling.leaves(named) if isinstance(v, np.ndarray)}
        named = calling.replace_leaves(named, arrays)
        found = {route: as_input(model, v.detach()) for route, v in calling.leaves(named) if torch.is_tensor(v)}
        if not found:
            raise InputError("The example holds no tensor. Pass a tuple of tensors, such as `(tokens,)`.")
        if rows := as_one_row(found, time_axis):
            found, named = rows, calling.replace_leaves(named, rows)
        shapes = _symbolic_shapes({_name(route): value for route, value in found.items()}, time_axis)
        inputs = tuple(_input_for(route, value, shapes[_name(route)]) for route, value in found.items())
        example = cls(named, inputs, tuple(map(as_pairs, found.values())), _SHORTEST_TRACE)
        length = min(max(example.size(TIME), _SHORTEST_TRACE), max(max_length or 2**31, 2))
        absent = frozenset(axis for axis in (BATCH, TIME) if not any(axis in spec.shape for spec in inputs))
        example = replace(example, length=length).fixing(absent)
        return replace(example, named=without_cache(model, named, lambda: example.arguments(example.first_row())))

    def size(self, axis: str) -> int:
        """As it was given. An axis that no input has counts as 1."""
        pairs = zip(self.inputs, self.values, strict=True)
        return next((value.shape[spec.shape.index(axis)] for spec, value in pairs if axis in spec.shape), 1)

    def varies(self, axis: str) -> bool:
        return axis not in self.fixed

    @property
    def has_fixed_size(self) -> bool:
        """Whether an axis that was meant to vary does not."""
        return any(axis in spec.shape for axis in self.fixed for spec in self.inputs)

    def fixing(self, axes: frozenset[str]) -> "Example":
        example = replace(self, fixed=self.fixed | axes, length=self.size(TIME) if TIME in axes else self.length)
        return replace(example, batch=self.size(BATCH), least_batch=self.size(BATCH)) if BATCH in axes else example

    def trials(self, fixed: frozenset[str]) -> Iterator[tuple[str, "Example"]]:
        """With these axes fixed: at the sizes that are best to trace, then nearer its own. Each names what changed."""
        yield "", (example := self.fixing(fixed))
        if 1 < self.size(TIME) < example.length:
            yield TIME, (example := replace(example, length=self.size(TIME)))
        for batch in sorted({_TRACE_BATCH, self.size(BATCH)}):
            if example.least_batch < batch <= self.size(BATCH):
                yield BATCH, replace(example, batch=batch, least_batch=batch)

    @property
    def fixed_arguments(self) -> tuple[tuple[Route, Any], ...]:
        plain = bool | int | float | str | None
        return tuple((route, value) for route, value in calling.leaves(self.named) if isinstance(value, plain))

    def shape_of(self, spec: Input) -> dims.Shape:
        sizes: dict[int | str, dims.Dim] = {
            BATCH: dims.BATCH if self.varies(BATCH) else self.batch,
            TIME: dims.TIME if self.varies(TIME) else self.length,
        }
        return tuple(sizes.get(size, size) for size in spec.shape)

    def tensors(self, batch: int = _TRACE_BATCH) -> Iterator[tuple[Input, torch.Tensor]]:
        """Each input, repeated or cut to the size of the trace."""
        for spec, value in zip(self.inputs, self.values, strict=True):
            for axis, size in enumerate(spec.shape):
                if size in (BATCH, TIME):
                    places = torch.arange(batch if size == BATCH else self.length, device=value.device)
                    value = value.index_select(axis, places % value.shape[axis])
            yield spec, value.clone()

    def first_row(self) -> list[torch.Tensor]:
        """Or as few rows as the model takes."""
        return [value for _, value in self.tensors(self.least_batch)]

    def arguments(self, values: Sequence[torch.Tensor]) -> dict[str, Any]:
        given = zip(self.inputs, values, strict=True)
        return calling.replace_leaves(self.named, {spec.route: from_pairs(x, spec.is_complex) for spec, x in given})


def as_one_row(tensors: Mapping[_Key, torch.Tensor], time_axis: TimeAxis) -> dict[_Key, torch.Tensor]:
    """Flat token ids, alone or with a mask as long, are one sequence, and get a batch axis. Others give nothing."""
    are_ids = all(t.dim() == 1 and not t.is_floating_point() and not t.is_complex() for t in tensors.values())
    if not isinstance(time_axis, int) or not are_ids or len({t.shape for t in tensors.values()}) != 1:
        return {}
    return {key: tensor.unsqueeze(int(time_axis == 0)) for key, tensor in tensors.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _input_for(route: Route, value: torch.Tensor, shape: Shape) -> Input:
    shape = (*shape, 2) if value.is_complex() else shape
    return Input(_name(route), dtype_name(value.dtype.to_real()), shape, route, is_complex=value.is_complex())


def _name(route: Route) -> str:
    return ".".join(map(str, route))


def _symbolic_shapes(values: dict[str, torch.Tensor], time_axis: TimeAxis) -> dict[str, Shape]:
    stated = dict(time_axis) if isinstance(time_axis, Mapping) else {}
    if unknown := stated.keys() - values.keys():
        raise InputError(f"The model has no input {min(unknown)!r}. It has: {', '.join(values)}.")
    default = 1 if isinstance(time_axis, Mapping) else time_axis
    if default == 1 and all(value.dim() < 2 for value in values.values()):
        default = None
    sizes: dict[int | str, int] = {}
    shapes = {}
    # The input with the most axes goes first: it is the sequence, against which the others are read.
    order = sorted(values, key=lambda name: (stated.get(name) is None, _looks_like_state(name), -values[name].dim()))
    for name in order:
        given = tuple(values[name].shape)
        axis = stated.get(name, default)
        if name not in stated and TIME in sizes and default is not None:
            fits = -len(given) <= default < len(given) and given[default] == sizes[TIME]
            axis = default if fits and not _looks_like_state(name) else None
        shapes[name] = tuple(axis) if isinstance(axis, tuple | list) else _mark_axes(name, given, axis, sizes)
        if len(shapes[name]) != len(given):
            raise InputError(f"The example for {name!r} has shape {list(given)}, not {list(shapes[name])}.")
        if 0 in given and not {BATCH, TIME}.isdisjoint(shapes[name]):
            raise InputError(f"The example for {name!r} is empty: its shape is {list(given)}.")
        for label, size in zip(shapes[name], given, strict=True):
            if (sizes.setdefault(label, size) if label in (BATCH, TIME) else label) != size:
                raise InputError(
                    f"The example for {name!r} has size {size} where {label} is {sizes.get(label, label)}."
                )
    return shapes


def _looks_like_state(name: str) -> bool:
    first = name.partition(".")[0].lower()
    return first in ("h", "h0", "hx", "c0", "hidden", "prev_hidden") or first.endswith("state")


def _mark_axes(name: str, given: tuple[int, ...], time_axis: int | None, sizes: dict[int | str, int]) -> Shape:
    shape: list[int | str] = list(given)
    if time_axis is not None:
        if not -len(given) <= time_axis < len(given):
            raise InputError(
                f"The example for {name!r} has shape {list(given)}, so it cannot have time on axis {time_axis}. "
                "Add the missing axis, or set `time_axis=`, which is None for inputs with no time."
            )
        shape[time_axis] = TIME
    beside_sequence = time_axis is not None or TIME in sizes or _looks_like_state(name)
    leading = shape[: 1 + beside_sequence]
    candidates = [axis for axis, size in enumerate(leading) if size != TIME and size == sizes.get(BATCH, size)]
    if candidates and (beside_sequence or 0 not in given):
        # nn.GRU and nn.LSTM keep their states as [layers, batch, hidden].
        layered = time_axis is None and len(given) == 3 and len(candidates) == 2
        shape[candidates[layered]] = BATCH
    return tuple(shape)
