"""Reductions, products, look-ups, convolutions and recurrent networks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from seqx.exporter.capture.lowerings.einsum import einsum
from seqx.exporter.capture.lowerings.registry import LOWERINGS, lowers
from seqx.exporter.capture.lowerings.shapes import axis_list, flatten
from seqx.exporter.capture.sizes import holds
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node

_BEYOND_ANY_TABLE = 2**47


def _reduction(op: type[ops.Reduction], x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    if issubclass(op, ops.PlaceOfExtreme) and dim is None:
        x = flatten(x)
    axes = axis_list(x, dim)
    result = op.over(x, axes)
    return result if keepdim else build.squeeze(result, *axes)


for _op in ops.members(ops.Reduction):
    lowers(_op.name, None if issubclass(_op, ops.PlaceOfExtreme) else 0)(partial(_reduction, _op))
for _op in ops.members(ops.AlongAxis):
    lowers(_op.name, 0)(lambda x, dim, *args, op=_op, **options: op(dim % x.rank)(x))
lowers("_softmax", 0)(LOWERINGS["softmax"])
lowers("_log_softmax", 0)(LOWERINGS["log_softmax"])


@lowers("cumprod", 0)
def _cumprod(x: Node, dim: int, dtype: Any = None) -> Node:
    return build.running(ops.Mul.of, x, dim % x.rank, 1, why_unfused="it is a cumulative product")


def _running_extreme(op: type[ops.Binary], x: Node, dim: int) -> list[Node]:
    axis, why = dim % x.rank, f"it is a running {op.name}"

    def running(step: type[ops.Binary], values: Node, start: Any) -> Node:
        return build.running(step.of, values, axis, start, why_unfused=why)

    def mirrored(values: Node) -> Node:
        """So that integers always start from -2**63, which unlike 2**63 - 1 survives a manifest read as float64."""
        return ops.Sub.of(-1, values) if op is ops.Minimum else values

    if x.dtype.is_floating_point:
        values = running(op, x, math.inf if op is ops.Minimum else -math.inf)
        is_record = ops.LogicalOr.of(ops.Eq.of(x, values), ops.IsNaN.of(x))
    else:
        x = build.cast(x, torch.int64)
        values = mirrored(running(ops.Maximum, mirrored(x), -(2**63)))
        is_record = ops.Eq.of(x, values)
    places = build.view(build.iota(x.shape[axis]), [0 if other == axis else None for other in range(x.rank)])
    return [values, running(ops.Maximum, ops.Where.of(is_record, places, 0), 0)]


lowers("cummax")(partial(_running_extreme, ops.Maximum))
lowers("cummin")(partial(_running_extreme, ops.Minimum))


@lowers("logcumsumexp", 0)
def _logcumsumexp(x: Node, dim: int) -> Node:
    def log_add_exp(total: Node, item: Node) -> Node:
        high, low = ops.Maximum.of(total, item), ops.Minimum.of(total, item)
        summed = ops.Add.of(high, ops.Softplus.of(ops.Sub.of(low, high)))
        return ops.Where.of(ops.IsInf.of(high), high, summed)

    why = "it is a logcumsumexp, which needs a running maximum"
    return build.running(log_add_exp, x, dim % x.rank, -math.inf, why_unfused=why, adds_logarithms=True)


@lowers("matmul mm bmm mv dot")
def _matmul(a: Node, b: Node) -> Node:
    result = build.matmul(build.to_rank(a, max(a.rank, 2)), build.unsqueeze(b, 1) if b.rank == 1 else b)
    return build.squeeze(result, *[result.rank - 2] * (a.rank == 1), *[result.rank - 1] * (b.rank == 1))


@lowers("linear")
def _linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    result = _matmul(x, build.view(weight, range(weight.rank)[::-1]))
    return result if bias is None else ops.Add.of(result, bias)


lowers("einsum", 1)(lambda equation, operands, path=None: einsum(equation, operands))


def _look_up(table: Node, ids: Node, axis: int) -> Node:
    """Looking up the positions limits the length to the table's size."""
    source, shift = ids, 0
    while source.is_(ops.View, ops.Expand, ops.Cast) or (source.is_(ops.Add) and build.fill_value(source.args[1])):
        shift += build.fill_value(source.args[1]) if source.is_(ops.Add) else 0
        source = source.args[0]
    if source.is_(ops.Iota):
        holds(source.shape[0] + shift <= table.shape[axis])
    return build.gather(table, ids, axis)


