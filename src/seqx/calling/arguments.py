"""Maps the nested arguments and results of `forward` to flat lists of tensors, and back."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from keyword import iskeyword
from types import SimpleNamespace
from typing import Any

import torch

from seqx.calling.precision import without_half_casts
from seqx.errors import InputError
from seqx.runtime.manifest import Route


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return None


def leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Every value that is not a container, with the keys that lead to it."""
    children = _children(value)
    if children is None:
        yield route, value
    else:
        for key, child in children.items():
            yield from leaves(child, (*route, key))


def follow(value: Any, route: Route) -> Any:
    for key in route:
        children = _children(value)
        if children is None or key not in children:
            raise InputError(f"The model's result has no part {key!r}, so this file was not exported from it.")
        value = children[key]
    return value


def replace_leaves(value: Any, replacements: Mapping[Route, Any], route: Route = ()) -> Any:
    """A copy of a nested value, of the same classes, with some leaves replaced."""
    children = _children(value)
    if children is None:
        return replacements.get(route, value)
    return _pack(type(value), {key: replace_leaves(v, replacements, (*route, key)) for key, v in children.items()})


def _pack(kind: Any, items: dict[Any, Any]) -> Any:
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict"):
        return kind(**items)
    return kind(items if issubclass(kind, Mapping) else items.values())


class _Record(SimpleNamespace):
    """Stands in for a dict or a dataclass whose class is unknown."""

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self), name)


def assemble(model: torch.nn.Module, values: Mapping[Route, Any]) -> dict[str, Any]:
    """The arguments of `forward`, rebuilt from routes alone. Annotations supply the dataclasses."""
    try:
        hints = typing.get_type_hints(model.forward)
    except (NameError, TypeError):
        hints = {}

    def build(items: Mapping[Route, Any], hint: Any) -> Any:
        if () in items:
            return items[()]
        keys = dict.fromkeys(route[0] for route in items)
        parts: dict[Any, Any] = {key: build({r[1:]: v for r, v in items.items() if r[0] == key}, None) for key in keys}
        if all(isinstance(key, int) for key in keys):
            return [parts.get(index) for index in range(max(map(int, keys)) + 1)]
        return _pack(hint, parts) if dataclasses.is_dataclass(hint) or hasattr(hint, "_asdict") else _Record(**parts)

    names = dict.fromkeys(str(route[0]) for route in values)
    return {name: build({r[1:]: v for r, v in values.items() if r[0] == name}, hints.get(name)) for name in names}


def signature_of(function: Any) -> inspect.Signature:
    """Of a function or a module's `forward`. A scripted one may have no source."""
    if isinstance(function, torch.nn.Module):
        if not hasattr(function, "forward"):
            raise InputError("The scripted module has no `forward`. Export a module whose forward calls its method.")
        function = function.forward
    if not isinstance(function, torch.ScriptFunction | torch.ScriptMethod):  # type: ignore[attr-defined]
        return inspect.signature(function)
    schema: Any = function.schema
    kind, parameters = inspect.Parameter, list[inspect.Parameter]()
    for argument in schema.arguments[isinstance(function, torch.ScriptMethod) :]:
        way = kind.KEYWORD_ONLY if argument.kwarg_only else kind.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else kind.empty
        name = (
            argument.name
            if argument.name.isidentifier() and not iskeyword(argument.name)
            else f"input{len(parameters)}"
        )
        parameters.append(kind(name, way, default=default))
    return inspect.Signature(parameters)


def name_arguments(model: torch.nn.Module, example: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Positional or keyword arguments as one dict, keyed by the parameters of `forward`."""
    signature = signature_of(model)
    try:
        bound = signature.bind(**example) if isinstance(example, Mapping) else signature.bind(*example)
    except TypeError as error:
        raise InputError(f"The example inputs do not fit forward{signature}: {error}.") from error
    named = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(named.pop(name, {}))
    return named


def call(model: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """The inverse of `name_arguments`. Leading arguments go by position, as hooks and wrappers expect."""
    keywords, positional = dict(arguments), []
    for name, parameter in signature_of(model).parameters.items():  # type: ignore[attr-defined]
        if name not in keywords or parameter.kind is parameter.KEYWORD_ONLY:
            break
        value = keywords.pop(name)
        positional += list(value) if parameter.kind is parameter.VAR_POSITIONAL else [value]
    with without_half_casts(model):  # type: ignore[arg-type]
        return model(*positional, **keywords)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]  # unless frozen
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
