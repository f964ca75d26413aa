"""What a lowering writes with. Each method chooses layouts that suit the vectors, and copies only where none does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.instructions import MOST_DEPTH, RUN, Op
from seqx.runtime.programs.steps import Step
from seqx.runtime.programs.tensors import BOOL, FLOAT, Buffer, Dim, Free, Tensor, Unsupported, per_row

Operand = Tensor | float
Body = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

# Rough cycles, which only have to rank the choices.
_LINE_CYCLES, _LATENCY_CYCLES, _LANE_SUM_CYCLES, _STRIDED_CYCLES = 3, 4, 16, 0.7


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.depth = 0
        self._factors: dict[Tensor, list[Tensor]] = {}  # of each element-wise product

    def emit(self, op: Op, operands: Sequence[Tensor], kept: int = 0) -> None:
        """The operands, result first, broadcast to one shape. Its last `kept` axes stay the instruction's last."""
        shape = t.common_shape(*(x.shape for x in operands))
        sizes = per_row(shape)
        if any(x.advance and x.depth != self.depth for x in operands):
            raise Unsupported("an inner loop reads an outer loop's item")
        if 0 not in sizes:
            self.steps.append(Step(op, [x.at(sizes, t.broadcast(x, shape).strides) for x in operands], kept))
        elif operands[0].size:
            raise Unsupported("it reduces over nothing")

    def load(self, name: str, shape: Sequence[Dim], dtype: np.dtype) -> Tensor:
        if dtype.names and dtype != t.COUNT:
            raise Unsupported("it reads float64")
        x = t.empty(shape, dtype)
        self.steps += [Step(Op.LOAD, [x], name=name)] if x.size else []
        return x

    def store(self, name: str, x: Tensor) -> None:
        if x.dtype not in (FLOAT, BOOL, t.COUNT) or not x.size:
            raise Unsupported(f"it gives {x.size} of {x.dtype}")
        x = x if t.is_dense(x) and not x.is_constant and not x.advance else self.copy(x)
        self.steps.append(
            Step(Op.STORE, [t.retyped(x, x.dtype.metadata["type"]) if x.dtype.metadata else x], name=name)
        )

    def assign(self, target: Tensor, x: Operand) -> None:
        x = t.broadcast(_tensor(x), target.shape)
        order = _order(target)
        target, x = t.transpose(target, order), t.transpose(x, order)
        if _inner_stride(target) == 1 and (x.is_constant or _inner_stride(x) in (0, 1)):
            self.emit(Op.SAME, [target, x])
            return
        # The source's own innermost axis goes next to the last, where the kernel can transpose by squares.
        sizes = per_row(x.shape)
        outer = sorted(range(x.rank - 1), key=lambda axis: x.strides[axis] == 1 and sizes[axis] > 1)
        self.emit(Op.COPY, [t.transpose(part, [*outer, -1]) for part in (target, x)])

    def copy(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A dense copy, with its axes in this order in memory."""
        result = t.empty(x.shape, x.dtype, order)
        self.assign(result, x)
        return result

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        shape = t.resolved(x.shape, shape)
        if view := t.reshaped(x, shape):
            return view
        dense = t.constant(x.array) if x.is_constant else self.copy(x)
        return dense.at(shape, t.dense_strides(shape))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if all(part.is_constant and not t.symbols(part.shape) for part in parts):
            return t.constant(np.concatenate([t.known(part) for part in parts], axis))
        model = max(parts, key=lambda part: (not part.is_constant, part.size))
        shape, start = list(model.shape), 0
        shape[axis] = sum(part.shape[axis] for part in parts)
        result = t.empty(shape, t.shared_type(parts), _order(model, shape))
        for part in parts:
            self.assign(t.narrow(result, axis, start, start := start + part.shape[axis]), part)
        return result

    def map(self, op: Op, *operands: Operand, dtype: np.dtype = FLOAT) -> Tensor:
        given = [_numeric(x) for x in operands]
        shape = t.common_shape(*(x.shape for x in given))
        given = [t.broadcast(x, shape) for x in given]
        varying = [x for x in given if not x.is_constant]
        orders = list(
            dict.fromkeys(map(_order, [*(x for x in varying if t.unbroadcast(x) == x), t.empty(shape), *varying]))
        )
        order = min(orders, key=lambda order: _map_cycles(order, varying)) if orders[1:] and varying else orders[0]
        result = t.empty(shape, dtype, order)
        self.emit(op, [self._runs(t.transpose(x, order)) for x in (result, *given)])
        if op is Op.MUL:
            self._factors[result] = given
        return result

    def matmul(self, a: Tensor, b: Tensor, bias: Operand = 0.0) -> Tensor:
        """Both have at least two axes, and the others broadcast."""
        if a.shape[-1] != b.shape[-2] or a.shape[-1] < 0:
            raise Unsupported("the depths differ")
        a, b = t.unsqueeze(_numeric(a), -1), t.unsqueeze(_numeric(b), -3)
        shape = t.common_shape(a.shape, b.shape)
        bias = t.unsqueeze(t.broadcast(_numeric(bias), (*shape[:-2], shape[-1])), -2)
        return t.select(
            self._sum_of_products(t.broadcast(a, shape), t.broadcast(b, shape), len(shape) - 2, bias), -2, 0
        )

    def sum(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Keeps the axes, as `max` does."""
        factors = self._factors.get(x) if len(axes) == 1 else None
        if (
            factors
            and not isinstance(x.shape[axes[0]], Free)
            and all(factor.depth in (0, self.depth) for factor in factors)
        ):
            return self._sum_of_products(factors[0], factors[1], axes[0] % x.rank, _tensor(0.0))
        return self._reduce(Op.SUM_ALONG, Op.SUM_ACROSS, x, axes)

    def max(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._reduce(Op.MAX_ALONG, Op.MAX_ACROSS, x, axes)

    def loop(self, count: int, initial: Sequence[Tensor], sequences: Sequence[Tensor], body: Body) -> list[Tensor]:
        """`body(carries, items)` gives the next carries and its outputs. This gives the last, then those stacked."""
        if count < 1 or any(sequence.shape[0] != count for sequence in sequences):
            raise Unsupported("its sequences are empty, or differ in length")
        if count == 1:
            nexts, outputs = body(list(initial), [t.select(sequence, 0, 0) for sequence in sequences])
            return [*nexts, *(t.unsqueeze(output, 0) for output in outputs)]
        sequences = [x if _suits_a_loop(x) else self.copy(x) for x in sequences]
        stacked: list[Tensor] = []

        def turn(carries: list[Tensor]) -> Sequence[Tensor]:
            nexts, outputs = body(carries, [self._item(sequence) for sequence in sequences])
            for output in outputs:
                stacked.append(t.empty((count, *output.shape), output.dtype))
                self.assign(self._item(stacked[-1]), output)
            return nexts

        return self.repeat(Step(Op.LOOP, [], count=count), initial, turn) + stacked

    def repeat(
        self, loop: Step, initial: Sequence[Tensor], turn: Callable[[list[Tensor]], Sequence[Tensor]]
    ) -> list[Tensor]:
        if self.depth == MOST_DEPTH:
            raise Unsupported("its loops are nested too deeply")
        if any(x.dtype.names for x in initial):
            raise Unsupported("what is known of a carry's first value may not hold for the next")
        carries = [self.copy(x) for x in initial]
        held: set[Buffer] = {carry.buffer for carry in carries}
        self.steps.append(loop)
        around, self.steps, self.depth = self.steps, loop.body, self.depth + 1
        changes = [(carry, x) for carry, x in zip(carries, turn(carries), strict=True) if x != carry]
        for carry, x in [(carry, self.copy(x) if x.buffer in held else x) for carry, x in changes]:
            self.assign(carry, x)
        self.steps, self.depth = around, self.depth - 1
        return carries

    def _item(self, sequence: Tensor) -> Tensor:
        return replace(t.select(sequence, 0, 0), advance=sequence.strides[0], depth=self.depth)

    def _runs(self, x: Tensor) -> Tensor:
        """The same values, which along the last axis are dense or repeat."""
        if x.is_constant or _inner_stride(x) in (0, 1):
            return x
        return t.broadcast(self.copy(t.unbroadcast(x)), x.shape)

    def _reduce(self, along: Op, across: Op, x: Tensor, axes: Sequence[int]) -> Tensor:
        x = _numeric(x)
        if any(isinstance(x.shape[axis], Free) for axis in axes):
            return self._reduce_rows(along, across, x, {axis % x.rank for axis in axes})
        axes = sorted({axis % x.rank for axis in axes if x.shape[axis] > 1 or not x.shape[axis]})
        if not axes:
            return x
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if len(axes) > 1:
            others = [axis for axis in range(x.rank) if axis not in axes]
            moved = t.transpose(x, others + [axis for axis in _order(x) if axis in axes])
            flat = (*moved.shape[: len(others)], math.prod(x.shape[axis] for axis in axes))
            result = self._reduce(along, across, self.reshape(moved, flat), [-1])
            strides = dict(zip(others, result.strides, strict=False))
            return result.at(shape, [strides.get(axis, 0) for axis in range(x.rank)])
        order = [axis for axis in _order(x) if axis != axes[0]]
        is_along = _order(x)[-1] == axes[0]
        result = t.empty(shape, FLOAT, [axes[0], *order])
        order.insert(len(order) if is_along else -1, axes[0])
        result_view, x = t.transpose(result, order), self._runs(t.transpose(x, order))
        self.emit(along if is_along else across, [result_view, x, _tensor(1.0)], 1 if is_along else 2)
        return result

    def _reduce_rows(self, along: Op, across: Op, x: Tensor, axes: set[int]) -> Tensor:
        own = x.at([per_row([size])[0] if axis in axes else size for axis, size in enumerate(x.shape)], x.strides)
        parts = self._reduce(along, across, own, list(axes))
        parts = parts if t.is_dense(parts) else self.copy(parts)
        result, op = t.empty(parts.shape), Op.SUM_ROWS if along is Op.SUM_ALONG else Op.MAX_ROWS
        self.emit(op, [part.at([part.size], [1]) for part in (result, parts)], 1)
        self.steps[-1].name = t.symbols([x.shape[axis] for axis in axes])[0]
        return result

    def _sum_of_products(self, a: Tensor, b: Tensor, axis: int, bias: Tensor) -> Tensor:
        """Over one axis of two tensors of one shape, with the vectors along whichever axis is cheapest."""
        shape = tuple(1 if place == axis else size for place, size in enumerate(a.shape))
        sizes, depth = per_row(shape), a.shape[axis] + 0
        others = [place for place in range(a.rank) if place != axis]

        def copying(inner: int, *parts: Tensor) -> float:
            strided = [x for x in parts if not x.is_constant and x.strides[inner] not in (0, 1)]
            return _STRIDED_CYCLES * sum(t.unbroadcast(x).size for x in strided)

        def cycles(inner: int) -> float:
            if inner == axis:
                return math.prod(sizes) * (_vectors(depth) + _LANE_SUM_CYCLES) + copying(axis, a, b)
            lines, vectors = math.prod(sizes) // sizes[inner], _vectors(sizes[inner])
            if a.strides[inner] and b.strides[inner]:
                return lines * depth * vectors * 1.5 + copying(inner, a, b)
            right = a if a.strides[inner] else b
            rows = math.prod(sizes[place] for place in others if place != inner and not right.strides[place])
            return lines / rows * depth * max(_LATENCY_CYCLES, rows * vectors / 2) + copying(inner, right)

        wide = [place for place in others if sizes[place] > 1 and (a.strides[place] or b.strides[place])]
        inner = min([*reversed(wide), axis], key=cycles)
        order = [place for place in others if place != inner]
        is_product = inner != axis and not (a.strides[inner] and b.strides[inner])
        if is_product:
            a, b = (b, a) if a.strides[inner] else (a, b)
            order.sort(key=lambda place: not b.strides[place])  # those that share the right side are its rows
        order += [axis] if inner == axis else [axis, inner]
        result, bias = t.empty(shape, FLOAT, order), t.broadcast(bias, shape)
        target, a, b = (t.transpose(x, order) for x in (result, a, b))
        if is_product:
            self.emit(Op.PRODUCT, [target, a, self._runs(b), self._runs(t.transpose(bias, order))], 2)
            return result
        op, kept = (Op.SUM_ALONG, 1) if inner == axis else (Op.SUM_ACROSS, 2)
        self.emit(op, [target, self._runs(a), self._runs(b)], kept)
        return result if bias.is_constant and not np.any(t.unbroadcast(bias).array) else self.map(Op.ADD, result, bias)


def _tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else t.constant(x, FLOAT)


def _numeric(x: Operand) -> Tensor:
    if (x := _tensor(x)).dtype not in (FLOAT, BOOL):
        kind = "integers" if x.dtype == t.COUNT else "float64" if x.dtype.names else x.dtype
        raise Unsupported(f"it computes in {kind}")
    return x


def _vectors(size: int) -> int:
    return -(-size // RUN)


def _order(x: Tensor, shape: Sequence[Dim] | None = None) -> tuple[int, ...]:
    """Its axes from the outermost in memory to the innermost. Those of one element come first."""
    sizes = per_row(shape or x.shape)
    return tuple(sorted(range(x.rank), key=lambda axis: (sizes[axis] > 1, -abs(x.strides[axis]) or -math.inf)))


def _inner_stride(x: Tensor) -> int:
    return next((stride for size, stride in zip(per_row(x.shape)[::-1], x.strides[::-1], strict=True) if size > 1), 1)


def _suits_a_loop(sequence: Tensor) -> bool:
    return not sequence.is_constant and not sequence.advance and _inner_stride(t.select(sequence, 0, 0)) in (0, 1)


def _map_cycles(order: Sequence[int], operands: Sequence[Tensor]) -> float:
    views = [t.transpose(x, order) for x in operands]
    strided = [x for x in views if _inner_stride(x) not in (0, 1)]
    strides = [t.dense_strides(x.shape) if x in strided else x.strides for x in views]
    counts = t.merged(per_row(views[0].shape), *strides)[0] or [1]
    lines = math.prod(counts[:-1]) * (_vectors(counts[-1]) + _LINE_CYCLES)
    return lines + _STRIDED_CYCLES * sum(t.unbroadcast(x).size for x in strided)
