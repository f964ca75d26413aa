"""What scripted code assigns to its modules. It is kept here too, where it may be symbolic and capture can watch it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_Key = tuple[int, str]  # the compiled module's hash, and the attribute's name


class _Assignment(NamedTuple):
    value: Any
    stored: Any  # what the compiled module got: the value as it is in the example


_assignments: ContextVar[dict[_Key, _Assignment] | None] = ContextVar("assignments", default=None)


@contextmanager
def following_assignments() -> Iterator[None]:
    """For a run after which the model gets its attributes back."""
    token = _assignments.set({})
    try:
        yield
    finally:
        _assignments.reset(token)


def assigned_values() -> dict[_Key, Any]:
    return {key: assignment.value for key, assignment in (_assignments.get() or {}).items()}


def read_attribute(owner: Any, name: str) -> Any:
    held, latest = owner.getattr(name), (_assignments.get() or {}).get((hash(owner), name))
    # Python's own code may have assigned it since.
    is_latest = latest and (held is latest.stored if isinstance(held, torch.Tensor) else held == latest.stored)
    return latest.value if latest and is_latest else held


def write_attribute(owner: Any, name: str, value: Any) -> bool:
    """False if capture could not see it change."""
    assignments, stored = _assignments.get(), value
    if assignments is not None and isinstance(value, torch.Tensor | bool | int | float | str | _SYMBOLIC | None):
        stored = value.node.hint if isinstance(value, _SYMBOLIC) else getattr(value, "twin", value)
        assignments[hash(owner), name] = _Assignment(value, stored)
    elif not isinstance(value, torch.Tensor | None):
        return False
    owner.setattr(name, stored)
    return True
