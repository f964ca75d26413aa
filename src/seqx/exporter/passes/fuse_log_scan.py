"""`exp(S + logcumsumexp(v - S))` with `S = cumsum(c)` is the recurrence `h = exp(c) * h + exp(v)`.

The recurrence keeps its accuracy at any length, while S grows without bound. But only a logarithm can come back from
beyond float32's range. So if `exp(v)` could overflow, or `exp(c)` could exceed 1, it is `log(h)` that is carried.
"""

import math

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.unary import LARGEST_LOG
from seqx.exporter.ir.rewrite import Graph, substitute
from seqx.exporter.passes.value_ranges import value_range


def fuse_log_scan(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _nan_where(condition: Node, x: Node) -> Node:
    return ops.Where.of(condition, math.nan, x)


def _softplus_input(log: Node) -> Node | None:
    """The x of `-softplus(x)`, which is the logarithm of `sigmoid(-x)`."""
    return log.args[0].args[0] if log.is_(ops.Neg) and log.args[0].is_(ops.Softplus) else None


def _undo_log(node: Node) -> Node | None:
    """`exp(node)`, if every logarithm in it cancels. They are by far the slowest part of such a layer."""
    if node.is_(ops.Log):
        x = node.args[0]
        return x if value_range(x)[0] >= 0 else _nan_where(ops.Lt.of(x, 0), x)
    if logit := _softplus_input(node):
        return ops.Sigmoid.of(logit.args[0] if logit.is_(ops.Neg) else ops.Neg.of(logit))
    if node.is_(ops.Add, ops.Where):
        parts = [_undo_log(arg) for arg in node.args[-2:]]
        if all(parts):
            return ops.Mul.of(*parts) if node.is_(ops.Add) else ops.Where.of(node.args[0], *parts)
    return None


def _is_minus_infinity(log: Node) -> Node:
    logit = _softplus_input(log)
    return ops.Eq.of(logit, math.inf) if logit else ops.Eq.of(log, -math.inf)


def _fuse(node: Node) -> Node | None:
    if (
        not node.is_(ops.Exp)
        or not node.args[0].is_(ops.Add)
        or node.dtype is not torch.float32
        or BATCH not in node.shape
    ):
        return None
    for total, rest in (node.args[0].args, node.args[0].args[::-1]):
        sums = total.as_(ops.Cumsum)
        if not sums or total.shape != node.shape or node.shape[sums.axis] == BATCH:
            continue
        loop = build.producer(build.move_axis(rest, sums.axis, 0), 1)
        if not loop or not (scan := loop.as_(ops.Scan)) or not scan.body.adds_logarithms:
            continue
        terms = build.move_axis(loop.args[1], 0, sums.axis)
        if terms.is_(ops.Sub) and terms.args[1] is total:
            return build.move_axis(_states(total.args[0], terms.args[0], sums.axis, scan.body), 0, sums.axis)
    return None


def _states(c: Node, v: Node, axis: int, log_add_exp: ops.Body) -> Node:
    stays_in_range = value_range(c)[1] <= 0 and value_range(v)[1] <= LARGEST_LOG
    a, b = (_undo_log(log) or ops.Exp.of(log) for log in (c, v)) if stays_in_range else (c, v)
    a = _nan_where(_is_minus_infinity(c), a)  # there the model adds S = -inf to +inf
    a, b = (build.move_axis(build.expand(part, c.shape), axis, 0) for part in (a, b))
    if stays_in_range:
        return build.result(ops.Recurrence()(a, b, build.full(0, a.shape[1:], a.dtype)), 0)
    (total,), (item,) = log_add_exp.carries, log_add_exp.items
    carry, decay = build.like(total), build.like(item)
    (step,) = substitute(log_add_exp.nexts, {total: ops.Add.of(carry, decay)})
    why = "its state could leave float32's range, so its logarithm is carried"
    start = build.full(-math.inf, carry.shape, carry.dtype)
    _, (logs,) = close_scan({carry: start}, {carry: step}, [step], {decay: a, item: b}, a.shape[0], why_unfused=why)
    return ops.Exp.of(logs)
