"""Bounds a trace at fixed sizes, in which a loop that seqx cannot lift is written out step by step."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from seqx.errors import ExportError
from seqx.exporter.capture.location import user_line

MOST_OPERATIONS = 20_000


class Unrolled(ExportError):
    """The graph would be too large."""


class UnrollingLimit(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._operations += torch.is_tensor(result)
        if self._operations > MOST_OPERATIONS:
            raise Unrolled(
                f"At the example's sizes alone, the model unrolls to more than {MOST_OPERATIONS:,} operations, which "
                f"is the limit, by {user_line()}. Give a smaller example, or write the loop so that seqx can follow it."
            )
        return result
