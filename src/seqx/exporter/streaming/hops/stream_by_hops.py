"""Makes the graph for a call of whole hops, in which `time` counts the hops and every size follows from it.

A value has the same number of steps in each hop. Those before its start and after its end may hold anything, so a mask
stands wherever the model pads. A value's past is kept as far back as any rule reads it, which also delays the earlier
side of a join.
"""

from dataclasses import dataclass, replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import with_size
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.streaming.fixed_rows import copy_to_rows
from seqx.exporter.streaming.hops.attention import with_caches
from seqx.exporter.streaming.hops.choosing import Rules, choose_rules
from seqx.exporter.streaming.hops.clock import Clock
from seqx.exporter.streaming.hops.rules import Fixed, Flowing
from seqx.exporter.streaming.hops.spans import Reach, Span, apart, cut, together
from seqx.exporter.streaming.hops.spellings import respelled
from seqx.exporter.streaming.hops.stepwise import Stepwise
from seqx.exporter.streaming.hops.timing import Timing, best_timing
from seqx.exporter.streaming.separate_rows import separate_rows
from seqx.exporter.streaming.slots import FileSlots
from seqx.runtime.manifest import TIME, Manifest, Output


@dataclass(frozen=True)
class HopPlan:
    graph: Graph
    rules: Rules
    timing: Timing
    manifest: Manifest  # as it will be, but for the states


def plan_hops(graph: Graph, manifest: Manifest, kernels: bool) -> HopPlan:
    """Raises `NotStreamable` at the first node that has no rule."""
    graph = with_caches(graph, manifest.max_length, kernels).rewrite(respelled)
    rules = choose_rules(graph)
    timing = best_timing(rules, graph.outputs, manifest.step_batch is not None)

    cached = [rule for rule in rules.values() if isinstance(rule, Stepwise) and rule.has_cache]

    def described(spec: Output, node: Node, delay: int) -> Output:
        rule = rules[node]
        assert isinstance(rule, Flowing)
        shape = tuple(TIME if axis == rule.flow.axis else size for axis, size in enumerate(spec.shape))
        lengths = tuple(rule.length.over(timing.hop).tolist())
        return replace(spec, shape=shape, rate=rule.length.rate.as_integer_ratio(), delay=delay, lengths=lengths)

    manifest = replace(
        manifest,
        outputs=tuple(map(described, manifest.outputs, graph.outputs, timing.output_delays)),
        hop=timing.hop,
        lead=timing.lead,
        hop_slots=max((rule.length.per(timing.hop) for rule in cached), default=1),
        first_calls=() if manifest.step_batch else timing.first_calls,
    )
    return HopPlan(graph, rules, timing, manifest)


def stream_by_hops(graph: Graph, plan: HopPlan, fixed_batch: int | None = None) -> Graph:
    """`graph` is the plan's."""
    call, manifest = _Call(graph, plan.rules, plan.timing), plan.manifest
    outputs = tuple(map(call.steps, graph.outputs, map(Span.late_by, plan.timing.output_delays)))
    call.clock.enforce(manifest, manifest.lead, manifest.first_calls)
    graph = Graph(tuple(map(call.given, graph.inputs)), outputs, tuple(call.slots.states))
    if fixed_batch:
        return copy_to_rows(graph, call.slots.rowless, fixed_batch)
    return separate_rows(graph, call.slots.rowless, call.slots.batch_within)


class _Call:
    def __init__(self, graph: Graph, rules: Rules, timing: Timing) -> None:
        self._rules, self._timing = rules, timing
        self.slots = FileSlots(graph)
        self.clock = Clock(self.slots, timing.hop)
        self._spans = self._spans_read(graph)
        self._values: dict[Node, Node] = {}
        for node, rule in rules.items():
            with coming_from(node.origin):
                if isinstance(rule, Fixed):
                    self._values[node] = rule.built(self)
                elif node in self._spans:
                    self._values[node] = (
                        self._with_past(rule) if node in timing.kept else rule.built(self, self._spans[node])
                    )

    def _spans_read(self, graph: Graph) -> dict[Node, Span]:
        """For each value, all that any rule or output reads of it."""
        spans: dict[Node, Span] = {}

        def read(node: Node, span: Span) -> None:
            spans[node] = span.with_(spans.get(node, span))

        for node, delay in (
            *zip(graph.outputs, self._timing.output_delays, strict=True),
            *self._timing.watched.items(),
        ):
            read(node, Span.late_by(delay))
        for node, rule in reversed(self._rules.items()):
            if isinstance(rule, Flowing) and node in spans:
                computed = spans[node]
                if node in self._timing.kept:
                    read(node, computed := Span.late_by(self._timing.delays[node]))
                for reach in rule.reaches:
                    read(reach.source, reach.span(computed))
        return spans

    def _with_past(self, rule: Flowing) -> Node:
        new = Span.late_by(self._timing.delays[rule.node])
        value, count = rule.built(self, new), new.start - self._spans[rule.node].start
        if not count:
            return value
        steps, axis = apart(value, rule.flow, rule.size(self, new))
        past, keep = self.slots.carry("shift", build.full(0, with_size(steps.shape, axis, count), value.dtype))
        joined = build.concat([past, steps], axis)
        keep(build.narrow(joined, axis, steps.shape[axis], joined.shape[axis]))
        return together(joined, value, rule.flow)

    def given(self, node: Node) -> Node:
        rule = self._rules[node]
        return rule.built(self, Span(0, 0)) if isinstance(rule, Flowing) else node

    def flowing(self, node: Node) -> Flowing:
        rule = self._rules[node]
        assert isinstance(rule, Flowing)
        return rule

    def steps(self, node: Node, span: Span) -> Node:
        rule = self.flowing(node)
        return cut(self._values[node], rule.flow, rule.per_hop(self), self._spans[node], span)

    def latest(self, node: Node) -> tuple[Node, Span]:
        span = Span.late_by(self._timing.watched[node])
        return self.steps(node, span), span

    def fixed(self, node: Node) -> Node:
        return self._values[node]

    def overruns(self, reach: Reach) -> bool:
        return reach in self._timing.overruns

    def starts_with_zeros(self, node: Node) -> bool:
        if node in self._timing.kept:
            return self._timing.delays[node] == 0
        reaches = self.flowing(node).reaches
        return (
            node.is_(ops.Alias)
            and len(reaches) == 1
            and reaches[0].is_same_step
            and self.starts_with_zeros(reaches[0].source)
        )
