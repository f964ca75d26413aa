"""Beyond the longest probe, a parallel scan must go on gaining levels. Tensors with no data show that it does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_OPERATIONS = 5000


def keeps_gaining_levels(scan: Callable[..., Any], blanks: Callable[[int], tuple[Tensor, ...]]) -> bool:
    counts = []
    for power in (9, 20, 31):
        arguments = blanks(2**power)
        with _Counting() as counting:
            try:
                scan(*arguments)
            except Exception:
                return False
        counts.append(counting.operations)
    return counts[2] - counts[1] >= counts[1] - counts[0]


class _Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.operations > _MOST_OPERATIONS:
            raise OverflowError("it takes the steps one by one, and is better captured as it is written")
        return func(*args, **(kwargs or {}))
