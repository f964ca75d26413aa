"""Gives each opaque node a translation that has stood its trial, with the limits that keep it right."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime
import sympy
import torch

from seqx.errors import ExportError
from seqx.exporter.capture.opaque.torch_onnx import Missing, Unusable, translate
from seqx.exporter.capture.opaque.trial import Trial
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Dim, Shape, bind, is_static
from seqx.exporter.ir.node import Node, walk_deep
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.complex_numbers.remove_complex import remove_complex

_LATER_OPSETS = (
    18,
    20,
)  # the first that has translations, and the one that adds to them. ONNX Runtime 1.18 loads both.
_OTHER_SIZES = ((1, 1), (3, 1), (1, 2), (3, 3), (1, 5), (2, 16), (1, 37), (1, 300))  # batch and length
_MOST_ELEMENTS = 2**22


@dataclass(frozen=True)
class Translated:
    graph: Graph
    opset: int | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Verdict:
    translation: ops.Translation
    kept: tuple[tuple[int, int], ...]
    conditions: Sequence[Any]  # on the sizes
    bound: float | None  # on the magnitudes


def translate_opaque(graph: Graph, sizes: Sizes, opset: int | None) -> Translated:
    """What the translations assume of batch and length is added to the sizes. With no opset, none is needed."""
    graph = remove_complex(graph)  # ONNX has only real values
    if opset is None:
        return Translated(graph, None, ())
    nodes = [node for node in dict.fromkeys(walk_deep(graph.roots)) if node.is_(ops.Opaque) and not node.is_constant]
    notes = []
    while True:
        verdicts = _judge_all(nodes, sizes, opset)
        latest = max(nodes, key=lambda node: verdicts[node].translation.opset, default=None)
        if latest is None or verdicts[latest].translation.opset == opset:
            break
        opset = verdicts[latest].translation.opset
        notes = [f"The opset is {opset}, because `{latest.op}` at {latest.origin} needs it."]
    for node, verdict in verdicts.items():
        filled = [size >= 1 for size in _mixed_sizes(node, verdict) if not sizes.depends_on_values(size)]
        for condition in (*verdict.conditions, *filled):
            sizes.require(condition, f"the translation of `{node.op}` at {node.origin.line}")
        if verdict.bound is not None:
            notes.append(f"The file fails if {_rejected(node, verdict.bound)}, where ONNX differs from PyTorch.")
    if names := sorted({f"`{node.op}`" for node in nodes}):
        tried = f"They were tried in ONNX Runtime {onnxruntime.__version__}, and an older one may not load them."
        notes.append(f"The file holds torch.onnx's translations of {', '.join(names)}. {tried}")

    def rule(old: Node, node: Node) -> Node | None:
        if (verdict := verdicts.get(old)) is None or (op := node.as_(ops.Opaque)) is None:
            return None
        args = [_bounded(old, arg, verdict.bound) for arg in node.args]
        for size in filter(sizes.depends_on_values, _mixed_sizes(old, verdict)):
            is_filled = ops.Le.of(1, build.scalar(size, torch.int64))
            args[0] = ops.Checked(f"`{op}` at {old.origin.line} gets an empty tensor")(args[0], is_filled)
        return replace(op, translation=verdict.translation, kept=verdict.kept)(*args)

    return Translated(graph.rewrite_deep(rule) if nodes else graph, opset, tuple(dict.fromkeys(notes)))


def _mixed_sizes(node: Node, verdict: _Verdict) -> list[Dim]:
    """Those that vary, on axes that are not kept. They must not be 0, since trying that could kill the process."""
    kept = {source for _, source in verdict.kept}
    found = (size for arg in node.args for axis, size in enumerate(arg.shape) if axis not in kept)
    return [size for size in dict.fromkeys(found) if not is_static(size)]


def _rejected(node: Node, bound: float) -> str:
    beyond = "" if bound == math.inf else " or an infinity" if bound > 1e38 else f" or a magnitude above {bound:g}"
    return f"`{node.op}` at {node.origin.line} gets NaN{beyond}"


def _bounded(node: Node, x: Node, bound: float | None) -> Node:
    if bound is None or x.is_constant or x.is_(ops.Iota) or x.dtype is torch.bool:
        return x
    wide = x if x.dtype.is_floating_point and x.dtype is not torch.float16 else build.cast(x, torch.float64)
    return ops.Checked(_rejected(node, bound))(x, ops.Le.of(ops.Abs.of(wide), bound))


def _judge_all(nodes: Sequence[Node], sizes: Sizes, opset: int) -> dict[Node, _Verdict]:
    """Nodes that differ only in what flows into them, as those of two layers do, share a verdict."""
    known: dict[Any, _Verdict | Unusable] = {}
    verdicts, obstacles = {}, []
    for node in nodes:
        key = (node.op, *(arg if arg.is_constant else (arg.shape, arg.dtype) for arg in node.args))
        if key not in known:
            try:
                known[key] = _judge(node, sizes, opset)
            except Unusable as reason:
                known[key] = reason
        if isinstance(found := known[key], Unusable):
            obstacles.append(f"{node.origin} calls `{node.origin.within or node.op}`, but {found}.")
        else:
            verdicts[node] = found
    if obstacles:
        advice = "Write it in simpler operations, or export to TorchScript, which needs no translation."
        raise ExportError("\n".join([*dict.fromkeys(obstacles), advice]))
    return verdicts


def _judge(node: Node, sizes: Sizes, opset: int) -> _Verdict:
    """For every size if it can be, and otherwise for the example's alone."""
    op = node.as_(ops.Opaque)
    assert op
    shapes = [value.shape for value in (*node.args, node)]
    symbols = {symbol for shape in shapes for size in shape if not is_static(size) for symbol in size.free_symbols}
    if sizes.depends_on_values(*symbols):
        return _at_any_opset(node, op, _with_kept_axes_free(op, shapes), sizes, opset)
    if symbols or op.kept:
        with suppress(Unusable):
            return _at_any_opset(node, op, _with_kept_axes_free(op, shapes), sizes, opset)
    fixed = [tuple(map(sizes.hint, shape)) for shape in shapes]
    verdict = _at_any_opset(node, replace(op, kept=()), fixed, sizes, opset)
    return replace(verdict, conditions=[sympy.Eq(symbol, sizes.hint(symbol)) for symbol in sorted(symbols, key=str)])


