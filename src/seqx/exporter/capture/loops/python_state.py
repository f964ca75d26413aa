"""All the Python state that a step of a loop can reach. If a step leaves it as it was, so will every later one."""

import gc
import inspect
import io
import logging
import sys
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from numbers import Number
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from seqx.calling.namespaces import Namespace, is_library, is_model_code, is_own, model_namespaces
from seqx.calling.scripts.attributes import assigned_values
from seqx.exporter.capture.tensors import Traced

_PLAIN = (Number, np.generic, str, bytes, range, CodeType, type(None), torch.dtype, torch.device, torch.Generator)
_SEQUENCES = (list, tuple, deque)
_MANY = 64  # a longer container of plain values is compared whole

Path = tuple[Any, ...]


class Reach:
    """What the model's code can get at by name: its globals, and the attributes of modules and classes."""

    def __init__(self, code: list[tuple[CodeType, Namespace]]) -> None:
        self._spaces = model_namespaces(code)
        parts = [part for part, space in code if is_model_code(space)]
        named = (name for part in parts for name in (*part.co_names, *part.co_consts))
        self._names = {name for name in named if isinstance(name, str)}

    def roots(self) -> dict[Any, Any]:
        found: dict[Any, Any] = {("import", name): sys.modules[name] for name in self._names & sys.modules.keys()}
        for space in self._spaces:
            found |= {(id(space), name): value for name, value in self.within(space).items()}
        return {**found, **assigned_values()}

    def within(self, space: Mapping[str, Any]) -> dict[str, Any]:
        """The names that the code spells out and, since it may compute others, the model's own numbers."""
        held = {name: space[name] for name in self._names & space.keys()}
        module = space.get("__module__", space.get("__name__"))
        if isinstance(module, str) and not is_library(module):
            held |= {name: value for name, value in space.items() if type(value) in (int, float)}
        return held


class _Record(NamedTuple):
    value: Any  # kept, so that its id stays its own
    mark: Any  # what it holds besides its children
    children: dict[Any, Any]


class Snapshot:
    """`mark` describes the objects that capture itself hands to the model, and gives None for any other."""

    def __init__(self, roots: dict[Any, Any], reach: Reach, mark: Callable[[Any], Hashable]) -> None:
        self._roots, self._reach, self._mark = roots, reach, mark
        self._records: dict[int, _Record] = {}
        pending = [roots]
        while pending:
            value = pending.pop()
            if id(value) not in self._records and not _is_plain(type(value)):
                record = self._records[id(value)] = _Record(value, *self._open(value))
                pending += record.children.values()

    def _open(self, value: Any) -> tuple[Any, dict[Any, Any]]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            noted = {name: item for name, item in vars(value).items() if name not in Traced.__annotations__}
            return self._mark(value) or (id(value), _few_values(value)), noted
        if (mark := self._mark(value)) is not None:
            return mark, {}
        if issubclass(kind, (dict, set, frozenset, *_SEQUENCES)):
            return _contents(value)
        if issubclass(kind, np.ndarray):
            return (None, dict(enumerate(value.flat))) if value.dtype.hasobject else (zlib.crc32(value.tobytes()), {})
        if issubclass(kind, ModuleType | type):
            spaces = [vars(value)] if issubclass(kind, ModuleType) else map(vars, value.__mro__[::-1])
            return id(value), {name: item for space in spaces for name, item in self._reach.within(space).items()}
        if kind is FunctionType:
            return value.__code__, {} if is_own(value.__globals__.get("__name__")) else _held_by_function(value)
        if kind is GeneratorType:
            if not value.gi_frame or is_own(value.gi_frame.f_globals.get("__name__")):
                return None, {}
            stacked = [item for item in gc.get_referents(value) if isinstance(item, Iterator)]
            return value.gi_frame.f_lasti, inspect.getgeneratorlocals(value) | dict(enumerate(stacked))
        if kind is BuiltinMethodType:
            return value.__name__, {"self": value.__self__}
        if kind is ContextVar:
            return id(value), {"value": value.get(None)}
        if is_own(kind.__module__) or _only_receives(value):
            return None, {}
        return _held_by_object(value)

    def since(self, earlier: "Snapshot") -> tuple[str | None, list[tuple[Any, int]]]:
        """The name of something that has moved on, and the sequences that have only grown, each with by how much."""
        grown: list[tuple[Any, int]] = []
        paths = list(self._changes(earlier, (), self._roots, earlier._roots, grown, set()))
        if not paths:
            return None, grown
        (_, first), *rest = min(paths, key=len)
        return ".".join(map(str, (first, *rest))), grown

    def _changes(
        self, earlier: "Snapshot", path: Path, new: Any, old: Any, grown: list[Any], seen: set[tuple[int, int]]
    ) -> Iterator[Path]:
        pending = deque([(path, new, old)])
        while pending:
            path, new, old = pending.popleft()
            now, then = self._records.get(id(new)), earlier._records.get(id(old))
            if now is None or then is None:
                if new is not old and (now or then or new != old):
                    yield path
                continue
            if (id(new), id(old)) in seen:
                continue
            seen.add((id(new), id(old)))
            growth = len(now.children) - len(then.children)
            if growth > 0 and isinstance(new, _SEQUENCES) and now.mark == then.mark:
                grown.append((new, growth))
                if not self._repeats_its_items(earlier, now.children, then.children, grown):
                    yield path
            elif now.mark != then.mark and not (new is old and self._mark(new) is not None):
                yield path
            else:
                yield from ((*path, key) for key in now.children.keys() ^ then.children.keys())
                pending += (
                    ((*path, key), child, then.children[key])
                    for key, child in now.children.items()
                    if key in then.children
                )

    def _repeats_its_items(
        self, earlier: "Snapshot", now: dict[int, Any], then: dict[int, Any], grown: list[Any]
    ) -> bool:
        """Each item must be like the one that stood as far from the front, or as far from the back."""

        def alike(new: Any, place: int) -> bool:
            return place in then and not list(self._changes(earlier, ("",), new, then[place], grown, set()))

        return all(alike(item, place) or alike(item, place - len(now) + len(then)) for place, item in now.items())


