"""Watches a loop's Python variables, since a counter or a queue there can change what later steps do."""

import inspect
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np
import torch

from seqx.exporter.capture.location import user_frame
from seqx.exporter.capture.loop import Loop
from seqx.exporter.capture.tensors import Traced
from seqx.parity import calling
from seqx.parity.namespaces import is_model_code

_PLAIN = (Number, np.generic, str, bytes, type(None))
_DEPTH = 4


class Snapshot:
    """The variables of the loop's function, and the attributes of the modules that it calls, between two steps."""

    def __init__(self, loop: Loop, modules: Mapping[str, torch.nn.Module]) -> None:
        self._loop = loop
        self._values: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.lists: dict[tuple[Any, ...], tuple[Any, int]] = {}
        frame, prefix = user_frame(), ""
        while True:
            used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            for name, value in (frame.f_locals | {n: v for n, v in used.items() if isinstance(v, _PLAIN)}).items():
                self._visit((prefix + name,), value)
            # A generator's steps go on in whatever consumes it.
            if not (frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back):
                break
            frame = frame.f_back
            prefix = f"{frame.f_code.co_name}: "
        for path, module in modules.items():
            self._visit((path,), {name: v for name, v in vars(module).items() if isinstance(v, _PLAIN)})

    def _visit(self, path: tuple[Any, ...], value: Any) -> None:
        if isinstance(value, Traced):
            loop, step = value.cell.written_in or (None, 0)
            made = (value.cell.ordinal, len(self._loop.steps) - step) if loop is self._loop else id(value)
            self._values[path] = value, made
        elif isinstance(value, _PLAIN):
            self._values[path] = value, value
        elif (progress := _progress(value)) is not None:
            self._values[path] = progress, progress
        elif isinstance(value, torch.Tensor | torch.nn.Module):
            self._values[path] = value, id(value)
        if len(path) > _DEPTH or isinstance(value, torch.Tensor | type):
            return
        if isinstance(value, list | tuple | deque):
            self.lists[path] = value, len(value)
        for key, child in _children(value):
            self._visit((*path, key), child)

    def growth(self, earlier: "Snapshot") -> dict[tuple[Any, ...], int]:
        """By how much each list that changed its length did so."""
        changes = {path: size - earlier.lists.get(path, (None, size))[1] for path, (_, size) in self.lists.items()}
        return {path: change for path, change in changes.items() if change}

    def unsteady(self, earlier: "Snapshot") -> str | None:
        """The name of a variable that does not repeat from step to step. Lists may grow."""
        growth = self.growth(earlier)
        for path, (value, made) in self._values.items():
            if not any(growth.get(path[:depth], 0) > 0 for depth in range(len(path))):
                old, old_made = earlier._values.get(path, (self, self))
                if value is not old and made != old_made:
                    return ".".join(map(str, path))
        return next((str(path[0]) for path, change in growth.items() if change < 0), None)


def _progress(value: Any) -> Any:
    """For an object that changes in place, a value that changes with it."""
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, set) or (isinstance(value, deque) and value.maxlen is not None):
        return len(value)  # a bounded queue behaves differently once it is full
    if isinstance(value, itertools.cycle):
        return object()  # it hides its place, so it never counts as steady
    if isinstance(value, Iterator):
        return repr(value) if isinstance(value, itertools.count) else operator.length_hint(value)
    return None


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, GeneratorType):
        return inspect.getgeneratorlocals(value).items()
    if isinstance(value, FunctionType) and is_model_code(value.__globals__):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(name, cell.cell_contents) for name, cell in cells if cell != CellType()]  # the empty one
    if isinstance(value, torch.SymInt) or type(value).__module__.startswith(("seqx.exporter", "torch.fx", "builtins")):
        return ()
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return (slots | dict(getattr(value, "__dict__", {}))).items()


def numbers_named(frame: FrameType | None) -> set[int]:
    """The whole numbers that the running model code names: literals, variables and attributes.

    A branch on the length of a list's copy, or a slice of a tuple, shows only in a probe that is longer.
    """
    numbers: set[int] = set()
    while frame is not None and frame.f_globals.get("__name__") != calling.__name__:
        if is_model_code(frame.f_globals):
            names = frame.f_code.co_names
            values = [*frame.f_code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, names)]
            for _ in range(2):  # as far as `self.config.horizon`
                values += [child for value in values for name, child in _children(value) if name in names]
            helpers = [v for v in values if isinstance(v, FunctionType) and is_model_code(v.__globals__)]
            values += [constant for helper in helpers for constant in helper.__code__.co_consts]
            numbers |= {abs(value) for value in values if type(value) is int}
        frame = frame.f_back
    return numbers
