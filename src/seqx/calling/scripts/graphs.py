"""The parts of a TorchScript graph. PyTorch's type stubs lack most of their methods."""

from typing import Any, TypeAlias

Graph: TypeAlias = Any
Block: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any
