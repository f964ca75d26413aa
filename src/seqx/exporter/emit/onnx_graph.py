"""Writes a graph's nodes as ONNX. Each op writes itself; this orders them, stores constants and chooses exact forms."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from seqx.exporter.emit.magnified import cancelled, magnified
from seqx.exporter.ir import ops
from seqx.exporter.ir.build import is_folded
from seqx.exporter.ir.dims import product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.onnx_writer import Writer, onnx_type
from seqx.exporter.passes.split_projections import last_axis_slices


class Translator:
    def __init__(self, writer: Writer, weight_names: Mapping[int, str], has_kernels: bool) -> None:
        self.writer, self.has_kernels, self._weight_names = writer, has_kernels, weight_names
        self.written: dict[Node, Any] = {}
        self._constants: dict[Node, ir.Value] = {}
        self._tables: set[Node] = set()
        self._magnified: set[Node] = set()
        self._cancelled: set[Node] = set()
        self._partitions: dict[Node, list[Node]] = {}

    def translate(self, roots: Iterable[Node], precisely: bool = True) -> list[ir.Value]:
        """`precisely` says that the roots' relative error matters, as that of a file's outputs does."""
        roots = list(roots)
        nodes = walk(roots, stop=lambda node: node in self.written or is_folded(node))
        self._tables |= {node.args[0] for node in nodes if node.is_(ops.Gather)}
        self._partitions |= _partitions(nodes)
        found = magnified(nodes, roots if precisely else [])
        self._magnified |= found
        self._cancelled |= cancelled(found)
        for node in nodes:
            if node not in self.written and not is_folded(node):
                self.writer.module = node.origin.module
                value = self.written[node] = self._write(node)
                # ONNX Runtime cannot infer shapes through a function with branches, and Scan needs them.
                if isinstance(value, ir.Value):
                    self.writer.typed(value, node.shape, node.dtype)
        return self.values(roots)

    def values(self, nodes: Iterable[Node]) -> list[Any]:
        return list(map(self._value, nodes))

    def subgraph(self, owner: Node, inputs: Sequence[Node], outer: Mapping[Node, ir.Value]) -> ir.Graph:
        writer, results = self.writer, owner.op.inner
        around = writer.graph, self.written
        writer.graph = graph = ir.Graph([], [], nodes=[], name=writer.fresh("step"))
        self.written = dict(outer)
        for node in inputs:
            self.written[node] = writer.add_input(writer.fresh("in"), node.shape, node.dtype)
        for result, value in zip(results, self.translate(results, owner in self._magnified), strict=True):
            graph.outputs.append(writer.typed(self.own(value), result.shape, result.dtype))
        writer.graph, self.written = around
        writer.module = owner.origin.module
        return graph

    def own(self, value: ir.Value) -> ir.Value:
        """A value that can be an output of the current graph."""
        producer = value.producer()
        is_free = producer is not None and producer.graph is self.writer.graph and not value.is_graph_output()
        return value if is_free else self.writer.op("Identity", value)

    def _value(self, node: Node) -> Any:
        if node in self.written:
            return self.written[node]
        if node.is_(ops.View) and node.args[0] in self._tables and product(node.shape) > 1024:
            return node.op.onnx(node, self)  # a head tied to its embedding is stored once
        if node not in self._constants:
            self._constants[node] = self._stored(node)
        return self._constants[node]

    def _stored(self, node: Node) -> ir.Value:
        dtype = onnx_type(node.dtype)
        if product(node.shape) == 1:
            return self.writer.literal(evaluate(node).numpy(), dtype.numpy())
        weights = [op.tensor.data_ptr() for leaf in walk([node]) if (op := leaf.as_(ops.Constant))]
        name = next((self._weight_names[w] for w in weights if w in self._weight_names), self.writer.fresh("constant"))
        # Lazy, so that only one transposed weight is in memory at a time.
        tensor = ir.LazyTensor(lambda: ir.tensor(evaluate(node).contiguous().numpy()), dtype, ir.Shape(node.shape))
        return self.writer.initializer(tensor, name)

    def _write(self, node: Node) -> Any:
        if parts := self._partitions.get(node):
            (whole,), sizes = self.values(node.args), self.writer.shape([part.shape[-1] for part in parts])
            values = self.writer.many("Split", [whole, sizes], len(parts), axis=node.rank - 1)
            self.written.update(zip(parts, values, strict=True))
            return self.written[node]
        with coming_from(node.origin):
            is_magnified = node in self._magnified
            form = (node.op.precise(node, node in self._cancelled) if is_magnified else None) or node.op.exact(node)
        return self.translate([form], is_magnified)[0] if form else node.op.onnx(node, self)


def _partitions(nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each slice that tiles a last axis with others, all of them in order. One Split can make them."""
    found: dict[Node, list[Node]] = {}
    for whole, slices in last_axis_slices(nodes).items():
        cuts = dict(
            sorted(((part, cut) for part, cut in slices.items() if cut.step == 1), key=lambda pair: pair[1].start)
        )
        if [0, *(cut.stop for cut in cuts.values())] == [*(cut.start for cut in cuts.values()), whole.shape[-1]]:
            found |= {part: list(cuts) for part in cuts}
    return found
