"""A program's element-wise instructions, copies and reductions."""

import math

from seqx.kernels.cpu.elementary import softplus
from seqx.kernels.cpu.functions import atan, erf, exp, floor, fmod, log, nearest, one_over_sigmoid, sine, tanh
from seqx.kernels.cpu.matrices import _transpose_square
from seqx.kernels.cpu.program_operands import LAST, count, fetch, start, stride
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.vector import (
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    local,
    splat,
    sqrt,
    store,
    store_first,
    where,
)
from seqx.runtime.programs.instructions import RUN, Op

LINES = LAST - 1  # the count before the last
CHAINS = 4  # of a reduction, which hide its latency


@inline
def _larger(a, b):
    return where(a > b, a, where(a == a, b, a))


@inline
def _common(code, a, b, c):
    if code == Op.ADD:
        return a + b
    if code == Op.SUB:
        return a - b
    if code == Op.MUL:
        return a * b
    if code == Op.FMA:
        return fma(a, b, c)
    if code == Op.FMS:
        return fma(-a, b, c)
    if code == Op.DIV:
        return a / b
    if code == Op.MAX:
        return _larger(a, b)
    if code == Op.MIN:
        return where(a < b, a, where(a == a, b, a))
    if code == Op.WHERE:
        return where(a == 0, c, b)
    if code == Op.LESS:
        return where(a < b, 1.0, 0.0)
    if code == Op.EQUAL:
        return where(a == b, 1.0, 0.0)
    if code == Op.PRELU:
        return where(a < 0, a * b, a)
    if code == Op.EXP:
        return exp(a)
    if code == Op.SIGMOID:
        return 1.0 / one_over_sigmoid(a)
    if code == Op.TANH:
        return tanh(a)
    if code == Op.SAME:
        return a
    return _rare(code, a, b)


@routine
def _rare(code, a, b):
    if code == Op.LESS_OR_EQUAL:
        return where(a <= b, 1.0, 0.0)
    if code == Op.ABS:
        return abs(a)
    if code == Op.SQRT:
        return sqrt(a)
    if code == Op.LOG:
        return log(a)
    if code == Op.SILU:
        return a / one_over_sigmoid(a)
    if code == Op.SOFTPLUS:
        return softplus(a)
    if code == Op.ERF:
        return erf(a)
    if code == Op.FLOOR:
        return floor(a)
    if code == Op.ROUND:
        return nearest(a)
    if code == Op.ATAN:
        return atan(a)
    if code == Op.FMOD:
        return fmod(a, b)
    return sine(a, 1 if code == Op.COS else 0)


def _by_opcode(loop):
    """The loop, with a copy of its own for each common opcode, so that none decides anything vector by vector."""

    @inline
    def chosen(code, given):
        if code == Op.ADD:
            loop(Op.ADD.value, given)
        elif code == Op.SUB:
            loop(Op.SUB.value, given)
        elif code == Op.MUL:
            loop(Op.MUL.value, given)
        elif code == Op.FMA:
            loop(Op.FMA.value, given)
        elif code == Op.FMS:
            loop(Op.FMS.value, given)
        elif code == Op.DIV:
            loop(Op.DIV.value, given)
        elif code == Op.MAX:
            loop(Op.MAX.value, given)
        elif code == Op.WHERE:
            loop(Op.WHERE.value, given)
        elif code == Op.LESS:
            loop(Op.LESS.value, given)
        elif code == Op.EQUAL:
            loop(Op.EQUAL.value, given)
        elif code == Op.PRELU:
            loop(Op.PRELU.value, given)
        elif code == Op.EXP:
            loop(Op.EXP.value, given)
        elif code == Op.SIGMOID:
            loop(Op.SIGMOID.value, given)
        elif code == Op.TANH:
            loop(Op.TANH.value, given)
        elif code == Op.SAME:
            loop(Op.SAME.value, given)
        else:
            loop(code, given)

    return chosen


@inline
def _whole_runs(code, given):
    frame, instruction = given
    for row in range(frame.rows):
        result, a = start(frame, instruction, 0, row), start(frame, instruction, 1, row)
        b, c = start(frame, instruction, 2, row), start(frame, instruction, 3, row)
        result_step, a_step = stride(instruction, 0, LINES), stride(instruction, 1, LINES)
        b_step, c_step = stride(instruction, 2, LINES), stride(instruction, 3, LINES)
        for _ in range(count(instruction, LINES)):
            for at in range(0, RUN, LANES):
                store(result + at, _common(code, load(a + at), load(b + at), load(c + at)))
            result, a, b, c = result + result_step, a + a_step, b + b_step, c + c_step


@inline
def _lines(code, given):
    instruction, result, a, b, c = given
    width = count(instruction, LAST)
    a_dense, b_dense, c_dense = stride(instruction, 1, LAST), stride(instruction, 2, LAST), stride(instruction, 3, LAST)
    result_step, a_step = stride(instruction, 0, LINES), stride(instruction, 1, LINES)
    b_step, c_step = stride(instruction, 2, LINES), stride(instruction, 3, LINES)
    for _ in range(count(instruction, LINES)):
        for at in range(0, width, LANES):
            left = width - at
            value = _common(code, fetch(a, at, left, a_dense), fetch(b, at, left, b_dense), fetch(c, at, left, c_dense))
            store_first(result + at, value, left)
        result, a, b, c = result + result_step, a + a_step, b + b_step, c + c_step


map_whole_runs, _map_lines = _by_opcode(_whole_runs), _by_opcode(_lines)


