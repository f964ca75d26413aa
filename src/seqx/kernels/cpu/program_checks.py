"""Proves that a program stays within its memory: its code once, and the tensors' shapes on each call.

`op.table` is the bridge's: the numbers of inputs and outputs, the sizes, then each tensor's address, rank and axes.
"""

import numpy as np

from seqx.kernels.cpu.program_operands import LAST, count, operand, stride
from seqx.kernels.cpu.target import inline, routine
from seqx.kernels.cpu.tiles import pieces
from seqx.kernels.cpu.vector import local
from seqx.runtime.programs.instructions import (
    ADVANCE,
    AFTER,
    ALL_ROWS,
    AXES,
    BEFORE,
    BETWEEN,
    BUFFER,
    CONSTANTS,
    COUNTS,
    DENSE,
    FIRST,
    HEADER,
    INNER_ROWS,
    INPUTS,
    MOST_COUNT,
    MOST_DEPTH,
    MOST_FLOATS,
    MOST_RANK,
    MOST_ROWS,
    OFFSET,
    ONE,
    OPERANDS,
    OUTER_ROWS,
    OUTPUTS,
    PIECE,
    PITCH,
    RANK,
    RECORD,
    RUN,
    SCRATCH,
    SECOND,
    STEPS,
    SYMBOLS,
    TILE_ROWS,
    VERSION,
    VERSION_AT,
    WHOLE_RUNS,
    WORDS,
    Op,
)

SOUND = -1  # in place of where a fault is
SIZES, ENTRIES, ENTRY = 2, 8, 18  # in the table, as bridge/program.c has them
ELEMENTS = SIZES + SYMBOLS  # of each tensor, for a program of pieces
_MOST_ELEMENTS, _LEVELS = 2.0**48, MOST_DEPTH + 1
_DENSE = np.array([DENSE.get(code, -1) for code in range(Op.LOAD)])  # type: ignore[call-overload]


@inline
def record(op, tensor):
    return op.code + (HEADER + tensor * RECORD)


@inline
def entry(op, tensor):
    return op.table + (ENTRIES + tensor * ENTRY)


@inline
def first_word(op):
    return HEADER + (op.code[INPUTS] + op.code[OUTPUTS]) * RECORD


@inline
def _within(value, least, most):
    return least <= value <= most


@inline
def _record_is_sound(fields):
    """Its two views of the tensor, as floats and as a shape, must agree for every size."""
    if not _within(fields[RANK], 0, MOST_RANK) or min(fields[BEFORE], fields[BETWEEN], fields[AFTER]) < 1:
        return False
    if not (_within(fields[FIRST], 0, SYMBOLS - 1) and _within(fields[SECOND], 0, SYMBOLS - 1)):
        return False
    floats, uses = 1.0, 0
    for axis in range(fields[RANK]):
        factor, symbol = fields[AXES + 2 * axis], fields[AXES + 2 * axis + 1]
        if factor < 1 or not _within(symbol, 0, SYMBOLS - 1):
            return False
        floats, uses = floats * factor, uses + (1 << 8 * symbol)
    same_sizes = uses >> 8 == (1 << 8 * fields[FIRST]) + (1 << 8 * fields[SECOND]) >> 8
    return same_sizes and floats <= MOST_FLOATS and floats == 1.0 * fields[BEFORE] * fields[BETWEEN] * fields[AFTER]


@inline
def _operands_are_sound(op, instruction, turns):
    whole_runs = instruction[0] >= WHOLE_RUNS
    code = instruction[0] - (WHOLE_RUNS if whole_runs else 0)
    if not _within(code, 0, len(_DENSE) - 1) or _DENSE[code] < 0 or operand(instruction, 0)[BUFFER] != SCRATCH:
        return False
    if whole_runs and (code >= Op.COPY or count(instruction, LAST) != RUN):
        return False
    for place in range(OPERANDS):
        fields, gap = operand(instruction, place), stride(instruction, place, LAST)
        if code != Op.COPY and not _within(gap, 1 if whole_runs else _DENSE[code] >> place & 1, 1):
            return False
        low, high = min(fields[ADVANCE] * (turns - 1), 0), max(fields[ADVANCE] * (turns - 1), 0)
        for axis in range(COUNTS):
            if not _within(count(instruction, axis), 1, MOST_COUNT):
                return False
            reach = (count(instruction, axis) - 1) * stride(instruction, place, axis)
            low, high = low + min(reach, 0), high + max(reach, 0)
        size = op.code[PITCH] if fields[BUFFER] == SCRATCH else op.values if fields[BUFFER] == CONSTANTS else 0
        if fields[OFFSET] + low < 0 or fields[OFFSET] + high >= size:
            return False
    return True


