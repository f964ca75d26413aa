"""Chooses what becomes a program: each Scan, and each stretch of small nodes whose shapes are fixed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.assemble import STEPS, Port, Program, assemble, nanoseconds
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Graph, Node, read_tensor
from seqx.runtime.programs.instructions import PITCH, Op
from seqx.runtime.programs.lowerings.loops import carry_count, scan_body
from seqx.runtime.programs.lowerings.registry import UNKNOWN, has_lowering, lower
from seqx.runtime.programs.maps import compile_map, grouped
from seqx.runtime.programs.steps import Step
from seqx.runtime.programs.tensors import BOOL, FLOAT, Tensor, Unsupported

# A node of ONNX Runtime costs this much before it does anything.
NODE_NANOSECONDS = 400
_SMALL_NANOSECONDS, _SMALL_FLOATS = 20_000, 1 << 15  # a node beyond either is worth ONNX Runtime's threads
_MOST_WEIGHTS = 1 << 21  # so is a loop with more
_FLOATS_A_NANOSECOND = 16  # that are copied

# A graph that is not valid fails in any of these ways. ONNX Runtime is left to say what is wrong with it.
DECLINED = (Unsupported, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Replacement:
    nodes: Sequence[Node]
    program: Program


class Planner:
    def __init__(self, graph: Graph, stretches: bool) -> None:
        self.graph = graph
        self.from_shapes: dict[str, np.ndarray] = {}  # constants that the graph's own nodes would compute from sizes
        self.declined: dict[Node, str] = {}
        self._facts: dict[str, Tensor] = {}  # each value's shape and type, and what it holds if it is a constant
        self._small: set[Node] = set()
        self._constant: set[Node] = set()
        for node in graph.nodes if stretches else ():
            self._survey(node)
        # A type that only a program knows cannot be handed to any other node.
        outside = set(graph.outputs)
        for node in reversed(graph.nodes if stretches else ()):
            if node in self._small and any(self._fact(name).dtype.names for name in outside.intersection(node.outputs)):
                self._small.remove(node)
            outside.update(() if node in self._small else node.needs)

    def plan(self) -> list[Node | Replacement]:
        """What takes the place of the graph's nodes, in order. A stage's small nodes wait for all of its others."""
        stages: dict[int, list[Node]] = defaultdict(list)
        ready: dict[str, tuple[int, bool]] = {}
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if node in self._constant and self.from_shapes.keys() & node.outputs:
                continue
            is_small, given = node in self._small, [ready[name] for name in node.needs if name in ready]
            stage = max((stage + (from_small and not is_small) for stage, from_small in given), default=0)
            stages[stage].append(node)
            ready |= dict.fromkeys(node.outputs, (stage, is_small))
            for name in node.needs:
                readers[name].append(node)
        planned: list[Node | Replacement] = []
        for _, nodes in sorted(stages.items()):
            small = [node for node in nodes if node in self._small]
            inside = set(small)
            made = [name for node in small for name in node.outputs]
            outputs = [name for name in made if name in self.graph.outputs or not inside.issuperset(readers[name])]
            planned += [self._alone(node) for node in nodes if node not in inside]
            stretch = self._attempt(small, lambda: self._stretch(small, outputs)) if outputs else None  # noqa: B023
            planned += [stretch] if stretch else map(self._alone, small)
        return planned

    def with_maps(self, planned: list[Node | Replacement]) -> list[Node | Replacement]:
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

    def _fact(self, name: str) -> Tensor:
        if name not in self._facts:
            self._facts[name] = UNKNOWN
            try:
                if name in self.graph.initializers and name not in self.graph.inputs:
                    self._facts[name] = t.constant(read_tensor(self.graph.initializers[name]))
                elif declared := self.graph.declared(name):
                    self._facts[name] = Tensor(t.Buffer(0), declared[0], t.dense_strides(declared[0]), 0, declared[1])
            except Unsupported:
                pass
        return self._facts[name]

    def _survey(self, node: Node) -> None:
        """Lowers the node on trial, for its outputs' facts and its cost."""
        if not has_lowering(node) or not all(node.outputs):
            return
        try:
            outputs = lower(b := Builder(), node, self._fact)
        except DECLINED as reason:
            self.declined[node] = str(reason)
            return
        if all(x.is_constant and not t.symbols(x.shape) for x in outputs) and self._folds(node, outputs):
            return
        varying = [x for x in (*map(self._fact, node.needs), *outputs) if not x.is_constant]
        if any(t.symbols(x.shape) for x in outputs):
            return
        self._facts |= {name: t.empty(x.shape, x.dtype) for name, x in zip(node.outputs, outputs, strict=True)}
        is_plain = all(
            (x.dtype in (FLOAT, BOOL) or x.dtype.names) and not t.symbols(x.shape) for x in (*varying, *outputs)
        )
        fits = all(x.size <= _SMALL_FLOATS for x in varying) and all(x.size for x in outputs)
        if is_plain and fits and nanoseconds(b.steps) <= _SMALL_NANOSECONDS:
            self._small.add(node)

    def _folds(self, node: Node, outputs: list[Tensor]) -> bool:
        if any(not self._fact(name).is_constant or name in self.from_shapes for name in node.needs):
            if any(x.size > _SMALL_FLOATS for x in outputs):
                return False
            self.from_shapes |= {name: t.known(x) for name, x in zip(node.outputs, outputs, strict=True)}
        self._constant.add(node)
        self._facts |= zip(node.outputs, outputs, strict=True)
        return True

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
        b, made = Builder(), {name for node in nodes for name in node.outputs}
        needed = dict.fromkeys(name for node in nodes for name in node.needs if name not in made)
        values = {name: self._loaded(b, name) for name in needed}
        for node in nodes:
            values.update(zip(node.outputs, lower(b, node, values.__getitem__), strict=True))
        for name in outputs:
            b.store(name, values[name])
        program = assemble(b.steps)
        ports = program.inputs + program.outputs
        spared = len(nodes) - 1 - sum(port.dtype != FLOAT for port in ports)
        copied = int(program.code[PITCH]) + sum(np.prod(port.shape) for port in ports)
        has_loop = any(node.op_type == "Scan" for node in nodes)
        if not has_loop and (spared < 2 or spared * NODE_NANOSECONDS < copied / _FLOATS_A_NANOSECOND):
            raise Unsupported("a program would be no faster")
        return program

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
