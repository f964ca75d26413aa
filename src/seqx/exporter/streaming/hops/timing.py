"""Finds the hop, the least delay of each value, and the sizes that the first calls must have."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from seqx.exporter.ir import ops
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import Node
from seqx.exporter.streaming.hops.choosing import Rules
from seqx.exporter.streaming.hops.lengths import Length
from seqx.exporter.streaming.hops.padding import FirstSteps, Padded
from seqx.exporter.streaming.hops.rules import Flowing, Given
from seqx.exporter.streaming.hops.spans import Reach

_LONGEST_HOP = 2**17  # the manifest and the graph have tables of this size
_ANY_TIME = -(2**200)  # the delay of what is known from the start


def best_timing(rules: Rules, outputs: Sequence[Node], one_hop_a_call: bool) -> "Timing":
    """A lead moves the edges of the hops to where outputs become ready. It is the greatest that delays nothing."""
    hop = _hop(rules)
    overruns, values = _overruns(rules, outputs, hop), cache(lambda length, first: length.over(hop, first))

    def timed(lead: int, waits_in_delay: bool = one_hop_a_call) -> Timing:
        timing = Timing(rules, outputs, hop, lead, overruns, waits_in_delay, lambda end: int(values(end, -lead).min()))
        return timed(lead, True) if timing.starts & timing.joins else timing

    plain = timed(0)
    if one_hop_a_call:
        return plain
    lead = bisect_left(range(hop), True, 1, key=lambda lead: timed(lead).output_delays != plain.output_delays) - 1
    return timed(lead)


def _hop(rules: Rules) -> int:
    hop = 1
    for rule in rules.values():
        if isinstance(rule, Flowing):
            ends = [start for start, _ in rule.tails] if isinstance(rule, Padded) else []
            ends += [last.start for last in rule.last_steps] if isinstance(rule, Padded) else []
            hop = math.lcm(hop, rule.length.period, *(end.period for end in ends))
            if max(hop, rule.length.per(hop)) > _LONGEST_HOP:
                raise NotStreamable(rule.node, f"makes a hop longer than {_LONGEST_HOP} steps")
    return hop


def _overruns(rules: Rules, outputs: Sequence[Node], hop: int) -> set[Reach]:
    """Those whose padding after the end reaches an output, at some length. Most models crop some of it again."""
    found, whole = set(), cache(lambda length: length.over(hop))
    needed: dict[Node, np.ndarray] = {}
    entire = {*outputs, *(node for rule in rules.values() for node in rule.watched)}
    for node, rule in reversed(rules.items()):
        if isinstance(rule, Flowing) and (node in entire or node in needed):
            stop = whole(rule.length) if node in entire else np.minimum(needed[node], whole(rule.length))
            for reach in rule.reaches:
                read, source = reach.stop(stop), rules[reach.source]
                needed[reach.source] = np.maximum(read, needed.get(reach.source, read))
                if reach.pads and isinstance(source, Flowing) and (read > whole(source.length)).any():
                    found.add(reach)
    return found


class Timing:
    """A value with a delay of d has its step i in the hop `(i + d) // k`. One that is below 0 is never kept.

    A recurrence has no way to skip a step, so its first must open a call. Padding that is made from later steps must
    be in one call with them, or else `waits_in_delay` makes it wait for them in every call.
    """

    def __init__(
        self,
        rules: Rules,
        outputs: Sequence[Node],
        hop: int,
        lead: int,
        overruns: set[Reach],
        waits_in_delay: bool,
        least: Callable[[Length], int],
    ) -> None:
        self.hop, self.lead, self.overruns = hop, lead, overruns
        self._rules, self._waits_in_delay, self._least = rules, waits_in_delay, least
        self.delays: dict[Node, int] = {}
        self.kept: set[Node] = set()  # each step is computed once. The others are computed from their sources' past.
        self.watched: dict[Node, int] = {}  # the delay at which the latest steps of a value are read
        self.starts: set[int] = set()  # the hops that must open a call
        self.joins: set[int] = set()  # and those that must not
        self._waits: dict[Node, int] = {}  # for the hop that brings the first steps that a value is made from
        for node in rules:
            self._add(node)
        self.output_delays = [self._released(node, self._certain(node)) for node in outputs]

    @property
    def first_calls(self) -> tuple[int, ...]:
        edges = self.starts | ({hop + 1 for hop in self.joins} - self.joins)
        return tuple(stop - start for start, stop in pairwise(sorted({0, *edges})))

    def _flowing(self, node: Node) -> Flowing:
        rule = self._rules[node]
        assert isinstance(rule, Flowing)
        return rule

    def _add(self, node: Node) -> None:
        rule = self._rules[node]
        for source in rule.watched:
            self.watched[source] = self._released(source, self.delays[source])
        read = [*node.args, *(rule.others if isinstance(rule, Padded) else ())]
        read += [reach.source for reach in rule.reaches] if isinstance(rule, Flowing) else []
        self._waits[node] = max((self._waits.get(arg, 0) for arg in read), default=0)
        if isinstance(rule, FirstSteps) and (cut := node.as_(ops.Narrow)):
            last = cut.stop - 1 + self.watched[node.args[0]]
            self._waits[node] = max(self._waits[node], last // self._flowing(node.args[0]).length.per(self.hop))
        if not isinstance(rule, Flowing):
            return
        delays = (
            reach.delay(self._certain(reach.source) if reach in self.overruns else self.delays[reach.source])
            for reach in rule.reaches
        )
        delay = self.lead if isinstance(rule, Given) else max(delays, default=_ANY_TIME)
        if rule.is_recurrent:
            per_hop = rule.length.per(self.hop)
            delay = self._released(node, -(-delay // per_hop) * per_hop)
            self.starts.add(delay // per_hop)
        if delay >= 0 and not rule.only_moves:
            delay, self._waits[node] = self._released(node, delay), 0
            self.kept.add(node)
        self.delays[node] = delay

    def _certain(self, node: Node) -> int:
        """The delay at which a step is known to lie before the end, if the sequence has not ended yet."""
        return max(self.delays[node], -self._least(self._flowing(node).length))

    def _released(self, node: Node, delay: int) -> int:
        """The delay at which its steps are taken as final."""
        delay, per_hop, wait = max(delay, 0), self._flowing(node).length.per(self.hop), self._waits[node]
        if self._waits_in_delay:
            return max(delay, wait * per_hop)
        self.joins.update(range(delay // per_hop + 1, wait + 1))
        return delay