lowers("embedding")(lambda table, ids, *args, **options: _look_up(table, ids, 0))
lowers("index_select")(lambda x, dim, ids: _look_up(x, build.to_rank(ids, 1), dim % x.rank))
lowers("gather")(lambda x, dim, ids, **options: build.gather_elements(x, ids, dim % x.rank))


@lowers("index")
def _index(x: Node, keys: Sequence[Node | None]) -> Node:
    used = [(axis, key) for axis, key in enumerate(keys) if key is not None]
    first, last = used[0][0], used[-1][0]
    if any(key.dtype in (torch.bool, torch.uint8) for _, key in used):
        raise Refusal("selects by a mask, so a size depends on values. Use torch.where, or multiply by the mask")
    if last - first >= len(used):
        raise Refusal("indexes axes that are not neighbours with tensors. Use torch.gather")
    flat = build.cast(used[0][1], torch.int64)
    for axis, key in used[1:]:
        place, size = build.cast(key, torch.int64), x.shape[axis]
        flat = ops.Add.of(ops.Mul.of(flat, size), ops.Remainder.of(place, size))
        # An index outside its own axis must not land inside the merged one.
        fits = ops.LogicalAnd.of(ops.Le.of(-size, place), ops.Lt.of(place, size))
        flat = ops.Where.of(fits, flat, _BEYOND_ANY_TABLE)
    return _look_up(flatten(x, first, last), flat, first)


@lowers("layer_norm")
def _layer_norm(x: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Node:
    flat = flatten(x, -len(shape))
    scale, shift = (
        build.full(default, flat.shape[-1:], x.dtype) if part is None else flatten(part)
        for part, default in ((weight, 1), (bias, 0))
    )
    return build.reshape(ops.LayerNorm(eps)(flat, scale, shift), x.shape)


@lowers("conv1d conv2d conv3d")
def _conv(
    x: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
) -> Node:
    def for_each_axis(values: Any) -> tuple[int, ...]:
        return tuple(values) * (weight.rank - 2) if len(values) == 1 else tuple(values)

    dilations = for_each_axis(dilation)
    if isinstance(padding, str):
        reaches = [
            (size - 1) * gap * (padding == "same") for size, gap in zip(weight.shape[2:], dilations, strict=True)
        ]
        pads = tuple((reach // 2, reach - reach // 2) for reach in reaches)
    else:
        pads = tuple((side, side) for side in for_each_axis(padding))
    bias = bias or build.full(0, weight.shape[:1], x.dtype)
    result = ops.Conv(for_each_axis(stride), pads, dilations, groups)(build.to_rank(x, weight.rank), weight, bias)
    holds(result.shape[2] >= 1)
    return result if x.rank == weight.rank else build.squeeze(result, 0)


def _recurrent_network(
    op: ops.Network, x: Node, states: Any, weights: list[Node], has_bias: bool, *options: Any
) -> list[Node]:
    layers, _, _, two_way, batch_first = options
    states, directions = list(states) if isinstance(op, ops.Lstm) else [states], 1 + two_way
    if len(weights) != layers * directions * (2 + 2 * has_bias):
        raise Refusal("uses an LSTM with `proj_size`, which ONNX lacks. Write it as a loop over nn.LSTMCell")
    x, finals = build.move_axis(x, int(batch_first), 0), []
    for layer in range(layers):
        outputs = []
        for backward in range(directions):
            own, weights = weights[: 2 + 2 * has_bias], weights[2 + 2 * has_bias :]
            own += [build.full(0, own[0].shape[:1], x.dtype)] * (4 - len(own))
            initial = [build.select(state, 0, layer * directions + backward) for state in states]
            source = ops.Flip(0)(x) if backward else x
            output, *final = build.results(op(source, *own, *initial))
            outputs.append(ops.Flip(0)(output) if backward else output)
            finals.append(final)
        x = build.concat(outputs, 2)
    return [build.move_axis(x, 0, int(batch_first)), *map(LOWERINGS["stack"], zip(*finals, strict=True))]


for _op in ops.members(ops.Network):
    lowers(_op.name)(partial(_recurrent_network, _op()))
