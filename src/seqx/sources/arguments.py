"""Constructor arguments: read from the command line or a JSON file, and passed on directly or in a config object."""

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from seqx.errors import InputError, SeqxError
from seqx.sources.user_code import blaming

_WORDS = {"true": True, "false": False, "inf": float("inf")}
_MEANT_AS_FALSE = ("no", "n", "off", "f", "false", "0", "")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parse_arguments(pairs: Iterable[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is a Python or JSON literal, or else text."""
    arguments = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise InputError(f"--arg takes NAME=VALUE, such as dim=128, not {pair!r}.")
        arguments[name] = _literal(text)
    return arguments


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return _WORDS.get(text.lower(), text)


def as_number(value: Any, kind: type = int) -> Any:
    """Text that spells a number as that number, and a whole float as an int if `kind` is int. The rest is kept."""
    if isinstance(value, list | tuple):
        return type(value)(as_number(item, kind) for item in value)
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = int(value) if kind is int and value.strip().isdecimal() else float(value)
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def with_numbers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_number(value) for name, value in arguments.items()}


@contextmanager
def suspecting(arguments: Mapping[str, Any]) -> Iterator[None]:
    """An argument of no declared type, such as 4.0 heads, may get past the constructor and fail only in `forward`."""
    try:
        yield
    except SeqxError as error:
        odd = [f"{name}={value!r}" for name, value in arguments.items() if repr(as_number(value)) != repr(value)]
        if odd and isinstance(error.__cause__, TypeError):
            raise InputError(f"{error}\nCheck the type of {', '.join(odd)}.") from error
        raise


def read_json(path: Path) -> dict[str, Any]:
    def restore_float(fields: dict[str, Any]) -> Any:
        return float(fields["__float__"]) if "__float__" in fields else fields  # how transformers writes infinity

    try:
        content = json.loads(path.read_bytes(), object_hook=restore_float)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    return content


def construct(factory: Callable[..., Any], arguments: Mapping[str, Any], config_class: Any = None) -> Any:
    """Call a class or function. If its first parameter is a config object, build that from the other arguments."""
    parameters = _parameters(factory)
    first = next(iter(parameters.values()), None)
    if config_class is None and first and _is_required(first) and first.name not in arguments:
        config_class = _config_class(factory, first)
    if config_class is not None:
        if first is None:
            raise InputError(f"{_name(factory)} takes no config object, so leave out --config-class.")
        fields = _parameters(config_class)
        config = _call(config_class, {k: v for k, v in arguments.items() if k in fields or k not in parameters})
        arguments = {first.name: config} | {k: v for k, v in arguments.items() if k in parameters}
    return _call(factory, arguments)


def _config_class(factory: Any, parameter: inspect.Parameter) -> Any:
    if parameter.name == "config" and getattr(factory, "config_class", None):  # transformers' convention
        return factory.config_class
    kind = parameter.annotation
    if isinstance(kind, str):
        kind = getattr(inspect.getmodule(factory), kind.strip("'\""), None)
    is_own_class = isinstance(kind, type) and kind.__module__.partition(".")[0] not in ("builtins", "inspect", "torch")
    return kind if is_own_class and kind is not Any else None


def _call(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    name, parameters = _name(factory), _parameters(factory)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())
    unknown = [key for key in arguments if key not in parameters and not takes_any]
    missing = [key for key, parameter in parameters.items() if _is_required(parameter) and key not in arguments]
    if missing and missing[0].lower().endswith(("config", "cfg", "conf", "args", "params")):
        raise InputError(f"{name} takes the object {missing[0]!r}. Name its class with --config-class.")
    if unknown:
        raise InputError(f"{name} has no argument {', '.join(unknown)}. It takes: {', '.join(parameters) or 'none'}.")
    if missing:
        raise InputError(f"{name} needs {' '.join(f'--arg {key}=VALUE' for key in missing)}")
    for key, parameter in parameters.items():
        # Any text is true in Python, so "no" would silently switch an option on.
        is_flag = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
        if is_flag and isinstance(arguments.get(key), str) and arguments[key].lower() in _MEANT_AS_FALSE:
            raise InputError(f"{key} must be true or false, not the text {arguments[key]!r}.")
    return _call_with_numbers(factory, arguments, {key: _kind(parameter) for key, parameter in parameters.items()})


def _call_with_numbers(factory: Callable[..., Any], arguments: Mapping[str, Any], kinds: Mapping[str, Any]) -> Any:
    """JSON from a spreadsheet or a sweep has 16.0 or "16" for 16. Where no type is declared, only a failure tells."""
    given = {key: as_number(v, kinds[key]) if kinds.get(key) in (int, float) else v for key, v in arguments.items()}
    undeclared = {key: as_number(value) for key, value in given.items() if kinds.get(key) is None}
    odd = [f"{key}={value!r}" for key, value in given.items() if _may_be_mistyped(value, kinds.get(key))]
    hint = f"Check the type of {', '.join(odd)}." if odd else ""
    with blaming(f"build {_name(factory)}", hint):
        if repr(given | undeclared) == repr(given):
            return factory(**given)
        generator = torch.get_rng_state()
        with suppress(Exception):
            return factory(**given)
        torch.set_rng_state(generator)
        return factory(**given | undeclared)


def _kind(parameter: inspect.Parameter) -> type | None:
    """Which of str, float and int the parameter is declared to take."""
    words = re.findall(r"\w+", str(parameter.annotation))
    declared = (kind for kind in (str, float, int) if kind.__name__ in words)
    return next(declared, type(parameter.default) if type(parameter.default) in (str, float, int) else None)


def _may_be_mistyped(value: Any, kind: type | None) -> bool:
    return kind is not str and isinstance(value, str if kind is float else str | float)


def _parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    with blaming(f"read the arguments of {_name(factory)}"):
        return {key: p for key, p in inspect.signature(factory).parameters.items() if p.kind not in _VARIADIC}


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _name(factory: Any) -> str:
    return getattr(factory, "__name__", type(factory).__name__)
