"""Where the user's code is right now."""

import dis
import sys
import traceback
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from seqx.calling.namespaces import is_model_code


class Site(NamedTuple):
    """An expression in the user's code. Python may run one from several instructions, so this goes by its columns."""

    file: str
    span: dis.Positions

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.span.lineno}"


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_model_code(frame.f_globals):
        frame = frame.f_back
    return frame


def user_site() -> Site:
    frame = user_frame()
    return Site(frame.f_code.co_filename, instruction(frame).positions)  # type: ignore[arg-type]


def user_line() -> str:
    frame = user_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@lru_cache(maxsize=512)
def instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By every offset at which a frame can stand while it runs them."""
    listed = list(dis.get_instructions(code))
    ends = [*(step.offset for step in listed[1:]), len(code.co_code)]
    return {offset: step for step, end in zip(listed, ends, strict=True) for offset in range(step.offset, end, 2)}


def instruction(frame: FrameType) -> dis.Instruction:
    return instructions(frame.f_code)[frame.f_lasti]


def lies_within(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    if not inner or not outer or None in inner or None in outer:
        return False
    return outer[::2] <= inner[::2] and inner[1::2] <= outer[1::2]


def error_line(error: BaseException) -> str:
    """The last line of the user's code on the way to an error."""
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_model_code(pair[0].f_globals)]
    return f"{Path(frames[-1][0].f_code.co_filename).name}:{frames[-1][1]}" if frames else "forward"


def is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert`, and so rejects the input."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last is not None and instructions(last.tb_frame.f_code)[last.tb_lasti].opname == "RAISE_VARARGS"
