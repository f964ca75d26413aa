"""Makes a negative index fail wherever PyTorch raises. A file's lookups would count it from the table's end."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph, rebuild
from seqx.runtime.manifest import POSITION, State

_RAISING_CALLS = ("embedding", "index_select", "gather", "scatter", "scatter_add", "scatter_reduce")
_OUTSIDE_ANY_TABLE = 2**31 - 1
_POSITION_INPUT = State(POSITION, "int64", ()).past


def reject_negative_ids(graph: Graph) -> Graph:
    return graph.rewrite_deep(_guarded)


def wraps(lookup: Node) -> bool:
    """Whether a negative index is valid, as in `table[ids]`."""
    return lookup.origin.call not in _RAISING_CALLS


def _guarded(old: Node, node: Node) -> Node | None:
    if not node.is_(ops.Lookup) or wraps(old) or _never_negative(ids := node.args[1]):
        return None
    return rebuild(node, [node.args[0], ops.Where.of(ops.Lt.of(ids, 0), _OUTSIDE_ANY_TABLE, ids), *node.args[2:]])


def _never_negative(ids: Node) -> bool:
    def is_source(node: Node) -> bool:
        return node.is_constant or not node.is_(ops.Layout, ops.Add)

    def is_safe(node: Node) -> bool:
        if node.is_constant:
            return bool((evaluate(node) >= 0).all())
        return node.is_(ops.Iota, ops.PlaceOfExtreme, ops.Order) or build.input_name(node) == _POSITION_INPUT

    return all(map(is_safe, filter(is_source, walk([ids], stop=is_source))))
