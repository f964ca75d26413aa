"""What a rule says of a value, and the rules for the sources of time and for the ops that change its rate."""

from dataclasses import dataclass, field
from typing import Protocol

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, quotient, with_size
from seqx.exporter.ir.flow import Flow
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.resizing import resizer
from seqx.exporter.ir.rewrite import rebuild
from seqx.exporter.ir.windows import Window, along
from seqx.exporter.streaming.hops.clock import Clock
from seqx.exporter.streaming.hops.lengths import Length
from seqx.exporter.streaming.hops.spans import Reach, Span, cut
from seqx.exporter.streaming.slots import FileSlots


class Call(Protocol):
    """What a rule builds its node from."""

    clock: Clock
    slots: FileSlots

    def steps(self, node: Node, span: Span) -> Node:
        """Those before the sequence's start and after its end may hold anything."""

    def latest(self, node: Node) -> tuple[Node, Span]:
        """The steps of a value that are new in this call."""

    def fixed(self, node: Node) -> Node:
        """A value that does not flow."""

    def flowing(self, node: Node) -> "Flowing": ...

    def overruns(self, reach: Reach) -> bool:
        """Whether an output depends on the padding after the source's end."""

    def starts_with_zeros(self, node: Node) -> bool:
        """Whether its steps before the start are zeros already."""


@dataclass(eq=False)
class Fixed:
    """A value that is the same in every call, once the first steps that it reads have come."""

    node: Node
    watched: list[Node] = field(default_factory=list)  # the sequences whose latest steps it reads

    def built(self, call: Call) -> Node:
        return rebuild(self.node, list(map(call.fixed, self.node.args)))


@dataclass(eq=False)
class Flowing:
    node: Node
    flow: Flow
    length: Length
    reaches: list[Reach] = field(default_factory=list)
    watched: list[Node] = field(default_factory=list, kw_only=True)
    only_moves: bool = field(default=False, kw_only=True)  # so its past is better read from its sources than kept
    is_recurrent: bool = field(default=False, kw_only=True)

    def built(self, call: Call, span: Span) -> Node:
        raise NotImplementedError

    def per_hop(self, call: Call) -> int:
        return self.length.per(call.clock.hop)

    def size(self, call: Call, span: Span) -> Dim:
        return span.size(self.per_hop(call))

    def source(self, call: Call, span: Span) -> Node:
        return call.steps(self.reaches[0].source, self.reaches[0].span(span))

    def spread(self, each: Node, like: Node) -> Node:
        """A value for each step, so that it broadcasts against steps of this one."""
        axis, (steps,) = self.flow.axis, each.shape
        if like.shape[axis] != steps:
            merged = (quotient(like.shape[axis], steps * self.flow.inner), steps, self.flow.inner)
            each = build.reshape(build.expand(build.view(each, [None, 0, None]), merged), (like.shape[axis],))
        return along(each, axis, like.rank)


class Given(Flowing):
    def built(self, call: Call, span: Span) -> Node:
        return resizer(lambda size: size.xreplace({TIME: call.clock.hop * TIME}))(self.node)


class Uniform(Flowing):
    """The same at every step."""

    def built(self, call: Call, span: Span) -> Node:
        size = quotient(self.node.shape[self.flow.axis], self.length.formula) * self.size(call, span)
        return build.expand(call.fixed(self.node.args[0]), with_size(self.node.shape, self.flow.axis, size))


class Numbered(Flowing):
    def built(self, call: Call, span: Span) -> Node:
        return call.clock.steps(self.per_hop(call), span)


@dataclass(eq=False)
class TableRows(Flowing):
    first: int = 0
    step: int = 1

    def built(self, call: Call, span: Span) -> Node:
        table, axis = call.fixed(self.node.args[0]), self.flow.axis
        rows = ops.Add.of(ops.Mul.of(call.clock.steps(self.per_hop(call), span), self.step), self.first)
        return picked(table, axis, rows)


class Cropped(Flowing):
    def built(self, call: Call, span: Span) -> Node:
        x, axis = self.source(call, span), self.flow.axis
        return build.narrow(x, axis, 0, x.shape[axis], self.reaches[0].down)


class Windowed(Flowing):
    """A convolution or a pooling, whose padding is a part of its argument by now."""

    def built(self, call: Call, span: Span) -> Node:
        return self.node.op(self.source(call, span), *map(call.fixed, self.node.args[1:]))


@dataclass(eq=False)
class Transposed(Flowing):
    """Each call takes every step that its outputs read, so no partial sum is kept."""

    window: Window = field(default_factory=Window)

    def built(self, call: Call, span: Span) -> Node:
        (reach,), op, window, axis = self.reaches, self.node.op, self.window, self.flow.axis
        assert isinstance(op, ops.ConvTranspose)
        x, source, read = self.source(call, span), call.flowing(reach.source), reach.span(span)
        tests = [call.clock.is_before(source.length, read)] if call.overruns(reach) else []
        if read.start < 0 and not call.starts_with_zeros(reach.source):
            tests.append(call.clock.has_begun(source.per_hop(call), read))
        if tests:
            x = ops.Where.of(source.spread(ops.LogicalAnd.of(*tests) if tests[1:] else tests[0], x), x, 0)
        front = span.start + reach.last - window.stride * read.start
        back = window.stride * (read.stop - 1) + window.reach + 1 - (span.stop + reach.last)
        return op.padded(axis, window.reach - front, window.reach - back)(x, *map(call.fixed, self.node.args[1:]))


class Reshaped(Flowing):
    """One step may become several, or several one."""

    def built(self, call: Call, span: Span) -> Node:
        (reach,), axis, per_hop = self.reaches, self.flow.axis, self.per_hop(call)
        held = Span(*(side * reach.up // reach.down for side in reach.span(span)))
        size = quotient(self.node.shape[axis], self.length.formula) * held.size(per_hop)
        x = build.reshape(self.source(call, span), with_size(self.node.shape, axis, size))
        return cut(x, self.flow, per_hop, held, span)


@dataclass(eq=False)
class Guarded(Flowing):
    """A value that passes only if a test of another sequence does."""

    def built(self, call: Call, span: Span) -> Node:
        (test,) = self.watched
        (valid, seen), rule = call.latest(test), call.flowing(test)
        valid = ops.Where.of(rule.spread(call.clock.is_within(rule.length, seen), valid), valid, True)
        return self.node.op(self.source(call, span), valid)


def picked(x: Node, axis: int, places: Node) -> Node:
    """The entries at these places, or at the nearest that there are. Each row of a batch may get its own places."""
    shape, x = with_size(x.shape, axis, places.shape[0]), build.unexpanded(x)
    if x.shape[axis] != 1:
        places = ops.Minimum.of(ops.Maximum.of(places, 0), x.shape[axis] - 1)
        if x.is_constant:
            x = build.gather(x, places, axis)
        else:
            x = build.gather_elements(
                x, build.expand(along(places, axis, x.rank), with_size(x.shape, axis, shape[axis])), axis
            )
    return build.expand(x, shape)
