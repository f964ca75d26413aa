"""Builds `ModalScan`: each channel of a real sequence drives some complex modes, and gives their weighted sum."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape
from seqx.exporter.ir.node import Node
from seqx.exporter.passes.complex_numbers.exponentials import Modes
from seqx.exporter.passes.fuse_scan import Layout
from seqx.ops.signatures import MODAL_SCAN


def modal_scan(x: Node, modes: Modes, shape: Shape) -> tuple[Node, Node]:
    """The real part of the sums, of this shape, and the last states, with the modes in place of time.

    Time is on axis 0 of x. After the modes' own axis, the tables broadcast to a step.
    """
    layout = Layout(shape)
    rows, channels = layout.rows, [axis for axis in range(1, len(shape)) if axis not in layout.rows]
    steps, count = layout.gather(x, rows, [0], channels), len(modes.poles)
    sizes = [size if axis in channels else 1 for axis, size in enumerate(shape)][1:]
    tables = {"weight": modes.weights, "rate": modes.poles - 1}  # a pole near 1 would lose its digits in float32
    inputs = {
        f"{name}_{part}": build.constant(getattr(table, part).expand(count, *sizes).float().reshape(count, -1))
        for name, table in tables.items()
        for part in ("real", "imag")
    }
    zeros = build.full(0, (steps.shape[0], count, steps.shape[2]), torch.float32)
    y, *last = build.results(ops.Fused.of(MODAL_SCAN, x=steps, **inputs, past_real=zeros, past_imag=zeros))
    order = [*rows, 0, *channels]
    return layout.scatter(y, order), Layout((count, *shape[1:])).scatter(ops.Complex.of(*last), order)