def _with_kept_axes_free(op: ops.Opaque, shapes: list[Shape]) -> list[Shape]:
    """Later passes cut and stack along them."""
    free = {pair: sympy.Symbol(f"kept{pair[0]}", positive=True, integer=True) for pair in op.kept}
    of_result, of_args = ({pair[side]: symbol for pair, symbol in free.items()} for side in (0, 1))
    sides = [*[of_args] * (len(shapes) - 1), of_result]
    return [tuple(side.get(axis, size) for axis, size in enumerate(s)) for side, s in zip(sides, shapes, strict=True)]


def _at_any_opset(node: Node, op: ops.Opaque, shapes: list[Shape], sizes: Sizes, opset: int) -> _Verdict:
    *earlier, last = [opset, *(later for later in _LATER_OPSETS if later > opset)]
    for each in earlier:
        try:
            return _at_opset(node, op, shapes, sizes, each)
        except Missing:
            raise
        except Unusable:
            continue
    return _at_opset(node, op, shapes, sizes, last)


def _at_opset(node: Node, op: ops.Opaque, shapes: list[Shape], sizes: Sizes, opset: int) -> _Verdict:
    kept = {shapes[-1][axis]: node.shape[axis] for axis, _ in op.kept}
    own = sizes.hints | {symbol: max(size, 2) for symbol, size in sizes.counts.items()}
    own |= {symbol: min(max(sizes.hint(size), 2), 16) for symbol, size in kept.items()}
    translation, assumed = translate(op, tuple(shapes[:-1]), own, opset)
    conditions = list(assumed)
    if any(not condition.free_symbols <= {BATCH, TIME} for condition in conditions):
        raise Unusable("its translation holds for some sizes alone")
    trial = Trial(op, translation, shapes, [arg.is_constant or arg.is_(ops.Iota) for arg in node.args])
    if not trial.agrees_at(own):
        raise Unusable("its translation gives other results than PyTorch")
    failing = [other for other in _other_sizes(shapes, kept, conditions, sizes) if not trial.agrees_at(other)]
    if failing:  # torch takes every size to be at least 2
        ones = [symbol for symbol in (TIME, BATCH) if all(other[symbol] == 1 for other in failing)]
        if kept or not ones:
            raise Unusable("its translation gives other results than PyTorch at other sizes")
        conditions.append(ones[0] >= 2)
    return _Verdict(translation, op.kept, conditions, trial.bound(own))


def _other_sizes(
    shapes: list[Shape], kept: dict[Any, Dim], conditions: list[Any], sizes: Sizes
) -> Iterator[dict[Any, int]]:
    """Within the limits. A count, and a kept axis of fixed size, vary as the batch does."""
    limits, seen = sizes.limits(), []
    for rows, steps in (*_OTHER_SIZES, (2, 2 * sizes.hints[TIME])):
        other = dict.fromkeys(sizes.counts, rows) | {
            BATCH: limits.fitted_batch(rows),
            TIME: limits.fitted_length(steps),
        }
        other |= {symbol: rows if is_static(size) else bind(size, other) for symbol, size in kept.items()}
        counts = [[bind(size, other) for size in shape] for shape in shapes]
        fits = all(min(shape, default=1) > 0 and math.prod(shape) <= _MOST_ELEMENTS for shape in counts)
        if fits and counts not in seen and all(condition.subs(other) for condition in conditions):
            seen.append(counts)
            yield other
