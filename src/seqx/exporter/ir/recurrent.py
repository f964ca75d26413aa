"""Constructors for the operations that run along time or have a kernel. Most have several results: see `result`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, product
from seqx.exporter.ir.node import Body, Node, make

# The fused ops that take a state last and return it second, with the state's name in the file.
STATE_KINDS = {"SelectiveScan": "scan", "MultiHeadScan": "scan", "LinearRecurrence": "recurrence", "CausalConv": "conv"}
_MOST_CACHED_WEIGHTS = 300_000
LOGCUMSUMEXP = "it is a logcumsumexp, which needs a running maximum"


def group(results: Sequence[Node]) -> Node:
    """Stands in for an operation with several results."""
    return make("group", tuple(results), (), (), torch.bool)


def scan(args: Sequence[Node], body: Body, count: Dim) -> Node:
    return make("scan", tuple(args), (body, count), (), torch.bool)


def scan_parts(node: Node) -> tuple[tuple[Node, ...], tuple[Node, ...], tuple[Node, ...]]:
    """A scan's initial carries, sequences and fixed values."""
    body = node.attrs[0]
    carries, sequences = len(body.carries), len(body.carries) + len(body.items)
    return node.args[:carries], node.args[carries:sequences], node.args[sequences:]


def running(step: Callable[[Node, Node], Node], x: Node, axis: int, initial: Any, why_unfused: str) -> Node:
    """The running result of a binary operation along an axis."""
    sequence = build.move_axis(x, axis, 0)
    carry, item = (build.variable(sequence.shape[1:], x.dtype) for _ in range(2))
    value = step(carry, item)
    body = Body((carry,), (item,), (), (value,), (value,), why_unfused)
    loop = scan([build.full(initial, carry.shape, x.dtype), sequence], body, sequence.shape[0])
    return build.move_axis(result(loop, 1), 0, axis)


def recurrence(a: Node, b: Node, initial: Node, loop: Any = None) -> Node:
    """`h = a * h + b` along axis 0; gives every h, and the last. `loop` is the body that it came from."""
    shape = build.common_shape(a.shape, b.shape, (1, *initial.shape))
    args = (build.expand(a, shape), build.expand(b, shape), build.expand(initial, shape[1:]))
    return make("recurrence", args, (loop,), (), torch.bool)


def rnn(args: Sequence[Node], kind: str) -> Node:
    """One layer, one direction: x [time, batch, in], PyTorch's four weights, and each state [batch, hidden]."""
    return make("rnn", tuple(args), (kind,), (), torch.bool)


def rnn_kernel(node: Node) -> str | None:
    """The fused op for an `rnn`. With weights beyond a core's cache, ONNX's op wins by sharing each step out."""
    weights = node.args[1:3]
    small = node.args[0].dtype is torch.float32 and sum(product(part.shape) for part in weights) <= _MOST_CACHED_WEIGHTS
    return {"lstm": "FusedLSTM", "gru": "FusedGRU"}.get(node.attrs[0]) if small else None


def fused(args: Sequence[Node], name: str, attributes: Mapping[str, Any] | tuple[tuple[str, Any], ...]) -> Node:
    """An op of the seqx domain."""
    attrs = (name, tuple(sorted(dict(attributes).items())))
    if name in STATE_KINDS:
        return make("fused", tuple(args), attrs, (), torch.bool)
    shape = (*args[0].shape[:3], args[2].shape[3]) if name == "GeometricAttention" else args[0].shape
    return make("fused", tuple(args), attrs, shape, torch.float32)


def is_fused(node: Node, *names: str) -> bool:
    return node.op == "fused" and node.attrs[0] in names


def geometric_weights(logits: Node, order: int, normalize: bool) -> Node:
    """Over the last two axes, with any before them."""
    return make("weights", (logits,), (order, normalize), logits.shape, logits.dtype)


def cache_write(cache: Node, steps: Node, positions: Node) -> Node:
    """The cache [batch, capacity, ...] with steps [batch, time, ...] written from each row's position on."""
    return make("cache_write", (cache, steps, positions), (), cache.shape, cache.dtype)


def result_types(node: Node) -> list[tuple[tuple[Dim, ...], torch.dtype]]:
    """The shape and type of each result, or nothing for an operation with a single one."""
    if node.op == "scan":
        body, count = node.attrs
        return [(c.shape, c.dtype) for c in body.carries] + [((count, *o.shape), o.dtype) for o in body.outputs]
    if node.op == "rnn":
        x, states = node.args[0], node.args[5:]
        return [((x.shape[0], *states[0].shape), x.dtype), *((state.shape, x.dtype) for state in states)]
    if node.op == "recurrence" or is_fused(node, *STATE_KINDS):
        return [(arg.shape, arg.dtype) for arg in (node.args[0], node.args[-1])]
    return []


def result(node: Node, index: int) -> Node:
    if node.op == "group":
        return node.args[index]
    return make("result", (node,), (index,), *result_types(node)[index])


def results(node: Node) -> list[Node]:
    return [result(node, index) for index in range(len(result_types(node)))]


def take(x: Node, index: Node, axis: int, sign: int, offset: Dim) -> Node:
    """While a loop is captured: the slice at `sign * index + offset`."""
    if x.op == "put" and x.attrs == (axis, sign, offset):
        return x.args[1]
    if x.op == "put" and x.attrs[:2] == (axis, sign) and isinstance(x.attrs[2] - offset, int):
        return take(x.args[0], index, axis, sign, offset)
    return make("take", (x, index), (axis, sign, offset), x.shape[:axis] + x.shape[axis + 1 :], x.dtype)


def put(x: Node, value: Node, index: Node, axis: int, sign: int, offset: Dim) -> Node:
    """While a loop is captured: `x` with that slice replaced."""
    if x.op == "put" and x.attrs == (axis, sign, offset):
        x = x.args[0]
    return make("put", (x, value, index), (axis, sign, offset), x.shape, x.dtype)
