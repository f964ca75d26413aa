"""Gives each node its rule, or says why it has none."""

from functools import cache

import sympy

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Dim, axes_with, bind, is_static, mentions, product, quotient, tidy
from seqx.exporter.ir.flow import LOOKS_AHEAD, MIXES_STEPS, Flow, NotStreamable
from seqx.exporter.ir.node import Node, coming_from, walk, walk_deep
from seqx.exporter.ir.resizing import formulas_of
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.streaming.hops import rules
from seqx.exporter.streaming.hops.lengths import Length
from seqx.exporter.streaming.hops.padding import FirstSteps, LastSteps, Padded
from seqx.exporter.streaming.hops.rules import Fixed, Flowing
from seqx.exporter.streaming.hops.spans import Reach
from seqx.exporter.streaming.hops.stepwise import Stepwise, size_in_steps
from seqx.exporter.streaming.slots import FileSlots

Rules = dict[Node, Fixed | Flowing]

_WHOLE = "depends on the length of the whole sequence"
_MERGED = "works along an axis in which time is merged with another"


def choose_rules(graph: Graph) -> Rules:
    """In the graph's order. What depends on the sequence's end has none: it is a part of the padding that it makes."""
    chooser = _Chooser(graph)
    for node in walk([*graph.inputs, *graph.outputs]):
        with coming_from(node.origin):
            chooser.add(node)
    for output in graph.outputs:
        rule = chooser.rules.get(output)
        if not isinstance(rule, Flowing) or output.shape[rule.flow.axis] != rule.length.formula:
            raise NotStreamable(output, "gives an output that is not a sequence")
        if not all(is_static(size) or size in (BATCH, rule.length.formula) for size in output.shape):
            raise NotStreamable(output, "gives an output whose rows seqx cannot tell apart")
    return chooser.rules


