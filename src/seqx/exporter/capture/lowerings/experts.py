"""Products of runs of rows, each with its own matrix."""

import torch

from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node


@lowers("_grouped_mm grouped_mm_fallback")
def _grouped_mm(x: Node, matrices: Node, ends: Node | None = None, bias: None = None, out_dtype: None = None) -> Node:
    """PyTorch leaves the rows after the last run unset. Here they are zeros."""
    if ends is None or bias or (x.rank, matrices.rank) != (2, 3) or not is_static(*matrices.shape):
        raise Refusal("groups a product by something other than runs of rows")
    has_ended = ops.Le.of(build.cast(ends, torch.int64), build.unsqueeze(build.iota(x.shape[0]), 1))
    return ops.Routed(skips=True)(x, ops.Sum.over(build.cast(has_ended, torch.int64), [1]), matrices)
