"""PyTorch's core operations as nodes, by their ATen names.

A lowering gets nodes for tensors and formulas for sizes. The tracer casts its result to the type that PyTorch gives.
"""

from seqx.exporter.capture.lowerings import (
    arithmetic,
    convolutions,
    experts,
    fourier,
    interpolation,
    layers,
    lookups,
    networks,
    pooling,
    shapes,
)
from seqx.exporter.capture.lowerings.registry import LOWERINGS, PROMOTING

__all__ = [
    "LOWERINGS",
    "PROMOTING",
    "arithmetic",
    "convolutions",
    "experts",
    "fourier",
    "interpolation",
    "layers",
    "lookups",
    "networks",
    "pooling",
    "shapes",
]
