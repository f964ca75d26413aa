"""For writing down what a package's modules hold."""

from collections.abc import Callable
from typing import Any, NoReturn

from seqx.errors import ExportError

Contents = dict[str, dict[str, Any]]  # each module's names, by its full name


def named(*members: Any, idle: str = "", **renamed: Any) -> dict[str, Any]:
    """A module's contents. Models import the `idle` names for training and decoding, but one pass calls none."""
    return {member.__name__: member for member in members} | {name: _refusal(name) for name in idle.split()} | renamed


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ExportError(f"The model calls {name}, which has no stand-in. Export a path that does not use it.")

    return refuse
