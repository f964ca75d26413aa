"""For a step graph, which has no control flow: writes out each loop that runs along another axis than time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import sympy

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, bind, is_static, mentions, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, substitute


def unroll_loops(graph: Graph, sizes: Mapping[sympy.Symbol, int]) -> Graph:
    def steps_of(count: Dim) -> range:
        return range(0) if mentions(count, TIME) or not is_static(known := bind(count, sizes)) else range(known)

    def rule(node: Node) -> Node | None:
        if scan := node.as_(ops.Scan):
            if (results := unroll_loops(Graph((), scan.body.results), sizes).outputs) != scan.inner:
                scan = replace(scan, body=scan.body.changed({}, results))
            return _scan_steps(scan, node.args, steps) if (steps := steps_of(scan.count)) else scan(*node.args)
        fused = node.as_(ops.Fused)
        if fused and fused.signature.states and not fused.signature.reach:
            steps = steps_of(fused.sizes(node.args)["time"])
            return _fused_steps(fused, node.args, steps) if len(steps) > 1 else None
        return None

    return graph.rewrite(rule)


def _joined(parts: Sequence[Node], axis: int, count: Dim) -> Node:
    return build.reshape(build.concat(parts, axis), with_size(parts[0].shape, axis, count))


def _scan_steps(scan: ops.Scan, args: Sequence[Node], steps: range) -> Node:
    (carries, sequences, fixed), outputs = scan.parts(args), []
    for step in steps:
        given = (*carries, *(build.select(sequence, 0, step) for sequence in sequences), *fixed)
        results = substitute(scan.inner, dict(zip(scan.body.parameters, given, strict=True)))
        carries = results[: len(carries)]
        outputs.append([build.unsqueeze(output, 0) for output in results[len(carries) :]])
    return ops.Group()(*carries, *(_joined(parts, 0, scan.count) for parts in zip(*outputs, strict=True)))


def _fused_steps(op: ops.Fused, args: Sequence[Node], steps: range) -> Node:
    """The op once for each step. Its definition's loop then takes one step, as a loop over time does."""
    signature, given, results = op.signature, list(args), []
    for step in steps:
        cut = [
            build.narrow(arg, tensor.axes.index("time"), step, step + 1) if "time" in tensor.axes else arg
            for tensor, arg in zip(signature.inputs, given, strict=True)
        ]
        results.append(build.results(op(*cut)))
        for place, index in signature.states.items():
            given[place] = results[-1][index]
    count = op.sizes(args)["time"]
    return ops.Group()(
        *(
            _joined(parts, tensor.axes.index("time"), count) if "time" in tensor.axes else parts[-1]
            for tensor, parts in zip(signature.outputs, zip(*results, strict=True), strict=True)
        )
    )
