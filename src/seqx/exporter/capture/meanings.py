"""What the functions that capture replaces must compute, as probes."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqx.calling.namespaces import Namespace
from seqx.exporter.capture.decisions import Decision
from seqx.exporter.capture.equivalence import Meaning, Probe, Proof
from seqx.idioms import stand_ins
from seqx.idioms.stand_ins.functions import mamba_chunk_scan_combined
from seqx.models import geometric

_MAGNITUDES = (1, 1e-12, 1e4, 1e20)
_CHUNK_OPTIONS = ("chunk_size", "D", "dt_bias", "dt_softplus", "dt_limit", "initial_states", "return_final_states")
_MOST_LEVEL_OPERATIONS = 5000
_EPSILON = 1e-10  # the usual guard of a logarithm, which seqx's weighting has no need of


def linear_scan(a: Tensor, b: Tensor) -> Tensor:
    state, states = torch.zeros_like(b[:, 0]), []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        state = a_t * state + b_t
        states.append(state)
    return torch.stack(states, 1)


def chunk_scan(*args: Any, **kwargs: Any) -> Any:
    """transformers passes along every keyword that the model was given."""
    known = inspect.signature(mamba_chunk_scan_combined).parameters
    with stand_ins.recording():  # kept out of the notes, since the check is against the original here
        return mamba_chunk_scan_combined(*args, **{name: kwargs[name] for name in kwargs.keys() & known.keys()})


def were_probed(replacement: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call sets nothing that the probes leave alone."""
    positional, options = (2, ()) if replacement is linear_scan else (5, _CHUNK_OPTIONS)
    unset = all(value is None or value is False for name, value in kwargs.items() if name not in options)
    return len(args) - (replacement is chunk_scan and "chunk_size" not in kwargs) == positional and unset


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape) + seed))


def _probe(replacement: Callable[..., Any], *arguments: Any, **options: Any) -> Probe:
    return Probe(arguments, options, replacement(*arguments, **options))


def _short_scans(length: int) -> Iterator[Probe]:
    b = _random(2, length, 3, 4)
    decays = _random(2, length, 3, 4, seed=1)
    for size in _MAGNITUDES:
        yield _probe(linear_scan, decays.sigmoid(), b * size)
    for a in (decays, (20 * decays).sigmoid(), 1 + decays.abs()):
        yield _probe(linear_scan, a[:1], b[:1])


def _long_scans(length: int) -> Iterator[Probe]:
    """Made backwards from its answer, so that no loop need run. Its sums are exact, and nothing in it is forgotten."""
    gains = 2.0 ** _random(1, length + 1, 1, 2).round().clamp(-1, 1)
    totals = torch.cat([torch.zeros(1, 1, 1, 2), (4 * _random(1, length, 1, 2)).round() + 50], 1)
    yield Probe((gains[:, 1:] / gains[:, :-1], gains[:, 1:] * totals.diff(dim=1)), {}, (gains * totals)[:, 1:])


def linear_scan_proof(function: Callable[..., Tensor], namespaces: list[Namespace]) -> Proof | None:
    proof = Meaning(_short_scans, _long_scans, 2**20 - 1, (1,)).proof_for(function, namespaces)
    return proof if proof and _deepens(function) else None


def _deepens(scan: Callable[..., Tensor]) -> bool:
    """Beyond the longest probe, a parallel scan must go on gaining levels. Tensors with no data show that it does."""
    counts = []
    for power in (9, 20, 31):
        steps = torch.empty(1, 2**power, 1, 1, device="meta")
        with _Counting() as counting:
            try:
                scan(steps, torch.empty_like(steps))
            except Exception:
                return False
        counts.append(counting.operations)
    return counts[2] - counts[1] >= counts[1] - counts[0]


class _Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.operations > _MOST_LEVEL_OPERATIONS:
            raise OverflowError("it takes the steps one by one, and is better captured as it is written")
        return func(*args, **(kwargs or {}))


def _chunk_scans(length: int, long: bool) -> Iterator[Probe]:
    rows, heads, groups = (1, 2, 1) if long else (2, 4, 2)
    x, dt, A = _random(rows, length, heads, 3), _random(rows, length, heads), -_random(heads).exp()
    B, C = (_random(rows, length, groups, 5, seed=seed) for seed in (1, 2))
    scan = partial(_probe, chunk_scan, chunk_size=4)
    if long:
        yield scan(x, dt.sigmoid(), A / length, B, C)
        return
    options = {"D": _random(heads), "dt_bias": _random(heads, seed=1), "dt_softplus": True}
    for size in _MAGNITUDES:
        yield scan(x * size, dt, A, B, C, dt_limit=(0.1, 1.5), **options)
    yield scan(x, dt * 8, A / 100, B * 1e8, C * 1e8, **options)
    yield scan(x, dt, A * 10, B, C, initial_states=_random(rows, heads, 3, 5), return_final_states=True)


def _short_weightings(order: int, default: bool, length: int) -> Iterator[Probe]:
    def weighed(logits: Tensor, floor: float, **flag: bool) -> Probe:
        return Probe((logits,), flag, geometric.weigh(logits, order, flag.get("normalize", default)), floor)

    length = min(length, 5)  # some take a step for each pair of keys
    square = 2 * _random(2, 3, length, length)
    wide = 2 * _random(1, 2, 2, length + 2)
    masked = wide.masked_fill(torch.eye(2, length + 2, dtype=torch.bool), -math.inf)
    yield weighed(square, 2e-6)
    yield weighed(masked, 2e-6, normalize=True)
    yield weighed(wide / 4 - 11, 2e-6, normalize=True)
    yield weighed(wide * 40, 2e-6, normalize=False)
    yield weighed(-8 - 6 * wide.abs(), 3 * _EPSILON, normalize=False)
    yield Probe((torch.full_like(wide, -math.inf),), {"normalize": True})


def _long_weightings(order: int, length: int) -> Iterator[Probe]:
    for shape in ((length, length), (2, length * length // 8)):
        logits = _random(1, 1, *shape) / 2 - math.log(shape[1])
        yield Probe((logits,), {"normalize": False}, geometric.weigh(logits, order, False), 0.01 / shape[1])


def _guards_arithmetic(decision: Decision) -> bool:
    return decision.op == "nan_to_num" or 0 < abs(decision.threshold or 0) <= _EPSILON


def weighting(order: int, normalizes: bool) -> Meaning:
    short, long = partial(_short_weightings, order, normalizes), partial(_long_weightings, order)
    return Meaning(short, long, 1025, (-2, -1), _guards_arithmetic)


CHUNK_SCAN = Meaning(partial(_chunk_scans, long=False), partial(_chunk_scans, long=True), 2051, (1,))
