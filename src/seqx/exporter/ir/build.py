"""Short ways to build nodes, and to look through the ops that only change a layout."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import Axes, Dim, Shape, is_static, tidy, with_size
from seqx.exporter.ir.node import Node


def variable(shape: Shape, dtype: torch.dtype, key: Hashable = None) -> Node:
    """A value to be supplied later. Equal keys give the same variable; no key gives a new one."""
    return ops.Variable(shape, dtype, object() if key is None else key)()


def like(node: Node) -> Node:
    return variable(node.shape, node.dtype)


def graph_input(name: str, shape: Shape, dtype: torch.dtype) -> Node:
    return ops.Input(shape, dtype, name)()


def input_name(node: Node) -> str | None:
    given = node.as_(ops.Input)
    return given.label if given else None


def constant(tensor: torch.Tensor) -> Node:
    if tensor.numel() == 1 and not tensor.is_complex():
        return full(tensor.item(), tuple(tensor.shape), tensor.dtype)
    stored = ops.Constant.holding(tensor)()
    return cast(stored, torch.float32) if tensor.dtype is torch.bfloat16 else stored


def scalar(value: Any, dtype: torch.dtype) -> Node:
    """A number, or the value of an integer formula in batch and time."""
    if dtype is torch.bfloat16:
        return cast(scalar(value, torch.float32), dtype)
    value = tidy(value)
    return ops.Scalar.holding(value, dtype)() if is_static(value) else cast(ops.Size(value)(), dtype)


def full(value: Any, shape: Shape, dtype: torch.dtype) -> Node:
    return broadcast(scalar(value, dtype), shape)


def fill_value(node: Node) -> Any:
    """The one number that fills the tensor, or None."""
    while isinstance(node.op, ops.Expand | ops.View):
        node = node.args[0]
    return node.op.value if isinstance(node.op, ops.Scalar) else None


def is_folded(node: Node) -> bool:
    """Whether a file stores the node's value. A large broadcast is cheaper to redo."""
    return node.is_constant and (not node.is_(ops.Expand) or math.prod(node.shape) <= 2**14)


def iota(length: Dim) -> Node:
    return ops.Iota(tidy(length))()


def cast(x: Node, dtype: torch.dtype) -> Node:
    """ONNX Runtime cannot compute in bfloat16, so a float32 holds each such value."""
    if dtype is torch.bfloat16:
        return ops.Bfloat16.of(cast(x, torch.float32))
    return x if x.dtype is dtype else ops.Cast(dtype)(x)


def view(x: Node, axes: Sequence[int | None]) -> Node:
    return ops.View(tuple(axes))(x)


def unviewed(x: Node) -> tuple[Node, Axes]:
    """The source and axes of a view. Any other node is a view of itself."""
    return (x.args[0], x.op.axes) if isinstance(x.op, ops.View) else (x, tuple(range(x.rank)))


def undo_view(x: Node, axes: Axes, rank: int) -> Node:
    """Lay `x` out as the source, of this rank, of a view with these axes."""
    return view(x, [axes.index(axis) if axis in axes else None for axis in range(rank)])


def unsqueeze(x: Node, axis: int) -> Node:
    return view(x, [*range(axis), None, *range(axis, x.rank)])


def squeeze(x: Node, *axes: int) -> Node:
    return view(x, [axis for axis in range(x.rank) if axis not in axes])


def move_axis(x: Node, source: int, target: int) -> Node:
    axes = [axis for axis in range(x.rank) if axis != source]
    return view(x, [*axes[:target], source, *axes[target:]])


def transpose(x: Node) -> Node:
    return move_axis(x, x.rank - 1, x.rank - 2)


def to_rank(x: Node, rank: int) -> Node:
    return x if x.rank == rank else view(x, [*[None] * (rank - x.rank), *range(x.rank)])


def with_case_axis(args: Sequence[Node], stacked: Sequence[bool]) -> list[Node]:
    """For a `stack` rule: those that are the same in every case get an axis of size 1."""
    return [arg if flag else unsqueeze(arg, 0) for arg, flag in zip(args, stacked, strict=True)]


def reshape(x: Node, shape: Shape) -> Node:
    return ops.Reshape(tuple(map(tidy, shape)))(x)


def expand(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else ops.Expand(tuple(map(tidy, shape)))(x)


def unexpanded(x: Node) -> Node:
    return x.args[0] if isinstance(x.op, ops.Expand) else x


def broadcast(x: Node, shape: Shape) -> Node:
    return expand(to_rank(x, len(shape)), shape)


def narrow(x: Node, axis: int, start: Dim, stop: Dim, step: int = 1) -> Node:
    return ops.Narrow(axis, tidy(start), tidy(stop), step)(x)


def select(x: Node, axis: int, index: Dim) -> Node:
    return squeeze(narrow(x, axis, index, index + 1), axis)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return ops.Concat(axis)(*parts)


def pad(x: Node, axis: int, before: Dim, after: Dim, value: Any = 0) -> Node:
    sides = [full(value, with_size(x.shape, axis, size), x.dtype) for size in (before, after)]
    return concat([sides[0], x, sides[1]], axis)


def overwrite(x: Node, part: Node, axis: int, start: Dim) -> Node:
    rest = narrow(x, axis, start + part.shape[axis], x.shape[axis])
    return concat([narrow(x, axis, 0, start), part, rest], axis)


def matmul(a: Node, b: Node) -> Node:
    return ops.Matmul()(a, b)


def gather(table: Node, indices: Node, axis: int) -> Node:
    return ops.Gather(axis)(table, indices)


def gather_elements(x: Node, indices: Node, axis: int) -> Node:
    return ops.GatherElements(axis)(x, indices)


def result(node: Node, index: int) -> Node:
    return ops.Result(index)(node)


def results(node: Node) -> list[Node]:
    return [result(node, index) for index in range(len(node.op.result_types(node)))]


def producer(node: Node, index: int) -> Node | None:
    """The node with several results, if this is its result of that index."""
    return node.args[0] if node.op == ops.Result(index) else None


def running(step: Callable[[Node, Node], Node], x: Node, axis: int, initial: Any, **about: Any) -> Node:
    """The running result of a binary operation along an axis. `about` goes to the loop's `Body`."""
    sequence = move_axis(x, axis, 0)
    carry, item = (variable(sequence.shape[1:], x.dtype) for _ in range(2))
    value = step(carry, item)
    scan = ops.Scan(ops.Body((carry,), (item,), (), (value,), (value,), **about), sequence.shape[0])
    return move_axis(result(scan(full(initial, carry.shape, x.dtype), sequence), 1), 0, axis)
