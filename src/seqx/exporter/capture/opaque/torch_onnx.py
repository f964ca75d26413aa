"""The one place that asks `torch.onnx`, and through it onnxscript, for the translation of a call."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch

from seqx.exporter.ir.dims import Shape, bind, is_static
from seqx.exporter.ir.ops import Opaque, Translation


class Unusable(Exception):
    """Why a call has no translation that a file may hold."""


class Missing(Unusable):
    """No opset would help."""


class _Module(torch.nn.Module):
    def __init__(self, expression: str) -> None:
        super().__init__()
        self.expression = expression

    def forward(self, operands: list[torch.Tensor]) -> torch.Tensor:
        return Opaque.evaluated(self.expression, operands)


Found = tuple[Translation, tuple[Any, ...]]


def translate(op: Opaque, shapes: tuple[Shape, ...], sizes: Mapping[sympy.Symbol, int], opset: int) -> Found:
    """Also gives what the translation assumes of the formulas in the shapes. Its opset may be a later one."""
    hints = tuple(tuple(bind(size, sizes) for size in shape) for shape in shapes)
    found = _translated(op.expression, shapes, hints, tuple(x.dtype for x in op.examples), opset)
    if found is None:
        raise Missing("torch.onnx has no translation of it for these arguments")
    return found


@lru_cache(maxsize=256)  # a model may be captured several times, with other sizes fixed
def _translated(
    expression: str, shapes: tuple[Shape, ...], hints: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...], opset: int
) -> Found | None:
    examples = [torch.empty(hint, dtype=dtype) for hint, dtype in zip(hints, dtypes, strict=True)]
    free = [{axis: torch.export.Dim.AUTO for axis, size in enumerate(s) if not is_static(size)} for s in shapes]
    try:
        with _quietly():
            program = torch.export.export(_Module(expression).eval(), (examples,), dynamic_shapes=(free,))
            model = torch.onnx.export(program, dynamo=True, opset_version=opset, verbose=False).model  # type: ignore[union-attr]
    except Exception:
        return None
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    return Translation(model), tuple(_assumptions(inputs, shapes))


def _assumptions(inputs: Sequence[torch.Tensor], shapes: Sequence[Shape]) -> list[Any]:
    pairs: list[Any] = [
        pair for x, shape in zip(inputs, shapes, strict=True) for pair in zip(x.shape, shape, strict=True)
    ]
    symbolic = [(theirs.node, ours) for theirs, ours in pairs if isinstance(theirs, torch.SymInt)]
    names = {node._expr: ours for node, ours in symbolic if node._expr.is_Symbol}
    found = [sympy.Eq(theirs.node.expr if isinstance(theirs, torch.SymInt) else theirs, ours) for theirs, ours in pairs]
    found += [guard.expr for guard in symbolic[0][0].shape_env.guards] if symbolic else []
    return [condition for condition in (part.xreplace(names) for part in found) if condition is not sympy.true]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Its advice is for those who call it themselves."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
