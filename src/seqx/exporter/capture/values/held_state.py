"""The Python objects that a region can reach, so that each of its paths finds them as they were."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from seqx.calling.namespaces import is_own
from seqx.exporter.capture.loops.python_state import Reach, Snapshot

_CONTAINERS = (dict, list, deque, set)

Contents = dict[int, Any]  # by a container's id: a plain copy of it


class HeldState(Snapshot):
    """Containers and attributes can be put back. A change to anything else can only be noticed."""

    def __init__(self, roots: dict[Any, Any], reach: Reach, mark: Callable[[Any], Hashable]) -> None:
        super().__init__(roots, reach, mark)
        self.containers = {id(container): container for container in self._containers()}
        self.before = {key: _copy(container) for key, container in self.containers.items()}
        self.mutable = {key for key, record in self._records.items() if not isinstance(record.value, tuple)}

    def _containers(self) -> Iterator[Any]:
        for value in (record.value for record in self._records.values() if record.value is not self._roots):
            if isinstance(value, _CONTAINERS):
                yield value
            is_plain_object = not isinstance(value, torch.Tensor | type | ModuleType | FunctionType)
            if is_plain_object and type(value).__dictoffset__ and not is_own(type(value).__module__):
                yield object.__getattribute__(value, "__dict__")

    def undo(self) -> Contents:
        """Gives what the changed containers held."""
        now = {key: _copy(container) for key, container in self.containers.items()}
        changed = {key: held for key, held in now.items() if not _same(held, self.before[key])}
        self.put({key: self.before[key] for key in changed})
        return changed

    def put(self, contents: Contents) -> None:
        for key, held in contents.items():
            container = self.containers[key]
            base: Any = container.__class__ if isinstance(container, dict) else _base(container)
            base.clear(container)
            (base.update if isinstance(container, dict | set) else base.extend)(container, held)


def _base(container: Any) -> Any:
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))


def _copy(container: Any) -> Any:
    """By the built-in's own methods, since a list of steps takes note of any other."""
    return dict(dict.items(container)) if isinstance(container, dict) else list(_base(container).__iter__(container))


def _same(a: Any, b: Any) -> bool:
    pairs = [(a, b), (a.values(), b.values())] if isinstance(a, dict) else [(a, b)]
    return len(a) == len(b) and all(x is y for pair in pairs for x, y in zip(*pair, strict=True))