_is_plain: Callable[[Any], bool] = lru_cache(maxsize=4096)(lambda kind: issubclass(kind, _PLAIN))


def _contents(container: Any) -> tuple[Any, dict[Any, Any]]:
    base = next(kind for kind in (dict, set, frozenset, *_SEQUENCES) if isinstance(container, kind))
    if container is sys.modules:
        return None, {}
    if base in (set, frozenset):
        return {item if _is_plain(type(item)) else id(item) for item in container}, {}
    items = dict(dict.items(container)) if base is dict else dict(enumerate(base.__iter__(container)))  # type: ignore[attr-defined]
    if len(items) > _MANY and base is dict and all(map(_is_plain, set(map(type, items.values())))):
        return items, {}
    if base is deque and container.maxlen is not None:
        return len(items), items  # it behaves differently once it is full
    return None, items | _attributes(container)


def _few_values(tensor: torch.Tensor) -> str:
    """Capture refuses a write to a real tensor, but cannot see one through NumPy. A counter is small."""
    is_small = not isinstance(tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.numel() <= _MANY
    return repr(tensor.tolist()) if is_small and tensor.is_cpu else ""


def _held_by_function(function: FunctionType) -> dict[Any, Any]:
    cells = zip(function.__code__.co_freevars, map(gc.get_referents, function.__closure__ or ()), strict=True)
    held = {name: contents[0] for name, contents in cells if contents}
    return held | vars(function) | {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def _attributes(value: Any) -> dict[Any, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _only_receives(value: Any) -> bool:
    """Printing and logging move a position, which the model does not read."""
    writes = isinstance(value, io.TextIOWrapper) and (value.closed or value.writable())
    return writes or isinstance(value, logging.Logger) or value is sys.stdout or value is sys.stderr


def _held_by_object(value: Any) -> tuple[Any, dict[Any, Any]]:
    kind = type(value)
    held = _attributes(value)
    named = {id(kind), *map(id, held.values())}
    others = [item for item in gc.get_referents(value) if id(item) not in named]  # slots, or fields in C
    held |= dict(enumerate(item for item in others if type(item) is not dict or item.keys() != held.keys()))
    if not is_library(kind.__module__):
        return kind, held | {"__class__": kind}
    if kind.__module__.startswith("torch") or callable(value):
        return kind, held
    try:
        # Counters, iterators and random generators keep their place in C, and show it only to pickle.
        return kind, held | {"state": value.__reduce_ex__(4)[1:3]}
    except Exception:  # each type refuses in its own way
        return object() if isinstance(value, Iterator) else kind, held
