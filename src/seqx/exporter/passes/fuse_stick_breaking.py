"""Stick-breaking weights in log space become `GeometricWeights`.

With z = logsigmoid(x) and b = logsigmoid(-x), a key's weight is exp(z + the sum of b over the later keys that the query
sees). That sum may be a product with a triangle of ones or a cumsum from the end, with or without the key's own b.
"""

import math
from collections import Counter
from collections.abc import Iterator

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.masking import LATER, SAME, Distances, Masking
from seqx.exporter.passes.pairs import Pairs, summed_from_the_end
from seqx.models.geometric import ORDERS

_EARLIER: Distances = (1, math.inf)
_HIDDEN: Distances = (-math.inf, 0)
_EXP_IS_ZERO = -104  # in float32


def fuse_stick_breaking(graph: Graph) -> Graph:
    return graph.rewrite(_Matcher().rule)


class _Matcher:
    def __init__(self) -> None:
        self._masking = Masking()

    def rule(self, node: Node) -> Node | None:
        if not node.is_(ops.Exp) or node.shape[-2:] != (TIME, TIME) or node.dtype is not torch.float32:
            return None
        counts, logits, hidden = Counter[str](), set(), []
        for sign, term in _terms(node.args[0]):
            summed, parts = self._sum_over_keys(term) or (term, "")
            inner_sign, kind, x = self._term(summed)
            if parts and (kind != "b" or self._number(summed, _HIDDEN) != 0):
                return None
            if not parts:
                hidden.append(None if (number := self._number(term, _HIDDEN)) is None else sign * number)
            for name in parts or kind:
                counts[name] += sign * inner_sign
            logits.add(x)
        is_hidden = None not in hidden and sum(filter(None, hidden)) <= _EXP_IS_ZERO
        if len(logits) > 1 or not is_hidden or not _adds_up(counts):
            return None
        unseen = ops.Le.of(build.unsqueeze(build.iota(TIME), 1), build.iota(TIME))
        masked = ops.Where.of(unseen, -math.inf, build.expand(logits.pop(), node.shape))
        return ops.GeometricWeights(ORDERS.index("outward"), False)(masked)

    def _number(self, node: Node, distances: Distances) -> float | None:
        is_square = node.shape[-2:] == (TIME, TIME)
        return self._masking.span(_pairs(node), distances).number if is_square else None

    def _sum_over_keys(self, node: Node) -> tuple[Node, str] | None:
        """What is summed, and "s" for the later keys alone or "sb" for those and the key itself."""
        if summed := summed_from_the_end(_pairs(node)):
            return summed.node, "sb"
        if not node.is_(ops.Matmul):
            return None
        below, diagonal, above = (self._number(node.args[1], distances) for distances in (_EARLIER, SAME, LATER))
        return (node.args[0], "sb" if diagonal else "s") if (below, above) == (1, 0) and diagonal in (0, 1) else None

    def _term(self, node: Node) -> tuple[int, str, Node]:
        """Its sign, whether it is z, b or the logits x, and those logits."""
        sign, core = self._where_seen(node)
        if not core.is_(ops.Softplus):
            return sign, "x", core
        inner_sign, logits = self._where_seen(core.args[0])
        return -sign, "b" if inner_sign > 0 else "z", logits

    def _where_seen(self, node: Node) -> tuple[int, Node]:
        """Without its negations, and without masks that leave every earlier key as it is."""
        sign = 1
        while True:
            if node.is_(ops.Neg):
                sign, node = -sign, node.args[0]
            elif node.is_(ops.Where) and (condition := self._number(node.args[0], _EARLIER)) is not None:
                node = node.args[1 if condition else 2]
            else:
                return sign, node


def _adds_up(counts: Counter[str]) -> bool:
    """To z + s, given that x is z - b."""
    return (counts["z"] + counts["x"], counts["b"] - counts["x"], counts["s"]) == (1, 0, 1)


def _pairs(node: Node) -> Pairs:
    return Pairs(node, node.rank - 2, node.rank - 1)


def _terms(node: Node, sign: int = 1) -> Iterator[tuple[int, Node]]:
    if node.is_(ops.Add, ops.Sub):
        yield from _terms(node.args[0], sign)
        yield from _terms(node.args[1], -sign if node.is_(ops.Sub) else sign)
    else:
        yield sign, node
