"""einsum as views, sums and matrix products."""

from collections.abc import Sequence

from seqx.exporter.capture.lowerings.shapes import diagonal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import product
from seqx.exporter.ir.node import Node

Labels = list[str]


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    unnamed = max(operand.rank - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True))
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))

    def spell(term: str, rank: int) -> Labels:
        before, dots, after = term.partition("...")
        hidden = range(unnamed - (rank - len(before + after)), unnamed) if dots else ()
        return [*before, *(f"#{place}" for place in hidden), *after]

    pending = [(operand, spell(term, operand.rank)) for term, operand in zip(terms, operands, strict=True)]
    wanted = spell(right, len(right.replace("...", "")) + unnamed)
    pending = [_on_diagonals(*pair) for pair in pending]
    x, labels = pending.pop(0)
    while pending:
        y, others = pending.pop(0)
        x, labels = _contract(x, labels, y, others, {*wanted, *(label for _, later in pending for label in later)})
    return _arrange(_sum_unless(x, labels, set(wanted)), labels, wanted)


def _on_diagonals(x: Node, labels: Labels) -> tuple[Node, Labels]:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            others = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            return _on_diagonals(diagonal(x, 0, first, second), [*others, label])
    return x, labels


def _arrange(x: Node, labels: Labels, wanted: Sequence[str | None]) -> Node:
    return build.view(x, [labels.index(label) if label in labels else None for label in wanted])


def _sum_unless(x: Node, labels: Labels, needed: set[str]) -> Node:
    return ops.Sum.over(x, [axis for axis, label in enumerate(labels) if label not in needed])


def _contract(x: Node, labels: Labels, y: Node, others: Labels, needed: set[str]) -> tuple[Node, Labels]:
    summed = [
        label
        for label, size in zip(labels, x.shape, strict=True)
        if label in others and label not in needed and size == y.shape[others.index(label)]
    ]
    x, y = _sum_unless(x, labels, {*needed, *summed}), _sum_unless(y, others, {*needed, *summed})
    kept = [label for label in dict.fromkeys(labels + others) if label in needed]
    if not summed:
        return ops.Mul.of(_arrange(x, labels, kept), _arrange(y, others, kept)), kept
    # The other free axes broadcast as batch axes, so nothing is merged that a later pass would have to unpick.
    rows = [label for label in kept if label not in others][-1:] or ["row"]
    columns = [label for label in kept if label not in labels][-1:] or ["column"]
    batch = [label for label in kept if label not in rows + columns]
    a, b = _arrange(x, labels, batch + rows + summed), _arrange(y, others, batch + summed + columns)
    inner = product(a.shape[len(batch) + 1 :])
    a = build.reshape(a, (*a.shape[: len(batch) + 1], inner))
    b = build.reshape(b, (*b.shape[: len(batch)], inner, b.shape[-1]))
    return _arrange(build.matmul(a, b), batch + rows + columns, kept), kept
