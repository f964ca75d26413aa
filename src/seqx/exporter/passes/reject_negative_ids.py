"""Makes a negative index fail wherever PyTorch raises. A file's lookups would count it from the table's end."""

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph, rebuild, transform
from seqx.exporter.ir.torch_source import evaluate
from seqx.runtime.manifest import POSITION, State

_RAISING_CALLS = ("embedding", "index_select", "gather")
_KEEP_SIGN = ("view", "reshape", "narrow", "flip", "expand", "concat", "add")
_OUTSIDE_ANY_TABLE = 2**31 - 1
_POSITION_INPUT = State(POSITION, "int64", ()).past


def reject_negative_ids(graph: Graph) -> Graph:
    return graph.mapped(transform(graph.roots, {}, _guarded))


def wraps(lookup: Node) -> bool:
    """Whether a negative index is valid, as in `table[ids]`."""
    return lookup.origin.call not in _RAISING_CALLS


def _guarded(old: Node, node: Node) -> Node | None:
    if node.op == "scan":
        body = node.attrs[0]
        done = transform(body.results, {}, _guarded)
        results = tuple(done[result] for result in body.results)
        return None if results == body.results else rebuild(node, node.args, body.changed({}, results))
    if node.op not in ("gather", "gather_elements") or wraps(old) or _never_negative(ids := node.args[1]):
        return None
    return rebuild(node, [node.args[0], build.apply("where", build.apply("lt", ids, 0), _OUTSIDE_ANY_TABLE, ids)])


def _never_negative(ids: Node) -> bool:
    def is_source(node: Node) -> bool:
        return node.is_constant or node.op not in _KEEP_SIGN

    def is_safe(node: Node) -> bool:
        if node.is_constant:
            return bool((evaluate(node) >= 0).all())
        return node.op in ("iota", "argmax", "argmin") or (node.op == "input" and node.attrs[0] == _POSITION_INPUT)

    return all(map(is_safe, filter(is_source, walk([ids], stop=is_source))))
