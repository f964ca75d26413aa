"""Says what a valid graph is. The tests run this after every pass."""

from collections.abc import Iterator, Sequence

import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import is_static, product, tidy
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph


class InvalidGraph(AssertionError):
    """A fault of a pass."""


def verify(graph: Graph) -> None:
    for state in graph.states:
        if (state.past.shape, state.past.dtype) != (state.present.shape, state.present.dtype):
            raise InvalidGraph(f"The state {state.name} comes in as {state.past}, and goes out as {state.present}.")
    _verify(graph.roots, set(graph.given))


def _verify(roots: Sequence[Node], given: set[Node]) -> None:
    for node in walk(roots):
        for fault in _faults(node, given):
            raise InvalidGraph(f"{node} from {node.origin.line or 'a pass'} {fault}.")
        if scan := node.as_(ops.Scan):
            _verify(scan.inner, set(scan.body.parameters))


def _faults(node: Node, given: set[Node]) -> Iterator[str]:
    if node.is_(ops.Captured, ops.AtStep, ops.OfRow, ops.PutRow, ops.Group):
        yield "should not have outlived the pass that made it"
    if node.is_(ops.Supplied) and node not in given:
        yield "is supplied by nothing"
    if any(bool(arg.op.result_types(arg)) != node.is_(ops.Result) for arg in node.args):
        yield "mistakes a node with several results for one with a single result, or the reverse"
    if any(size != tidy(size) or (is_static(size) and size < 0) for size in node.shape):
        yield "has a size that is negative or not tidy"
    if node.op(*node.args) is not node:
        yield "was not simplified"
    if node.is_(ops.Binary, ops.Comparison, ops.Concat, ops.Matmul) and len({arg.dtype for arg in node.args}) > 1:
        yield "mixes types"
    if node.is_(ops.Where) and [arg.dtype for arg in node.args] != [torch.bool, node.dtype, node.dtype]:
        yield "mixes types"
    if node.is_(ops.Reshape) and is_static(*node.shape) and product(node.shape) != product(node.args[0].shape):
        yield "changes the number of elements"
    if node.is_(ops.Expand) and any(
        old not in (1, new) for old, new in zip(node.args[0].shape, node.shape, strict=True)
    ):
        yield "stretches an axis that is not of size 1"
    if scan := node.as_(ops.Scan):
        yield from _scan_faults(scan, node.args)
    if fused := node.as_(ops.Fused):
        yield from _fused_faults(fused, node.args)


def _scan_faults(scan: ops.Scan, args: Sequence[Node]) -> Iterator[str]:
    body = scan.body
    wanted = [((scan.count, *p.shape) if p in body.items else p.shape, p.dtype) for p in body.parameters]
    if wanted != [(arg.shape, arg.dtype) for arg in args]:
        yield "has arguments that do not fit its body"
    if [(carry.shape, carry.dtype) for carry in body.carries] != [(value.shape, value.dtype) for value in body.nexts]:
        yield "has a carry that changes its shape or type"


def _fused_faults(fused: ops.Fused, args: Sequence[Node]) -> Iterator[str]:
    sizes = fused.sizes(args)
    for tensor, arg in zip(fused.signature.inputs, args, strict=True):
        fits = len(tensor.axes) == arg.rank or tensor.axes[0].startswith("*")
        from_the_end = zip(tensor.axes[::-1], arg.shape[::-1], strict=False)
        if not fits or any(sizes.get(axis, size) != size for axis, size in from_the_end):
            yield f"takes `{tensor.name}` as [{tensor.shape}], not {list(arg.shape)}"
        if arg.dtype is not getattr(torch, tensor.dtype):
            yield f"takes `{tensor.name}` in {tensor.dtype}, not {arg.dtype}"
