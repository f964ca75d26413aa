"""The rule for every op that keeps the rate. It asks the op's own `stream` rule, to which the op's steps are `time`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, axes_with, mentions, quotient
from seqx.exporter.ir.flow import MIXES_STEPS, SO_FAR, CacheSlot, Chunk, Flow, NotStreamable, Slot, Slots
from seqx.exporter.ir.node import Node, make
from seqx.exporter.ir.resizing import resizer
from seqx.exporter.streaming.hops.rules import Call, Flowing, Uniform
from seqx.exporter.streaming.hops.spans import Reach, Span
from seqx.exporter.streaming.slots import FileSlots


@dataclass(eq=False)
class Stepwise(Flowing):
    own: Chunk | None = None  # the op on stand-ins, whose length is `time`
    uniform: list[Node] = field(default_factory=list)  # arguments that take whatever size the others have
    has_cache: bool = False

    @classmethod
    def of(
        cls, node: Node, sources: Mapping[Node, Flowing], own_size: Callable[[Dim, Dim], Dim | None], trial: FileSlots
    ) -> "Stepwise":
        """`sources` has the arguments that flow. The `trial` shows which states the op takes."""
        varying = {arg: rule for arg, rule in sources.items() if not isinstance(rule, Uniform)} or sources
        length, *others = {rule.length for rule in varying.values()}
        if others:
            raise NotStreamable(node, MIXES_STEPS)

        def size_here(size: Dim) -> Dim:
            if (found := own_size(size, length.formula)) is None:
                raise NotStreamable(node, "uses the length of the whole sequence")
            return found

        resize = resizer(size_here)
        args = [_stand_in(arg, sources.get(arg), resize, place) for place, arg in enumerate(node.args)]
        flows = [
            varying[arg].flow if arg in varying else _uniform_flow(own) if arg in sources else None
            for arg, own in zip(node.args, args, strict=True)
        ]
        whole = replace(make(resize(node.op), tuple(args)), origin=node.origin)
        own, earlier = Chunk(whole, args, flows, trial), len(trial.states)
        flow = own.streamed().flow
        if flow is None or flow is SO_FAR:
            raise NotStreamable(node, "reads the sequence's last step, which a stream with a hop cannot give early")
        moves = node.is_(ops.Layout) and all(rule.only_moves for rule in varying.values())
        return cls(
            node,
            flow,
            length,
            [Reach(arg) for arg in varying],
            own,
            [arg for arg in sources if arg not in varying],
            only_moves=moves,
            has_cache=any(state.is_cache for state in trial.states[earlier:]),
            is_recurrent=len(trial.states) > earlier,
        )

    def built(self, call: Call, span: Span) -> Node:
        assert self.own
        own, size = self.own, self.size(call, span)
        sources = {reach.source for reach in self.reaches}

        def given(place: int, arg: Node) -> Node:
            if arg in self.uniform:
                shape = resizer(sized)(own.args[place].shape)
                return build.expand(call.fixed(arg.args[0]), shape)
            return self._harmless(call, span, place) if arg in sources else call.fixed(arg)

        def sized(formula: Dim) -> Dim:
            return formula.xreplace({TIME: size})

        args = [given(place, arg) for place, arg in enumerate(self.node.args)]
        if not self.is_recurrent:
            return resizer(sized)(own.whole.op)(*args)
        resize, states = resizer(sized, dict(zip(own.args, args, strict=True))), call.slots.states
        earlier = len(states)
        per_hop = self.per_hop(call)
        streamed = replace(own, slots=_Late(call.slots, -span.start // per_hop, per_hop)).streamed()
        states[earlier:] = [replace(state, present=resize(state.present)) for state in states[earlier:]]
        return resize(streamed.node)

    def _harmless(self, call: Call, span: Span, place: int) -> Node:
        """An arbitrary index or integer divisor could stop the run, although its step is dropped.

        And a NaN in a cache would reach earlier steps, since a mask only gives it no weight.
        """
        node, arg = self.node, self.node.args[place]
        x, rule = call.steps(arg, span), call.flowing(arg)
        may_stop = place == 1 and node.is_(ops.Division, ops.Lookup)
        if not (self.has_cache if x.dtype.is_floating_point else may_stop):
            return x
        return ops.Where.of(rule.spread(call.clock.is_within(rule.length, span), x), x, int(node.is_(ops.Division)))


def size_in_steps(size: Dim, length: Dim) -> Dim | None:
    """The size if the length were `time`, provided that it is a multiple of the length."""
    if not mentions(size, TIME):
        return size
    factor = 1 if size == length else quotient(size, length)
    return None if factor is None or mentions(factor, TIME) else factor * TIME


def _stand_in(arg: Node, rule: Flowing | None, resize: Callable[[Any], Any], place: int) -> Node:
    if isinstance(rule, Stepwise) and rule.own and arg.op.result_types(arg):
        return rule.own.whole
    if rule is None and (arg.is_constant or build.fill_value(arg) is not None):
        return arg
    return build.variable(resize(arg.shape), arg.dtype, (arg, place))


def _uniform_flow(x: Node) -> Flow:
    (axis,) = axes_with(x.shape, TIME)
    return Flow(axis, TIME, 1 if x.shape[axis] == TIME else None)


@dataclass(frozen=True)
class _Late:
    """The states of an op whose first step comes in a later hop. A call starts there, and takes the initial values."""

    slots: Slots
    start: int
    per_hop: int

    def carry(self, kind: str, initial: Node) -> Slot:
        if not self.start:
            return self.slots.carry(kind, initial)
        value, keep = self.slots.carry(kind, build.full(0, initial.shape, initial.dtype))
        return Slot(ops.Where.of(ops.Eq.of(self.slots.position(), self.start), initial, value), keep)

    def cache(self, kind: str, steps: Node, axis: int, window: int | None) -> CacheSlot:
        return self.slots.cache(kind, steps, axis, window)

    def position(self) -> Node:
        """Each call before the start writes the first slots of a cache, which the true steps then take."""
        hops = self.slots.position()
        return ops.Mul.of(ops.Maximum.of(ops.Sub.of(hops, self.start), 0) if self.start else hops, self.per_hop)
