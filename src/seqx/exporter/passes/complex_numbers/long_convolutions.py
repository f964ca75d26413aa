"""A causal convolution by FFT, with a kernel that is a sum of exponentials, becomes the recurrence that it is.

That is `irfft(rfft(x, n) * rfft(kernel, n), n)[..., :length]`, where n leaves no room to wrap around.
"""

import math
from typing import Any

import sympy
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, axes_with, mentions
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.fourier import halves
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.complex_numbers.exponentials import Modes, real_modes
from seqx.exporter.passes.complex_numbers.modal_scans import modal_scan


def fuse_long_convolutions(graph: Graph) -> Graph:
    return graph.rewrite(_as_recurrence)


def _as_recurrence(node: Node) -> Node | None:
    length, last = node.shape[-1] if node.rank else 0, node.rank - 1
    if node.op != ops.Narrow(last, 0, length) or axes_with(node.shape, TIME) != [last]:
        return None
    if not (inverse := node.args[0]).is_(ops.InverseRealFft):
        return None
    real, imag, window = inverse.args
    (size,) = window.shape
    if not real.is_(ops.Real) or imag is not ops.Imag()(real.args[0]) or not at_most(2 * length - 1, size):
        return None
    signals, scales = [], [size, _number(window)]
    for factor in _factors(real.args[0]):
        if found := _padded_signal(factor, length, size):
            signals.append(found[0])
        scales.append(_number(found[1] if found else factor))
    if len(signals) != 2 or None in scales or (scale := sympy.Mul(*scales)).free_symbols:
        return None
    for x, kernel in (signals, signals[::-1]):
        if modes := real_modes(kernel, length):
            modes = Modes(modes.weights[..., 0] * float(scale), modes.poles[..., 0])
            y, _ = modal_scan(build.move_axis(x, last, 0), modes, (length, *node.shape[:-1]))
            return build.move_axis(y, 0, last)
    return None


def _factors(node: Node) -> list[Node]:
    """Of a product, in the node's layout."""
    if node.is_(ops.View):
        return [node.op(factor) for factor in _factors(node.args[0])]
    if node.is_(ops.Div):
        return [*_factors(node.args[0]), ops.Div.of(1, node.args[1])]
    return [factor for arg in node.args for factor in _factors(arg)] if node.is_(ops.Mul, ops.Expand) else [node]


def _padded_signal(spectrum: Node, length: Dim, size: Dim) -> tuple[Node, Node] | None:
    """The steps and the window, if this is the transform along its last axis of so many steps and then zeros."""
    source, axes = build.unviewed(spectrum)
    last = source.rank - 1
    if not source.is_(ops.Complex) or axes[-1] != last or not source.args[0].is_(ops.Narrow):
        return None
    forward = source.args[0].args[0]
    if not forward.is_(ops.RealFft) or source.args != halves(forward) or forward.args[1].shape != (size,):
        return None
    padded, window = forward.args
    if build.fill_value(build.narrow(padded, last, length, size)) != 0:
        return None
    return build.view(build.narrow(padded, last, 0, length), axes), window


def _number(node: Node) -> Any:
    """The one real number that fills the node, as a formula in the length. None if it is no such."""
    if node.is_(ops.View, ops.Expand) or (node.is_(ops.Cast) and node.dtype in (torch.float32, torch.complex64)):
        return _number(node.args[0])
    if node.is_constant:
        value = complex(evaluate(node).item()) if math.prod(node.shape) == 1 else 1j
        return sympy.Float(value.real) if value.imag == 0 and math.isfinite(value.real) and value.real else None
    if size := node.as_(ops.Size):
        return size.formula if mentions(size.formula, TIME) else None
    rules: dict[type, Any] = {ops.Mul: lambda a, b: a * b, ops.Div: lambda a, b: a / b, ops.Sqrt: sympy.sqrt}
    if type(node.op) not in rules or None in (parts := list(map(_number, node.args))):
        return None
    return rules[type(node.op)](*parts) if node.dtype is not torch.int64 else None