@inline
def _move_is_sound(op, instruction, has_step):
    tensor, inputs, offset = count(instruction, 0), op.code[INPUTS], operand(instruction, 0)[OFFSET]
    if not _within(tensor, 0, inputs + op.code[OUTPUTS] - 1) or (tensor < inputs) != (instruction[0] == Op.LOAD):
        return False
    fields = record(op, tensor)
    if op.code[PIECE] and op.code[PIECE] != fields[AFTER]:
        return False
    fits = _within(offset, 0, op.code[PITCH] - fields[BEFORE] * fields[BETWEEN] * fields[AFTER])
    return fits and (has_step or (fields[FIRST] != STEPS and fields[SECOND] != STEPS))


@routine
def first_fault(op):
    """The word at which an unsound part of the code begins."""
    code = op.code
    if op.words < HEADER or code[VERSION_AT] != VERSION or min(code[INPUTS], code[OUTPUTS]) < 1 or code[PIECE] < 0:
        return 0
    if not (_within(code[PITCH], 1, MOST_FLOATS) and _within(code[TILE_ROWS], ALL_ROWS, MOST_ROWS)):
        return 0
    if first_word(op) > op.words or (op.words - first_word(op)) % WORDS:
        return 0
    for tensor in range(code[INPUTS] + code[OUTPUTS]):
        if not _record_is_sound(record(op, tensor)):
            return HEADER + tensor * RECORD
    turns, ends = local(_LEVELS, np.int64(0)), local(_LEVELS, np.int64(0))
    depth, has_step, turns[0], ends[0] = 0, False, 1, -1
    for at in range(first_word(op), op.words, WORDS):
        instruction = code + at
        if (instruction[0] == Op.END) != (at == ends[depth]):
            return at
        if instruction[0] == Op.END:
            depth -= 1
            has_step &= depth > 0
        elif instruction[0] == Op.LOOP or instruction[0] == Op.EACH_STEP:
            by_step = instruction[0] == Op.EACH_STEP
            if depth == MOST_DEPTH or (by_step and depth) or not _within(count(instruction, 0), 1, MOST_COUNT):
                return at
            depth, has_step = depth + 1, has_step or by_step
            # With so many turns, no operand that advances can be sound.
            turns[depth] = 1 << 31 if by_step else count(instruction, 0)
            ends[depth] = at + (count(instruction, 1) + 1) * WORDS
        elif instruction[0] == Op.LOAD or instruction[0] == Op.STORE:
            if not _move_is_sound(op, instruction, has_step):
                return at
        elif not _operands_are_sound(op, instruction, turns[depth]):
            return at
    return op.words if depth else SOUND


@inline
def _first_unlike(op):
    """`first_misfit` for a program of pieces."""
    first, elements = entry(op, 0), 1
    if first[1] > MOST_RANK or op.code[TILE_ROWS] == ALL_ROWS:
        return 0
    for tensor in range(1, op.code[INPUTS] + op.code[OUTPUTS]):
        given = entry(op, tensor)
        for word in range(1, 2 + first[1]):
            if tensor >= op.code[INPUTS]:
                given[word] = first[word]
            elif given[word] != first[word]:
                return tensor
    for axis in range(first[1]):
        elements *= first[2 + axis]
    for symbol in range(SYMBOLS):
        op.table[SIZES + symbol] = pieces(elements, op.code[PIECE]) if symbol == OUTER_ROWS else 1
    op.table[ELEMENTS] = elements
    return SOUND


@inline
def first_misfit(op):
    """The tensor whose shape does not fit. Else the table has the sizes and the outputs' shapes."""
    inputs, sizes = op.code[INPUTS], op.table + SIZES
    if op.table[0] != inputs or op.table[1] != op.code[OUTPUTS]:
        return op.table[0] + op.table[1]
    if op.code[PIECE]:
        return _first_unlike(op)
    for symbol in range(SYMBOLS):
        sizes[symbol] = 1 if symbol == ONE else -1
    for tensor in range(inputs + op.code[OUTPUTS]):
        fields, given, floats = record(op, tensor), entry(op, tensor), 1.0
        if tensor >= inputs:
            given[1] = fields[RANK]
        if given[1] != fields[RANK]:
            return tensor
        for axis in range(fields[RANK]):
            factor, symbol = fields[AXES + 2 * axis], fields[AXES + 2 * axis + 1]
            if sizes[symbol] < 0 and tensor < inputs:
                sizes[symbol] = np.uint64(given[2 + axis]) // np.uint64(factor)
            floats *= 1.0 * factor * max(sizes[symbol], 1)
            if sizes[symbol] < 0 or floats > _MOST_ELEMENTS:
                return tensor
            if tensor >= inputs:
                given[2 + axis] = factor * sizes[symbol]
            if given[2 + axis] != factor * sizes[symbol]:
                return tensor
    for symbol in range(SYMBOLS):
        sizes[symbol] = abs(sizes[symbol])  # 1 for those that no tensor has
    return SOUND if 1.0 * sizes[OUTER_ROWS] * sizes[INNER_ROWS] * op.code[PITCH] <= _MOST_ELEMENTS else 0
