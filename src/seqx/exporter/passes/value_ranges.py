"""Bounds on the values of a node, for every input. A NaN is not counted."""

import math

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.ops.base import ANY_VALUE, Range


def value_range(root: Node) -> Range:
    ranges: dict[Node, Range] = {}
    for node in walk([root], stop=lambda node: node.is_constant or not node.is_(ops.Elementwise, ops.Alias)):
        if node.is_constant:
            values = evaluate(build.unexpanded(node))
            found = (float(values.min()), float(values.max())) if values.numel() else ANY_VALUE
        elif node.is_(ops.Cast) and node.args[0].is_(ops.Predicate):
            found = 0, 1
        elif node.dtype.is_floating_point:
            found = node.op.bounds(*(ranges.get(arg, ANY_VALUE) for arg in node.args))
        else:
            found = ANY_VALUE
        ranges[node] = ANY_VALUE if any(map(math.isnan, found)) else found
    return ranges[root]
