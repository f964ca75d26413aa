"""Holds another path to the trace at lengths that are too long to run, such as those past an attention window.

Two paths often differ only in how they build masks from positions. What depends on positions alone is cheap to bound
at any length, whatever the size of the model.
"""

import math
from collections.abc import Iterable
from functools import partial

from seqx.exporter.capture.ledger import Call
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, axes_with, bind
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, dependents, walk, walk_deep
from seqx.exporter.ir.ops.base import ANY_VALUE, Range
from seqx.exporter.ir.resizing import are_same, resized
from seqx.exporter.ir.rewrite import Graph

FARTHEST = 2**20  # positions are computed this far where a stretch has no end
_MOST_ELEMENTS = 2**23
_NOT_BY_POSITION = (ops.Supplied, ops.Flip, ops.Reduction)  # an input, or what changes with the length


def is_same_path(traced: Graph, other: Graph, longest: int, one_row: bool) -> bool:
    """Whether they are one graph, once the tests of positions that always pass up to this length are left out."""
    traced = resized(traced, partial(bind, values={BATCH: 1})) if one_row else traced
    if are_same(traced.outputs, other.outputs):
        return True

    def without_idle_tests(node: Node) -> Node | None:
        if node.is_(ops.LogicalAnd):
            for idle, kept in (node.args, node.args[::-1]):
                if _span(idle, longest) == (1, 1):
                    return build.broadcast(kept, node.shape)
        return None

    return are_same(*(graph.rewrite(without_idle_tests).outputs for graph in (traced, other)))


def never_turn(calls: Iterable[Call], graphs: Iterable[Graph], longest: int) -> bool:
    """Whether each of these tests of positions has one answer throughout, up to this length."""
    nodes = [node for graph in graphs for node in walk_deep(graph.roots)]
    for call in calls:
        made = [node for node in nodes if (node.origin.line, node.origin.within) == (str(call.site), call.op)]
        tests = [node for node in made if node.is_(ops.Predicate)]
        if not tests or any(_span(node, longest) not in ((0, 0), (1, 1)) for node in tests):
            return False
    return True


def _span(root: Node, length: int) -> Range:
    """Bounds on a value that depends on positions alone. Any other may be anything."""
    nodes = walk([root])
    unknown = dependents(nodes, [n for n in nodes if n.is_(*_NOT_BY_POSITION) or n.op.reads_length(n)])
    sizes = {BATCH: 2, TIME: length}
    large = dependents(nodes, [node for node in nodes if _is_large(node, length)])
    spans: dict[Node, Range] = {}
    for node in walk([root], stop=lambda node: node not in large and node not in unknown):
        found = [spans.get(arg, ANY_VALUE) for arg in node.args]
        if node not in large and node not in unknown and not node.op.result_types(node):
            values = evaluate(node, sizes)
            spans[node] = (float(values.min()), float(values.max())) if values.numel() else ANY_VALUE
        elif node.is_(ops.Alias, ops.Lookup):
            spans[node] = found[0]
        elif node.is_(ops.Add, ops.Sub, ops.Neg):
            spans[node] = node.op.bounds(*found)
        elif (comparison := node.as_(ops.Comparison)) and node not in unknown:
            (low, high), (other_low, other_high) = found
            possible = (low < other_high, low <= other_high and other_low <= high, high > other_low)
            answers = [answer for answer, can in zip(comparison.answers, possible, strict=True) if can]
            spans[node] = (min(answers, default=0), max(answers, default=1))
        elif node.is_(ops.LogicalNot) and found[0] in ((0, 0), (1, 1)):
            spans[node] = (1 - found[0][0],) * 2
    return spans.get(root, ANY_VALUE)


def _is_large(node: Node, length: int) -> bool:
    sizes = [bind(size, {BATCH: 2, TIME: length}) for size in node.shape]
    if len(axes_with(node.shape, TIME)) > 1 or not all(isinstance(size, int) for size in sizes):
        return True
    return math.prod(sizes) > _MOST_ELEMENTS
