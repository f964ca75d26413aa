"""Convolutions along one axis become `DenseConv` or `DepthwiseConv`, once the state is in place."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape, is_static, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.windows import Window
from seqx.exporter.passes.settle_layout import settle_layout
from seqx.ops.signatures import DENSE_CONV, DEPTHWISE_CONV, PANEL

_TRANSPOSE_COST = 50  # multiply-adds that pay for moving one value
_TYPICAL_SIZE = 64


def fuse_dense_conv(graph: Graph) -> Graph:
    """Unless other ops need channels first so often that the transposes would cost more than the kernel saves."""
    convolutions = [node for node in graph.nodes() if _fits(node)]
    if not convolutions:
        return graph
    fused = settle_layout(graph.rewrite(_fuse))
    work = sum(_typical(node.shape) * _typical(node.args[1].shape) / node.shape[1] for node in convolutions)
    return fused if (_transposed(fused) - _transposed(graph)) * _TRANSPOSE_COST <= work else graph


def _typical(shape: Shape) -> float:
    size = product(shape)
    return float(size if is_static(size) else size.subs(dict.fromkeys(size.free_symbols, _TYPICAL_SIZE)))


def _transposed(graph: Graph) -> float:
    views = (node for node in graph.nodes() if (view := node.as_(ops.View)) and not view.keeps_order)
    return sum(_typical(node.shape) for node in views if not node.is_constant)


def _fits(node: Node) -> bool:
    op = node.as_(ops.Conv) or node.as_(ops.ConvTranspose)
    if op is None or node.rank != 3 or node.dtype is not torch.float32 or node.is_constant:
        return False
    (window,), (_, weight, bias) = op.windows(node.args), node.args
    is_depthwise = node.is_(ops.Conv) and weight.shape[:2] == (op.groups, 1)
    is_plain = is_depthwise or (op.groups == 1 and (node.is_(ops.Conv) or window.dilation == 1))
    return is_plain and is_static(*window) and weight.is_constant and bias.is_constant and 0 not in weight.shape


def _fuse(node: Node) -> Node | None:
    if not _fits(node):
        return None
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
    (window,), (x, weight, bias) = node.op.windows(node.args), node.args
    if node.op.groups > 1:
        given = {"x": _padded(build.transpose(x), window), "weight": build.view(weight, [2, 0]), "bias": bias}
        steps = {"taps": window.width, "stride": window.stride, "dilation": window.dilation}
        return build.transpose(ops.Fused.of(DEPTHWISE_CONV, **given, **steps))
    if node.is_(ops.Conv):
        return build.transpose(_dense(build.transpose(x), build.view(weight, [2, 1, 0]), bias, window))
    return build.transpose(_upsampled(build.transpose(x), weight, bias, window, node.shape[2]))


def _padded(x: Node, window: Window) -> Node:
    x = build.narrow(x, 1, max(-window.before, 0), x.shape[1] + min(window.after, 0))
    return build.pad(x, 1, max(window.before, 0), max(window.after, 0))


def _dense(x: Node, weight: Node, bias: Node, window: Window) -> Node:
    """For weights [taps, depth, columns]."""
    taps, depth, columns = weight.shape
    spare = -columns % PANEL
    panels = build.reshape(build.pad(weight, 2, 0, spare), (taps, depth, (columns + spare) // PANEL, PANEL))
    return ops.Fused.of(
        DENSE_CONV,
        x=_padded(x, window),
        weight=build.view(panels, [2, 0, 1, 3]),
        bias=build.pad(bias, 0, 0, spare),
        columns=columns,
        taps=taps,
        stride=window.stride,
        dilation=window.dilation,
    )


def _upsampled(x: Node, weight: Node, bias: Node, window: Window, length: int) -> Node:
    """A transposed convolution is a plain one that gives `stride` steps at once, side by side."""
    (depth, channels, width), stride = weight.shape, window.stride
    taps = -(-width // stride)
    phases = build.reshape(build.pad(weight, 2, 0, -width % stride), (depth, channels, taps, stride))
    matrix = build.reshape(build.view(ops.Flip(2)(phases), [2, 0, 3, 1]), (taps, depth, stride * channels))
    biases = build.reshape(build.broadcast(bias, (stride, channels)), (stride * channels,))
    # Of the full result, `start` steps are cut in front, and it ends `extra` steps after the last input's stride.
    start, extra = window.reach - window.before, window.after + 1 - stride
    sides = taps - 1 - start // stride, -(-extra // stride)
    y = _dense(x, matrix, biases, Window(taps, 1, 1, *sides))
    y = build.reshape(y, (y.shape[0], y.shape[1] * stride, channels))
    return build.narrow(y, 1, start % stride, start % stride + length)
