"""Windows of a size that varies, as in `F.max_pool1d(x, x.shape[2])`. PyTorch would fix it at the example's."""

import re
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from seqx.exporter.capture.tracer import Tracer

_NAME = re.compile(r"(adaptive_)?(max|avg)_pool[123]d(_with_indices)?|unfold")


def is_sized_pooling(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """An adaptive size of None stands for the input's."""
    if name == "interpolate":
        return kwargs.get("mode") == "area" and args[0].dim() == 3
    if not _NAME.fullmatch(name):
        return False
    stand_ins = (torch.SymInt, type(None)) if name.startswith("adaptive") else torch.SymInt
    return any(isinstance(value, stand_ins) for value in tree_leaves((args, kwargs)))


def sized_pooling(tracer: Tracer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hands the call to the tracer directly. The function's arguments have the operation's names and order."""
    if name == "interpolate":
        (x,), size, scale = args, *(tree_leaves(kwargs.get(key))[0] for key in ("size", "scale_factor"))
        return sized_pooling(tracer, "adaptive_avg_pool1d", (x, size or torch.sym_int(x.shape[2] * scale)), {})
    kind = name.removesuffix("_with_indices")
    own_name = "im2col" if "dilation" in kwargs and name == "unfold" else kind if name.startswith("adaptive") else name
    op, rank = getattr(torch.ops.aten, own_name).default, 2 if name == "unfold" else int(kind[-2])
    x, values = args[0] if args else kwargs["input"], []
    for place, parameter in enumerate(op._schema.arguments[1:], 1):
        value = args[place] if place < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if isinstance(parameter.type, torch.ListType):
            value = [] if value is None else list(value) if isinstance(value, list | tuple) else [value] * rank
            value = [x.shape[axis - rank] if size is None else size for axis, size in enumerate(value)]
        values.append(value)
    entered = tracer.ledger.as_one(op.overloadpacket.__name__, lambda *given: tracer.__torch_dispatch__(op, (), given))
    result = entered(x, *values)
    return result if torch.is_tensor(result) else tuple(result) if name != kind else result[0]