class _Chooser:
    def __init__(self, graph: Graph) -> None:
        self._trial = FileSlots(graph)
        self.rules: Rules = {}
        self._own_size, self._length = cache(size_in_steps), cache(Length.of)

    def add(self, node: Node) -> None:
        axes = axes_with(node.shape, TIME)
        if node.op.reads_length(node):
            raise NotStreamable(node, "uses the length of the whole sequence")
        if len(axes) > 1:
            raise NotStreamable(node, "has two time axes, and is not reduced over earlier steps alone")
        sources = {arg: rule for arg in node.args if isinstance(rule := self.rules.get(arg), Flowing)}
        if node.op == ops.Concat(axes[0] if axes else -1) and sources:
            self.rules[node] = self._padded(node, axes[0], sources)
        elif any(arg not in self.rules for arg in node.args):
            if sources or (axes and self._grows(node.shape[axes[0]])):
                raise NotStreamable(node, f"uses the last step for earlier ones, so it {LOOKS_AHEAD}")
        elif rule := self._along_time(node, sources) if sources else self._without_sources(node, axes):
            self.rules[node] = rule

    def _grows(self, size: Dim) -> bool:
        length = self._length(bind(size, {BATCH: 1}))
        return length is None or length.rate != 0

    def _length_of(self, node: Node, size: Dim, rate: object = None) -> Length:
        length = self._length(tidy(size))
        if length is None or length.rate <= 0 or rate not in (None, length.rate):
            raise NotStreamable(node, "drops or picks steps, so its result depends on where the sequence ends")
        return length

    def _without_sources(self, node: Node, axes: list[int]) -> Fixed | Flowing | None:
        if not axes:
            if any(mentions(size, TIME) for part in (node, *walk_deep(node.op.inner)) for size in formulas_of(part)):
                raise NotStreamable(node, _WHOLE)
            return Fixed(node)
        flow, size = Flow(axes[0]), node.shape[axes[0]]
        if node.is_(ops.Expand):
            if not self._grows(size):
                return None
            return rules.Uniform(node, flow, self._length_of(node, bind(size, {BATCH: 1})), only_moves=True)
        if node.is_(ops.Input):
            return rules.Given(node, flow, self._length_of(node, size))
        if node.is_(ops.Iota):
            return rules.Numbered(node, flow, self._length_of(node, size), only_moves=True)
        if (cut := node.as_(ops.Narrow)) and is_static(cut.start):
            return rules.TableRows(node, flow, self._length_of(node, size), [], cut.start, cut.step, only_moves=True)
        raise NotStreamable(node, _WHOLE)

    def _along_time(self, node: Node, sources: dict[Node, Flowing]) -> Fixed | Flowing | None:
        x = node.args[0]
        if source := sources.get(x):
            axis = source.flow.axis
            if node.is_(ops.Reshape):
                return self._reshaped(node, source)
            if node.is_(ops.Checked) and node.args[1] in sources:
                return rules.Guarded(node, source.flow, source.length, [Reach(x)], watched=[node.args[1]])
            if (cut := node.as_(ops.Narrow)) and cut.axis == axis:
                return self._cropped(node, cut, _unmerged(node, source))
            op = node.as_(ops.Sliding)
            if op and len(sources) == 1 and (window := op.window(node, axis)) and not window.is_idle:
                return self._slid(node, op, _unmerged(node, source))
        return Stepwise.of(node, sources, self._own_size, self._trial)

    def _cropped(self, node: Node, cut: ops.Narrow, source: Flowing) -> Fixed | Flowing | None:
        size = node.shape[cut.axis]
        if cut.is_fixed:
            return FirstSteps(node, [source.node])
        if is_static(size) and not self._grows(tidy(source.length.formula - cut.start)):
            return None
        if not is_static(cut.start):
            raise NotStreamable(node, "drops or picks steps, so its result depends on where the sequence ends")
        length = self._length_of(node, size, source.length.rate / cut.step)
        reach = Reach(source.node, cut.start, cut.start, down=cut.step)
        return rules.Cropped(node, source.flow, length, [reach], only_moves=True)

    def _slid(self, node: Node, op: ops.Sliding, source: Flowing) -> Flowing:
        axis, rate = source.flow.axis, source.length.rate
        window = op.window(node, axis)
        if not window or not is_static(window.width, window.stride, window.before):
            raise NotStreamable(node, _WHOLE)
        if not node.is_(ops.ConvTranspose):
            length = self._length_of(node, node.shape[axis], rate / window.stride)
            return rules.Windowed(node, source.flow, length, [Reach(source.node, 0, window.reach, down=window.stride)])
        crop = window.reach - window.before
        reach = Reach(source.node, crop - max(window.reach, window.stride - 1), crop, up=window.stride, pads=True)
        length = self._length_of(node, node.shape[axis], rate * window.stride)
        return rules.Transposed(node, source.flow, length, [reach], window)

    def _reshaped(self, node: Node, source: Flowing) -> Flowing:
        """What lies before time and what lies after it must stay there."""
        old, axis, (new_axis,) = source.node.shape, source.flow.axis, axes_with(node.shape, TIME)
        inner = source.flow.inner or 1
        before = quotient(product(old[: axis + 1]), source.length.formula * inner)
        outer = before and quotient(before, product(node.shape[:new_axis]))
        ratio = sympy.cancel(sympy.sympify(product([inner, *old[axis + 1 :]])) / product(node.shape[new_axis + 1 :]))
        up, down, inner = (ratio.p, ratio.q, 1) if ratio.is_Rational else (1, 1, quotient(ratio, 1))
        steps = outer and inner and min(up, down) == 1 and quotient(node.shape[new_axis], outer * inner)
        if not steps:
            raise NotStreamable(node, "mixes time with other axes")
        length = self._length_of(node, steps, source.length.rate * up / down)
        reach = Reach(source.node, 1 - up, down - 1, up, down)
        return rules.Reshaped(node, Flow(new_axis, TIME, inner), length, [reach], only_moves=source.only_moves)

    def _padded(self, node: Node, axis: int, sources: dict[Node, Flowing]) -> Padded:
        place, *others = (place for place, part in enumerate(node.args) if part in sources)
        if others:
            raise NotStreamable(node, MIXES_STEPS)
        source, before, after = _unmerged(node, sources[node.args[place]]), node.args[:place], node.args[place + 1 :]
        if any(part not in self.rules for part in before):
            raise NotStreamable(
                node, f"puts something before the sequence that depends on its end, so it {LOOKS_AHEAD}"
            )
        head, rate = build.concat(before, axis) if before else None, source.length.rate
        for part in walk([head] if head else [], stop=self.rules.__contains__):
            self.rules.setdefault(part, Fixed(part))
        width = head.shape[axis] if head else 0
        length, reach = self._length_of(node, node.shape[axis], rate), Reach(source.node, -width, -width, pads=True)
        rule = Padded(node, source.flow, length, [reach], head, only_moves=True)
        start = tidy(source.length.formula + width)
        for part in after:
            rule.tails.append((self._length_of(node, start, rate), part))
            start += part.shape[axis]
        for part in walk(map(build.unexpanded, after), stop=self._is_read_by_tail):
            if mentions(product(part.shape), TIME):
                raise NotStreamable(part, _WHOLE)
            if part in self.rules:
                rule.others.append(part)
            elif self._is_read_by_tail(part):
                rule.last_steps.append(self._last_steps(part, rule))
        rule.reaches += [last.reach for last in rule.last_steps]
        return rule

    def _is_read_by_tail(self, node: Node) -> bool:
        return node in self.rules or any(isinstance(self.rules.get(arg), Flowing) for arg in node.args)

    def _last_steps(self, node: Node, padded: Padded) -> LastSteps:
        """It is read in every call that holds a step of the padding."""
        cut, end = node.op, padded.tails[0][0]
        assert isinstance(cut, ops.Narrow)
        start = self._length_of(node, cut.start, end.rate)
        first, last = (self._length(tidy(size)) for size in (cut.start - padded.length.formula, cut.stop - end.formula))
        assert first and last
        reach = Reach(node.args[0], int(first.over(first.period).min()) + 1, int(last.over(last.period).max()) - 1)
        return LastSteps(node, start, reach)


def _unmerged(node: Node, source: Flowing) -> Flowing:
    if source.node.shape[source.flow.axis] != source.length.formula:
        raise NotStreamable(node, _MERGED)
    return source
