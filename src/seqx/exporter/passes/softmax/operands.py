"""The inputs and attributes of `SoftmaxAttention`, which takes in all that it can of what comes before the product."""

from collections.abc import Callable
from typing import Any

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.onnx_writer import onnx_type
from seqx.exporter.passes.masking import Distances, Masking
from seqx.exporter.passes.pairs import Pairs
from seqx.exporter.passes.shared_heads import one_of_each
from seqx.exporter.passes.softmax.matching import Attention, Term, scaled
from seqx.exporter.passes.softmax.rotary import read_rotary
from seqx.ops.signatures import RMS_NORM

ABSORBING = -1e37  # a mask at least this large is -inf to any score that is not about to overflow itself
_WIDEST_HEAD = 1024  # beyond this, a tile's queries and sums outgrow a core's caches


def operands_of(attention: Attention, node: Node) -> dict[str, Any] | None:
    """With no mask, bias or cache. `node` is the product with the values."""
    scores, rows, heads = attention.scores, attention.rows, attention.heads

    def by_head(x: Node, product: Node) -> Node:
        return _split_early(build.expand(attention.by_head(x, product.shape[:-2]), (rows, heads, *x.shape[-2:])))

    q, keys = scores.product.args
    q, query_scale = _unscaled(by_head(q, scores.product))
    k, key_scale = _unscaled(by_head(build.transpose(keys), scores.product))
    k, v = _by_group(k, by_head(attention.values, node))
    if not is_static(q.shape[3], v.shape[3]) or max(q.shape[3], v.shape[3]) > _WIDEST_HEAD:
        return None
    q, k, rotary = _before_rotary(q, k)
    q, k, norm = _before_norms(q, k)
    sinks = build.view(attention.sinks, [1]) if attention.sinks else _unused(1)
    return {
        **{name: _by_step(x) for name, x in {"q": q, "k": k, "v": v}.items()},
        **{"heads": heads, "groups": k.shape[1], "depth": q.shape[3], "width": v.shape[3]},
        **rotary,
        **norm,
        **{"scale": scores.scale * query_scale * key_scale, "capped": bool(scores.cap), "cap": scores.cap or 0},
        **{"sinks": sinks, "sunk": bool(attention.sinks), "guarded": attention.guarded, "rounded": False},
        "cache_type": onnx_type(torch.float32).value,
    }


def result_of(out: Node, attention: Attention, node: Node) -> Node:
    """The op's output, laid out as the node that it replaces."""
    by_head = build.reshape(out, (*out.shape[:2], attention.heads, node.shape[-1]))
    return build.reshape(build.move_axis(by_head, 1, 2), node.shape)


def terms_within(attention: Attention, visible: Distances, masking: Masking) -> list[Term]:
    """Without those that do nothing to the pairs that are so far apart."""

    def is_idle(term: Term) -> bool:
        return masking.span(pairs_of(term.node), visible).number == (term.fill is not None)

    return [term for term in attention.scores.terms if not is_idle(term)]


def pairs_of(x: Node) -> Pairs:
    query, key = (axis if x.shape[axis] != 1 else None for axis in (x.rank - 2, x.rank - 1))
    return Pairs(x, query, key)


def bias_of(attention: Attention, terms: list[Term], finish: Callable[[Node], Node]) -> dict[str, Any] | None:
    """All the terms as one. A fill can stand beside other terms only if it absorbs them."""
    fills = {term.fill for term in terms}
    if len(fills) > 1 and any(fill is not None and fill > ABSORBING for fill in fills):
        return None
    bias = build.scalar(0, torch.float32)
    for term in terms:
        node = attention.by_head(term.node, term.lead)
        bias = ops.Add.of(bias, node) if term.fill is None else ops.Where.of(node, bias, term.fill)
    fill = min((fill for fill in fills if fill is not None), default=0)
    return {"bias": finish(bias) if terms else _unused(4), "biased": bool(terms) + bool(fill), "fill": fill}


def _unused(rank: int) -> Node:
    return build.full(0, (1,) * rank, torch.float32)


def _by_step(x: Node) -> Node:
    rows, heads, steps, channels = x.shape
    return build.reshape(build.move_axis(x, 1, 2), (rows, steps, heads * channels))


def _split_early(x: Node) -> Node:
    """Rows and heads that were merged before a transpose are split before it too, so that it meets the next one."""
    if not x.is_(ops.Reshape) or x.args[0].rank != 3 or x.args[0].shape[1:] != x.shape[2:]:
        return x
    source, axes = build.unviewed(x.args[0])
    if axes != (1, 0, 2) or source.rank != 3:
        return x
    return build.move_axis(build.reshape(source, (x.shape[2], *x.shape[:2], x.shape[3])), 0, 2)


def _unscaled(x: Node) -> tuple[Node, float]:
    source, axes = build.unviewed(x)
    inner, factor = scaled(source) or (source, 1.0)
    return build.view(inner, axes), factor


def _by_group(k: Node, v: Node) -> tuple[Node, Node]:
    heads = k.shape[1]
    for size in (size for size in range(heads, 1, -1) if heads % size == 0):
        if (keys := one_of_each(k, 1, size)) and (values := one_of_each(v, 1, size)):
            return keys, values
    return k, v


def _before_rotary(q: Node, k: Node) -> tuple[Node, Node, dict[str, Any]]:
    """Both must turn by the same angles, in all their heads."""
    if (own := read_rotary(q)) and (other := read_rotary(k)) and own[1:] == other[1:] and q.shape[2] == k.shape[2]:
        shape = (q.shape[0], q.shape[2], own.cos.shape[3])
        if own.cos.shape[1] == own.sin.shape[1] == 1 and (own.x.shape, other.x.shape) == (q.shape, k.shape):
            cos, sin = (build.expand(build.squeeze(table, 1), shape) for table in (own.cos, own.sin))
            return own.x, other.x, {"cos": cos, "sin": sin, "turned": shape[2], "interleaved": own.interleaved}
    return q, k, {"cos": _unused(3), "sin": _unused(3), "turned": 0, "interleaved": False}


def _before_norms(q: Node, k: Node) -> tuple[Node, Node, dict[str, Any]]:
    inputs, gains, epsilons = [], [], set()
    for source, axes in map(build.unviewed, (q, k)):
        if (norm := source.as_(ops.Fused)) and norm.signature is RMS_NORM and axes[3] == source.rank - 1:
            given = norm.named(source.args)
            inputs.append(build.view(given["x"], axes))
            gains.append(build.unsqueeze(given["weight"], 0))
            epsilons.add(given["epsilon"])
    if len(inputs) == 2 and len(epsilons) == 1:
        return inputs[0], inputs[1], {"gains": build.concat(gains, 0), "normalize": True, "epsilon": epsilons.pop()}
    return q, k, {"gains": build.full(0, (2, 1), torch.float32), "normalize": False, "epsilon": 0}
