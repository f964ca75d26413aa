"""The operations with which a model counts each expert's rows, and multiplies them."""

from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes


@decomposes("histc")
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:  # PyTorch then takes the range from the values
        return NotImplemented
    values = x.reshape(-1, 1)
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)) & (values >= min) & (values <= max)).sum(0).to(x.dtype)
