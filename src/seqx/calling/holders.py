"""Finds where a model keeps a function: in globals, attributes, partials, tables and closures, or as a method."""

import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from seqx.calling.namespaces import Namespace, assigned

_MOST_WRAPPERS, _DEPTH = 8, 3

Place = Callable[[Any], AbstractContextManager[None]]  # holds another value for a while


@dataclass(eq=False)
class Held:
    function: Callable[..., Any]  # as the model calls it
    source: FunctionType  # beneath any partial, binding or decorator
    places: list[Place] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.source.__qualname__

    @contextmanager
    def calling(self, handler: Callable[..., Any]) -> Iterator[None]:
        """The model's calls go to the handler."""

        @wraps(self.function)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            return handler(*args, **kwargs)

        with ExitStack() as stack:
            for place in self.places:
                stack.enter_context(place(redirected))
            yield


def source_of(value: Any, wanted: Callable[[CodeType], bool], depth: int = _MOST_WRAPPERS) -> FunctionType | None:
    """The innermost function that is wanted, among those that a callable wraps."""
    inner = (source_of(part, wanted, depth - 1) for part in (_wrapped_by(value) if depth else ()))
    return next(filter(None, inner), value if type(value) is FunctionType and wanted(value.__code__) else None)


def _wrapped_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is partial:
        return [value.func]
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is not FunctionType:
        return [kind.forward] if _is_module(value) else []
    if "__wrapped__" in vars(value):
        return [value.__wrapped__]
    passes_on = value.__code__.co_flags & inspect.CO_VARARGS  # as a decorator does
    return [part for _, part in _cells(value)] if passes_on else []


def held_functions(
    model: torch.nn.Module, namespaces: Iterable[Namespace], wanted: Callable[[CodeType], bool]
) -> list[Held]:
    """A method counts once for each module that has it."""
    found: dict[int, Held] = {}

    def note(place: Place, value: Any) -> None:
        if source := source_of(value, wanted):
            found.setdefault(id(value), Held(value, source)).places.append(place)

    @cache
    def methods(kind: type) -> set[str]:
        return {name for base in kind.__mro__ for name, value in vars(base).items() if source_of(value, wanted)}

    spaces = [*namespaces, *map(vars, model.modules())]
    pairs = [pair for space in spaces for pair in _entries(space)]
    for place, value in _contents(pairs, set(map(id, spaces)), _DEPTH):
        note(place, value)
    # A library may make a module of a function.
    for module in dict.fromkeys([*model.modules(), *(value for _, value in pairs if _is_module(value))]):
        for name in sorted(methods(type(module)) - vars(module).keys()):  # type: ignore[arg-type]
            note(partial(assigned, vars(module), name), getattr(module, name))
    return list(found.values())


def _is_module(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _entries(table: Namespace) -> list[tuple[Place, Any]]:
    return [(partial(assigned, table, name), value) for name, value in table.items()]


def _contents(pairs: list[tuple[Place, Any]], seen: set[int], depth: int) -> Iterator[tuple[Place, Any]]:
    """With what the tables and closures among them hold."""
    for place, value in pairs:
        if not _is_module(value):
            yield place, value
        if depth and type(value) in (dict, FunctionType) and id(value) not in seen:
            seen.add(id(value))
            yield from _contents(_entries(value) if type(value) is dict else _cells(value), seen, depth - 1)


def _cells(function: FunctionType) -> list[tuple[Place, Any]]:
    cells = function.__closure__ or ()
    return [(partial(attribute_set, cell, "cell_contents"), part) for cell in cells for part in gc.get_referents(cell)]


@contextmanager
def attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
