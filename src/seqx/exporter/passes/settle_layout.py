"""Does each operation in the layout in which its input was made, so that transposes meet and cancel."""

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import BATCH, TIME, mentions
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, rebuild


def settle_layout(graph: Graph) -> Graph:
    return graph.rewrite(_sink_view)


def _is_batch_first(node: Node) -> bool:
    return node.rank > 1 and node.shape[0] == BATCH and mentions(node.shape[1], TIME)


def _leading_view(candidates: list[Node]) -> Node | None:
    """The view whose source has the best layout, unless the present one is as good."""
    candidates = [node for node in candidates if not node.is_constant and node.op != "expand"]
    views = [node for node in candidates if node.op == "view"]
    if len(views) < len(candidates) and _is_batch_first(candidates[0]):
        return None
    fallback = views[0] if views and len(views) == len(candidates) else None
    return next((node for node in views if _is_batch_first(node.args[0])), fallback)


def _sink_view(node: Node) -> Node | None:
    op, args = node.op, node.args
    if op == "matmul" and args[0].is_constant and args[1].op == "view" and set(args[0].shape[:-2]) <= {1}:
        swapped = build.matmul(build.transpose(args[1]), build.transpose(args[0]))
        return build.transpose(_sink_view(swapped) or swapped)
    if op in build.ELEMENTWISE:
        lead = _leading_view([arg for arg in args if arg.shape == node.shape])
    elif op == "concat":
        lead = _leading_view([arg for arg in args if mentions(arg.shape[node.attrs[0]], TIME)] or list(args))
    else:
        lead = args[0] if args and args[0].op == "view" and not node.is_constant else None
    if lead is None:
        return None
    axes, source = lead.attrs[0], lead.args[0]
    if op == "layer_norm" or (op == "matmul" and args[1].rank == 2):
        fits = axes[-1] == source.rank - 1 and source.rank > (op == "matmul")
        return build.view(rebuild(node, [source, *args[1:]]), axes) if fits else None
    if op in build.REDUCTIONS:
        moved = tuple(axes[axis] for axis in node.attrs[0])
        return None if None in moved else build.view(rebuild(node, [source], moved), axes)
    if op in build.ELEMENTWISE or (op in {"concat", *build.ALONG_AXIS} and axes[node.attrs[0]] is not None):
        attrs = () if op in build.ELEMENTWISE else (axes[node.attrs[0]],)
        return build.view(rebuild(node, [build.undo_view(arg, axes, source.rank) for arg in args], *attrs), axes)
    return None
