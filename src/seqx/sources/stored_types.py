"""Refuses stored tensors whose values a cast would change the meaning of, such as the codes of quantised weights."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from seqx.errors import InputError

# What the common quantisers keep beside a weight.
_SCALE = re.compile(r"(?:^|\.)(?:weight[._]scale\w*|scale_weight|weight_zero_point|scales|qzeros|SCB|\w*absmax)$")


def is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def refuse_quantised(tensors: Mapping[str, Tensor], slots: Mapping[str, Tensor], origin: str) -> None:
    """`slots` are the model's tensors by the same names, where they are known."""
    for name, tensor in tensors.items():
        slot = slots.get(name)
        if not _means_the_same(name, tensor, slot):
            if slot is not None and not slot.is_floating_point():
                raise InputError(f"{name} in {origin} has values that the model's {slot.dtype} cannot hold.")
            _refuse(f"{name} is {str(tensor.dtype).removeprefix('torch.')}", origin)


def refuse_scales(left_over: list[str], origin: str) -> None:
    """Weights may be scaled and still be stored as floats."""
    for name in filter(_SCALE.search, left_over):
        _refuse(f"the model has no place for the scale {name}", origin)


def _refuse(evidence: str, origin: str) -> None:
    raise InputError(
        f"{origin} holds quantised weights: {evidence}. Without their scales, integer and float8 values are wrong.\n"
        "Export the float weights, then use seqx quantize."
    )


def _means_the_same(name: str, tensor: Tensor, slot: Tensor | None) -> bool:
    if slot is not None and tensor.dtype == slot.dtype:
        return True
    if tensor.is_quantized:
        return False
    if slot is not None and slot.is_complex():
        return tensor.is_complex() or is_plain_float(tensor)
    if slot is not None and not slot.is_floating_point():
        return torch.equal(tensor.to(slot.dtype).to(tensor.dtype), tensor)
    if is_plain_float(tensor):
        return True
    if isinstance(slot, nn.Parameter) or name.endswith("weight") or tensor.is_floating_point():
        return False
    if tensor.is_complex():
        return slot is None
    # A buffer: counts and positions are wide, and masks hold only 0 and 1.
    return tensor.element_size() >= 4 or bool(((tensor == 0) | (tensor == 1)).all())
