"""Puts plainly rounded weights into a graph.

A node that has a quantised twin becomes that. Any other reads weights that are decoded as the file loads.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from seqx.ops.signatures import DOMAIN, PANEL
from seqx.quantization.layers import constant
from seqx.quantization.plain import Plain

_LEAST_DEPTH = 16  # below it, rounding the input costs more than the integer products save


class PlainRewriter:
    def __init__(self, model: ir.Model, weights: Mapping[ir.Value, Plain]) -> None:
        self.model, self.weights = model, weights
        self._stored: dict[str, ir.Value] = {}

    def rewrite(self, inline: bool) -> None:
        """With `inline` there are no kernels, and the standard ops that the file has are the quickest."""
        readers = dict.fromkeys(node for weight in self.weights for node in weight.consumers())
        for node in () if inline else readers:
            if node.op_type in ("FusedLSTM", "FusedGRU") and all(map(self._suits_kernel, node.inputs[1:3])):
                self._recur(node)
            elif node.op_type == "DenseConv" and self._suits_kernel(node.inputs[1], _LEAST_DEPTH):
                self._convolve(node)
            elif node.op_type == "MatMul" and self._suits_kernel(node.inputs[1], _LEAST_DEPTH):
                self._multiply(node)
        for weight in self.weights:
            if weight.uses():
                self._decode(weight)

    def _suits_kernel(self, weight: ir.Value | None, least_depth: int = 1) -> bool:
        """The kernels round a whole step of the input to 16 bits, which is too coarse for a filterbank."""
        plain = self.weights.get(weight) if weight is not None else None
        return plain is not None and not plain.is_sparse and plain.gain.size >= least_depth

    def _plain(self, weight: ir.Value | None) -> tuple[str, Plain]:
        assert weight is not None
        return str(weight.name), self.weights[weight]

    def _recur(self, node: ir.Node) -> None:
        x, first, second, *rest = node.inputs
        sides, packed = [self._plain(first), self._plain(second)], []
        for name, plain in sides:
            packed += [self._store(f"{name}.gain", plain.gain.ravel()), self._store(f"{name}.pairs", plain.in_pairs(1))]
        scales = np.concatenate([plain.scales for _, plain in sides], 1)
        packed.append(self._store(f"{sides[0][0]}+{sides[1][0]}.scales", scales))
        op = node.op_type.replace("Fused", "Quantized")
        self._swap([node], op, [x, *packed, *rest], node.attributes)

    def _convolve(self, node: ir.Node) -> None:
        x, weight, bias = node.inputs
        self._swap([node], "QuantizedConv", [x, *self._panels(*self._plain(weight)), bias], node.attributes)

    def _multiply(self, node: ir.Node) -> None:
        """A product is a convolution with one tap."""
        x, (name, plain) = node.inputs[0], self._plain(node.inputs[1])
        if x is None or x.shape is None or len(x.shape) < 2 or plain.codes.ndim != 2 or plain.scales.size < PANEL // 2:
            return
        depth, columns = plain.codes.shape
        spare = -columns % PANEL
        codes = np.pad(plain.codes, [(0, 0), (0, spare)]).reshape(1, depth, -1, PANEL).transpose(2, 0, 1, 3)
        panels = self._panels(name, Plain(codes, plain.gain, np.pad(plain.scales.ravel(), (0, spare)), False))
        nodes, bias = _with_bias(node, columns)
        biases = self._store(f"{name}.bias{len(self._stored)}", np.pad(bias, (0, spare)))
        settings = {"columns": columns, "taps": 1, "stride": 1, "dilation": 1}
        self._swap(nodes, "QuantizedConv", [x, *panels, biases], settings)

    def _panels(self, name: str, plain: Plain) -> list[ir.Value]:
        parts = {"gain": plain.gain.ravel(), "pairs": plain.in_pairs(2), "scales": plain.scales.ravel()}
        return [self._store(f"{name}.{part}", array) for part, array in parts.items()]

    def _swap(self, nodes: list[ir.Node], op: str, inputs: list[Any], attributes: Mapping[str, Any]) -> None:
        last = nodes[-1]
        new = ir.node(op, inputs, dict(attributes), domain=DOMAIN, num_outputs=len(last.outputs), name=last.name)
        assert last.graph is not None
        ir.convenience.replace_nodes_and_values(last.graph, last, nodes, [new], last.outputs, new.outputs)

    def _decode(self, weight: ir.Value) -> None:
        (name, plain), tape = self._plain(weight), ir.tape.Tape()
        value = tape.op("Cast", [self._store(f"{name}.levels", plain.codes)], {"to": ir.DataType.FLOAT})
        value = tape.op("Mul", [value, self._store(f"{name}.row_factors", plain.gain)])
        value = tape.op("Mul", [value, self._store(f"{name}.column_factors", plain.scales)])
        for place, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{name}.decoded{place}"
        self.model.graph.insert_before(self.model.graph[0], tape.nodes)
        ir.convenience.replace_all_uses_with(weight, value)

    def _store(self, name: str, array: np.ndarray) -> ir.Value:
        """Once, however many nodes read it."""
        if name not in self._stored:
            self._stored[name] = ir.val(name, const_value=ir.tensor(np.ascontiguousarray(array), name=name))
            self.model.graph.register_initializer(self._stored[name])
        return self._stored[name]


def _with_bias(product: ir.Node, columns: int) -> tuple[list[ir.Node], np.ndarray]:
    """The product, and the sum after it if that only adds a constant to each column."""
    result = product.outputs[0]
    uses = list(result.uses())
    if len(uses) == 1 and not result.is_graph_output():
        add, place = uses[0]
        bias = constant(add.inputs[1 - place]) if add.op_type == "Add" and add.graph is product.graph else None
        if bias is not None and bias.shape[-1:] == (bias.size,) == (columns,) and bias.ndim <= len(result.shape or [0]):
            return [product, add], bias.ravel()
    return [product], np.zeros(columns, np.float32)
