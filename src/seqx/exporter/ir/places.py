"""What is known of integers that are places on an axis, as those from `topk` and `argsort` are."""

import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import Dim, is_static
from seqx.exporter.ir.node import Node


def unmoved(node: Node) -> Node:
    """The node whose elements this one has, each once, in any order."""
    while True:
        source = node.args[0] if node.args else node
        is_sorted = node.is_(ops.GatherElements, ops.Gather) and node.rank == 1 and is_permutation(node.args[1])
        is_widened = (
            node.is_(ops.Cast) and not source.dtype.is_floating_point and node.dtype in (torch.int32, torch.int64)
        )
        if not (node.is_(ops.View, ops.Reshape) or is_widened or (is_sorted and source.shape == node.shape)):
            return node
        node = source


def is_permutation(node: Node) -> bool:
    return node.is_(ops.Order) and node.rank == 1 and node.shape == node.args[0].shape


def ranked_size(keys: Node) -> Dim | None:
    """The keys run from 0 to just under this, if they are places on an axis."""
    source = unmoved(keys)
    if not isinstance(op := source.op, ops.Order | ops.PlaceOfExtreme):
        return None
    return source.args[0].shape[op.axis if isinstance(op, ops.Order) else op.axes[0]]


def key_count(keys: Node) -> int | None:
    size = ranked_size(keys)
    return size if size is not None and is_static(size) else None
