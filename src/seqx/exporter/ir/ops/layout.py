"""The ops that only move values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from seqx.exporter.ir import build, ops, states
from seqx.exporter.ir.dims import (
    TIME,
    Axes,
    Dim,
    Shape,
    at_most,
    common_shape,
    floor_div,
    is_static,
    mentions,
    product,
    quotient,
    tidy,
    with_size,
)
from seqx.exporter.ir.flow import SO_FAR, Chunk, Flow, Streamed, covers_chunk
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Range, Sources, Type, aligned
from seqx.exporter.ir.ops.families import OnAxis
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, shape_source, size_source

_END = np.iinfo(np.int64).max


class Layout(Op):
    """Each element of its result is an element of an argument."""


class Alias(Layout):
    """What PyTorch does without a copy, so that a write to the result lands in its source."""

    def bounds(self, x: Range) -> Range:
        return x

    def written_back(self, node: Node, source: Node, value: Node) -> Node | None:
        """The source after `value` is stored in this part of it. None if that has no meaning, or no form."""
        return None


class View(Alias):
    """Reorders axes, drops those of size 1 and adds new ones (None)."""

    axes: Axes

    @property
    def keeps_order(self) -> bool:
        kept = [axis for axis in self.axes if axis is not None]
        return kept == sorted(kept)

    def result(self, x: Node) -> Type:
        return tuple(1 if axis is None else x.shape[axis] for axis in self.axes), x.dtype

    def simplified(self, x: Node) -> Node | None:
        axes = tuple(None if axis is None or x.shape[axis] == 1 else axis for axis in self.axes)
        if inner := x.as_(View):
            return build.view(x.args[0], [None if axis is None else inner.axes[axis] for axis in axes])
        shape = self.result(x)[0]
        if x.is_(Expand):
            return build.expand(build.view(x.args[0], axes), shape)
        if shape == x.shape and all(axis in (None, place) for place, axis in enumerate(axes)):
            return x
        return None if axes == self.axes else View(axes)(x)

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [self.axes[axis]]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return build.view(args[0], [0, *(None if axis is None else axis + 1 for axis in self.axes)])

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return build.undo_view(value, self.axes, source.rank)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (x,), shape = out.values(node.args), node.args[0].shape
        if not self.keeps_order:
            spare = [axis for axis in range(len(shape)) if axis not in self.axes]
            filled = [spare.pop(0) if axis is None and spare else axis for axis in self.axes]
            order = [axis for axis in filled if axis is not None] + spare
            x, shape = out.writer.op("Transpose", x, perm=order), tuple(shape[axis] for axis in order)
        return out.writer.reshape(x, shape, node.shape)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        kept = [axis for axis in self.axes if axis is not None]
        order = kept + [axis for axis in range(node.args[0].rank) if axis not in kept]
        permuted = args[0] if self.keeps_order else f"{args[0]}.permute({order})"
        is_whole = not self.keeps_order and len(kept) == len(order) == node.rank
        return permuted if is_whole else f"{permuted}.reshape({shape_source(node.shape)})"


class _ToShape(Alias):
    shape: Shape

    def result(self, x: Node) -> Type:
        return self.shape, x.dtype

    def resized(self, axis: int, size: Dim) -> Op:
        return replace(self, shape=with_size(self.shape, axis, size))

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return replace(self, shape=(count, *self.shape))(*args)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.{self.name}({shape_source(self.shape)})"


class Reshape(_ToShape):
    def simplified(self, x: Node) -> Node | None:
        if [size for size in self.shape if size != 1] == [size for size in x.shape if size != 1]:
            sources = (axis for axis, size in enumerate(x.shape) if size != 1)
            return build.view(x, [None if size == 1 else next(sources) for size in self.shape])
        if (value := build.fill_value(x)) is not None:
            return build.full(value, self.shape, x.dtype)
        view = x.as_(View)
        return self(x.args[0]) if x.is_(Reshape) or (view and view.keeps_order) else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        shape, before = node.args[0].shape, product(self.shape[:axis])
        kept = [i for i, size in enumerate(shape) if size == self.shape[axis] and product(shape[:i]) == before]
        return [kept[0]] if kept else None

    def stream(self, chunk: Chunk) -> Streamed:
        (source,), axis = chunk.flows, chunk.axis
        if source is None or axis is None or (source.inner is None and self.source_axes(chunk.whole, axis)):
            return chunk.step_by_step()
        stride = product([source.inner or 1, *chunk.whole.args[0].shape[source.axis + 1 :]])
        inner = quotient(stride, product(self.shape[axis + 1 :]))
        if inner is None or quotient(self.shape[axis], source.length * inner) is None:
            raise chunk.refusal("mixes time with other axes")
        return Streamed(chunk.node, Flow(axis, source.length, inner))

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return build.reshape(value, source.shape)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.reshape(out.values(node.args)[0], node.args[0].shape, self.shape)


class Expand(_ToShape):
    def simplified(self, x: Node) -> Node | None:
        return self(x.args[0]) if x.is_(Expand) else x if x.shape == self.shape else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [aligned(node, node.args[0], axis)]

    def stream(self, chunk: Chunk) -> Streamed:
        return chunk.step_by_step() if any(chunk.flows) else Streamed(chunk.node, chunk.constant_flow())

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        sizes = [1 if size == old else size for size, old in zip(self.shape, node.args[0].shape, strict=True)]
        return out.writer.op("Expand", *out.values(node.args), out.writer.shape(sizes))


class Narrow(OnAxis, Alias):
    """A slice with 0 <= start <= stop <= size."""

    start: Dim
    stop: Dim
    step: int = 1

    @property
    def is_fixed(self) -> bool:
        return is_static(self.start, self.stop)

    def result(self, x: Node) -> Type:
        return with_size(x.shape, self.axis, floor_div(self.stop - self.start + self.step - 1, self.step)), x.dtype

    def simplified(self, x: Node) -> Node | None:
        axis, start, stop, shape = self.axis, self.start, self.stop, self.result(x)[0]
        if shape == x.shape and self.step == 1:
            return x
        if shape[axis] == 0:
            return build.full(0, shape, x.dtype)
        if x.is_(Expand):
            return build.expand(x.args[0] if x.args[0].shape[axis] == 1 else self(x.args[0]), shape)
        if (view := x.as_(View)) and (moved := self.under(view.axes)):
            return view(moved(x.args[0]))
        if (inner := x.as_(Narrow)) and (inner.axis, inner.step) == (axis, 1):
            return build.narrow(x.args[0], axis, inner.start + start, inner.start + stop, self.step)
        if x.op == Concat(axis) and self.step == 1:
            first, last = x.args[0].shape[axis], tidy(x.shape[axis] - x.args[-1].shape[axis])
            if at_most(first, start):
                return build.narrow(build.concat(x.args[1:], axis), axis, start - first, stop - first)
            if at_most(stop, last):
                return self(build.concat(x.args[:-1], axis))
        return None

    def reads_length(self, node: Node) -> bool:
        return mentions(self.start, TIME) and not mentions(node.args[0].shape[self.axis], TIME)

    def stream(self, chunk: Chunk) -> Streamed:
        if any(chunk.flows) or not is_static(self.start) or self.step != 1:
            return super().stream(chunk)
        flow = chunk.new_flow()  # of a table's first rows, which a chunk must look up from its own position
        rows = ops.Add.of(build.iota(flow.length), ops.Add.of(chunk.slots.position(), self.start))
        return Streamed(build.gather(chunk.args[0], rows, self.axis), flow)

    def stream_along_time(self, chunk: Chunk) -> Streamed:
        source, length = chunk.last_along(self.axis), chunk.whole.shape[self.axis]
        if (self.start, self.stop) == (0, 1):
            return Streamed(states.FirstStep().continued(chunk.slots, chunk.node), None)
        if self.step == 1 and is_static(length) and self.stop == source.length and covers_chunk(self.start + 1):
            return Streamed(chunk.node, SO_FAR)
        if self.step != 1:
            raise chunk.refusal("takes strides in time")
        if self.is_fixed:
            raise chunk.refusal("reads steps after the first, which a chunk may not hold yet")
        if not is_static(self.start) or not covers_chunk(length):
            raise chunk.refusal("drops or picks steps, so its result depends on where the sequence ends")
        return Streamed(chunk.node, Flow(self.axis, length))

    def written_back(self, node: Node, source: Node, value: Node) -> Node | None:
        if self.step == 1:
            return build.overwrite(source, value, self.axis, self.start)
        if not is_static(size := source.shape[self.axis]):
            return None
        places = torch.arange(size)
        places[self.start : self.stop : self.step] = torch.arange(value.shape[self.axis]) + size
        return build.gather(build.concat([source, value], self.axis), build.constant(places), self.axis)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        def bound(index: Dim) -> Dim:
            from_end = tidy(index - node.args[0].shape[self.axis])
            return index if is_static(index) or not is_static(from_end) else from_end or _END

        (x,), numbers = out.values(node.args), (bound(self.start), bound(self.stop), self.axis, self.step)
        return out.writer.op("Slice", x, *(out.writer.shape([number]) for number in numbers))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}[{':, ' * self.axis}{':'.join(map(size_source, (self.start, self.stop, self.step)))}]"


class Concat(OnAxis, Layout):
    def result(self, *parts: Node) -> Type:
        shape = common_shape(*(with_size(part.shape, self.axis, 1) for part in parts))
        return with_size(shape, self.axis, sum(part.shape[self.axis] for part in parts)), parts[0].dtype

    def simplified(self, *parts: Node) -> Node | None:
        flat = [piece for part in parts for piece in (part.args if part.op == self else (part,))]
        flat = [part for part in flat if part.shape[self.axis] != 0] or flat[:1]
        return flat[0] if len(flat) == 1 else None if tuple(flat) == parts else self(*flat)

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        return self.under(axes)

    def stream_along_time(self, chunk: Chunk) -> Streamed:
        chunk.last_along(self.axis)
        joined = states.History(self.axis).continued(chunk.slots, chunk.args[:-1], chunk.args[-1])
        return Streamed(joined, Flow(self.axis, chunk.whole.shape[self.axis]))

    def reach(self, node: Node) -> int | None:
        history = tidy(node.shape[self.axis] - TIME)
        return max(history, 1) + 1 if is_static(history) else None

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Concat", *out.values(node.args), axis=self.axis)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.cat([{', '.join(args)}], {self.axis})"


class Flip(OnAxis, Layout):
    def result(self, x: Node) -> Type:
        return x.shape, x.dtype

    def simplified(self, x: Node) -> Node | None:
        return x.args[0] if x.op == self else x if build.unexpanded(x).shape[self.axis] == 1 else None

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        return self.under(axes)

    def stream_along_time(self, chunk: Chunk) -> Streamed:
        raise chunk.refusal("runs backward in time")

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (x,) = out.values(node.args)
        return out.writer.op("Slice", x, *(out.writer.literal([value]) for value in (-1, -_END, self.axis, -1)))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.flip([{self.axis}])"
