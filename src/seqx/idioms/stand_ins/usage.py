"""Keeps track of which stand-ins a model runs, so that a report can say what was substituted."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from seqx.errors import ExportError


@dataclass
class Usage:
    names: set[str] = field(default_factory=set)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.names:
            return ()
        return (
            f"Substituted plain PyTorch stand-ins for {', '.join(sorted(self.names))}. "
            "The check is against the stand-ins, not against the CUDA kernels.",
        )


_current: ContextVar[Usage | None] = ContextVar("stand_in_usage", default=None)


@contextmanager
def recording() -> Iterator[Usage]:
    """Collect the stand-ins that are called inside the block."""
    usage = Usage()
    token = _current.set(usage)
    try:
        yield usage
    finally:
        _current.reset(token)


def report(name: str, **unsupported: object) -> None:
    """Record a call of `name`, and refuse it if it sets an option that the stand-in would otherwise ignore."""
    for option, value in unsupported.items():
        if value is not None and value is not False:
            raise ExportError(f"seqx's stand-in for {name} does not support {option}. Call it without that.")
    if (usage := _current.get()) is not None:
        usage.names.add(name)
