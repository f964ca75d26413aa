"""Softmax attention."""

import math
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes
from seqx.exporter.capture.decompositions.shapes import offsets


@decomposes("scaled_dot_product_attention")
def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0, causal: bool = False, **options: Any
) -> Any:
    if dropout:
        return NotImplemented
    if options.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"])
    if causal:
        logits = logits.masked_fill(offsets(*logits.shape[-2:]) > 0, -math.inf)
    if mask is None:
        return logits.softmax(-1) @ v
    logits = logits + (torch.where(mask, 0.0, -math.inf).to(logits.dtype) if mask.dtype is torch.bool else mask)
    return logits.softmax(-1).masked_fill(logits.amax(-1, keepdim=True) == -math.inf, 0) @ v
