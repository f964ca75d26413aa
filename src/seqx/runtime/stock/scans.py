"""Mamba's scans, where ONNX Runtime has a faster way than their definitions."""

import numpy as np

from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.tensors import Unsupported
from seqx.runtime.stock.draft import Draft, Operand, scalar

_LINEAR_ATTENTION_SINCE = (1, 32)


def selective_scan(d: Draft, node: Node) -> None:
    """Only the step size changes. With a decay for each channel, LinearAttention is slower than a Scan."""
    x, dt, A, B, C, dt_bias, *rest = node.inputs
    inputs: list[Operand] = [x, _step_size(d, node, dt, dt_bias), A, B, C, np.zeros_like(d.known(dt_bias)), *rest]
    d.several("SelectiveScan", inputs, node.outputs, softplus=0, gated=node.attributes["gated"])


def multi_head_scan(d: Draft, node: Node) -> None:
    if d.target.runtime < _LINEAR_ATTENTION_SINCE:
        raise Unsupported("this ONNX Runtime may lack LinearAttention")
    x, dt, A, B, C, dt_bias, skip, gate, past = node.inputs
    heads, step = d.known(A).size, _step_size(d, node, dt, dt_bias)
    group = d.op("Div", d.op("Mul", list(range(heads)), d.op("Shape", B, start=2, end=3)), [heads])
    by_head = d.op("Gather", C, group, axis=2), d.op("Gather", B, group, axis=2)
    q, k, v = (d.op("Reshape", part, [0, 0, -1]) for part in (*by_head, d.op("Mul", x, d.op("Unsqueeze", step, [3]))))
    scanned, _ = d.several(
        "LinearAttention",
        [q, k, v, past, d.op("Mul", step, A)],
        ["", node.outputs[1]],
        update_rule="gated",
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=1.0,
    )
    y = d.op("Add", d.op("Reshape", scanned, d.op("Shape", x)), d.op("Mul", x, d.op("Unsqueeze", skip, [1])))
    if node.attributes["gated"]:
        y = d.op("Mul", y, d.op("Div", gate, d.op("Add", d.op("Exp", d.op("Neg", gate)), scalar(1))))
    d.op("Identity", y, into=node.outputs[0])


def _step_size(d: Draft, node: Node, dt: str, bias: str) -> str:
    """ONNX Runtime's Softplus has no vector code. Here log(1 + u) is the series of 2 atanh(u / (2 + u)), for u <= 1."""
    x = d.op("Add", dt, bias)
    if not node.attributes["softplus"]:
        return x
    u = d.op("Exp", d.op("Neg", d.op("Abs", x)))
    ratio = d.op("Div", u, d.op("Add", u, scalar(2)))
    square, series = d.op("Mul", ratio, ratio), d.named(scalar(2 / 9))
    for power in (7, 5, 3, 1):
        series = d.op("Add", d.op("Mul", series, square), scalar(2 / power))
    return d.op("Add", d.op("Mul", series, ratio), d.op("Relu", x))
