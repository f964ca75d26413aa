"""Lowers each node on trial, to learn every value's shape, which values are constants, and which nodes are small."""

import math
from collections.abc import Sequence

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.assemble import nanoseconds
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Graph, Node, read_tensor
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.registry import UNKNOWN, has_lowering, lower
from seqx.runtime.programs.ranges import Bounds, Ranges
from seqx.runtime.programs.steps import Step, walk
from seqx.runtime.programs.tensors import BOOL, FLOAT, Free, Shape, Tensor, Unsupported

# A graph that is not valid fails in any of these ways. ONNX Runtime is left to say what is wrong with it.
DECLINED = (Unsupported, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
PASSED_FLOATS = 12  # that a pass over a whole tensor reads or writes in a nanosecond

_SMALL_NANOSECONDS, _SMALL_FLOATS = 20_000, 1 << 15  # a node beyond either is worth ONNX Runtime's threads
_SMALL_ROW_NANOSECONDS = 1200  # beyond this, ONNX Runtime's products gain from taking more rows at once
_SHORTEST_RUN = 8  # floats of a row that lie together
_FREE_OPS = ("Reshape", "Squeeze", "Unsqueeze", "Identity")


class Survey:
    def __init__(self, graph: Graph, stretches: bool, bounds: Bounds) -> None:
        self.graph = graph
        self.from_shapes: dict[str, np.ndarray] = {}  # constants that the graph's own nodes would compute from sizes
        self.declined: dict[Node, str] = {}
        self.rows: dict[Node, frozenset[str]] = {}  # for each small node, the sizes that it treats row by row
        self.row_nanoseconds: dict[Node, float] = {}  # of those, in ONNX Runtime
        self._facts: dict[str, Tensor] = {}
        ends = {name: (self._filled(name, low), self._filled(name, high)) for name, (low, high) in bounds.items()}
        self._facts |= {name: t.constant(low) for name, (low, high) in ends.items() if (low == high).all()}
        self._ranges = Ranges({name: (low, high) for name, (low, high) in ends.items() if (low != high).any()})
        in_loops = {name for node in graph.nodes for name in node.captured}
        for node in graph.nodes:
            # A loop's weights may be stored as float16, and cast before it.
            if stretches or (node.op_type == "Cast" and in_loops.issuperset(node.outputs)):
                self._try(node)
        self.rows = self.rows if stretches else {}
        # A type that only a program knows cannot be handed to any other node.
        outside = set(graph.outputs)
        for node in reversed(graph.nodes if stretches else ()):
            if node in self.rows and any(self.fact(name).dtype.names for name in outside.intersection(node.outputs)):
                del self.rows[node]
            outside.update(() if node in self.rows else node.needs)

    def fact(self, name: str) -> Tensor:
        """A value's shape and type, and what it holds if it is a constant."""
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

    def _filled(self, name: str, number: int) -> np.ndarray:
        return np.full(self.fact(name).shape, number, self.fact(name).dtype)

    def _try(self, node: Node) -> None:
        if not has_lowering(node) or not all(node.outputs):
            return
        try:
            b, settled = Builder(), self._ranges.settled(node, self.fact)
            outputs = lower(b, node, self.fact) if settled is None else [t.constant(settled)]
        except DECLINED as reason:
            self.declined[node] = str(reason)
            return
        if all(x.is_constant and not t.symbols(x.shape) for x in outputs) and self._folds(node, outputs):
            return
        # The file spells a size that is merged with others in its own way, which its other nodes agree with.
        if any(isinstance(size, Free) and size != Free(size.symbol) for x in outputs for size in x.shape):
            return
        self._facts |= {name: t.empty(x.shape, x.dtype) for name, x in zip(node.outputs, outputs, strict=True)}
        read = {x.buffer for x in outputs} | {x.buffer for step in walk(b.steps) for x in step.read}
        varying = [*(x for x in map(self.fact, node.needs) if x.buffer in read and not x.is_constant), *outputs]
        rows = frozenset(symbol for x in varying for symbol in t.symbols(x.shape))
        is_plain = all((x.dtype in (FLOAT, BOOL) or x.dtype.names) and x.size <= _SMALL_FLOATS for x in varying)
        if not is_plain or any(not x.size or set(t.symbols(x.shape)) != rows for x in outputs):
            return
        if nanoseconds(b.steps) <= _SMALL_NANOSECONDS and (not rows or _suits_rows(node, b.steps, varying)):
            self.rows[node] = rows
            passed = 0 if node.op_type in _FREE_OPS else sum(x.size for x in varying) / PASSED_FLOATS
            self.row_nanoseconds[node] = passed + nanoseconds([step for step in b.steps if step.op >= Op.PRODUCT])

    def _folds(self, node: Node, outputs: list[Tensor]) -> bool:
        if any(not self.fact(name).is_constant or name in self.from_shapes for name in node.needs):
            if any(x.size > _SMALL_FLOATS for x in outputs):
                return False
            self.from_shapes |= {name: t.known(x) for name, x in zip(node.outputs, outputs, strict=True)}
        self._facts |= zip(node.outputs, outputs, strict=True)
        return True


def run_length(shape: Shape) -> int:
    """How many of a row's floats lie together."""
    last = max((axis for axis, size in enumerate(shape) if isinstance(size, Free)), default=-1)
    return math.prod(shape[last + 1 :])


def _suits_rows(node: Node, steps: list[Step], tensors: Sequence[Tensor]) -> bool:
    """A fused op's own kernel is made for long sequences."""
    if (node.is_fused and node.op_type not in ("RMSNorm", "Gate")) or nanoseconds(steps) > _SMALL_ROW_NANOSECONDS:
        return False
    rows_meet = any(step.op in (Op.SUM_ROWS, Op.MAX_ROWS) for step in walk(steps))
    is_scattered = any(run_length(x.shape) < min(x.size, _SHORTEST_RUN) for x in tensors)
    return not rows_meet and not is_scattered and all(len(t.symbols(x.shape)) <= 2 for x in tensors)
