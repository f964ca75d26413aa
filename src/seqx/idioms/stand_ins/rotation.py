"""The rotation behind rotary positions."""

import torch
from torch import Tensor


def turned(x: Tensor, angles: Tensor, halves: bool) -> Tensor:
    """Each pair of x's last axis, turned by its angle. A pair is one value from each half, or else two neighbours."""
    axis = -2 if halves else -1
    a, b = x.unflatten(-1, (2, -1) if halves else (-1, 2)).unbind(axis)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
