"""Attention whose NaN weights are set to 0. `GeometricAttention` has no such guard, so nodes around it do that."""

import math
from typing import Any

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Rule, substitute
from seqx.ops.signatures import GEOMETRIC_ATTENTION


def fuse_guarded(node: Node, fuse: Rule) -> Node | None:
    """`where(isnan(weights), 0, weights) @ v`, if the rule fuses it without the guard."""
    if not node.is_(ops.Matmul) or not node.args[0].is_(ops.Where):
        return None
    (condition, fill, weights), v = node.args[0].args, node.args[1]
    if not condition.is_(ops.IsNaN) or condition.args[0] is not weights or build.fill_value(fill) != 0:
        return None
    if (fused := fuse(build.matmul(weights, v))) is None:
        return None
    attention = next(part for part in reversed(walk([fused])) if part.is_(ops.Fused))
    assert isinstance(attention.op, ops.Fused)
    return substitute([fused], {attention: _guarded(attention.op.named(attention.args))})[0]


def _guarded(given: dict[str, Any]) -> Node:
    """A NaN that comes from the values must stay, since a weight of 0 does not cancel it."""
    v = given["v"]
    if given["causal"]:
        # The op would spread such a value to earlier queries, where it could not be told from a NaN logit.
        given["v"] = _cleared(_is_not_finite(v), v)
        spoilt = ops.Cumsum(1)(ops.Sub.of(v, given["v"]))
    else:
        batch, keys, heads, width = v.shape  # a product with zeros reads the values once, and keeps just their NaNs
        spoilt = build.matmul(build.full(0, (batch, 1, keys), v.dtype), build.reshape(v, (batch, keys, heads * width)))
        spoilt = build.reshape(spoilt, (batch, 1, heads, width))
    out, lost = _normalized(given) if given["normalize"] else _unnormalized(given, spoilt)
    return ops.Add.of(_cleared(lost, out), spoilt) if given["causal"] else ops.Where.of(lost, spoilt, out)


def _normalized(given: dict[str, Any]) -> tuple[Node, Node]:
    """The output, and where it has no weight left. One NaN logit reaches all of a query's weights."""
    out = ops.Fused.of(GEOMETRIC_ATTENTION, **given)
    lost = ops.IsNaN.of(out)
    if not given["causal"]:
        return out, lost
    # When it decodes, the kernel does not read the keys that no weight reaches.
    places = build.view(build.iota(out.shape[1]), [None, 0, None, None])
    shown = ops.Le.of(build.view(given["start"], [0, None, None, None]), places)
    counts = build.cast(ops.LogicalAnd.of(_has_nan(given["k"]), shown), out.dtype)
    return out, ops.LogicalOr.of(lost, ops.Lt.of(counts, ops.Cumsum(1)(counts)))


def _unnormalized(given: dict[str, Any], spoilt: Node) -> tuple[Node, Node]:
    """The keys before a NaN keep their weights. So it becomes a key that takes all the rest, and has no value."""
    q, k, v = given["q"], given["k"], given["v"]
    bad_queries, bad_keys = _has_nan(q), _has_nan(k)
    barrier = ops.Where.of(bad_keys, build.full(math.inf, bad_keys.shape, k.dtype), 0.0)
    keys = build.concat([_cleared(bad_keys, k), barrier], 3)
    values = ops.Mul.of(v, build.cast(ops.LogicalNot.of(bad_keys), v.dtype))
    out = ops.Fused.of(GEOMETRIC_ATTENTION, **given | {"q": build.pad(q, 3, 0, 1, 1), "k": keys, "v": values})
    # Infinities that cancel make a NaN of single pairs, which no key can stand for.
    excused = ops.LogicalOr.of(bad_queries, _is_not_finite(spoilt))
    valid = ops.LogicalOr.of(excused, ops.LogicalNot.of(ops.IsNaN.of(out)))
    message = "geometric attention: an infinite query or key makes a logit NaN"
    return ops.Checked(message)(out, valid), bad_queries


def _is_not_finite(x: Node) -> Node:
    return ops.IsNaN.of(ops.Mul.of(x, 0.0))


def _has_nan(x: Node) -> Node:
    return ops.IsNaN.of(ops.Sum.over(ops.Abs.of(x), [3]))


def _cleared(where: Node, x: Node) -> Node:
    return ops.Where.of(where, 0.0, x)
