"""A program's layout, which the compiler and the kernel share. No file stores one, so it may change freely.

A program is int32 words: a header, a record for each input and output, then the instructions.
"""

from enum import IntEnum

VERSION = 1
RUN = 16  # floats that every instruction set handles with no mask; buffers are aligned to it
MOST_RANK, MOST_DEPTH, MOST_ROWS = 8, 4, 8  # of a tensor, of nested loops, and of a tile
MOST_COUNT, MOST_FLOATS = 1 << 24, 1 << 26  # along one axis; in a row's scratch memory

# The header. PITCH is the floats of scratch memory for each row, and NANOSECONDS the time of one step of one row.
# If PIECE is not 0, all tensors have any one shape, and a row is that many of their floats, or what is left of them.
VERSION_AT, INPUTS, OUTPUTS, PITCH, TILE_ROWS, NANOSECONDS, PIECE, HEADER = range(8)
ALL_ROWS = 0  # as TILE_ROWS, for a program whose rows meet

# Sizes that only a call knows. A program may have two axes of rows.
ONE, STEPS, OUTER_ROWS, INNER_ROWS, SYMBOLS = range(5)

# A tensor's record. Its floats lie as [BEFORE, size FIRST, BETWEEN, size SECOND, AFTER]. Then comes its shape, with a
# factor and a size for each axis.
BEFORE, FIRST, BETWEEN, SECOND, AFTER, RANK, AXES = range(7)
RECORD = AXES + 2 * MOST_RANK

# An instruction is its opcode, COUNTS counts with the innermost last, and its operands with the result first.
COUNTS, OPERANDS = 4, 4
BUFFER, OFFSET, ADVANCE, STRIDES = range(4)  # ADVANCE is added to the offset on each turn of the innermost loop
OPERAND = STRIDES + COUNTS
WORDS = 1 + COUNTS + OPERANDS * OPERAND
SCRATCH, CONSTANTS = range(2)  # the buffers

# Added to an element-wise opcode whose counts are (1, 1, n, RUN), and whose operands are all dense along the last.
WHOLE_RUNS = 256


class Op(IntEnum):
    """Each touches an operand only at its offset, plus its strides times indices that lie within the counts."""

    # Element-wise. Along the last count the result is dense, and each argument is dense or repeats one float.
    ADD = 0
    SUB = 1
    MUL = 2
    FMA = 3
    DIV = 4
    MAX = 5
    MIN = 6
    WHERE = 7  # truth is 1 or 0
    LESS = 8
    LESS_OR_EQUAL = 9
    EQUAL = 10
    PRELU = 11
    SAME = 12
    ABS = 13
    SQRT = 14
    EXP = 15
    LOG = 16
    SIGMOID = 17
    SILU = 18
    TANH = 19
    SOFTPLUS = 20
    ERF = 21
    FLOOR = 22
    ROUND = 23
    SIN = 24
    COS = 25
    ATAN = 26
    FMOD = 27
    FMS = 28  # c - a * b

    COPY = 32  # at any strides
    SUM_ALONG = 33  # of a * b, over the last count
    MAX_ALONG = 34
    SUM_ACROSS = 35  # of a * b, over the count before the last
    MAX_ACROSS = 36
    PRODUCT = 37  # a @ b + c, with the counts (groups, rows, depth, columns)
    SUM_ROWS = 38  # over the batch, into every row; it has only the last count
    MAX_ROWS = 39

    LOAD = 64  # a row's part of the tensor whose number is the first count, to the result's place
    STORE = 65  # the reverse
    LOOP = 66  # repeats, as often as its first count says, the instructions up to its END; the second counts those
    EACH_STEP = 67  # the same, STEPS times
    END = 68


# The operands that must be dense along the last count, as bits. Only those of COPY may have a stride but 0 or 1 there.
DENSE = {op: 0b1 for op in Op if op < Op.LOAD} | {
    Op.COPY: 0,
    Op.SUM_ALONG: 0,
    Op.MAX_ALONG: 0,
    Op.PRODUCT: 0b101,
}
