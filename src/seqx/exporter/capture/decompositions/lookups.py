"""Reads and writes at computed places, in terms of `gather`, `scatter` and indexing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.exporter.capture.decompositions.counts import counted, is_mask, without_masks
from seqx.exporter.capture.decompositions.registry import decomposes

aten = torch.ops.aten


@decomposes("one_hot")
def _one_hot(ids: Tensor, classes: int = -1) -> Any:
    places = torch.arange(counted(ids.amax() + 1) if isinstance(classes, int) and classes == -1 else classes)
    return (F.embedding(ids, places[:, None]) == places).long()  # the look-up fails on an id with no class


@decomposes("index_put")
def _index_put(x: Tensor, keys: list[Any], value: Tensor, accumulate: bool = False) -> Any:
    if not any(map(is_mask, keys)):
        return NotImplemented
    filled = _filled_by_mask(x, keys, value, accumulate)
    return aten.index_put(x, without_masks(keys), value, accumulate) if filled is NotImplemented else filled


def _filled_by_mask(x: Tensor, keys: list[Any], value: Tensor, accumulate: bool) -> Any:
    """The same value at each place of a mask needs no count of those places."""
    used = [(axis, key) for axis, key in enumerate(keys) if key is not None]
    if len(used) != 1 or used[0][1].dtype is not torch.bool:
        return NotImplemented
    first, mask = used[0]
    after = x.dim() - first - mask.dim()
    if not all(isinstance(size, int) and size == 1 for size in value.shape[: max(value.dim() - after, 0)]):
        return NotImplemented
    value = value.reshape(value.shape[max(value.dim() - after, 0) :]).to(x.dtype)
    return torch.where(mask[(..., *[None] * after)], x + value if accumulate else value, x)


def _spread(x: Tensor, dim: int, ids: Tensor) -> Tensor:
    """Indices of whole slices, as one for each element."""
    axes = [None] * (x.dim() - 1 - dim % x.dim())
    sizes = [ids.numel() if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
    return ids.flatten().long()[(..., *axes)].expand(sizes)


decomposes("index_add")(
    lambda x, dim, ids, values, alpha=1: x.scatter_add(dim, _spread(x, dim, ids), _times(values, alpha))
)
decomposes("index_copy")(lambda x, dim, ids, values: x.scatter(dim, _spread(x, dim, ids), values))
decomposes("index_reduce")(
    lambda x, dim, ids, values, reduce, **options: x.scatter_reduce(
        dim, _spread(x, dim, ids), values, reduce, **options
    )
)
decomposes("take")(lambda x, ids: aten.index(x.flatten(), [ids]))
decomposes("put")(
    lambda x, ids, values, accumulate=False: (
        x.flatten().index_put([ids.flatten()], values.flatten(), accumulate).reshape(x.shape)
    )
)


@decomposes("take_along_dim")
def _take_along_dim(x: Tensor, ids: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.flatten()[ids.flatten()]
    x, ids = x.movedim(dim, -1), ids.movedim(dim, -1)
    others = torch.broadcast_shapes(x.shape[:-1], ids.shape[:-1])
    ids = torch.where(ids < 0, ids + x.shape[-1], ids)
    return x.expand(*others, -1).gather(-1, ids.expand(*others, -1)).movedim(-1, dim)


def _times(values: Tensor, factor: Any) -> Tensor:
    return values if factor == 1 else (values * factor).to(values.dtype)


@decomposes("index_fill")
def _index_fill(x: Tensor, dim: int, ids: Tensor, value: Any) -> Tensor:
    value = value if torch.is_tensor(value) else torch.scalar_tensor(value, dtype=x.dtype)
    return aten.index_put(x, [*[None] * (dim % x.dim()), ids.flatten()], value.to(x.dtype))


def _written_into(view: Any) -> Any:
    def written(x: Tensor, values: Tensor, *args: Any, **options: Any) -> Tensor:
        result = x.clone()
        view(result, *args, **options).copy_(values)
        return result

    return written


for _name in ("slice", "select", "diagonal", "as_strided"):
    decomposes(f"{_name}_scatter")(_written_into(getattr(aten, _name)))


@decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    """Each chosen place takes the value at its rank among them, and the others a spare one."""
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = mask.flatten().cumsum(0).reshape(x.shape) * mask
    return torch.where(mask, F.pad(values.flatten(), (1, 0)).take(ranks), x)


@decomposes("scatter_reduce")
def _scatter_reduce(x: Tensor, dim: int, ids: Tensor, values: Tensor, reduce: str, include_self: bool = True) -> Any:
    if reduce in ("amax", "amin"):
        start = x if include_self else x.scatter(dim, ids, values)
        return _scatter_extreme(start, dim, ids, values, reduce == "amax")
    start = x if include_self else x.scatter(dim, ids, int(reduce == "prod"))
    if reduce == "prod":
        return start.scatter(dim, ids, values, reduce="multiply")
    total = start.scatter_add(dim, ids, values)
    if reduce == "sum":
        return total
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, ids, torch.ones_like(values))
    counts = counts.masked_fill(counts == 0, 1)
    return total / counts if x.is_floating_point() else total // counts


def _scatter_extreme(x: Tensor, dim: int, ids: Tensor, values: Tensor, greatest: bool) -> Tensor:
    """ONNX Runtime's own drops a NaN. So each place gets the value that comes last in sorted order, as a NaN does."""
    values = values[tuple(slice(size) for size in ids.shape)]
    is_mirrored = not greatest and x.is_floating_point()
    order = (-values if is_mirrored else values).argsort(dim, descending=not greatest and not is_mirrored)
    places, by_place = ids.gather(dim, order).sort(dim)
    spare = x.shape[dim]
    is_last = places.diff(dim=dim, append=torch.full_like(places.narrow(dim, 0, 1), -1)) != 0
    # The others go to a spare place, and an index that is outside the table stays outside it.
    places = torch.where(is_last, places + (places >= spare), spare)
    winners = torch.cat([x, x.narrow(dim, 0, 1)], dim).scatter(
        dim, places, values.gather(dim, order.gather(dim, by_place))
    )
    return (torch.maximum if greatest else torch.minimum)(x, winners.narrow(dim, 0, spare))
