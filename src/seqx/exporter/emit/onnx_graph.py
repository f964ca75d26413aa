"""Translates a graph's nodes to ONNX."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from seqx import ops
from seqx.exporter.emit.exact_forms import exact_form, precise_form
from seqx.exporter.emit.magnified import cancelled, magnified
from seqx.exporter.emit.networks import write_network
from seqx.exporter.emit.onnx_writer import Writer, onnx_type
from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH, TIME, bind, is_static, product, tidy
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.torch_source import evaluate, is_folded

_NAMES = {
    **{op: op.capitalize() for op in build.UNARY | build.BINARY | {"where"}},
    **{"maximum": "Max", "minimum": "Min", "eq": "Equal", "lt": "Less", "le": "LessOrEqual"},
    **{"isnan": "IsNaN", "isinf": "IsInf", "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"},
    **{"logical_not": "Not", "matmul": "MatMul", "remainder": "Mod"},
}
_WITH_AXIS = {"concat": "Concat", "gather": "Gather", "gather_elements": "GatherElements"}
_WITH_AXIS |= {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
_REDUCE = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min", "sum_of_magnitudes": "L1"}
_END = np.iinfo(np.int64).max


class Translator:
    """A method named `_OP` writes the operation OP, given its node and its arguments' values."""

    def __init__(self, writer: Writer, weight_names: Mapping[int, str], fuse_networks: bool) -> None:
        self.writer, self.op = writer, writer.op
        self.values: dict[Node, Any] = {}
        self._weight_names, self._fuse_networks = weight_names, fuse_networks
        self._constants: dict[Node, ir.Value] = {}
        self._tables: set[Node] = set()
        self._magnified: set[Node] = set()
        self._cancelled: set[Node] = set()
        self._partitions: dict[Node, list[Node]] = {}

    def translate(self, roots: Iterable[Node], precisely: bool = True) -> list[ir.Value]:
        """`precisely` says that the roots' relative error matters, as that of a file's outputs does."""
        roots = list(roots)
        nodes = walk(roots, stop=lambda node: node in self.values or is_folded(node))
        self._tables |= {node.args[0] for node in nodes if node.op == "gather"}
        self._partitions |= _partitions(nodes)
        found = magnified(nodes, roots if precisely else [])
        self._magnified |= found
        self._cancelled |= cancelled(found)
        for node in nodes:
            if node not in self.values and not is_folded(node):
                self.writer.module = node.origin.module
                value = self.values[node] = self._write(node)
                # ONNX Runtime cannot infer shapes through a function with branches, and Scan needs them.
                if isinstance(value, ir.Value):
                    self.writer.typed(value, node.shape, node.dtype)
        return list(map(self.value, roots))

    def value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        if node.op == "view" and node.args[0] in self._tables and product(node.shape) > 1024:
            return self._view(node, self.value(node.args[0]))  # a head tied to its embedding is stored once
        if node not in self._constants:
            self._constants[node] = self._stored(node)
        return self._constants[node]

    def _stored(self, node: Node) -> ir.Value:
        dtype = onnx_type(node.dtype)
        if product(node.shape) == 1:
            return self.writer.literal(evaluate(node).numpy(), dtype.numpy())
        weights = [leaf.attrs[0].tensor.data_ptr() for leaf in walk([node]) if leaf.op == "constant"]
        name = next((self._weight_names[w] for w in weights if w in self._weight_names), self.writer.fresh("constant"))
        # Lazy, so that only one transposed weight is in memory at a time.
        tensor = ir.LazyTensor(lambda: ir.tensor(evaluate(node).contiguous().numpy()), dtype, ir.Shape(node.shape))
        return self.writer.initializer(tensor, name)

    def _write(self, node: Node) -> Any:
        with coming_from(node.origin):
            is_magnified = node in self._magnified
            form = (precise_form(node, node in self._cancelled) if is_magnified else None) or exact_form(node)
        return self.translate([form], is_magnified)[0] if form else self._plain(node)

    def _as_is(self, node: Node, *args: ir.Value) -> Any:
        return self._plain(node.attrs[0])

    def _plain(self, node: Node) -> Any:
        op = node.op
        if op == "rnn":
            return write_network(node, self.writer, self.translate, self._fuse_networks)
        args = [self.value(_without_leading_ones(arg, node)) for arg in node.args]
        if method := getattr(self, f"_{op}", None):
            return method(node, *args)
        if op in _WITH_AXIS:
            return self.op(_WITH_AXIS[op], *args, axis=node.attrs[0])
        if op in _REDUCE:
            if op == "sum" or self.writer.opset >= 18:
                return self.op(f"Reduce{_REDUCE[op]}", *args, self.writer.literal(node.attrs[0]))
            return self.op(f"Reduce{_REDUCE[op]}", *args, axes=node.attrs[0])
        if op in ("argmax", "argmin"):
            return self.op(f"Arg{op[3:].capitalize()}", *args, axis=node.attrs[0][0])
        return self.op(_NAMES[op], *args)

    def _size(self, node: Node) -> ir.Value:
        return self.writer.number(node.attrs[0])

    def _iota(self, node: Node) -> ir.Value:
        return self.op("Range", *map(self.writer.number, (0, node.shape[0], 1)))

    def _cast(self, node: Node, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=onnx_type(node.dtype))

    def _silu(self, node: Node, x: ir.Value) -> ir.Value:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def _fmod(self, node: Node, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.op("Mod", x, y, fmod=1)

    def _view(self, node: Node, x: ir.Value) -> ir.Value:
        axes, shape = node.attrs[0], node.args[0].shape
        if not build.keeps_order(axes):
            spare = [axis for axis in range(len(shape)) if axis not in axes]
            order = [spare.pop(0) if axis is None and spare else axis for axis in axes]
            order = [axis for axis in order if axis is not None] + spare
            x, shape = self.op("Transpose", x, perm=order), tuple(shape[axis] for axis in order)
        return self.writer.reshape(x, shape, node.shape)

    def _reshape(self, node: Node, x: ir.Value) -> ir.Value:
        return self.writer.reshape(x, node.args[0].shape, node.shape)

    def _expand(self, node: Node, x: ir.Value) -> ir.Value:
        sizes = [1 if size == old else size for size, old in zip(node.shape, node.args[0].shape, strict=True)]
        return self.op("Expand", x, self.writer.shape(sizes))

    def _narrow(self, node: Node, x: ir.Value) -> ir.Value:
        (axis, start, stop, step), shape = node.attrs, self.writer.shape
        if node in (parts := self._partitions.get(node.args[0], [])):
            sizes = shape([part.shape[axis] for part in parts])
            self.values.update(zip(parts, self.writer.many("Split", [x, sizes], len(parts), axis=axis), strict=True))
            return self.values[node]

        def bound(index: Any) -> Any:
            from_end = tidy(index - node.args[0].shape[axis])
            return index if is_static(index) or not is_static(from_end) else from_end or _END

        return self.op("Slice", x, shape([bound(start)]), shape([bound(stop)]), shape([axis]), shape([step]))

    def _flip(self, node: Node, x: ir.Value) -> ir.Value:
        return self.op("Slice", x, *(self.writer.literal([value]) for value in (-1, -_END, node.attrs[0], -1)))

    def _cumsum(self, node: Node, x: ir.Value) -> ir.Value:
        axis = self.writer.literal(node.attrs[0])
        if node.dtype is not torch.float32 or is_static(bind(node.shape[node.attrs[0]], self.writer.sizes)):
            return self.op("CumSum", x, axis)
        # As PyTorch does. Over a long sequence, a float32 total would lose its small terms.
        return self._cast(node, self.op("CumSum", self.op("Cast", x, to=ir.DataType.DOUBLE), axis))

    def _layer_norm(self, node: Node, *args: ir.Value) -> ir.Value:
        return self.op("LayerNormalization", *args, axis=-1, epsilon=float(node.attrs[0]))

    def _conv(self, node: Node, *args: ir.Value) -> ir.Value:
        strides, pads, dilations, groups = node.attrs
        flat = [side for sides in zip(*pads, strict=True) for side in sides]
        return self.op("Conv", *args, strides=strides, pads=flat, dilations=dilations, group=groups)

    def _cache_write(self, node: Node, cache: ir.Value, steps: ir.Value, _: ir.Value) -> ir.Value:
        places = build.apply("add", build.unsqueeze(node.args[2], 1), build.iota(TIME))
        rows = build.expand(build.unsqueeze(build.iota(BATCH), 1), places.shape)
        indices = build.concat([build.unsqueeze(rows, 2), build.unsqueeze(places, 2)], 2)
        return self.op("ScatterND", cache, *self.translate([indices]), steps)

    def _result(self, node: Node, values: list[ir.Value]) -> ir.Value:
        return values[node.attrs[0]]

    def _fused(self, node: Node, *args: ir.Value) -> Any:
        count = len(recurrent.result_types(node))
        values = self.writer.many(f"{ops.DOMAIN}.{node.attrs[0]}", args, count or 1, **dict(node.attrs[1]))
        return values if count else values[0]

    def _scan(self, node: Node, *args: ir.Value) -> list[ir.Value]:
        writer, (body, count) = self.writer, node.attrs
        passed = len(body.carries) + len(body.items)
        inputs, items = list(args[:passed]), list(body.items)
        if not items:  # Scan takes its length from a sequence
            inputs += self.translate([build.iota(count)])
            items.append(build.variable((), torch.int64))
        outer, precisely = (writer.graph, self.values), node in self._magnified
        writer.graph = step = ir.Graph([], [], nodes=[], name=writer.fresh("step"))
        self.values = dict(zip(body.fixed, args[passed:], strict=True))
        for parameter in (*body.carries, *items):
            self.values[parameter] = writer.add_input(writer.fresh("in"), parameter.shape, parameter.dtype)
        for result, value in zip(body.results, self.translate(body.results, precisely), strict=True):
            step.outputs.append(writer.typed(self.own(value), result.shape, result.dtype))
        writer.graph, self.values = outer
        writer.module = node.origin.module
        return writer.many("Scan", inputs, len(body.results), body=step, num_scan_inputs=len(items))

    def own(self, value: ir.Value) -> ir.Value:
        """A value that can be an output of the current graph."""
        producer = value.producer()
        is_free = producer is not None and producer.graph is self.writer.graph and not value.is_graph_output()
        return value if is_free else self.op("Identity", value)


def _without_leading_ones(arg: Node, user: Node) -> Node:
    """Element-wise ops broadcast, and ONNX Runtime's own fusions expect plain vectors and scalars."""
    if user.op not in build.ELEMENTWISE or not is_folded(arg) or all(map(is_folded, user.args)):
        return arg
    return build.squeeze(arg, *itertools.takewhile(lambda axis: arg.shape[axis] == 1, range(arg.rank)))


def _partitions(nodes: list[Node]) -> dict[Node, list[Node]]:
    """Values whose slices tile their last axis, which one Split can make."""
    slices = defaultdict(list)
    for node in nodes:
        if node.op == "narrow" and node.attrs[::3] == (node.rank - 1, 1) and is_static(*node.attrs):
            slices[node.args[0]].append(node)
    for parts in slices.values():
        parts.sort(key=lambda part: part.attrs[1])
    return {
        whole: parts
        for whole, parts in slices.items()
        if [0, *(part.attrs[2] for part in parts)] == [*(part.attrs[1] for part in parts), whole.shape[-1]]
    }
