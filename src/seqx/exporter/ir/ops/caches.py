"""The ops with which a chunk reads earlier steps as keys.

Step p lies in slot p % capacity. So a cache with room for every step is in order, and a smaller one is a ring.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seqx.exporter.ir import build, ops, states
from seqx.exporter.ir.dims import TIME, Dim, capacity_for, with_size
from seqx.exporter.ir.flow import MIXES_STEPS, Chunk, Flow, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type, Whole
from seqx.exporter.ir.ops.families import OnAxis
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class CacheWrite(Op):
    """A cache with some steps written into it. Their slots broadcast over the axes up to this one."""

    axis: int

    def result(self, cache: Node, steps: Node, slots: Node) -> Type:
        return cache.shape, cache.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        lifted = build.with_case_axis(args, stacked)
        return replace(self, axis=self.axis + 1)(*(build.expand(arg, (count, *arg.shape[1:])) for arg in lifted))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        cache, steps, slots = node.args
        shape = steps.shape[: self.axis + 1]
        leading = [build.undo_view(build.iota(size), (axis,), len(shape)) for axis, size in enumerate(shape[:-1])]
        indices = build.concat(
            [build.unsqueeze(build.expand(x, shape), len(shape)) for x in (*leading, slots)], len(shape)
        )
        return out.writer.op("ScatterND", *out.values([cache]), *out.translate([indices]), *out.values([steps]))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        cache, steps, slots = args
        spread = f"{slots}{'.unsqueeze(-1)' * (node.rank - self.axis - 1)}.expand_as({steps})"
        return f"{cache}.scatter({self.axis}, {spread}, {steps})"


class Keys(Whole):
    """A sequence as it lies in its cache. It has a meaning only in a stream."""

    axis: int
    window: int | None
    kind: str  # what the file calls the cache

    def result(self, steps: Node) -> Type:
        return with_size(steps.shape, self.axis, capacity_for(self.window)), steps.dtype

    def stream(self, chunk: Chunk) -> Streamed:
        if chunk.flows != [Flow(self.axis)]:
            raise chunk.refusal(MIXES_STEPS)
        return Streamed(states.Cache(self.kind, self.axis, self.window).continued(chunk.slots, *chunk.args), None)


class KeyPositions(Whole):
    """Which step lies in each slot of a cache, given the chunk's own. It is negative for an empty slot."""

    window: int | None

    def result(self, positions: Node) -> Type:
        return (capacity_for(self.window),), positions.dtype

    def stream(self, chunk: Chunk) -> Streamed:
        capacity, last = capacity_for(self.window), build.narrow(chunk.args[0], 0, TIME - 1, TIME)
        age = ops.Remainder.of(ops.Sub.of(last, build.iota(capacity)), capacity)
        return Streamed(ops.Sub.of(last, age), None)


class SumOfLater(OnAxis):
    """For each entry along the axis, the sum of those after it. It lives only until its keys are read from a cache."""

    with_own: bool

    def result(self, x: Node) -> Type:
        return x.shape, x.dtype

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        (x,), axis = args, self.axis
        sums = f"torch.cat([{x}, torch.zeros_like({x}.narrow({axis}, 0, 1))], {axis}).flip({axis}).cumsum({axis})"
        return f"{sums}.flip({axis}).narrow({axis}, {int(not self.with_own)}, {x}.size({axis}))"

    def in_plain_ops(self, x: Node) -> Node:
        """Its own entry is left out by a shift. A subtraction would cancel digits, and make NaN of an infinity."""
        flip = ops.Flip(self.axis)
        terms = flip(x) if self.with_own else build.pad(flip(x), self.axis, 1, 0)
        return flip(build.narrow(ops.Cumsum(self.axis)(terms), self.axis, 0, x.shape[self.axis]))
