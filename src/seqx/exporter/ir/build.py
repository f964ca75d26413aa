"""Constructors for the tensor operations. Each simplifies as it builds, so passes meet few spellings of one thing.

Each takes its node's arguments and then its attributes, which lets `rewrite.rebuild` call it again.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from seqx.exporter.ir.dims import Dim, Shape, at_most, floor_div, is_static, product, tidy, with_size
from seqx.exporter.ir.node import Node, make

PREDICATES = frozenset({"eq", "lt", "le", "isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"})
UNARY = frozenset(
    "neg abs exp log sqrt reciprocal sigmoid tanh relu silu softplus erf sin cos tan asin acos atan sinh cosh "  # noqa: SIM905
    "floor ceil round sign".split()
)
BINARY = frozenset({"add", "sub", "mul", "div", "pow", "maximum", "minimum", "remainder", "fmod", "floor_divide"})
ELEMENTWISE = PREDICATES | UNARY | BINARY | {"where", "cast"}
REDUCTIONS = frozenset({"sum", "mean", "prod", "amax", "amin", "argmax", "argmin"})
ALONG_AXIS = frozenset({"softmax", "log_softmax", "cumsum", "flip"})

Axes = tuple[int | None, ...]


def variable(shape: Shape, dtype: torch.dtype, key: Hashable = None) -> Node:
    """A value to be supplied later. Equal keys give the same variable; no key gives a new one."""
    return make("variable", (), (object() if key is None else key,), shape, dtype)


def like(node: Node) -> Node:
    return variable(node.shape, node.dtype)


def graph_input(name: str, shape: Shape, dtype: torch.dtype) -> Node:
    return make("input", (), (name,), shape, dtype)


def constant(tensor: torch.Tensor) -> Node:
    if tensor.numel() == 1:
        return full(tensor.item(), tuple(tensor.shape), tensor.dtype)
    return make("constant", (), (_Weights(tensor),), tuple(tensor.shape), tensor.dtype)


class _Weights:
    """A tensor, compared by its place in memory or, if it is small, by its contents."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()
        small = tensor.numel() <= 1024
        self._key = _bits(self.tensor) if small else (tensor.data_ptr(), tensor.stride())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Weights) and self._key == other._key


def _bits(tensor: torch.Tensor) -> bytes:
    """Unlike the numbers, they tell -0.0 from 0.0, and a NaN equals itself."""
    return np.array(tensor.flatten().tolist()).tobytes()


def _held_as(dtype: torch.dtype, value: Any) -> Any:
    """The number that a tensor of this type would hold: rounded, or wrapped around."""
    if dtype is torch.bool:
        return bool(value)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return (int(value) - limits.min) % 2**limits.bits + limits.min
    with np.errstate(over="ignore"):
        value = float(np.dtype(f"f{dtype.itemsize}").type(value))
    return math.nan if math.isnan(value) else value  # one object, which a tuple finds equal to itself


def scalar(value: Any, dtype: torch.dtype) -> Node:
    """A number, or the value of an integer formula in batch and time."""
    value = tidy(value)
    if not is_static(value):
        return cast(make("size", (), (value,), (), torch.int64), dtype)
    value = _held_as(dtype, value)
    return make("scalar", (), (value, math.copysign(1, value)), (), dtype)  # the sign keeps -0.0 and 0.0 apart


def full(value: Any, shape: Shape, dtype: torch.dtype) -> Node:
    return broadcast(scalar(value, dtype), shape)


def fill_value(node: Node) -> Any:
    """The one number that fills the tensor, or None."""
    while node.op in ("expand", "view"):
        node = node.args[0]
    return node.attrs[0] if node.op == "scalar" else None


def iota(length: Dim) -> Node:
    return make("iota", (), (), (tidy(length),), torch.int64)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype is dtype:
        return x
    if (value := fill_value(x)) is not None and (dtype.is_floating_point or math.isfinite(value)):
        return full(value, x.shape, dtype)
    return make("cast", (x,), (dtype,), x.shape, dtype)


def view(x: Node, axes: Sequence[int | None]) -> Node:
    """Reorder axes, drop those of size 1 and add new ones (None)."""
    axes = tuple(None if axis is None or x.shape[axis] == 1 else axis for axis in axes)
    shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    if x.op == "view":
        return view(x.args[0], [None if axis is None else x.attrs[0][axis] for axis in axes])
    if x.op == "expand":
        return expand(view(x.args[0], axes), shape)
    if shape == x.shape and all(axis in (None, place) for place, axis in enumerate(axes)):
        return x
    return make("view", (x,), (axes,), shape, x.dtype)


