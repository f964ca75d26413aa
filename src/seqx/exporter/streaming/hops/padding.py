"""The rules for what stands before a sequence and after it, which may be made from its own first and last steps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import substitute
from seqx.exporter.ir.windows import along
from seqx.exporter.streaming.hops.lengths import Length
from seqx.exporter.streaming.hops.rules import Call, Fixed, Flowing, picked
from seqx.exporter.streaming.hops.spans import Reach, Span


class FirstSteps(Fixed):
    """A slice of fixed steps. Each is kept as it passes."""

    def built(self, call: Call) -> Node:
        (source,), cut = self.watched, self.node.op
        assert isinstance(cut, ops.Narrow)
        (x, span), rule, axis = call.latest(source), call.flowing(source), cut.axis
        numbers = ops.Add.of(ops.Mul.of(build.iota(self.node.shape[axis]), cut.step), cut.start - span.start)
        places = ops.Sub.of(numbers, call.clock.elapsed(rule.per_hop(call)))
        kept, keep = call.slots.carry("first", build.full(0, self.node.shape, x.dtype))
        value = ops.Where.of(along(ops.Lt.of(places, 0), axis, x.rank), kept, picked(x, axis, places))
        keep(value)
        return value


class LastSteps(NamedTuple):
    """A slice at a fixed distance from the end."""

    node: Node
    start: Length
    reach: Reach


@dataclass(eq=False)
class Padded(Flowing):
    head: Node | None = None
    tails: list[tuple[Length, Node]] = field(default_factory=list)  # each with the step at which it starts
    last_steps: list[LastSteps] = field(default_factory=list)  # that the tails read
    others: list[Node] = field(default_factory=list)  # what else they read

    def built(self, call: Call, span: Span) -> Node:
        x, clock, axis = self.source(call, span), call.clock, self.flow.axis
        tails = self.tails if call.overruns(self.reaches[0]) else []
        head = call.fixed(self.head) if self.head and self._shows_head(call, span) else None
        if head and len(tails) == 1 and _are_one_number(head, tails[0][1]):
            begun = clock.has_begun(self.per_hop(call), span, head.shape[axis])
            inside = ops.LogicalAnd.of(begun, clock.is_before(tails[0][0], span))
            return ops.Where.of(self.spread(inside, x), x, build.unexpanded(head))
        x = self._with_head(call, span, x, head) if head else x
        known = {node: call.fixed(node) for node in self.others}
        known |= {last.node: self._last(call, span, last) for last in self.last_steps if tails}
        for start, part in tails:
            (tail,) = substitute([build.unexpanded(part)], known)
            tail = picked(tail, axis, clock.beyond(start, span))
            x = ops.Where.of(self.spread(clock.is_before(start, span), x), x, tail)
        return x

    def _shows_head(self, call: Call, span: Span) -> bool:
        assert self.head
        is_there = build.fill_value(self.head) == 0 and call.starts_with_zeros(self.reaches[0].source)
        return span.start < self.head.shape[self.flow.axis] and not is_there

    def _with_head(self, call: Call, span: Span, x: Node, head: Node) -> Node:
        """Where it can lie only among the steps of earlier calls, the call's own are left alone."""
        axis, per_hop = self.flow.axis, self.per_hop(call)
        count = head.shape[axis] - span.start
        if x.op != ops.Concat(axis) or x.args[0].shape[axis] != count:
            count = x.shape[axis]
        early, rest = build.narrow(x, axis, 0, count), build.narrow(x, axis, count, x.shape[axis])
        numbers = ops.Add.of(ops.Add.of(build.iota(count), span.start), call.clock.elapsed(per_hop))
        begun = call.clock.has_begun(per_hop, span, head.shape[axis], count)
        return build.concat([ops.Where.of(self.spread(begun, early), early, picked(head, axis, numbers)), rest], axis)

    def _last(self, call: Call, span: Span, last: LastSteps) -> Node:
        cut, read = last.node.op, last.reach.span(span)
        assert isinstance(cut, ops.Narrow)
        base, left = call.clock.left(last.start)
        places = ops.Add.of(ops.Mul.of(build.iota(last.node.shape[cut.axis]), cut.step), base - read.start)
        return picked(call.steps(last.reach.source, read), cut.axis, ops.Add.of(places, left))


def _are_one_number(head: Node, tail: Node) -> bool:
    return build.fill_value(head) is not None and build.unexpanded(head) is build.unexpanded(tail)
