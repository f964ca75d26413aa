"""Operations whose results have sizes that depend on values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.exporter.capture.decompositions.registry import current_tracer, decomposes
from seqx.exporter.ir.places import key_count

aten = torch.ops.aten


def counted(number: Tensor) -> Any:
    """A tensor's one value, as a size."""
    return current_tracer().counted(number)


def is_mask(key: Any) -> bool:
    return key is not None and key.dtype in (torch.bool, torch.uint8)


def without_masks(keys: list[Any]) -> list[Any]:
    return [part for key in keys for part in (key.nonzero().unbind(1) if is_mask(key) else [key])]


@decomposes("index")
def _index(x: Tensor, keys: list[Any]) -> Any:
    return aten.index(x, without_masks(keys)) if any(map(is_mask, keys)) else NotImplemented


@decomposes("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@decomposes("bincount")
def _bincount(ids: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    ids = ids.long()
    weights = (
        torch.ones_like(ids) if weights is None else weights if weights.dtype is torch.float32 else weights.double()
    )
    is_enough = (_kinds_of(ids) or minlength + 1) <= minlength
    size = minlength if is_enough else counted(F.pad(ids + 1, (1, 0), value=minlength).amax())
    return weights.new_zeros(size).scatter_add(0, ids, weights)


def _kinds_of(ids: Tensor) -> int | None:
    """How many values it can hold, if those are places on an axis."""
    with (tracer := current_tracer()).building(tracer.ledger.running):
        return key_count(tracer.read(ids))


def repeated_places(repeats: Tensor, total: Any = None) -> Tensor:
    """Each place as often as `repeats` says. The result steps on wherever a run ends."""
    ends = repeats.long().cumsum(0)
    total = counted(repeats.sum()) if total is None else total
    return ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0).narrow(0, 0, total)


def _unique(x: Tensor, dim: int | None, sort: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    rows = x.flatten()[:, None] if dim is None else x.movedim(dim, 0)[..., None].flatten(1)
    order = places = torch.arange(rows.shape[0])
    for column in rows.unbind(1)[::-1] if sort else ():
        order = order[column[order].argsort(stable=True)]
    rows = rows[order]
    is_first = (rows != rows[(places - 1).relu()]).any(1) | (places == 0)
    firsts, groups = places[is_first], is_first.cumsum(0) - 1
    values = x.flatten()[order[firsts]] if dim is None else x.index_select(dim, order[firsts])
    inverse = groups.scatter(0, order, groups).reshape(x.shape if dim is None else places.shape)
    counts = torch.zeros_like(firsts).scatter_add(0, groups, torch.ones_like(groups))
    nothing = places.new_zeros(0)
    return values, inverse if with_inverse else nothing, counts if with_counts else nothing


@decomposes("_unique2")
def _unique_sorted(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    if not (return_inverse or return_counts) and (kinds := _kinds_of(x)):  # a form that a loop can run over
        nothing = x.new_zeros(0, dtype=torch.int64)
        return (
            (x[..., None] == torch.arange(kinds)).any(list(range(x.dim()))).nonzero()[:, 0].to(x.dtype),
            nothing,
            nothing,
        )
    return _unique(x, None, True, return_inverse, return_counts)


decomposes("unique_dim")(lambda x, dim, *args, **options: _unique(x, dim, True, True, True))
decomposes("unique_consecutive")(
    lambda x, inverse=False, counts=False, dim=None: _unique(x, dim, False, inverse, counts)
)


@decomposes("tensor_split")
def _tensor_split(x: Tensor, cuts: Any, dim: int = 0) -> Any:
    if not torch.is_tensor(cuts):
        return NotImplemented
    return x.tensor_split([counted(cut) for cut in cuts.unbind()] if cuts.dim() else counted(cuts), dim)
