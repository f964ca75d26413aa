"""Program. A tile is a few rows, which take each instruction together in scratch memory of their own."""

import numpy as np
from numba import types

from seqx.kernels.cpu.program_checks import ELEMENTS, SIZES, entry, first_fault, first_misfit, first_word, record
from seqx.kernels.cpu.program_maps import map_whole_runs, reduce_rows, run_planes
from seqx.kernels.cpu.program_operands import Frame, count, operand
from seqx.kernels.cpu.program_products import run_product
from seqx.kernels.cpu.runs import copy, fill
from seqx.kernels.cpu.target import inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces
from seqx.kernels.cpu.vector import FLOATS, local, primitive, splat
from seqx.runtime.programs.instructions import (
    AFTER,
    ALL_ROWS,
    BEFORE,
    BETWEEN,
    FIRST,
    INNER_ROWS,
    MOST_DEPTH,
    NANOSECONDS,
    OFFSET,
    ONE,
    OUTER_ROWS,
    PIECE,
    PITCH,
    SECOND,
    STEPS,
    TILE_ROWS,
    WHOLE_RUNS,
    WORDS,
    Op,
)

CHECK_CODE, CHECK_SHAPES = -1, -2  # phases that bridge/program.c asks to be planned. `tiles` says where the fault is.
MOST_TILES = 16


@primitive(types.CPointer(types.float32), types.int64)
def _floats_at(builder, address):
    return builder.inttoptr(address, FLOATS.llvm.element.as_pointer())


@inline
def _size(op, symbol):
    return op.table[SIZES + symbol]


@inline
def _rows(op):
    return _size(op, OUTER_ROWS) * _size(op, INNER_ROWS)


@inline
def _rows_together(op):
    """Rows share each load of the weights, but a small batch gains more from a second thread."""
    most = op.code[TILE_ROWS]
    return max(_rows(op) if most == ALL_ROWS else min(pieces(_rows(op), 2), most), 1)


@inline
def _rows_per_tile(op):
    return _rows_together(op) * max(pieces(_rows(op), MOST_TILES * _rows_together(op)), 1)


@inline
def plan(op, phase):
    if phase < 0:
        return Plan(first_fault(op) if phase == CHECK_CODE else first_misfit(op), 0, 0, 0)
    nanoseconds = np.int64(min(1.0 * _rows(op) * _size(op, STEPS) * op.code[NANOSECONDS], 1e18))
    return Plan(
        pieces(_rows(op), _rows_per_tile(op)), nanoseconds, _rows_together(op) * op.code[PITCH] * FLOAT_BYTES, 0
    )


@inline
def _index(symbol, step, outer, inner):
    return 0 if symbol == ONE else step if symbol == STEPS else outer if symbol == OUTER_ROWS else inner


@inline
def _move(op, frame, instruction, step, outer, inner):
    """The last three are the indices of the tile's first row."""
    fields, tensor = record(op, count(instruction, 0)), _floats_at(entry(op, count(instruction, 0))[0])
    between, after = fields[BETWEEN], fields[AFTER]
    firsts, seconds = _size(op, fields[FIRST]), _size(op, fields[SECOND])
    for row in range(frame.rows):
        own = frame.scratch + (row * frame.pitch + operand(instruction, 0)[OFFSET])
        first, second = _index(fields[FIRST], step, outer, inner), _index(fields[SECOND], step, outer, inner)
        for i in range(fields[BEFORE]):
            for j in range(between):
                part = tensor + (((i * firsts + first) * between + j) * seconds + second) * after
                if instruction[0] == Op.LOAD:
                    copy(own, part, after)
                else:
                    copy(part, own, after)
                own += after
        outer, inner = (outer + 1, 0) if inner + 1 == _size(op, INNER_ROWS) else (outer, inner + 1)


@inline
def _move_pieces(op, frame, instruction, first_row):
    tensor, piece = _floats_at(entry(op, count(instruction, 0))[0]), op.code[PIECE] + 0
    for row in range(frame.rows):
        own, start = frame.scratch + (row * frame.pitch + operand(instruction, 0)[OFFSET]), (first_row + row) * piece
        source, target = (tensor + start, own) if instruction[0] == Op.LOAD else (own, tensor + start)
        copy(target, source, min(piece, op.table[ELEMENTS] - start))


@inline
def _execute(op, first_row, rows):
    outer = np.int64(np.uint64(first_row) // np.uint64(_size(op, INNER_ROWS)))
    inner, step = first_row - outer * _size(op, INNER_ROWS), 0
    turns, beginnings = local(MOST_DEPTH, np.int64(0)), local(MOST_DEPTH, np.int64(0))
    at, depth, turn, pitch = first_word(op), 0, 0, op.code[PITCH] + 0
    while at < op.words:
        instruction, frame = op.code + at, Frame(op.scratch, op.constants, pitch, rows, turn)
        code = instruction[0] + 0
        if code >= WHOLE_RUNS:
            map_whole_runs(code - WHOLE_RUNS, (frame, instruction))
        elif code == Op.PRODUCT:
            run_product(frame, instruction)
        elif code == Op.SUM_ROWS or code == Op.MAX_ROWS:
            reduce_rows(code == Op.SUM_ROWS, frame, instruction)
        elif code < Op.LOAD:
            run_planes(code, frame, instruction)
        elif code <= Op.STORE and op.code[PIECE]:
            _move_pieces(op, frame, instruction, first_row)
        elif code <= Op.STORE:
            _move(op, frame, instruction, step, outer, inner)
        elif code == Op.END:
            loop, turn = op.code + beginnings[depth - 1], turn + 1
            if turn < (count(loop, 0) if loop[0] == Op.LOOP else _size(op, STEPS)):
                at = beginnings[depth - 1]
                step = turn if loop[0] == Op.EACH_STEP else step
            else:
                depth -= 1
                turn = turns[depth]
        elif code == Op.EACH_STEP and _size(op, STEPS) == 0:
            at += (count(instruction, 1) + 1) * WORDS
        else:
            turns[depth], beginnings[depth] = turn, at
            depth, turn, step = depth + 1, 0, 0 if code == Op.EACH_STEP else step
        at += WORDS


@inline
def run(op, phase, tile):
    together, first = _rows_together(op), tile * _rows_per_tile(op)
    end = min(first + _rows_per_tile(op), _rows(op))
    fill(op.scratch, splat(0), together * op.code[PITCH])  # so that no program can show what was there before
    while first < end:
        _execute(op, first, min(together, end - first))
        first += together
