"""Fuses the loops whose complex state is `h = a * h + b`. Split in two, that would not look linear.

With a fixed `a`, a real input and a sum over the states, it is a `ModalScan`. Any other is a `ComplexRecurrence`.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.complex_numbers.exponentials import Modes
from seqx.exporter.passes.complex_numbers.modal_scans import modal_scan
from seqx.exporter.passes.fuse_scan import Layout, factors_of, fuse_readouts, product_of
from seqx.exporter.passes.hoist import hoisted, wide_recurrences
from seqx.exporter.passes.linear_steps import MOST_DRIFT
from seqx.exporter.passes.settle_layout import settle_layout
from seqx.ops.signatures import COMPLEX_RECURRENCE


def fuse_complex_recurrences(graph: Graph) -> Graph:
    def opened(stay_whole: Collection[ops.Body]) -> Graph:
        return fuse_readouts(graph.rewrite(partial(_opened, stay_whole)), _as_modes)

    hopeful = opened(())
    unfused = wide_recurrences(hopeful)
    return (opened(unfused) if unfused else hopeful).rewrite(_elementwise)


def _opened(stay_whole: Collection[ops.Body], node: Node) -> Node | None:
    scan = node.as_(ops.Scan)
    if not scan or not any(carry.dtype.is_complex for carry in scan.body.carries):
        return None
    body = scan.body.changed({}, settle_layout(Graph((), scan.body.results)).outputs)  # an einsum hides `a * h`
    return hoisted(replace(scan, body=body)(*node.args), body in stay_whole)


def _as_modes(loop: Node, axis: int, readout: Node) -> tuple[Node, Node] | None:
    a, b, initial = loop.args
    drive = factors_of(b, lambda part: not part.is_constant)
    varying = [factor for factor in drive if not factor.is_constant]
    gain = product_of([factor for factor in drive if factor.is_constant], b.rank)
    fixed = [build.unexpanded(part) for part in (a, gain, readout)]
    if not b.dtype.is_complex or build.fill_value(initial) != 0 or len(varying) != 1 or varying[0].shape[axis] != 1:
        return None
    source, axes = build.unviewed(varying[0])
    if not source.is_(ops.Cast) or source.args[0].dtype is not torch.float32:
        return None
    if not all(part.is_constant and part.shape[0] == 1 for part in fixed):
        return None
    tables = (evaluate(part).to(torch.complex128).transpose(0, axis).select(axis, 0) for part in fixed)
    poles, gains, weights = (table.expand(b.shape[axis], *table.shape[1:]) for table in tables)
    rates = poles - 1
    if ((rates.to(b.dtype) - rates).abs() > MOST_DRIFT * (1 - poles.abs()).abs()).any():
        return None
    x, shape = build.squeeze(build.view(source.args[0], axes), axis), (*b.shape[:axis], *b.shape[axis + 1 :])
    # The imaginary part is a second scan, which is dropped unless something reads it.
    (real, last), (imag, _) = (modal_scan(x, Modes(gains * weights * turn, poles), shape) for turn in (1, -1j))
    last = ops.Mul.of(build.move_axis(last, 0, axis - 1), build.cast(build.squeeze(fixed[1], 0), b.dtype))
    return build.unsqueeze(ops.Complex.of(real, imag), axis), last


def _elementwise(node: Node) -> Node | None:
    if not node.is_(ops.Recurrence) or not node.args[0].dtype.is_complex:
        return None
    a, b, initial = node.args
    layout = Layout(b.shape)
    rows, channels = layout.rows, [axis for axis in range(1, b.rank) if axis not in layout.rows]
    given = {name: layout.gather(x, rows, [0], channels) for name, x in (("a", a), ("b", b))}
    given["past"] = layout.gather(build.unsqueeze(initial, 0), rows, channels)
    inputs = {f"{name}_{part.name}": part(z) for name, z in given.items() for part in (ops.Real(), ops.Imag())}
    results = build.results(ops.Fused.of(COMPLEX_RECURRENCE, **inputs))
    states, last = ops.Complex.of(*results[:2]), ops.Complex.of(*results[2:])
    return ops.Group()(layout.scatter(states, [*rows, 0, *channels]), layout.scatter_state(last, rows + channels))