@routine
def _transpose(result, result_step, source, source_step, lines, width):
    square = local(LANES, splat(0))
    for line in range(0, lines, LANES):
        for at in range(0, width, LANES):
            for i in range(LANES):
                square[i] = load_first(source + min(at + i, width - 1) * source_step + line, lines - line)
            _transpose_square(square)
            for i in range(LANES):
                if line + i < lines:
                    store_first(result + (line + i) * result_step + at, square[i], width - at)


@inline
def _copy(instruction, result, source):
    lines, width = count(instruction, LINES), count(instruction, LAST)
    result_step, source_step = stride(instruction, 0, LINES), stride(instruction, 1, LINES)
    result_gap, source_gap = stride(instruction, 0, LAST), stride(instruction, 1, LAST)
    if result_gap == 1 and source_step == 1 and min(lines, LANES) * min(width, LANES) * 4 >= LANES * LANES:
        _transpose(result, result_step, source, source_gap, lines, width)
        return
    for line in range(lines):
        for at in range(width):
            result[line * result_step + at * result_gap] = source[line * source_step + at * source_gap]


@inline
def _combined(is_sum, total, a, b):
    return fma(a, b, total) if is_sum else _larger(total, a)


@inline
def _reduced(is_sum, a, a_step, a_dense, b, b_step, b_dense, terms, left):
    """Over `terms` vectors, of which only the first `left` lanes count."""
    totals = local(CHAINS, splat(0))
    for chain in range(CHAINS):
        totals[chain] = splat(0.0 if is_sum else -math.inf)
    for _ in range(terms // CHAINS):
        for chain in range(CHAINS):
            totals[chain] = _combined(is_sum, totals[chain], fetch(a, 0, left, a_dense), fetch(b, 0, left, b_dense))
            a, b = a + a_step, b + b_step
    total = totals[0]
    if terms >= CHAINS:
        halves = _combined(is_sum, total, totals[1], splat(1)), _combined(is_sum, totals[2], totals[3], splat(1))
        total = _combined(is_sum, halves[0], halves[1], splat(1))
    for _ in range(terms % CHAINS):
        total = _combined(is_sum, total, fetch(a, 0, left, a_dense), fetch(b, 0, left, b_dense))
        a, b = a + a_step, b + b_step
    return total


@inline
def _reduce_along(is_sum, instruction, result, a, b):
    width, a_dense, b_dense = count(instruction, LAST), stride(instruction, 1, LAST), stride(instruction, 2, LAST)
    whole = width & -LANES
    for _ in range(count(instruction, LINES)):
        total = _reduced(is_sum, a, a_dense * LANES, a_dense, b, b_dense * LANES, b_dense, width // LANES, LANES)
        left = width - whole
        if left:
            last = _combined(is_sum, total, fetch(a, whole, left, a_dense), fetch(b, whole, left, b_dense))
            total = where(lane_numbers() < left, last, total)
        # The second term is 0 unless a lane is NaN, which the largest alone may miss.
        result[0] = lane_sum(total) if is_sum else lane_max(total) + lane_sum(where(total == total, -0.0, total))
        result += stride(instruction, 0, LINES)
        a, b = a + stride(instruction, 1, LINES), b + stride(instruction, 2, LINES)


@inline
def _reduce_across(is_sum, instruction, result, a, b):
    width, a_dense, b_dense = count(instruction, LAST), stride(instruction, 1, LAST), stride(instruction, 2, LAST)
    lines, a_step, b_step = count(instruction, LINES), stride(instruction, 1, LINES), stride(instruction, 2, LINES)
    for at in range(0, width, LANES):
        total = _reduced(
            is_sum, a + at * a_dense, a_step, a_dense, b + at * b_dense, b_step, b_dense, lines, width - at
        )
        store_first(result + at, total, width - at)


@routine
def reduce_rows(is_sum, frame, instruction):
    width, dense = count(instruction, LAST), stride(instruction, 1, LAST)
    for at in range(0, width, LANES):
        total = splat(0.0 if is_sum else -math.inf)
        for row in range(frame.rows):
            total = _combined(is_sum, total, fetch(start(frame, instruction, 1, row), at, width - at, dense), splat(1))
        for row in range(frame.rows):
            store_first(start(frame, instruction, 0, row) + at, total, width - at)


@inline
def _corner(frame, instruction, place, row, block, plane):
    return start(frame, instruction, place, row) + (
        block * stride(instruction, place, 0) + plane * stride(instruction, place, 1)
    )


@routine
def run_planes(code, frame, instruction):
    """Any instruction that treats each plane of its last two counts alike."""
    for row in range(frame.rows):
        for block in range(count(instruction, 0)):
            for plane in range(count(instruction, 1)):
                result = _corner(frame, instruction, 0, row, block, plane)
                a, b = (
                    _corner(frame, instruction, 1, row, block, plane),
                    _corner(frame, instruction, 2, row, block, plane),
                )
                if code < Op.COPY:
                    _map_lines(code, (instruction, result, a, b, _corner(frame, instruction, 3, row, block, plane)))
                elif code == Op.COPY:
                    _copy(instruction, result, a)
                elif code == Op.SUM_ALONG:
                    _reduce_along(True, instruction, result, a, b)
                elif code == Op.MAX_ALONG:
                    _reduce_along(False, instruction, result, a, b)
                elif code == Op.SUM_ACROSS:
                    _reduce_across(True, instruction, result, a, b)
                else:
                    _reduce_across(False, instruction, result, a, b)
