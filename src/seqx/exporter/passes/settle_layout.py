"""Does each operation in the layout in which its input was made, so that transposes meet and cancel."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, mentions
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, rebuild


def settle_layout(graph: Graph) -> Graph:
    return graph.rewrite(_sink_view)


def _is_batch_first(node: Node) -> bool:
    return node.rank > 1 and node.shape[0] == BATCH and mentions(node.shape[1], TIME)


def _leading_view(candidates: list[Node]) -> Node | None:
    """The view whose source has the best layout, unless the present one is as good."""
    candidates = [node for node in candidates if not node.is_constant and not node.is_(ops.Expand)]
    views = [node for node in candidates if node.is_(ops.View)]
    if len(views) < len(candidates) and _is_batch_first(candidates[0]):
        return None
    fallback = views[0] if views and len(views) == len(candidates) else None
    return next((node for node in views if _is_batch_first(node.args[0])), fallback)


def _lead(node: Node) -> Node | None:
    """The argument whose layout the node should take, if it is a view."""
    if node.is_(ops.Elementwise):
        return _leading_view([arg for arg in node.args if arg.shape == node.shape])
    if joined := node.as_(ops.Concat):
        return _leading_view([arg for arg in node.args if mentions(arg.shape[joined.axis], TIME)] or list(node.args))
    return node.args[0] if node.args and node.args[0].is_(ops.View) and not node.is_constant else None


def _sink_view(node: Node) -> Node | None:
    args, is_product = node.args, node.is_(ops.Matmul)
    weights_first = is_product and args[0].is_constant and not node.is_constant
    if weights_first and args[1].is_(ops.View) and set(args[0].shape[:-2]) <= {1}:
        swapped = build.matmul(build.transpose(args[1]), build.transpose(args[0]))
        return build.transpose(_sink_view(swapped) or swapped)
    if (lead := _lead(node)) is None:
        return None
    source, axes = build.unviewed(lead)
    if node.is_(ops.LayerNorm) or (is_product and args[1].rank == 2):
        fits = axes[-1] == source.rank - 1 and source.rank > is_product
        return build.view(rebuild(node, [source, *args[1:]]), axes) if fits else None
    op = node.op.permuted(node, axes)
    return (
        build.view(rebuild(node, [build.undo_view(arg, axes, source.rank) for arg in args], op), axes) if op else None
    )
