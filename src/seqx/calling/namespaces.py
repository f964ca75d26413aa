"""Finds the Python code that a model runs, and swaps names in it for a while."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

Namespace = dict[str, Any]

_LIBRARIES = frozenset({"torch", "numpy", "sympy", "mpmath", "einops", "opt_einsum", *sys.stdlib_module_names})
_OWN = ("seqx.exporter", "seqx.parity", "seqx.calling", "seqx.idioms")
# A model is built of them, or called by them, so they are captured as its own code is.
_MODEL_PARTS = ("seqx.idioms.stand_ins", "seqx.idioms.repeated_calls")


@cache
def is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@cache
def is_own(module: str | None) -> bool:
    return str(module).startswith(_OWN) and not str(module).startswith(_MODEL_PARTS)


def is_model_code(namespace: Namespace) -> bool:
    name = namespace.get("__name__")
    return not is_library(name) and not is_own(name)


def code_used(run: Callable[[], Any]) -> list[tuple[CodeType, Namespace]]:
    """All the code that `run` enters, with its globals."""
    seen: dict[tuple[int, int], tuple[CodeType, Namespace]] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        seen[id(frame.f_code), id(frame.f_globals)] = frame.f_code, frame.f_globals

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        run()
    finally:
        sys.settrace(previous)
    return list(seen.values())


def model_namespaces(code: Iterable[tuple[CodeType, Namespace]]) -> list[Namespace]:
    return list({id(namespace): namespace for _, namespace in code if is_model_code(namespace)}.values())


def namespaces_used(run: Callable[[], Any]) -> list[Namespace]:
    """The globals of all the model code that `run` enters."""
    return model_namespaces(code_used(run))


@contextmanager
def assigned(namespace: Namespace, name: str, value: Any) -> Iterator[None]:
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        namespace.update(before)  # in its old place, since a table's order may matter
        if not before:
            del namespace[name]


@contextmanager
def swapped(model: torch.nn.Module, namespaces: Iterable[Namespace], old: Any, new: Any) -> Iterator[None]:
    """Point every global and every module attribute that holds `old` at `new`."""
    with ExitStack() as stack:
        for namespace in (*namespaces, *map(vars, model.modules())):
            for name in [name for name, value in namespace.items() if value is old]:
                stack.enter_context(assigned(namespace, name, new))
        yield


@contextmanager
def with_builtins(namespaces: Iterable[Namespace], builtins: Namespace) -> Iterator[None]:
    """Other versions of Python's built-ins, for the code that has not taken their names."""
    with ExitStack() as stack:
        for namespace in namespaces:
            for name in builtins.keys() - namespace.keys():
                stack.enter_context(assigned(namespace, name, builtins[name]))
        yield
