"""Finds where a model keeps a function: in globals, in its modules' attributes and partials, or as a method."""

import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from seqx.calling.namespaces import Namespace, assigned

_MOST_WRAPPERS = 8


@dataclass(eq=False)
class Held:
    function: Callable[..., Any]  # as the model calls it
    source: FunctionType  # beneath any partial, binding or decorator
    places: list[tuple[Namespace, str]] = field(default_factory=list)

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
            for namespace, name in self.places:
                stack.enter_context(assigned(namespace, name, redirected))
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
        return [kind.forward] if issubclass(kind, torch.nn.Module) else []
    if "__wrapped__" in vars(value):
        return [value.__wrapped__]
    passes_on = value.__code__.co_flags & inspect.CO_VARARGS  # as a decorator does
    return [part for cell in value.__closure__ or () for part in gc.get_referents(cell)] if passes_on else []


def held_functions(
    model: torch.nn.Module, namespaces: Iterable[Namespace], wanted: Callable[[CodeType], bool]
) -> list[Held]:
    """A method counts once for each module that has it."""
    found: dict[int, Held] = {}

    def note(namespace: Namespace, name: str, value: Any) -> None:
        if source := source_of(value, wanted):
            found.setdefault(id(value), Held(value, source)).places.append((namespace, name))

    @cache
    def methods(kind: type) -> set[str]:
        return {name for base in kind.__mro__ for name, value in vars(base).items() if source_of(value, wanted)}

    for namespace in (*namespaces, *map(vars, model.modules())):
        for name, value in namespace.items():
            note(namespace, name, value)
    for module in model.modules():
        for name in sorted(methods(type(module)) - vars(module).keys()):
            note(vars(module), name, getattr(module, name))
    return list(found.values())
