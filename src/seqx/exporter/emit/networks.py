"""Writes a layer of nn.LSTM, nn.GRU or nn.RNN: as a fused op where one is faster, and else as ONNX's own."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from seqx import ops
from seqx.exporter.emit.onnx_writer import Writer
from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.node import Node
from seqx.ops import gated
from seqx.ops.functions import append_script

Translate = Callable[[Iterable[Node]], list[ir.Value]]

# Each ONNX op, the place in PyTorch's order of each of its gates, and its attributes.
_NETWORKS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "rnn_tanh": ("RNN", (0,), {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", (0,), {"activations": ["Elu"], "activation_alpha": [0.0]}),  # Relu would drop a NaN
}
_PANEL = 16


def write_network(node: Node, writer: Writer, translate: Translate, fuse: bool) -> list[ir.Value]:
    x, weights, states = node.args[0], node.args[1:5], node.args[5:]
    hidden = states[0].shape[-1]
    if fuse and (kernel := recurrent.rnn_kernel(node)):
        biases = build.concat([build.unsqueeze(bias, 1) for bias in weights[2:]], 1)
        inputs = translate([x, *(_in_panels(part, hidden) for part in (*weights[:2], biases)), *states])
        return writer.many(f"{ops.DOMAIN}.{kernel}", inputs, 1 + len(states), hidden=hidden)
    name, order, attributes = _NETWORKS[node.attrs[0]]
    w, r, *both = (
        build.concat([build.narrow(part, 0, gate * hidden, (gate + 1) * hidden) for gate in order], 0)
        for part in weights
    )
    steps, *past = translate([x, *states])
    if name == "LSTM":  # `seqx.ops.gated` says why
        w = build.concat([w, build.unsqueeze(build.apply("add", *both), 1)], 1)
        (steps,) = append_script(writer.graph, gated.with_ones, [steps], writer.fresh("bias"))
    values = translate(build.unsqueeze(part, 0) for part in (w, r, *states))
    bias = None if name == "LSTM" else translate([build.unsqueeze(build.concat(both, 0), 0)])[0]
    arguments = [steps, *values[:2], bias, None, *values[2:]]
    outputs = writer.many(name, arguments, 1 + len(states), hidden_size=hidden, **attributes)
    outputs = [writer.op("Squeeze", value, writer.literal([int(value is outputs[0])])) for value in outputs]
    if name == "GRU":
        return append_script(writer.graph, gated.with_nans, [steps, *past, *outputs], writer.fresh("nans"))
    return outputs


def _in_panels(matrix: Node, hidden: int) -> Node:
    """From [gates x hidden, depth] to [panels, depth, gates, 16]."""
    gates, depth = matrix.shape[0] // hidden, matrix.shape[1]
    padded = build.pad(build.reshape(matrix, (gates, hidden, depth)), 1, 0, -hidden % _PANEL)
    return build.view(build.reshape(padded, (gates, padded.shape[1] // _PANEL, _PANEL, depth)), [1, 3, 0, 2])
