"""Reductions, products and normalisation."""

import math
from functools import partial
from typing import Any

import torch

from seqx.exporter.capture.lowerings.einsum import einsum
from seqx.exporter.capture.lowerings.registry import LOWERINGS, lowers
from seqx.exporter.capture.lowerings.shapes import axis_list, flatten
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node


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


@lowers("layer_norm")
def _layer_norm(x: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Node:
    flat = flatten(x, -len(shape))
    scale, shift = (
        build.full(default, flat.shape[-1:], x.dtype) if part is None else flatten(part)
        for part, default in ((weight, 1), (bias, 0))
    )
    return build.reshape(ops.LayerNorm(eps)(flat, scale, shift), x.shape)
