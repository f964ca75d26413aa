"""nn.LSTM, nn.GRU and nn.RNN, a layer and a direction at a time."""

from functools import partial
from typing import Any

import torch

from seqx.exporter.capture.lowerings.registry import LOWERINGS, lowers
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape
from seqx.exporter.ir.node import Node

_MOST_FOLDED_UNITS = 256


def _network(op: ops.Network, x: Node, states: Any, weights: list[Node], has_bias: bool, *options: Any) -> list[Node]:
    layers, _, _, two_way, batch_first = options
    states, directions = list(states) if isinstance(op, ops.Lstm) else [states], 1 + two_way
    x, finals, count = build.move_axis(x, int(batch_first), 0), [], len(weights) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for backward in range(directions):
            own, weights = weights[:count], weights[count:]
            projection = own.pop() if count % 2 else None
            own += [] if has_bias else [build.full(0, own[0].shape[:1], x.dtype)] * 2
            initial = [build.select(state, 0, layer * directions + backward) for state in states]
            given = ops.Flip(0)(x) if backward else x, *own, *initial
            output, *final = _projected(projection, *given) if projection else build.results(op(*given))
            outputs.append(ops.Flip(0)(output) if backward else output)
            finals.append(final)
        x = build.concat(outputs, 2)
    return [build.move_axis(x, 0, int(batch_first)), *map(LOWERINGS["stack"], zip(*finals, strict=True))]


def _projected(projection: Node, x: Node, w_x: Node, w_h: Node, b_x: Node, b_h: Node, h: Node, c: Node) -> list[Node]:
    """An LSTM with `proj_size`, which ONNX lacks."""
    linear, (narrow, wide) = LOWERINGS["linear"], projection.shape
    if build.fill_value(h) == 0 and wide <= max(2 * narrow, _MOST_FOLDED_UNITS):
        # A plain LSTM takes the projection into its weights, for a larger product but no loop of small nodes.
        start = build.full(0, c.shape, c.dtype)
        y, h, c = build.results(ops.Lstm()(x, w_x, build.matmul(w_h, projection), b_x, b_h, start, c))
        return [linear(y, projection), linear(h, projection), c]
    drives, fixed = linear(x, w_x, ops.Add.of(b_x, b_h)), (build.transpose(w_h), build.transpose(projection))
    h, c, y = build.results(ops.Scan(_projected_step(h.shape, wide, x.dtype), x.shape[0])(h, c, drives, *fixed))
    return [y, h, c]


def _projected_step(shape: Shape, wide: int, dtype: torch.dtype) -> ops.Body:
    rows, narrow = shape
    shapes = shape, (rows, wide), (rows, 4 * wide), (narrow, 4 * wide), (wide, narrow)
    h, c, drive, mixing, narrowing = (
        build.variable(sizes, dtype, (_projected_step, i)) for i, sizes in enumerate(shapes)
    )
    gates = ops.Add.of(drive, build.matmul(h, mixing))
    write, keep, candidate, show = (build.narrow(gates, 1, gate * wide, (gate + 1) * wide) for gate in range(4))
    added = ops.Mul.of(ops.Sigmoid.of(write), ops.Tanh.of(candidate))
    kept = ops.Add.of(ops.Mul.of(ops.Sigmoid.of(keep), c), added)
    shown = build.matmul(ops.Mul.of(ops.Sigmoid.of(show), ops.Tanh.of(kept)), narrowing)
    return ops.Body((h, c), (drive,), (mixing, narrowing), (shown, kept), (shown,), "it is an LSTM with a projection")


for _op in ops.members(ops.Network):
    lowers(_op.name)(partial(_network, _op()))