def unviewed(x: Node) -> tuple[Node, Axes]:
    """The source and axes of a view. Any other node is a view of itself."""
    return (x.args[0], x.attrs[0]) if x.op == "view" else (x, tuple(range(x.rank)))


def keeps_order(axes: Axes) -> bool:
    kept = [axis for axis in axes if axis is not None]
    return kept == sorted(kept)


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
    return view(x, [*[None] * (rank - x.rank), *range(x.rank)])


def reshape(x: Node, shape: Shape) -> Node:
    shape = tuple(map(tidy, shape))
    if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        sources = (axis for axis, size in enumerate(x.shape) if size != 1)
        return view(x, [None if size == 1 else next(sources) for size in shape])
    if (value := fill_value(x)) is not None:
        return full(value, shape, x.dtype)
    if x.op == "reshape" or (x.op == "view" and keeps_order(x.attrs[0])):
        return reshape(x.args[0], shape)
    return make("reshape", (x,), (shape,), shape, x.dtype)


def expand(x: Node, shape: Shape) -> Node:
    x, shape = unexpanded(x), tuple(map(tidy, shape))
    return x if x.shape == shape else make("expand", (x,), (shape,), shape, x.dtype)


def unexpanded(x: Node) -> Node:
    return x.args[0] if x.op == "expand" else x


def broadcast(x: Node, shape: Shape) -> Node:
    return expand(to_rank(x, len(shape)), shape)


class SizeMismatch(Exception):
    """Two sizes that must be equal, and are so only for the example."""


def common_shape(*shapes: Shape) -> Shape:
    result = []
    for sizes in zip(*shapes, strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            raise SizeMismatch(*sorted(distinct, key=str))
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def apply(op: str, *operands: Any) -> Node:
    """An element-wise operation. Operands broadcast, and plain numbers take the type of the others."""
    values = operands[1:] if op == "where" else operands
    dtype = next(value.dtype for value in values if isinstance(value, Node))
    nodes = [operand if isinstance(operand, Node) else scalar(operand, dtype) for operand in operands]
    rank = max(node.rank for node in nodes)
    nodes = [to_rank(node, rank) for node in nodes]
    shape = common_shape(*(node.shape for node in nodes))
    args = tuple(map(unexpanded, nodes))
    result = _simplified(op, args) or make(
        op, args, (), common_shape(*(arg.shape for arg in args)), torch.bool if op in PREDICATES else dtype
    )
    return expand(result, shape)


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "minimum": math.inf, "maximum": -math.inf}
COMMUTATIVE = frozenset({"add", "mul", "minimum", "maximum"})


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    if op == "where" and (args[1] is args[2] or fill_value(args[0]) is not None):
        return args[1] if fill_value(args[0]) else args[2]
    if op not in _NEUTRAL:
        return None
    for x, other in (args, args[::-1]) if op in COMMUTATIVE else (args,):
        if fill_value(other) == _NEUTRAL[op] or (op == "maximum" and x.op == "softplus" and fill_value(other) == 0):
            return x
        if op == "mul" and other.op == "sigmoid" and other.args[0] is x:
            return apply("silu", x)
    return apply("mul", args[0], args[0]) if op == "pow" and fill_value(args[1]) == 2 else None


def narrow(x: Node, axis: int, start: Dim, stop: Dim, step: int = 1) -> Node:
    """A slice with 0 <= start <= stop <= size."""
    start, stop = tidy(start), tidy(stop)
    shape = with_size(x.shape, axis, floor_div(stop - start + step - 1, step))
    if shape == x.shape and step == 1:
        return x
    if shape[axis] == 0:
        return full(0, shape, x.dtype)
    if x.op == "expand":
        source = x.args[0]
        return expand(source if source.shape[axis] == 1 else narrow(source, axis, start, stop, step), shape)
    if x.op == "view" and x.attrs[0][axis] is not None:
        return view(narrow(x.args[0], x.attrs[0][axis], start, stop, step), x.attrs[0])
    if x.op == "narrow" and x.attrs[0] == axis and x.attrs[3] == 1:
        return narrow(x.args[0], axis, x.attrs[1] + start, x.attrs[1] + stop, step)
    if x.op == "concat" and x.attrs[0] == axis and step == 1:
        first, last = x.args[0].shape[axis], tidy(x.shape[axis] - x.args[-1].shape[axis])
        if at_most(first, start):
            return narrow(concat(x.args[1:], axis), axis, start - first, stop - first)
        if at_most(stop, last):
            return narrow(concat(x.args[:-1], axis), axis, start, stop)
    return make("narrow", (x,), (axis, start, stop, step), shape, x.dtype)


