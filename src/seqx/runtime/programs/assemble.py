"""Encodes steps as a program's words."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seqx.runtime.programs import instructions as code
from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.instructions import COUNTS, RUN, Op
from seqx.runtime.programs.memory import Pool, allocate, padded
from seqx.runtime.programs.simplify import simplify
from seqx.runtime.programs.steps import Step, walk
from seqx.runtime.programs.tensors import Free, Shape, Tensor, Unsupported
from seqx.runtime.programs.tiling import tile

STEPS = Free("the steps of the loop")

_PANEL = 8 * RUN  # the columns of a weight that lie side by side
_MOST_REPEATED = 4096  # floats; up to here, a constant is written out in full if that makes a step one flat run
_MOST_UNROLLED, _MOST_TENSORS = 256, 512
_TILE_FLOATS = 1 << 13  # of all rows' scratch memory, so that it stays in the first cache
_PAGE_FLOATS = 1024
_MOST_COPIED = 1 << 17  # floats that all rows share


@dataclass(frozen=True)
class Port:
    """A value of the graph that a program reads or writes."""

    name: str
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True)
class Program:
    code: np.ndarray
    constants: np.ndarray
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def nanoseconds(steps: Sequence[Step]) -> float:
    """A rough time, for one step of one row."""

    def own(step: Step) -> float:
        return 4 + step.operands[0].size / (64 if step.op is Op.PRODUCT else 16)

    return sum(step.count * nanoseconds(step.body) if step.op >= Op.LOOP else own(step) for step in steps)


def assemble(steps: list[Step], sized_by: Sequence[Port] = (), piece: int = 0) -> Program:
    """`sized_by` are inputs that may be unused, for any size that the others do not give."""
    simplify(steps)
    tile(steps)
    inputs, outputs = _ports(steps, Op.LOAD), _ports(steps, Op.STORE)
    needed = dict.fromkeys(symbol for port in inputs + outputs for symbol in t.symbols(port.shape))
    needed |= dict.fromkeys([STEPS.symbol] * any(step.op is Op.EACH_STEP for step in steps))
    for port in sized_by:
        given = {symbol for known in inputs for symbol in t.symbols(known.shape)}
        if not inputs or (set(t.symbols(port.shape)) - given and needed.keys() >= set(t.symbols(port.shape))):
            inputs.append(port)
    given = {symbol for port in inputs for symbol in t.symbols(port.shape)}
    rows = [symbol for symbol in needed if symbol != STEPS.symbol]
    if given != needed.keys() or len(rows) > 2 or not inputs or not 0 < len(outputs) <= _MOST_TENSORS - len(inputs):
        raise Unsupported("its inputs do not give its sizes, or it has too many")
    if rows and sum(math.prod(port.shape) for port in inputs if not t.symbols(port.shape)) > _MOST_COPIED:
        raise Unsupported("its weights are not constants, and every row would copy them")
    numbers = {STEPS.symbol: code.STEPS, **dict(zip(rows, (code.OUTER_ROWS, code.INNER_ROWS), strict=False))}
    assembler = _Assembler(steps, [*inputs, *outputs], len(inputs))
    instructions = assembler.encode(steps)
    pitch = assembler.floats + RUN  # a flat run may read past its end
    pitch += RUN * (pitch % _PAGE_FLOATS == 0)  # else all rows would compete for the same sets of the cache
    if pitch > code.MOST_FLOATS or assembler.pool.size > code.MOST_FLOATS:
        raise Unsupported("it needs too much memory")
    shares_weights = assembler.pool.size > pitch
    tile_rows = code.MOST_ROWS if shares_weights else min(max(_TILE_FLOATS // pitch, 1), code.MOST_ROWS)
    if meeting := {step.name for step in walk(steps) if step.op in (Op.SUM_ROWS, Op.MAX_ROWS)}:
        if list(meeting) != rows:
            raise Unsupported("it reduces over one of two kinds of rows")
        tile_rows = code.ALL_ROWS
    header = [code.VERSION, len(inputs), len(outputs), pitch, tile_rows, min(int(nanoseconds(steps)), 2**30), piece]
    records = [word for port in inputs + outputs for word in _record(port.shape, numbers)]
    words = np.array([*header, *records, *itertools.chain(*instructions)], np.int32)
    return Program(words, assembler.pool.values(), tuple(inputs), tuple(outputs))


def _ports(steps: list[Step], op: Op) -> list[Port]:
    by_step = {inner for step in steps if step.op is Op.EACH_STEP for inner in step.body}
    moves = [(step, step.operands[0]) for step in walk(steps) if step.op is op]
    return list(dict.fromkeys(Port(step.name, (STEPS,) * (step in by_step) + x.shape, x.dtype) for step, x in moves))


def _record(shape: Shape, numbers: dict[str, int]) -> list[int]:
    layout, axes = [1], []
    for size, factor in zip(shape, t.per_row(shape), strict=True):
        axes += [factor, numbers[size.symbol] if isinstance(size, Free) else code.ONE]
        layout[-1] *= size.outer if isinstance(size, Free) else size
        layout += [numbers[size.symbol], size.inner] if isinstance(size, Free) else []
    if len(layout) > code.RANK or len(shape) > code.MOST_RANK or 0 in axes[::2]:
        raise Unsupported(f"it takes or gives the shape {shape}")
    record = [*[1, code.ONE] * ((code.RANK - len(layout)) // 2), *layout, len(shape), *axes]
    return record + [0] * (code.RECORD - len(record))


class _Assembler:
    def __init__(self, steps: list[Step], ports: list[Port], inputs: int) -> None:
        self.pool, self._ports, self._inputs = Pool(), ports, inputs
        self._offsets, self.floats = allocate(steps)

    def encode(self, steps: list[Step], by_step: bool = False, turns: int = 1) -> list[list[int]]:
        words = []
        for step in steps:
            if step.op >= Op.LOOP:
                body = self.encode(step.body, step.op is Op.EACH_STEP, step.count)
                words += [self._words(step.op, [step.count, len(body), 0, 0], []), *body, self._words(Op.END, [], [])]
            elif step.op >= Op.LOAD:
                (x,) = step.operands
                port = Port(step.name, (STEPS,) * by_step + x.shape, x.dtype)
                tensor = self._ports.index(port, self._inputs * (step.op is Op.STORE))
                words.append(self._words(step.op, [tensor, 0, 0, 0], [x.at((), ())]))
            elif self._fits_whole_runs(step):
                words.append(self._whole_runs(step, turns))
            elif step.op is Op.PRODUCT:
                words += [row for panels in _in_panels(step.operands) for row in self._product(panels)]
            else:
                placed = [self._placed(x, turns) for x in step.operands]
                words += self._unrolled(step.op, _merged(placed, step.kept))
        return words

    def _placed(self, x: Tensor, turns: int, repeats: bool = False) -> Tensor:
        if not x.is_constant or not x.advance:
            return self.pool.place(x, repeats) if x.is_constant else x
        whole = self.pool.place(x.at((turns, *x.shape), (x.advance, *x.strides)), repeats)
        return replace(t.select(whole, 0, 0), advance=whole.strides[0])

    def _fits_whole_runs(self, step: Step) -> bool:
        result = step.operands[0]
        if not step.is_flat() or any(x.is_constant and not _is_cheap_in_full(x) for x in step.read):
            return False
        # The last run may spill into the padding of its buffer, and nowhere else.
        ends_buffer = result.offset + result.size == result.buffer.size and result.offset % RUN == 0
        return result.size % RUN == 0 or (ends_buffer and not result.advance)

    def _whole_runs(self, step: Step, turns: int) -> list[int]:
        shape = (padded(step.operands[0].size) // RUN, RUN)

        def in_runs(x: Tensor) -> Tensor:
            if x.is_constant and t.unbroadcast(x).size == 1:
                return self._placed(x.at((RUN,), (0,)), turns, repeats=True).at(shape, (0, 1))
            return self._placed(x, turns, repeats=True).at(shape, (RUN, 1))

        operands = list(map(in_runs, step.operands))
        operands += [operands[1]] * (code.OPERANDS - len(operands))
        return self._words(step.op + code.WHOLE_RUNS, shape, operands)

    def _product(self, operands: list[Tensor]) -> list[list[int]]:
        result, a, b, bias = operands
        b = self.pool.place(b, aligned=True) if b.is_constant else b
        a, bias = (self.pool.place(x) if x.is_constant else x for x in (a, bias))
        operands = _merged([result, a, b, bias], 2)
        if operands[0].rank == 2 or operands[2].strides[-3]:  # the rows share the right side
            operands = [t.unsqueeze(x, -3) for x in operands]
        return self._unrolled(Op.PRODUCT, operands)

    def _unrolled(self, op: Op, operands: list[Tensor]) -> list[list[int]]:
        shape = operands[0].shape
        if len(shape) <= COUNTS:
            return [self._words(op, shape, operands)]
        if math.prod(shape[:-COUNTS]) > _MOST_UNROLLED:
            raise Unsupported("it has too many axes")
        return [row for i in range(shape[0]) for row in self._unrolled(op, [t.select(x, 0, i) for x in operands])]

    def _words(self, op: int, counts: Sequence[int], operands: Sequence[Tensor]) -> list[int]:
        if max(counts, default=0) > code.MOST_COUNT:
            raise Unsupported("an axis is too long")
        words = [op, *[1] * (COUNTS - len(counts)), *counts]
        for x in operands:
            where = (code.CONSTANTS, x.offset) if x.is_constant else (code.SCRATCH, self._offsets[x.buffer] + x.offset)
            strides = [*x.strides[:-1], 1] if x.shape[-1:] == (1,) else x.strides
            words += [*where, x.advance, *[0] * (COUNTS - x.rank), *strides]
        return words + [0] * (code.WORDS - len(words))


def _is_cheap_in_full(x: Tensor) -> bool:
    return t.unbroadcast(x).size in (1, x.size) or x.size <= _MOST_REPEATED


def _merged(operands: list[Tensor], kept: int) -> list[Tensor]:
    free = operands[0].rank - kept
    counts, steps = t.merged(operands[0].shape[:free], *(x.strides for x in operands))
    views = [
        x.at((*counts, *x.shape[free:]), (*own, *x.strides[free:])) for x, own in zip(operands, steps, strict=True)
    ]
    return [x if x.rank else t.unsqueeze(x, 0) for x in views]


def _in_panels(operands: list[Tensor]) -> list[list[Tensor]]:
    """A wide constant's columns are cut into panels, so that the kernel reads it in the order in which it lies."""
    weight = operands[2]
    whole = weight.shape[-1] - weight.shape[-1] % _PANEL
    if not weight.is_constant or weight.shape[-1] <= _PANEL:
        return [operands]
    place = max(
        (axis + 1 for axis in range(weight.rank - 2) if weight.shape[axis] > 1 and weight.strides[axis]), default=0
    )

    def panels(x: Tensor) -> Tensor:
        shape, strides = [*x.shape[:-1], _PANEL], list(x.strides)
        shape.insert(place, whole // _PANEL)
        strides.insert(place, x.strides[-1] * _PANEL)
        return replace(x, shape=tuple(shape), strides=tuple(strides))

    rest = [t.narrow(x, -1, whole, None) for x in operands]
    return [list(map(panels, operands)), *[rest] * (whole < weight.shape[-1])]
