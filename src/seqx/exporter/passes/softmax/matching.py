"""Reads `softmax(scores) @ v` as its parts, where the scores are `q @ k^T` with a scale, a cap, biases and masks."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, Dim, Shape, is_static, mentions, product, quotient
from seqx.exporter.ir.node import Node
from seqx.exporter.passes.masking import LEAST_MASK


class Term(NamedTuple):
    """A bias that is added. Or, with a `fill`, a condition that says where a score stays, and is not replaced by it."""

    node: Node
    fill: float | None
    lead: Shape  # the scores' axes before their last two, at this point


class Scores(NamedTuple):
    product: Node
    scale: float
    cap: float | None  # the factor after a tanh
    terms: tuple[Term, ...] = ()  # in the order in which they apply


@dataclass(frozen=True)
class Attention:
    softmax: Node  # over the keys alone
    scores: Scores
    values: Node
    sinks: Node | None
    guarded: bool  # a query whose scores are all -inf gives zeros
    rows: Dim
    heads: int

    def by_head(self, x: Node, lead: Shape) -> Node:
        """[rows, heads, ...], or with 1 for either where that needs no copy."""
        if lead == (self.rows, self.heads):
            return x
        if set(x.shape[:-2]) <= {1}:
            return build.reshape(x, (1, 1, *x.shape[-2:]))
        return build.reshape(build.expand(x, (*lead, *x.shape[-2:])), (self.rows, self.heads, *x.shape[-2:]))


def read_attention(node: Node, uses: Counter[Node]) -> Attention | None:
    """Weights that something else reads have to be computed in any case."""
    if not node.is_(ops.Matmul) or node.dtype is not torch.float32 or node.is_constant:
        return None
    weights, values = node.args
    if weights.shape[:-2] != node.shape[:-2]:  # several heads of values share them
        return None
    while _regroups(weights) and uses[weights] == 1:
        weights = weights.args[0]
    last, softmax, sinks = weights.rank - 1, weights, None
    if weights.is_(ops.Where) or weights.op == ops.Narrow(last, 0, weights.shape[-1]):
        softmax = weights.args[-1]
    if softmax.op != ops.Softmax(last) or (uses[weights], uses[softmax]) != (1, 1):
        return None
    (logits,) = softmax.args
    if weights.is_(ops.Where):
        empty = ops.Eq.of(ops.Amax.over(logits, [last]), -math.inf)
        if weights.args[0] is not empty or build.fill_value(weights.args[1]) != 0:
            return None
    if logits.is_(ops.Sub) and logits.args[1] is ops.Amax.over(logits.args[0], [last]):
        logits = logits.args[0]
    if weights.is_(ops.Narrow):
        if logits.op != ops.Concat(last) or len(logits.args) != 2 or logits.args[0].shape != weights.shape:
            return None
        logits, sinks = logits.args[0], build.unexpanded(logits.args[1])
        if not sinks.is_constant or sinks.shape != (1, logits.shape[1], 1, 1):
            return None
    if (scores := _read_scores(logits, 1.0)) is None or not all(map(_is_plain_product, (node, scores.product))):
        return None
    rows, heads = _rows_and_heads(logits.shape[:-2])
    if sinks and sinks.shape[1] != heads:
        return None
    return Attention(ops.Softmax(last)(logits), scores, values, sinks, weights.is_(ops.Where), rows, heads)


def scaled(node: Node) -> tuple[Node, float] | None:
    """The operand and the factor, if this multiplies or divides by one positive number."""
    if not node.is_(ops.Mul, ops.Div):
        return None
    place = 1 if node.is_(ops.Div) or build.fill_value(node.args[1]) is not None else 0
    number = build.fill_value(node.args[place])
    if number is None or not 1e-6 < number < 1e6:
        return None
    return node.args[1 - place], number if node.is_(ops.Mul) else 1 / number


def _regroups(node: Node) -> bool:
    """Whether it only merges or splits the axes before the last two."""
    view = node.as_(ops.View)
    keeps_order = node.is_(ops.Reshape) or bool(view and view.keeps_order)
    return keeps_order and node.rank > 1 and node.args[0].shape[-2:] == node.shape[-2:]


def _is_plain_product(node: Node) -> bool:
    """Of two values with the same rows. A product with weights is left to the quantiser."""
    left, right = (build.unexpanded(arg) for arg in node.args)
    has_rows = left.rank == right.rank == node.rank and (node.rank == 2 or right.shape[0] == node.shape[0])
    return has_rows and not right.is_constant and 0 not in (*left.shape, *right.shape)


def _read_scores(node: Node, factor: float, plain: bool = False) -> Scores | None:
    """Of `node * factor`. If `plain`, they must be a scaled product."""
    if node.is_(ops.Matmul):
        return Scores(node, factor, None)
    if _regroups(node):
        return _read_scores(node.args[0], factor, plain)
    if found := scaled(node):
        return _read_scores(found[0], factor * found[1], plain)
    if node.is_(ops.Tanh) and not plain:
        inner = _read_scores(node.args[0], 1.0, True)
        return inner and inner._replace(cap=factor)
    for place in () if plain else _places_of_scores(node):
        if node.args[place].shape == node.shape and (inner := _read_scores(node.args[place], factor)):
            term = _term(node, place, factor)
            return term and inner._replace(terms=(*inner.terms, term))
    return None


def _places_of_scores(node: Node) -> tuple[int, ...]:
    return (1, 2) if node.is_(ops.Where) else (0, 1) if node.is_(ops.Add) else (0,) if node.is_(ops.Sub) else ()


def _term(node: Node, place: int, factor: float) -> Term | None:
    lead = node.shape[:-2]
    if not node.is_(ops.Where):
        bias = node.args[1 - place]
        return Term(ops.Mul.of(bias, -factor if node.is_(ops.Sub) else factor), None, lead)
    fill = build.fill_value(node.args[3 - place])
    if fill is None or not (fill := float(torch.tensor(fill) * factor)) <= -LEAST_MASK:
        return None
    return Term(node.args[0] if place == 1 else ops.LogicalNot.of(node.args[0]), fill, lead)


def _rows_and_heads(lead: Shape) -> tuple[Dim, int]:
    total = product(lead)
    if lead and mentions(lead[0], BATCH) and (heads := quotient(total, BATCH)) is not None and is_static(heads):
        return BATCH, heads
    if len(lead) > 1 and is_static(lead[-1]):
        return product(lead[:-1]), lead[-1]
    return total, 1
