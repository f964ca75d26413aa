"""Reads the fields of a program's instruction."""

from typing import Any, NamedTuple

from seqx.kernels.cpu.target import inline
from seqx.kernels.cpu.vector import load_first, splat
from seqx.runtime.programs.instructions import ADVANCE, BUFFER, COUNTS, OFFSET, OPERAND, STRIDES

LAST = COUNTS - 1


class Frame(NamedTuple):
    """Where a tile stands."""

    scratch: Any
    constants: Any
    pitch: int  # from one row's scratch memory to the next row's
    rows: int
    turn: int  # of the innermost loop


@inline
def count(instruction, axis):
    return instruction[1 + axis] + 0  # which widens it


@inline
def operand(instruction, place):
    return instruction + (1 + COUNTS + place * OPERAND)


@inline
def stride(instruction, place, axis):
    return operand(instruction, place)[STRIDES + axis] + 0


@inline
def row_stride(frame, instruction, place):
    return 0 if operand(instruction, place)[BUFFER] else frame.pitch


@inline
def start(frame, instruction, place, row):
    fields = operand(instruction, place)
    base = frame.constants if fields[BUFFER] else frame.scratch + row * frame.pitch
    return base + (fields[OFFSET] + fields[ADVANCE] * frame.turn)


@inline
def fetch(pointer, at, left, is_dense):
    """A vector of an operand that is dense, or that repeats one float."""
    return load_first(pointer + at, left) if is_dense else splat(pointer[0])
