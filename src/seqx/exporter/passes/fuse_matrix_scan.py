"""A matrix state leaves its loop, and becomes `MatrixScan`.

The carries that its step reads run before it, and the others after it. So mLSTM's stabiliser stays a small loop, and a
loop that steps through several layers gives one op for each.
"""

from collections.abc import Mapping, Sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, axes_with, is_static, product
from seqx.exporter.ir.loops import close_scan, open_scan
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import Graph, substitute
from seqx.exporter.ir.stacking import stack
from seqx.exporter.passes.fuse_scan import Layout, in_groups
from seqx.exporter.passes.matrix_steps import MatrixStep, matrix_steps
from seqx.ops.signatures import MATRIX_SCAN


def fuse_matrix_scans(graph: Graph, opened: Graph) -> Graph:
    """`opened` is the graph after Mamba's scans were fused. The loops that those took are left to them."""
    left = {node.origin for node in opened.nodes() if node.is_(ops.Scan, ops.Recurrence)}
    return graph.rewrite(lambda node: _fused(node) if node.is_(ops.Scan) and node.origin in left else None)


def _fused(node: Node) -> Node | None:
    scan = node.as_(ops.Scan)
    if not scan or any(inner.is_(ops.Count) for inner in walk(scan.inner)):
        return None
    loop = _Loop(scan, node.args)
    for carry, following in loop.nexts.items():
        can_be_a_state = len(axes_with(carry.shape, BATCH)) == 1 and not axes_with(carry.shape, TIME)
        others = [*(value for other, value in loop.nexts.items() if other is not carry), *loop.outputs]
        for step in matrix_steps(carry, following, others) if can_be_a_state or is_static(scan.count) else ():
            if results := loop.without(carry, step):
                return ops.Group()(*results)
    return None


class _Loop:
    def __init__(self, scan: ops.Scan, args: Sequence[Node]) -> None:
        self.count = scan.count
        self.initial, self.nexts, self.outputs, self.sequences = open_scan(scan, args)

    def without(self, carry: Node, step: MatrixStep) -> list[Node] | None:
        """The loop's results, with the op in place of one carry."""
        before = self._read_by(list(step.operands.values()))
        if carry in before:
            return None
        after = [other for other in self.initial if other is not carry and other not in before]
        roots = substitute([*(self.nexts[other] for other in after), *self.outputs], dict(step.readers))
        nodes = walk([*roots, *step.operands.values()])
        late = dependents(nodes, [step.y, *after])
        early = dependents(nodes, before) - late
        read = [*step.operands.values(), *roots, *(arg for node in nodes if node in late for arg in node.args)]
        passed = [node for node in dict.fromkeys(read) if node in early]

        finals, values = self._scan({other: self.nexts[other] for other in before}, passed, self.sequences)
        sequences = self.sequences | dict(zip(passed, values, strict=True))
        operands = stack(list(step.operands.values()), dict(sequences), self.count)
        if operands is None:
            return None
        y, finals[carry] = _op(step, dict(zip(step.operands, operands, strict=True)), self.initial[carry])
        nexts = dict(zip(after, roots, strict=False))
        later, outputs = self._scan(nexts, roots[len(after) :], sequences | {step.y: y})
        return [*((finals | later)[other] for other in self.initial), *outputs]

    def _read_by(self, roots: list[Node]) -> list[Node]:
        """The carries that the roots read, in this step or through earlier ones."""
        found = [node for node in walk(roots) if node in self.initial]
        for carry in found:
            found += [node for node in walk([self.nexts[carry]]) if node in self.initial and node not in found]
        return found

    def _scan(
        self, nexts: Mapping[Node, Node], outputs: Sequence[Node], sequences: Mapping[Node, Node]
    ) -> tuple[dict[Node, Node], list[Node]]:
        if not nexts and (stacked := stack(outputs, dict(sequences), self.count)) is not None:
            return {}, stacked
        finals, values = close_scan(
            {carry: self.initial[carry] for carry in nexts}, nexts, outputs, sequences, self.count
        )
        results = [*finals, *values]
        if fused := _fused(results[0].args[0]):
            results = list(fused.args)
        return dict(zip(nexts, results, strict=False)), results[len(nexts) :]


def _op(step: MatrixStep, operands: dict[str, Node], initial: Node) -> tuple[Node, Node]:
    """The op's output and last state. The operands have the steps first, and then the axes of the frame."""
    frame = step.frame
    layout = Layout((operands["k"].shape[0], *frame.shape))
    operands = {name: build.unexpanded(operand) for name, operand in operands.items()}
    rows, keys, values = layout.rows, [frame.keys + 1], [frame.values + 1]
    heads = [axis for axis in range(1, initial.rank + 1) if axis not in (*rows, *keys, *values)]

    def varies(name: str, axes: list[int]) -> bool:
        return name in operands and any(operands[name].shape[axis] != 1 for axis in axes)

    def gathered(name: str, heads: list[int], last: list[int]) -> Node:
        return layout.gather(operands[name], rows, [0], heads, last)

    shared: list[str] = [name for name in ("q", "k", "a", "b") if name in operands]
    groups = next(heads[:n] for n in range(len(heads) + 1) if not any(varies(name, heads[n:]) for name in shared))
    sizes = product(layout.shape[axis] for axis in rows), layout.shape[0], frame.shape[frame.keys]
    given = dict(zip(shared, in_groups([gathered(name, groups, keys) for name in shared], sizes), strict=True))
    flags = {"per_key": varies("decay", keys), "per_value": varies("erase", values)}
    lasts = {"v": values, "write": [], "decay": keys * flags["per_key"], "erase": values * flags["per_value"]}
    given |= {name: gathered(name, heads, last) for name, last in lasts.items() if name in operands}
    unused = {"a": given["k"], "b": given["k"], "erase": given["write"]}
    past = layout.gather(build.view(initial, [None, *range(initial.rank), None]), rows, heads, keys, values)
    scan = ops.Fused.of(
        MATRIX_SCAN, **unused | given | flags, past=past, feedback=step.feedback, reads_past=step.reads_past
    )
    y, last = build.results(scan)
    last = layout.scatter_state(last, [*rows, *heads, *keys, *values])
    return layout.scatter(y, [*rows, 0, *heads, *values]), build.squeeze(last, initial.rank)
