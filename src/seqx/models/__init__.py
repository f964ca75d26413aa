"""PyTorch architectures and functions, written plainly. They are exported like any user's model."""

from importlib import import_module
from types import ModuleType

from seqx.models.attention import GeometricAttention, GeometricLM
from seqx.models.geometric import geometric_attention, geometric_weights
from seqx.models.hybrid import HybridLM
from seqx.models.mamba import Mamba, MambaLM
from seqx.models.mamba2 import Mamba2, Mamba2LM
from seqx.models.selective import SelectiveLM, SelectiveMixer

__all__ = [
    "GeometricAttention",
    "GeometricLM",
    "HybridLM",
    "Mamba",
    "Mamba2",
    "Mamba2LM",
    "MambaLM",
    "SelectiveLM",
    "SelectiveMixer",
    "geometric_attention",
    "geometric_weights",
]


def __getattr__(name: str) -> ModuleType:
    """`stand_ins` is offered beside the models, and is built on them."""
    if name != "stand_ins":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("seqx.idioms.stand_ins")
