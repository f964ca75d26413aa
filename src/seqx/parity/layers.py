"""Compares modules' outputs inside the graph with the same modules in PyTorch, to find where a mismatch begins."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from seqx import calling
from seqx.parity.comparison import Difference, compare
from seqx.parity.original import Original
from seqx.parity.precise import Precise
from seqx.parity.schedule import Probe
from seqx.runtime.engine import OnnxEngine
from seqx.runtime.inputs import select
from seqx.runtime.manifest import BATCH, TIME, Manifest, Tap
from seqx.runtime.state import initial_values

_BYTES = 1 << 30  # all tapped values are alive at once


def tapped_bytes(taps: Sequence[Tap], probe: Probe) -> int:
    def size(axis: int | str) -> int:
        return axis if isinstance(axis, int) else probe.batch if axis == BATCH else probe.length

    return 4 * sum(math.prod(map(size, tap.shape)) for tap in taps)


def largest_affordable(manifest: Manifest, probes: Sequence[Probe]) -> Probe:
    """The longest probe at which every tap fits in memory."""
    return next((probe for probe in reversed(probes) if tapped_bytes(manifest.taps, probe) <= _BYTES), probes[0])


def affordable_taps(manifest: Manifest, probe: Probe) -> Sequence[Tap]:
    """Every tap, or evenly spaced ones if they would not all fit in memory."""
    return manifest.taps[:: max(1, math.ceil(tapped_bytes(manifest.taps, probe) / _BYTES))]


def tapped_values(engine: OnnxEngine, taps: Sequence[Tap], probe: Probe) -> dict[Tap, np.ndarray]:
    """The values in one pass. A step file's are joined along time."""
    manifest, names = engine.manifest, list(dict.fromkeys(tap.value for tap in taps))
    state = initial_values(manifest, probe.batch, probe.length)
    fetched = list(dict.fromkeys([*names, *(spec.present for spec in manifest.states)]))
    size = 1 if manifest.step_batch else probe.length
    passes = []
    for start in range(0, probe.length, size):
        feeds = engine.feeds(select(manifest, probe.inputs, slice(start, start + size)), state)
        values = dict(zip(fetched, engine.fetch(fetched, feeds), strict=True))
        state = [values[spec.present] for spec in manifest.states]
        passes.append({name: values[name] for name in names})
    return {
        tap: np.concatenate([values[tap.value] for values in passes], tap.shape.index(TIME))
        if len(passes) > 1 and TIME in tap.shape
        else passes[-1][tap.value]
        for tap in taps
    }


def compare_modules(original: Original | Precise, values: dict[Tap, np.ndarray], probe: Probe) -> dict[Tap, Difference]:
    """Taps whose module is missing, or whose result cannot be compared, as a nested tensor cannot, are left out."""
    taps = {(tap.module, tap.call): tap for tap in values}
    calls: Counter[str] = Counter()
    differences = {}

    def hook(name: str, module: torch.nn.Module, arguments: Any, result: Any) -> None:
        tap = taps.get((name, calls[name]))
        calls[name] += 1
        with suppress(Exception):  # a module may return anything
            tensor = next(leaf for _, leaf in calling.leaves(result) if isinstance(leaf, torch.Tensor))
            if tap and tuple(tensor.shape) == values[tap].shape:
                # At once, since later code may write into the tensor.
                differences[tap] = compare(values[tap], tensor.detach().cpu().numpy(), tap.shape)

    names = {tap.module for tap in values}
    with ExitStack() as hooks:
        for name, module in original.model.named_modules():
            if name in names:
                with suppress(RuntimeError):  # a scripted module takes no hooks
                    hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        with suppress(Exception):  # hooks can turn a model from the path on which it has just run
            original(*probe.inputs)
    return {tap: differences[tap] for tap in values if tap in differences}