def select(x: Node, axis: int, index: Dim) -> Node:
    return squeeze(narrow(x, axis, index, index + 1), axis)


def concat(parts: Sequence[Node], axis: int) -> Node:
    flat = [p for part in parts for p in (part.args if part.op == "concat" and part.attrs[0] == axis else (part,))]
    flat = [part for part in flat if part.shape[axis] != 0] or flat[:1]
    if len(flat) == 1:
        return flat[0]
    shape = common_shape(*(with_size(part.shape, axis, 1) for part in flat))
    size = sum(part.shape[axis] for part in flat)
    return make("concat", tuple(flat), (axis,), with_size(shape, axis, size), flat[0].dtype)


def pad(x: Node, axis: int, before: Dim, after: Dim, value: Any = 0) -> Node:
    sides = [full(value, with_size(x.shape, axis, size), x.dtype) for size in (before, after)]
    return concat([sides[0], x, sides[1]], axis)


def overwrite(x: Node, part: Node, axis: int, start: Dim) -> Node:
    rest = narrow(x, axis, start + part.shape[axis], x.shape[axis])
    return concat([narrow(x, axis, 0, start), part, rest], axis)


_OF_NOTHING = {"sum": 0, "prod": 1, "mean": math.nan}


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """A reduction that keeps its axes, with size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    finds_index = op.startswith("arg")
    if shape == x.shape and not finds_index:
        return x
    if op in _OF_NOTHING and any(x.shape[axis] == 0 for axis in axes):
        return full(_OF_NOTHING[op], shape, x.dtype)
    return make(op, (x,), (tuple(sorted(axes)),), shape, torch.int64 if finds_index else x.dtype)


def along(op: str, x: Node, axis: int) -> Node:
    if op == "flip" and x.op == "flip" and x.attrs[0] == axis:
        return x.args[0]
    if op == "flip" and unexpanded(x).shape[axis] == 1:
        return x
    return make(op, (x,), (axis,), x.shape, x.dtype)


def matmul(a: Node, b: Node) -> Node:
    """Both have at least two axes. `b` keeps just two if it is one matrix for the whole batch."""
    common_shape(a.shape[-1:], b.shape[-2:-1])
    if a.shape[-1] == 1:
        return apply("mul", a, b)
    a = to_rank(a, max(a.rank, b.rank))
    b = reshape(b, b.shape[-2:]) if product(b.shape[:-2]) == 1 else to_rank(b, a.rank)
    batch = a.shape[:-2] if b.rank == 2 else common_shape(a.shape[:-2], b.shape[:-2])
    return make("matmul", (a, b), (), (*batch, a.shape[-2], b.shape[-1]), a.dtype)


def gather(table: Node, indices: Node, axis: int) -> Node:
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return make("gather", (table, indices), (axis,), shape, table.dtype)


def gather_elements(x: Node, indices: Node, axis: int) -> Node:
    return make("gather_elements", (x, indices), (axis,), indices.shape, x.dtype)


def layer_norm(x: Node, weight: Node, bias: Node, epsilon: float) -> Node:
    """Over the last axis."""
    return make("layer_norm", (x, weight, bias), (epsilon,), x.shape, x.dtype)


Ints = tuple[int, ...]


def conv(
    x: Node, weight: Node, bias: Node, strides: Ints, pads: tuple[Ints, ...], dilations: Ints, groups: int
) -> Node:
    """`pads` has the zeros before and after each spatial axis."""
    sizes = [
        tidy(floor_div(size + sum(sides) - dilation * (width - 1) - 1, stride) + 1)
        for size, width, stride, sides, dilation in zip(
            x.shape[2:], weight.shape[2:], strides, pads, dilations, strict=True
        )
    ]
    shape = (x.shape[0], weight.shape[0], *sizes)
    return make("conv", (x, weight, bias), (strides, pads, dilations, groups), shape, x.dtype)
