"""`exp(S + logcumsumexp(v - S))` with `S = cumsum(c)` is the recurrence `h = exp(c) * h + exp(v)`.

The recurrence keeps its accuracy at any length, while S grows without bound. But only a logarithm can come back from
beyond float32's range. So if `exp(v)` could overflow, or `exp(c)` could exceed 1, it is `log(h)` that is carried.
"""

import math

import torch

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Body, Node
from seqx.exporter.ir.rewrite import Graph, substitute
from seqx.exporter.passes.value_ranges import LARGEST_LOG, value_range


def fuse_log_scan(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _nan_where(condition: Node, x: Node) -> Node:
    return build.apply("where", condition, math.nan, x)


def _softplus_input(log: Node) -> Node | None:
    """The x of `-softplus(x)`, which is the logarithm of `sigmoid(-x)`."""
    return log.args[0].args[0] if log.op == "neg" and log.args[0].op == "softplus" else None


def _undo_log(node: Node) -> Node | None:
    """`exp(node)`, if every logarithm in it cancels. They are by far the slowest part of such a layer."""
    if node.op == "log":
        x = node.args[0]
        return x if value_range(x)[0] >= 0 else _nan_where(build.apply("lt", x, 0), x)
    if logit := _softplus_input(node):
        return build.apply("sigmoid", logit.args[0] if logit.op == "neg" else build.apply("neg", logit))
    if node.op in ("add", "where"):
        parts = [_undo_log(arg) for arg in node.args[-2:]]
        if all(parts):
            return build.apply("mul", *parts) if node.op == "add" else build.apply("where", node.args[0], *parts)
    return None


def _is_minus_infinity(log: Node) -> Node:
    logit = _softplus_input(log)
    return build.apply("eq", logit, math.inf) if logit else build.apply("eq", log, -math.inf)


def _fuse(node: Node) -> Node | None:
    if node.op != "exp" or node.args[0].op != "add" or node.dtype is not torch.float32 or BATCH not in node.shape:
        return None
    for total, rest in (node.args[0].args, node.args[0].args[::-1]):
        if total.op != "cumsum" or total.shape != node.shape or node.shape[total.attrs[0]] == BATCH:
            continue
        axis = total.attrs[0]
        output = build.move_axis(rest, axis, 0)
        scan = output.args[0] if output.op == "result" else output
        if scan.op != "scan" or scan.attrs[0].why_unfused != recurrent.LOGCUMSUMEXP:
            continue
        terms = build.move_axis(scan.args[1], 0, axis)
        if terms.op == "sub" and terms.args[1] is total:
            return build.move_axis(_states(total.args[0], terms.args[0], axis, scan.attrs[0]), 0, axis)
    return None


def _states(c: Node, v: Node, axis: int, log_add_exp: Body) -> Node:
    stays_in_range = value_range(c)[1] <= 0 and value_range(v)[1] <= LARGEST_LOG
    a, b = (_undo_log(log) or build.apply("exp", log) for log in (c, v)) if stays_in_range else (c, v)
    a = _nan_where(_is_minus_infinity(c), a)  # there the model adds S = -inf to +inf
    a, b = (build.move_axis(build.expand(part, c.shape), axis, 0) for part in (a, b))
    if stays_in_range:
        return recurrent.result(recurrent.recurrence(a, b, build.full(0, a.shape[1:], a.dtype)), 0)
    (total,), (item,) = log_add_exp.carries, log_add_exp.items
    carry, decay = build.like(total), build.like(item)
    (step,) = substitute(log_add_exp.nexts, {total: build.apply("add", carry, decay)})
    why = "its state could leave float32's range, so its logarithm is carried"
    start = build.full(-math.inf, carry.shape, carry.dtype)
    _, (logs,) = close_scan({carry: start}, {carry: step}, [step], {decay: a, item: b}, a.shape[0], why)
    return build.apply("exp", logs)
