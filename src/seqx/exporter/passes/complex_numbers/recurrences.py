"""A loop whose complex state is `h = a * h + b` becomes `ComplexRecurrence`. Split in two, it would not look linear."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.fuse_scan import Layout
from seqx.exporter.passes.hoist import hoisted
from seqx.ops.signatures import COMPLEX_RECURRENCE


def fuse_complex_recurrences(graph: Graph) -> Graph:
    def opened(node: Node) -> Node | None:
        scan = node.as_(ops.Scan)
        is_complex = scan and any(carry.dtype.is_complex for carry in scan.body.carries)
        return hoisted(node, stays_whole=True) if is_complex else None

    return graph.rewrite(opened).rewrite(_fused)


def _fused(node: Node) -> Node | None:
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
