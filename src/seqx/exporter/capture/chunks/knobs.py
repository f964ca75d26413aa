"""The numbers that a call can reach, each with a way to set it. One of them is usually the size of its chunks."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from seqx.calling.holders import attribute_set, source_of
from seqx.calling.namespaces import Namespace, assigned
from seqx.exporter.capture.chunks.recording import ChunkedCall

_DEPTH = 3  # as in `self.config.scan.chunk_size`

_Call = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Knob:
    value: int | float
    call: _Call  # (function, new value, args, kwargs)
    place: int | None = None  # among the flat arguments, if it is one


def knobs_of(call: ChunkedCall) -> list[Knob]:
    """Its arguments and their defaults, then the attributes and globals that its code names, then that code's own."""
    return [knob for knob in _knobs(call) if type(knob.value) in (int, float)]


def _knobs(call: ChunkedCall) -> Iterator[Knob]:
    function, values = call.held.function, call.arguments.values
    for place, value in enumerate(values):
        if place not in call.arguments.sizes:
            yield Knob(value, partial(_with_argument, place), place)
    args, kwargs = call.arguments.spec.unflatten(values)
    signature = inspect.signature(function)
    given = signature.bind(*args, **kwargs).arguments
    for name, parameter in signature.parameters.items():
        for value in tree_leaves(parameter.default) if name not in given else ():
            yield Knob(value, partial(_with_keyword, name))
    names = {name for code in call.code for name in (*code.co_names, *code.co_varnames, *code.co_consts)}
    roots = [*map(_attributes, (getattr(function, "__self__", function), *values)), *call.code.values()]
    sources = {call.held.source: None}
    for holder, name, value in _named(roots, sorted(name for name in names if isinstance(name, str)), _DEPTH, set()):
        yield Knob(value, partial(_with_entry, holder, name))
        if source := source_of(value, call.code.__contains__):
            sources[source] = None
    for source in sources:
        yield from _own_knobs(source)


def _attributes(value: Any) -> Namespace:
    if isinstance(value, torch.nn.Module):
        return vars(value)
    if type(value) in (partial, dict):
        return value if type(value) is dict else value.keywords
    is_object = not isinstance(value, torch.Tensor | type | ModuleType | FunctionType)
    return getattr(value, "__dict__", {}) if is_object else {}


def _named(
    holders: list[Namespace], names: list[str], depth: int, seen: set[int]
) -> Iterator[tuple[Namespace, str, Any]]:
    for holder in holders if depth else ():
        if holder and id(holder) not in seen:
            seen.add(id(holder))
            found = [(holder, name, holder[name]) for name in names if name in holder]
            yield from found
            inner = [value for _, _, value in found] + list(holder.get("_modules", {}).values())
            yield from _named(list(map(_attributes, inner)), names, depth - 1, seen)


def _own_knobs(source: FunctionType) -> Iterator[Knob]:
    for value in dict.fromkeys(value for value in source.__code__.co_consts if type(value) in (int, float)):
        yield Knob(value, partial(_with_constant, source, value))
    for place, value in enumerate(source.__defaults__ or ()):
        yield Knob(value, partial(_with_default, source, place))
    for name, value in (source.__kwdefaults__ or {}).items():
        yield Knob(value, partial(_with_entry, source.__kwdefaults__ or {}, name))


def _with_argument(place: int, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    values, spec = tree_flatten((args, kwargs))
    args, kwargs = spec.unflatten([*values[:place], value, *values[place + 1 :]])
    return function(*args, **kwargs)


def _with_keyword(name: str, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs | {name: value})


def _with_entry(holder: Namespace, name: str, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    with assigned(holder, name, value):
        return function(*args, **kwargs)


def _with_constant(source: FunctionType, old: Any, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    constants = (value if type(item) is type(old) and item == old else item for item in source.__code__.co_consts)
    with attribute_set(source, "__code__", source.__code__.replace(co_consts=(*constants,))):
        return function(*args, **kwargs)


def _with_default(source: FunctionType, place: int, function: Any, value: Any, args: Any, kwargs: Any) -> Any:
    old = source.__defaults__ or ()
    with attribute_set(source, "__defaults__", (*old[:place], value, *old[place + 1 :])):
        return function(*args, **kwargs)
