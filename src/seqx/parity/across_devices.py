"""Compares PyTorch and the file, each on the CPU and on a GPU, all with one another."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
import torch

from seqx.parity.comparison import Difference
from seqx.parity.original import Original
from seqx.parity.report import Pair
from seqx.parity.torch_device import require_in_torch
from seqx.runtime.device import Device

Outputs = Sequence[np.ndarray]
Comparison = Callable[[np.ndarray, np.ndarray, int], Difference]  # of two values of the output with that index


def moved(original: Original, device: Device) -> Original:
    """The original on a device. If that is not where it is, a copy: the caller's model stays as it was."""
    require_in_torch(device)
    other, model = copy.copy(original), original.model
    other.device = torch.device(str(device))
    if any(tensor.device != other.device for tensor in (*model.parameters(), *model.buffers())):
        other.model = copy.deepcopy(model).to(other.device)
    return other


def compare_pairs(
    runs: Mapping[str, Callable[[], Outputs]], compare: Comparison, limit: float | None
) -> tuple[list[Pair], list[str]]:
    """Every pair of the runs that worked, and a note on each that did not."""
    outputs, notes = {}, []
    for name, run in runs.items():
        try:
            outputs[name] = run()
        except Exception as error:  # the user's own code, which may make its tensors on the CPU
            notes.append(f"{name} was not compared: {str(error).strip().partition(chr(10))[0][:200]}")
    pairs = []
    for first, second in combinations(outputs, 2):
        differences = [compare(got, outputs[first][index], index) for index, got in enumerate(outputs[second])]
        passed = limit is None or all(difference.within(limit) for difference in differences)
        pairs.append(Pair(first, second, max(difference.relative for difference in differences), passed))
    return pairs, notes
