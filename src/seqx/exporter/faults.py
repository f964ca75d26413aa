"""Turns an exception that seqx did not foresee into an error that says where it came from."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from seqx.errors import InternalError, SeqxError
from seqx.exporter.ir.node import Node

_OWN_FOLDER = Path(__file__).parents[1]


@contextmanager
def explaining_faults() -> Iterator[None]:
    """A lack of memory, disk or a package is not about the model, and keeps its own kind."""
    try:
        yield
    except (SeqxError, OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        file, line = next(
            (path.relative_to(_OWN_FOLDER.parent), line)
            for frame, line in frames
            if (path := Path(frame.f_code.co_filename)).is_relative_to(_OWN_FOLDER)
        )
        subject = next(filter(None, (_operation_in(frame) for frame, _ in frames)), "The model")
        cause = str(error).strip().partition("\n")[0][:300]
        raise InternalError(
            f"{subject} could not be exported: {type(error).__name__}: {cause}\n"
            f"seqx did not expect that, at {file.as_posix()}:{line}. Please report it with this message."
        ) from error


def _operation_in(frame: FrameType) -> str | None:
    """The model's line behind the node that a pass was working on."""
    nodes = (value for value in frame.f_locals.values() if type(value) is Node and value.origin.line)
    return next((f"{node.origin} calls `{node.origin.call or node.op.name}`, which" for node in nodes), None)
