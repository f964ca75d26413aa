"""In a loop, writes `cat([x, h]) @ W` as `x @ W1 + h @ W2`, so that the input's half can leave the loop.

Each step then reads only the state's weights, and the others meet the whole sequence in one product.
"""

from dataclasses import replace
from functools import reduce
from itertools import accumulate, groupby

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node, count_uses, dependents, walk
from seqx.exporter.ir.rewrite import Graph

_FEWEST_WEIGHTS = 1024  # that are worth a product of their own


def split_joined_inputs(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not (scan := node.as_(ops.Scan)):
            return None
        results = _split(scan.body)
        return None if results == scan.inner else replace(scan, body=scan.body.changed({}, results))(*node.args)

    return graph.rewrite(rule)


def _split(body: ops.Body) -> tuple[Node, ...]:
    carried, uses = dependents(walk(body.results), body.carries), count_uses(body.results)

    def rule(old: Node, node: Node) -> Node | None:
        if not old.is_(ops.Matmul) or old.args[0].op != ops.Concat(old.rank - 1) or not node.args[0].is_(ops.Concat):
            return None
        before, joined, weight = old.args[0], *node.args
        if not weight.is_constant or weight.rank != 2 or uses[weight] > 1 or not is_static(*weight.shape):
            return None
        if len(before.args) != len(joined.args):
            return None
        runs = groupby(zip(before.args, joined.args, strict=True), key=lambda pair: pair[0] in carried)
        parts = [(stays, build.concat([new for _, new in run], node.rank - 1)) for stays, run in runs]
        leaving = sum(part.shape[-1] for stays, part in parts if not stays) * weight.shape[1]
        if len(parts) == 1 or leaving < _FEWEST_WEIGHTS:
            return None
        ends = accumulate(part.shape[-1] for _, part in parts)
        terms = [
            (stays, build.matmul(part, build.narrow(weight, 0, end - part.shape[-1], end)))
            for (stays, part), end in zip(parts, ends, strict=True)
        ]
        return reduce(ops.Add.of, [term for _, term in sorted(terms, key=lambda pair: pair[0])])

    return Graph((), body.results).rewrite_deep(rule).outputs
