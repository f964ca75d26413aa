"""How far the original's outputs move when nothing changes but its rounding.

A right file does the same arithmetic with other rounding errors. So the original is run again with a random error, a
few times that of float32, on whatever each operation reads and gives. An output that then moves has no one right value.
"""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from seqx.idioms.corrections import EPSILON, leaves_out_epsilon
from seqx.parity.comparison import distances
from seqx.parity.original import Original
from seqx.parity.schedule import Probe

RUNS = 16

_ERROR = 2.0**-20  # 8 to 16 units in the last place
_MARGIN = 4
_RANGE = 2.0**122  # near float32's ends, another order of work overflows or flushes to zero; every other run does too
_MASK = 3e38  # the largest float is a mask, and no result
# A value that is only moved and tested, as a sentinel is, has no rounding error.
_EXACT = {
    "eq",
    "ne",
    "isin",
    "lift_fresh",
    "clone",
    "_to_copy",
    "cat",
    "stack",
    "index",
    "index_select",
    "gather",
    "flip",
}
# Another library need not give exactly 1 where these do.
_APPROXIMATED = {"tanh", "sigmoid", "erf", "exp", "cos", "_softmax", "mean", "div", "rsqrt", "pow"}
_ANY_OF_EQUALS = {"topk", "kthvalue", "median", "mode"}  # PyTorch does not say which index of a tie these give


class Envelope:
    """The distances from its outputs at which the original has been seen, for one probe."""

    def __init__(self, original: Original, probe: Probe) -> None:
        self._original, self._inputs, self._outputs = original, probe.inputs, probe.expected
        self._farthest = [np.zeros(output.shape, np.float32) for output in self._outputs]
        self._next_farthest = [np.zeros(output.shape, np.float32) for output in self._outputs]
        # The file says that its geometric weights leave out the original's epsilon, which large scores bring to light.
        self._has_epsilon = probe.rescaled and leaves_out_epsilon(original.manifest.adjustments)
        self.runs = 0

    def widen(self) -> None:
        """Run the original once more."""
        self.runs += 1
        try:
            with _Rounding(self.runs, without_epsilon=self._has_epsilon and self.runs <= 2):
                results = self._original(*self._inputs)
        except Exception:  # the user's own code, which may insist on an exact value
            return
        for result, output, farthest, next_farthest in zip(
            results, self._outputs, self._farthest, self._next_farthest, strict=True
        ):
            if result.shape == output.shape:
                with np.errstate(over="ignore"):
                    distance = distances(result, output).astype(np.float32)
                np.maximum(next_farthest, np.minimum(farthest, distance), out=next_farthest)
                np.maximum(farthest, distance, out=farthest)

    def allowance(self, index: int) -> np.ndarray:
        """For each value of an output.

        Where one run alone has jumped, as at a threshold or in chaos, the file may jump where no run has.
        """
        farthest, next_farthest = self._farthest[index].astype(np.float64), self._next_farthest[index]
        with np.errstate(all="ignore"):
            jump = farthest.max(initial=0, where=farthest > _MARGIN * next_farthest) if self.runs == RUNS else 0
        return _MARGIN * np.maximum(farthest, jump)


class _Rounding(TorchDispatchMode):
    def __init__(self, seed: int, without_epsilon: bool) -> None:
        super().__init__()
        self._without_epsilon, self._narrow = without_epsilon, seed % 2 == 0
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view or name in _EXACT:
            return func(*args, **kwargs)
        # What an operation writes into may be the model's own, and must keep its identity.
        args = [
            value if parameter.is_write else tree_map_only(torch.Tensor, self._rounded, value)
            for value, parameter in zip(args, func._schema.arguments, strict=False)
        ]
        if self._without_epsilon and name == "add" and isinstance(args[1], float) and 0 < args[1] <= EPSILON:
            args[1] = 0.0
        if name in _ANY_OF_EQUALS and args[0].dtype == torch.float32:
            args[0] = self._rounded(args[0], always=True) + 1e-30 * self._noise(args[0])
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            return result
        return tree_map_only(torch.Tensor, lambda tensor: self._rounded(tensor, name in _APPROXIMATED), result)

    def _rounded(self, tensor: torch.Tensor, always: bool = False) -> torch.Tensor:
        """Short numbers, such as counts and the ones of a mask, are exact in any arithmetic, and stay."""
        if tensor.dtype != torch.float32 or tensor.is_nested or tensor.layout != torch.strided:
            return tensor
        moved = tensor * (1 + _ERROR * self._noise(tensor))
        stays = ~moved.isfinite() if always else ~moved.isfinite() | (tensor.view(torch.int32) & 0xFF == 0)
        moved = torch.where(stays, tensor, moved)
        if self._narrow:
            size = moved.abs()
            moved = moved * torch.where(
                size < 1 / _RANGE, 0, torch.where((size > _RANGE) & (size < _MASK), torch.inf, 1)
            )
        return torch.empty_like(tensor).copy_(moved)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return (2 * torch.rand(like.shape, generator=self._generator, dtype=torch.float32) - 1).to(like.device)
