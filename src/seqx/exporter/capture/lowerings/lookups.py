"""Operations that sort, or that read or write at places which a tensor gives."""

from collections.abc import Sequence
from typing import Any

import torch

from seqx.exporter.capture.lowerings.arithmetic import number
from seqx.exporter.capture.lowerings.indexing import Indexing, look_up
from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.capture.sizes import needs
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node

lowers("embedding")(lambda table, ids, *args, **options: look_up(table, ids, 0))
lowers("index_select")(lambda x, dim, ids: look_up(x, build.to_rank(ids, 1), dim % x.rank))


def _covered(x: Node, ids: Node, axis: int | None) -> None:
    """On every other axis, there may be fewer indices than elements, but not more."""
    for other, size in enumerate(ids.shape):
        if other != axis:
            needs(size <= x.shape[other])


@lowers("gather")
def _gather(x: Node, dim: int, ids: Node, sparse_grad: bool = False) -> Node:
    _covered(x, ids, dim % x.rank)
    return build.gather_elements(x, build.cast(ids, torch.int64), dim % x.rank)


def _scatter(x: Node, dim: int, ids: Node, values: Any, reduce: str | None = None) -> Node:
    values = number(values, x.dtype)
    if values.rank:
        _covered(values, ids, None)
        for axis, size in enumerate(ids.shape):
            values = build.narrow(values, axis, 0, size)
    _covered(x, ids, dim % x.rank)
    op = ops.ScatterElements(dim % x.rank, "mul" if reduce == "multiply" else "add" if reduce else "none")
    return op(x, build.cast(ids, torch.int64), build.broadcast(values, ids.shape))


lowers("scatter")(_scatter)
lowers("scatter_add")(lambda x, dim, ids, values: _scatter(x, dim, ids, values, "add"))


lowers("index _unsafe_index")(lambda x, keys: Indexing(x, keys).read())


@lowers("index_put _unsafe_index_put")
def _index_put(x: Node, keys: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    return Indexing(x, keys).write(build.cast(values, x.dtype), accumulate)


@lowers("topk")
def _topk(x: Node, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    needs(k <= x.shape[dim])
    places = ops.Order(dim % x.rank, k, largest)(x)
    return [build.gather_elements(x, places, dim % x.rank), places]


@lowers("sort")
def _sort(x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    return _topk(x, x.shape[dim], dim, descending)
