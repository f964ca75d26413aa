"""Makes causal an attention that sees a few later keys: its queries are padded in front, and its keys at the end.

The result is the same for any amount of padding. Whether that amount makes it causal is for `keys/` to prove.
"""

import math
from bisect import bisect_left
from functools import cache

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.resizing import resizer
from seqx.exporter.ir.rewrite import Graph, rebuild
from seqx.exporter.ir.windows import along
from seqx.exporter.passes.masking import Masking
from seqx.exporter.passes.pairs import Pairs, has_two_times, mixed_axis

_FARTHEST = 2**12
_NEUTRAL: dict[type[ops.Op], float] = {ops.Softmax: -math.inf, ops.Amax: -math.inf, ops.Sum: 0}


class _NoForm(Exception):
    pass


def delay_queries(graph: Graph) -> Graph:
    masking = Masking()

    def rule(node: Node) -> Node | None:
        if not node.is_(ops.Matmul) or has_two_times(node) or mixed_axis(node) is None or has_two_times(node.args[1]):
            return None
        weights, values = node.args
        if not (ahead := _look_ahead(weights, masking)):
            return None
        try:
            weights = _Delay(ahead, masking).padded(Pairs.keyed_on(weights, weights.rank - 1))
        except _NoForm:
            return None
        product = build.matmul(weights, build.pad(values, values.rank - 2, 0, ahead))
        return build.narrow(product, product.shape.index(TIME + ahead), ahead, TIME + ahead)

    return graph.rewrite(rule)


def _look_ahead(weights: Node, masking: Masking) -> int:
    """0 if it has no bound."""
    nodes = walk([weights], stop=lambda node: not has_two_times(node))
    softmax = next((node for node in nodes if node.op == ops.Softmax(node.rank - 1) and has_two_times(node)), None)
    if softmax is None:
        return 0
    scores = Pairs.keyed_on(softmax.args[0], softmax.rank - 1)

    def suffices(ahead: int) -> bool:
        return masking.span(scores, (-math.inf, -ahead - 1)).is_masked

    return bisect_left(range(_FARTHEST), True, key=suffices) if not suffices(0) and suffices(_FARTHEST) else 0


class _Delay:
    def __init__(self, ahead: int, masking: Masking) -> None:
        self._ahead, self._masking = ahead, masking
        self._longer = resizer(lambda size: size.xreplace({TIME: TIME + ahead}))
        self.padded, self._is_reduced = cache(self._padded), cache(self._reads_keys)

    def _reads_keys(self, node: Node) -> bool:
        """As the greatest score of each query does."""
        if node.is_(ops.Elementwise, ops.Alias):
            return any(map(self._is_reduced, node.args))
        return node.is_(ops.Reduction) and has_two_times(node.args[0])

    def _padded(self, pairs: Pairs) -> Node:
        node, query, key = pairs
        if query is None and key is None:
            return node
        if any(axis is not None and node.shape[axis] != TIME for axis in (query, key)):
            raise _NoForm
        if node.is_(ops.Iota):
            return ops.Sub.of(self._longer(node), 0 if query is None else self._ahead)
        if (axis := mixed_axis(node)) is not None and type(node.op) in _NEUTRAL:
            operand = Pairs.keyed_on(node.args[0], axis)
            if operand.query != query or key not in (None, axis):
                raise _NoForm
            exists = along(build.pad(build.full(True, (TIME,), torch.bool), 0, 0, self._ahead, False), axis, node.rank)
            return node.op(ops.Where.of(exists, self.padded(operand), _NEUTRAL[type(node.op)]))
        is_open = has_two_times(node) or self._masking.is_positional(node) or self._is_reduced(node)
        if is_open and node.is_(ops.Elementwise, ops.Alias, ops.Matmul) and (parts := pairs.parts()):
            return rebuild(node, list(map(self.padded, parts)), self._longer(node.op))
        if query is not None and key is not None:
            raise _NoForm
        return build.pad(node, key or 0, 0, self._ahead) if query is None else build.pad(node, query, self._ahead, 0)
