"""PyTorch operations in terms of simpler ones, by their ATen names.

PyTorch has its own for most operations. These are for the ones where it would fix a size, lose accuracy or hide a
pattern that a later pass looks for. One may decline with NotImplemented.
"""

# ruff: noqa: F401 (importing a family fills the table)
from seqx.exporter.capture.decompositions import (
    attention,
    counts,
    elementwise,
    experts,
    layers,
    lookups,
    matrices,
    ramps,
    ranks,
    reductions,
    shapes,
    special,
)
from seqx.exporter.capture.decompositions.registry import DECOMPOSITIONS
