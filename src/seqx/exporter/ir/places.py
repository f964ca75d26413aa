"""What is known of integers that are places on an axis, as those from `topk` and `argsort` are."""

from contextlib import suppress

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, is_static
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk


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
    """The keys run from 0 to just under this, if they are such places, or are joined or renumbered from them."""
    if (size := ranked_size(keys)) is not None:
        return size if is_static(size) else None
    if (source := unmoved(keys)).dtype is not torch.int64:
        return None
    if source.is_(ops.Concat):
        counts = [count for part in source.args if (count := key_count(part))]
        return max(counts) if len(counts) == len(source.args) else None
    return _count_after_renumbering(source) if source.is_(ops.Elementwise) else None


def _count_after_renumbering(keys: Node) -> int | None:
    """Tries the arithmetic on every key that it can be given."""
    steps = list(walk([keys], stop=lambda node: not node.is_(ops.Elementwise)))
    sources = [node for node in steps if not node.is_(ops.Elementwise) and build.fill_value(node) is None]
    if len(sources) != 1 or not (count := key_count(sources[0])):
        return None
    tried = {sources[0]: build.cast(build.iota(count), sources[0].dtype)}
    for node in (node for node in steps if node is not sources[0]):
        number = build.fill_value(node)
        tried[node] = (
            node.op(*(tried[arg] for arg in node.args)) if number is None else build.full(number, (1,), node.dtype)
        )
    with suppress(RuntimeError):  # a division by zero
        low, high = evaluate(tried[keys]).aminmax()
        return int(high) + 1 if low >= 0 and high < count else None
    return None
