"""Lets a size be the key of a cache, and takes out again what capture put in it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from seqx.calling.namespaces import is_model_code
from seqx.exporter.capture.location import instruction, instructions, lies_within, user_line
from seqx.exporter.capture.tracer import Tracer

_LONGEST_COMPARED = 8192
_MEMOISED = type(functools.cache(len))
_NOT_A_CACHE = "looks a size up in a table, which a graph cannot follow. Compare it with numbers, or index a tensor"


class Caches:
    """A size matches no number as a key. That is sound where the model then computes the entry, and stores it."""

    def __init__(self) -> None:
        self.line = ""  # that first uses a dict
        self._functions: set[Any] = set()
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # by id, each with its entries before

    @contextmanager
    def keyed_by_sizes(self, tracer: Tracer) -> Iterator[None]:
        unhashable = torch.SymInt.__hash__
        asked: dict[str, list[Any]] = {}

        def hashing(size: torch.SymInt) -> int:
            frame = sys._getframe(1)
            if size.node.shape_env is not tracer.sizes.env or not is_model_code(frame.f_globals):
                return unhashable(size)
            found = [value for value in _mentioned(frame) if isinstance(value, dict | _MEMOISED)]
            if not found:
                tracer.refuse(_NOT_A_CACHE)
            asked.setdefault(user_line(), []).extend(found)
            for cache in found:
                if isinstance(cache, dict):
                    self.line = self.line or user_line()
                    self._dicts.setdefault(id(cache), (cache, dict(cache)))
                else:
                    self._functions.add(cache)
            return hash(("size", tracer.sizes.formula(size)))

        try:
            with patch.object(torch.SymInt, "__hash__", hashing):
                yield
                for line, caches in asked.items():
                    if not any(map(_took_a_size, caches)):
                        tracer.refuse(_NOT_A_CACHE, line)
        finally:
            self.reset()

    @property
    def known_sizes(self) -> set[int]:
        """The numbers in the keys that were there before."""
        keys = [list(before) for _, before in self._dicts.values()]
        return {part for part in tree_leaves(keys) if type(part) is int and 0 < part <= _LONGEST_COMPARED}

    def reset(self) -> None:
        for function in self._functions:
            function.cache_clear()
        for cache, before in self._dicts.values():
            cache.clear()
            cache.update(before)


def _took_a_size(cache: Any) -> bool:
    def has_size(key: Any) -> bool:
        return any(map(has_size, key)) if isinstance(key, tuple) else isinstance(key, torch.SymInt)

    return not isinstance(cache, dict) or any(map(has_size, cache))


def _mentioned(frame: FrameType) -> Iterator[Any]:
    """What the running expression names, as `name` or `name.attribute`. No code of the model's is run for it."""
    span, names, value = instruction(frame).positions, frame.f_globals | dict(frame.f_locals), None
    for step in dict.fromkeys(instructions(frame.f_code).values()):
        if not lies_within(step.positions, span):
            continue
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = inspect.getattr_static(value, step.argval, None)
            yield (
                value := getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
            )
        elif step.opname.startswith("LOAD_") and "CONST" not in step.opname:
            for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                yield (value := names.get(name))
