"""Chooses what becomes a program: each Scan, and each stretch of small nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.assemble import STEPS, Port, Program, assemble
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Graph, Node
from seqx.runtime.programs.instructions import NANOSECONDS, PITCH, Op
from seqx.runtime.programs.lowerings.loops import carry_count, scan_body
from seqx.runtime.programs.lowerings.registry import UNKNOWN, lower
from seqx.runtime.programs.maps import compile_map, grouped, suits_a_map
from seqx.runtime.programs.ranges import Bounds
from seqx.runtime.programs.steps import Step
from seqx.runtime.programs.survey import DECLINED, PASSED_FLOATS, Survey, run_length
from seqx.runtime.programs.tensors import FLOAT, Tensor, Unsupported

Rows = frozenset[str] | None  # None for a node that is not small

# A node of ONNX Runtime costs this much before it does anything.
NODE_NANOSECONDS = 400
_MOST_WEIGHTS = 1 << 21  # of a loop; more are worth ONNX Runtime's threads
_FLOATS_A_NANOSECOND = 16  # that are copied
_LEAST_GAIN = 1.2  # over long sequences, since both times are rough


@dataclass(frozen=True)
class Replacement:
    nodes: Sequence[Node]
    program: Program


class Planner:
    def __init__(self, graph: Graph, stretches: bool, bounds: Bounds | None = None) -> None:
        self.graph, self._survey = graph, Survey(graph, stretches, bounds or {})
        self.from_shapes, self.declined, self._fact = self._survey.from_shapes, self._survey.declined, self._survey.fact

    def plan(self, maps: bool = False) -> list[Node | Replacement]:
        """What takes the place of the graph's nodes, in order. A stage's small nodes wait for all of its others."""
        stages: dict[int, dict[Rows, list[Node]]] = defaultdict(lambda: defaultdict(list))
        ready: dict[str, tuple[int, Rows]] = {}
        readers: dict[str, list[Node | None]] = defaultdict(list, {name: [None] for name in self.graph.outputs})
        for node in self.graph.nodes:
            if self.from_shapes.keys() & node.outputs:
                continue
            rows, given = self._survey.rows.get(node), [ready[name] for name in node.needs if name in ready]
            stage = max((stage + (source not in (None, rows)) for stage, source in given), default=0)
            stages[stage][rows].append(node)
            ready |= dict.fromkeys(node.outputs, (stage, rows))
            for name in node.needs:
                readers[name].append(node)
        planned: list[Node | Replacement] = []
        for _, groups in sorted(stages.items()):
            planned += map(self._alone, groups.pop(None, []))
            for rows, group in groups.items():
                # Without rows, the cost is in the number of nodes. With them, each part has to pay for itself.
                for nodes in _connected(group) if rows else [group]:
                    if maps and rows and suits_a_map(nodes, self._fact):
                        planned += nodes
                        continue
                    inside = set(nodes)
                    outputs = [name for node in nodes for name in node.outputs if not inside.issuperset(readers[name])]
                    stretch = self._attempt(nodes, partial(self._stretch, nodes, outputs))
                    planned += [stretch] if stretch else map(self._alone, nodes)
        return self._with_maps(planned) if maps else planned

    def _with_maps(self, planned: list[Node | Replacement]) -> list[Node | Replacement]:
        """The plan with programs for the element-wise stretches that it has left, whatever their sizes."""

        def needs(part: Node | Replacement) -> list[str]:
            return part.needs if isinstance(part, Node) else [port.name for port in part.program.inputs]

        reads = Counter([*self.graph.outputs, *(name for part in planned for name in needs(part))])
        found: list[Node | Replacement] = []
        for part in grouped(planned, needs, self._fact):
            if isinstance(part, list):
                within = Counter(name for node in part for name in node.needs)
                outputs = [name for node in part for name in node.outputs if reads[name] > within[name]]
                stretch = self._attempt(part, partial(compile_map, part, outputs, self._fact))
                found += [stretch] if stretch else part
            else:
                found.append(part)
        return found

    def _alone(self, node: Node) -> Node | Replacement:
        is_loop = node.is_standard and node.op_type == "Scan"
        return (self._attempt([node], lambda: self._loop(node)) if is_loop else None) or node

    def _attempt(self, nodes: list[Node], compile: Callable[[], Program]) -> Replacement | None:
        try:
            return Replacement(nodes, compile())
        except DECLINED as reason:
            self.declined[nodes[0]] = str(reason)
            return None

    def _loaded(self, b: Builder, name: str) -> Tensor:
        fact = self._fact(name)
        return fact if fact.is_constant or fact is UNKNOWN else b.load(name, fact.shape, fact.dtype)

    def _stretch(self, nodes: list[Node], outputs: list[str]) -> Program:
        """It loads everything before it stores anything, so a state's past and present may be one buffer."""
        if len(nodes) < 3 and all(node.op_type != "Scan" for node in nodes):
            raise Unsupported("a program would be no faster")
        b, made = Builder(), {name for node in nodes for name in node.outputs}
        needed = dict.fromkeys(name for node in nodes for name in node.needs if name not in made)
        values = {name: self._loaded(b, name) for name in needed}
        for node in nodes:
            values.update(zip(node.outputs, lower(b, node, values.__getitem__), strict=True))
        for name in outputs:
            b.store(name, values[name])
        program = assemble(b.steps)
        if not any(node.op_type == "Scan" for node in nodes) and not self._pays(nodes, program):
            raise Unsupported("a program would be no faster")
        return program

    def _pays(self, nodes: list[Node], program: Program) -> bool:
        ports = program.inputs + program.outputs
        spared = len(nodes) - 1 - sum(port.dtype != FLOAT for port in ports)
        sizes = [math.prod(t.per_row(port.shape)) for port in ports]
        if not self._survey.rows[nodes[0]]:
            copied = int(program.code[PITCH]) + sum(sizes)
            return spared >= 2 and spared * NODE_NANOSECONDS >= copied / _FLOATS_A_NANOSECOND
        runs = sum(size // run_length(port.shape) for size, port in zip(sizes, ports, strict=True))
        own = program.code[NANOSECONDS] + runs + sum(sizes) / PASSED_FLOATS / 2
        return spared >= 2 and own * _LEAST_GAIN < sum(self._survey.row_nanoseconds[node] for node in nodes)

    def _loop(self, scan: Node) -> Program:
        b, count = Builder(), carry_count(scan)
        if any(self._fact(name) is UNKNOWN for name in scan.inputs):
            raise Unsupported("its inputs' shapes are not known")
        initial = [self._loaded(b, name) for name in scan.inputs[:count]]
        body = scan_body(b, scan, [self._loaded(b, name) for name in scan.captured])
        sequences = [(name, self._fact(name)) for name in scan.inputs[count:]]

        def turn(carries: list[Tensor]) -> Sequence[Tensor]:
            nexts, outputs = body(carries, [b.load(name, x.shape[1:], x.dtype) for name, x in sequences])
            for name, output in zip(scan.outputs[count:], outputs, strict=True):
                b.store(name, output)
            return nexts

        for name, final in zip(scan.outputs, b.repeat(Step(Op.EACH_STEP, []), initial, turn), strict=False):
            b.store(name, final)
        sized_by = [Port(name, (STEPS, *x.shape[1:]), x.dtype) for name, x in sequences]
        sized_by += [Port(name, x.shape, x.dtype) for name, x in zip(scan.inputs, initial, strict=False)]
        program = assemble(b.steps, sized_by)
        if program.constants.size > _MOST_WEIGHTS:
            raise Unsupported("its weights are too many for one core")
        return program


def _connected(nodes: list[Node]) -> list[list[Node]]:
    """The nodes in groups that read nothing of each other, each in the order given."""
    groups: dict[str, set[Node]] = {}
    for node in nodes:
        group = {node}.union(*(groups[name] for name in node.needs if name in groups))
        groups |= {name: group for member in group for name in member.outputs}
    return [[node for node in nodes if node in group] for group in {id(g): g for g in groups.values()}.values()]
