"""Builds the nodes that stand for geometric attention, in place of tracing its functions."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.location import user_site
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.stacking import stack
from seqx.models import geometric
from seqx.ops.signatures import GEOMETRIC_ATTENTION

_ATTEND = geometric.attend


def weigh_node(tracer: Tracer, logits: Tensor, order: int, normalize: bool) -> Tensor:
    with tracer.building("geometric weighting"):
        return tracer.wrap(ops.GeometricWeights(order, bool(normalize))(tracer.read(logits)))


def attend_node(tracer: Tracer, *args: Any, **kwargs: Any) -> Tensor:
    named = inspect.signature(_ATTEND).bind(*args, **kwargs).arguments
    with tracer.building("geometric attention"):
        given = {name: tracer.read(value) if torch.is_tensor(value) else value for name, value in named.items()}
        return tracer.wrap(ops.Fused.of(GEOMETRIC_ATTENTION, **given))


def row_by_row(tracer: Tracer, name: str, function: FunctionType, *args: Any, **kwargs: Any) -> Tensor:
    """Trace the function on one row, then give what it did to every row."""
    rows = {}
    tracer.ledger.visited.add(user_site())  # where a real run cuts the rows apart

    def one_row(value: Any) -> Any:
        if not isinstance(value, Tensor) or (node := tracer.read(value)).shape[:1] != (BATCH,):
            return value
        row = build.variable((1, *node.shape[1:]), node.dtype)
        rows[row] = build.unsqueeze(node, 1)
        return tracer.ledger.copied(value, tracer.wrap(row, tracer.real(value)[:1]))

    with tracer.building(name):
        args, kwargs = tuple(map(one_row, args)), {key: one_row(value) for key, value in kwargs.items()}
    result = function(*args, **kwargs)
    if not rows:  # the batch is fixed at 1
        return result
    with tracer.building(name):
        stacked = stack([tracer.read(result)], rows, BATCH)
        if stacked is None:
            raise Refusal(f"calls `{name}` with `seq_start`, and seqx cannot run it row by row")
        return tracer.ledger.copied(result, tracer.wrap(build.squeeze(stacked[0], 1)))
