"""Moves work out of scans, to where it runs once over the whole sequence.

Carries that do not feed each other get separate loops, and a carry that is linear in itself becomes a `recurrence`.
A step with wide intermediate values stays one scan, since holding those for every step would cost far more memory
than the model's own loop does. Only what is narrow and independent of the carries leaves it.
"""

from collections.abc import Collection, Sequence

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, axes_with, bind, is_static, product
from seqx.exporter.ir.loops import close_scan, open_scan
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.stacking import stack
from seqx.exporter.passes.linear_steps import LinearStep, Obstacle, linear_step

_ALWAYS_NARROW = 4096  # elements in one step of one row


def hoist(graph: Graph, stay_whole: Collection[ops.Body]) -> Graph:
    """Wide linear loops are opened in the hope of a fusion. `wide_recurrences` finds those that had none."""

    def rule(node: Node) -> Node | None:
        scan = node.as_(ops.Scan)
        return hoisted(node, scan.body in stay_whole) if scan else None

    return graph.rewrite(rule)


def hoisted(node: Node, stays_whole: bool) -> Node | None:
    scan = node.as_(ops.Scan)
    if not scan or any(inner.is_(ops.Count) for inner in walk(scan.inner)):  # each step has sizes of its own
        return None
    return ops.Group()(*_Hoister(scan, node.args, stays_whole).results())


def wide_recurrences(graph: Graph) -> set[ops.Body]:
    return {op.wide_loop for node in graph.nodes() if (op := node.as_(ops.Recurrence)) and op.wide_loop}


def _width(node: Node) -> int:
    return bind(product(node.shape), {BATCH: 1, TIME: 2**20})


class _Hoister:
    def __init__(self, scan: ops.Scan, args: Sequence[Node], stays_whole: bool) -> None:
        self.body, self.count = scan.body, scan.count
        self.stays_whole = stays_whole
        self.initial, self.nexts, self.outputs, self.over_time = open_scan(scan, args)
        nodes = walk([*self.nexts.values(), *self.outputs])
        self.varying = dependents(nodes, [*self.initial, *self.over_time])
        self.nodes = [node for node in nodes if node in self.varying]
        widest = 4 * max(map(_width, [*self.over_time, *self.outputs]), default=0)
        self.wide = {node for node in self.nodes if _width(node) > max(widest, _ALWAYS_NARROW)}
        self.stuck = {n for n in self.nodes if n.args and not n.op.can_stack(n, [a in self.varying for a in n.args])}

    def results(self) -> list[Node]:
        groups = self._groups()
        hopeful = not self.stays_whole and all(self._linear(group) for group in groups)
        if self.stuck or (self.wide and not hopeful):
            finals, outputs = self._scan(list(self.initial), self.outputs)
            return finals + outputs
        last = {carry: value for group in groups for carry, value in zip(group, self._solve(group), strict=True)}
        return [*(last[carry] for carry in self.initial), *map(self._sequence, self.outputs)]

    def _groups(self) -> list[list[Node]]:
        """Carries that feed each other, with each group after those that it reads."""
        reach = {carry: {n for n in walk([value]) if n in self.initial} for carry, value in self.nexts.items()}
        for middle in reach:
            for carry in reach:
                if middle in reach[carry]:
                    reach[carry] |= reach[middle]
        groups: dict[frozenset[Node], list[Node]] = {}
        for carry in reach:
            groups.setdefault(frozenset(reach[carry] | {carry}), []).append(carry)
        return [groups[key] for key in sorted(groups, key=len)]

    def _sequence(self, node: Node) -> Node:
        stacked = stack([node], self.over_time, self.count)
        assert stacked is not None, "only nodes that can be stacked are hoisted"
        return stacked[0]

    def _solve(self, group: list[Node]) -> list[Node]:
        """Give the group's carries their values over time. Returns the last ones."""
        carry, cone = group[0], walk(self.nexts[member] for member in group)
        if carry not in cone:
            values = self._sequence(self.nexts[carry])
            last = build.select(values, 0, self.count - 1)
        elif step := self._linear(group):
            a, b = (self._sequence(build.to_rank(part, carry.rank)) for part in (step.a, step.b))
            node = ops.Recurrence(self.body if self.wide else None)(a, b, self.initial[carry])
            values, last = build.results(node)
            if step.reads_carry_twice:
                # `h + k * (x - h)` turns an infinity into NaN, so the step as written is applied to each earlier state.
                self._follows(carry, values)
                return [build.select(self._sequence(self.nexts[carry]), 0, self.count - 1)]
            self.over_time[self.nexts[carry]] = values
        else:
            inside = dependents(cone, group)
            others = [*self.outputs, *(value for other, value in self.nexts.items() if other not in group)]
            needed = [node for node in walk(others, stop=inside.__contains__) if node in inside]
            finals, outputs = self._scan(group, needed)
            self.over_time.update(zip(needed, outputs, strict=True))
            return finals
        self._follows(carry, values)
        return [last]

    def _follows(self, carry: Node, values: Node) -> None:
        earlier = build.narrow(values, 0, 0, self.count - 1)
        self.over_time[carry] = build.concat([build.unsqueeze(self.initial[carry], 0), earlier], 0)

    def _scan(self, group: list[Node], outputs: list[Node]) -> tuple[list[Node], list[Node]]:
        roots = [*(self.nexts[carry] for carry in group), *outputs]
        nodes = walk(roots, stop=self.over_time.__contains__)
        immovable = [n for n in nodes if (n in self.wide or n in self.stuck) and n not in self.over_time]
        inside = dependents([n for n in nodes if n not in self.over_time], [*group, *immovable])
        read = [arg for node in nodes if node in inside for arg in node.args]
        sequences = {
            node: self._sequence(node) for node in (*read, *roots) if node in self.varying and node not in inside
        }
        nexts = {carry: self.nexts[carry] for carry in group}
        initial = {carry: self.initial[carry] for carry in group}
        about = {"why_unfused": self._why_unfused(group), "adds_logarithms": self.body.adds_logarithms}
        return close_scan(initial, nexts, outputs, sequences, self.count, (), **about)

    def _why_unfused(self, group: list[Node]) -> str:
        if self.body.why_unfused or not group:
            return self.body.why_unfused or "an operation in it cannot run over all steps at once"
        if len(group) > 1:
            return f"it carries {len(group)} states together"
        if isinstance(found := linear_step(self.nexts[group[0]], group[0]), Obstacle):
            return str(found)
        return "its state is linear, but no fused op fits; ONNX files have ops for Mamba and for linear attention"

    def _linear(self, group: list[Node]) -> LinearStep | None:
        carry = group[0]
        can_be_a_state = carry.shape.count(BATCH) == 1 and not axes_with(carry.shape, TIME)
        fits = carry.dtype in (torch.float32, torch.complex64) and (can_be_a_state or is_static(self.count))
        found = linear_step(self.nexts[carry], carry) if len(group) == 1 and fits else None
        return found if isinstance(found, LinearStep) else None
