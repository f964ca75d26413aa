"""The plain recurrences that chunked scans compute, with the parts that their arguments may play.

Axes have letters: batch, time, heads, groups of heads, keys and values. `1` is an axis of size 1.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.models import linear_attention
from seqx.models.scans import multi_head_scan

_LARGEST_EPSILON = 1e-3

Options = dict[str, Any]


@dataclass(frozen=True)
class Role:
    name: str
    forms: str  # the layouts in which it may be given. The recurrence takes the first.
    required: bool = True
    idle: float = 0.0  # in a step that leaves the state as it is


@dataclass(frozen=True)
class Recurrence:
    name: str
    function: Callable[..., Sequence[Tensor]]  # gives the outputs [batch, time, heads, values], then the last states
    roles: tuple[Role, ...]
    options: Callable[[Sequence[float]], Iterable[Options]]  # to try, given the numbers that the original can reach


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    unit: tuple[Callable[[Tensor, float], Tensor], float] | None,
    log_decay: Tensor | None = None,
    rate: Tensor | None = None,
    state: Tensor | None = None,
) -> Sequence[Tensor]:
    if unit:
        q, k = (unit[0](x, unit[1]) for x in (q, k))
    q = _scaled(q, scale)
    q, k = (x if x.shape[2] in (1, v.shape[2]) else x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if log_decay is not None:
        log_decay = log_decay.expand(*v.shape[:2], -1, -1)
    if rate is None:
        return linear_attention.gated_linear_attention(q, k, v, log_decay, state)
    return linear_attention.delta_rule(q, k, v, rate, log_decay, state)


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    softplus: bool,
    limits: tuple[float, float] | None,
    D: Tensor | None = None,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    state: Tensor | None = None,
) -> Sequence[Tensor]:
    dt = dt if bias is None else dt + bias
    dt = F.softplus(dt) if softplus else dt
    y, state = multi_head_scan(x, dt.clamp(*limits) if limits else dt, A, B, C, state)
    y = y if D is None else y + D * x
    return y if gate is None else y * F.silu(gate), state


def _mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    write: Tensor,
    forget: Tensor,
    scale: float | None,
    epsilon: float,
    state: Tensor | None = None,
    total: Tensor | None = None,
    peak: Tensor | None = None,
) -> Sequence[Tensor]:
    """The state, and the total of its keys, are kept divided by exp(peak)."""
    batch, length, heads, keys = k.shape
    q, log_decay = _scaled(q, scale), F.logsigmoid(forget)
    state = v.new_zeros(batch, heads, keys, v.shape[3]) if state is None else state
    total = v.new_zeros(batch, heads, keys) if total is None else total
    peak = v.new_zeros(batch, heads, 1) if peak is None else peak
    outputs = []
    for t in range(length):
        carried = log_decay[:, t] + peak
        peak = torch.maximum(carried, write[:, t])
        kept, key = (carried - peak).exp(), (write[:, t] - peak).exp() * k[:, t]
        state = kept.unsqueeze(-1) * state + key.unsqueeze(-1) * v[:, t].unsqueeze(-2)
        total = kept * total + key
        size = torch.maximum((q[:, t] * total).sum(-1, keepdim=True).abs(), (-peak).exp())
        outputs.append((q[:, t].unsqueeze(-2) @ state).squeeze(-2) / (size + epsilon))
    return torch.stack(outputs, dim=1), state, total, peak


def _scaled(q: Tensor, scale: float | None) -> Tensor:
    return q if scale == 1 else q * (q.shape[-1] ** -0.5 if scale is None else scale)


def _unit_by_sum(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + epsilon)


def _unit_by_floor(x: Tensor, epsilon: float) -> Tensor:
    return F.normalize(x, dim=-1, eps=epsilon)


def _choices(**options: Iterable[Any]) -> Iterator[Options]:
    for values in itertools.product(*map(dict.fromkeys, options.values())):
        yield dict(zip(options, values, strict=True))


def _scales(numbers: Sequence[float]) -> list[float | None]:
    return [None, 1.0, *(number for number in numbers if _LARGEST_EPSILON < number < torch.inf)]


def _epsilons(numbers: Sequence[float]) -> list[float]:
    return [*(number for number in numbers if 0 < number <= _LARGEST_EPSILON), 1e-6, 1e-12]


def _attention_options(numbers: Sequence[float]) -> Iterator[Options]:
    units = itertools.product((_unit_by_sum, _unit_by_floor), _epsilons(numbers))
    return _choices(scale=_scales(numbers), unit=[None, *units])


def _mamba2_options(numbers: Sequence[float]) -> Iterator[Options]:
    ranges = [(low, high) for low, high in itertools.pairwise(numbers) if low < high]
    return _choices(softplus=(True, False), limits=[None, *ranges])


def _mlstm_options(numbers: Sequence[float]) -> Iterator[Options]:
    return _choices(scale=_scales(numbers), epsilon=[*_epsilons(numbers), 0.0])


_KEYS, _VALUES, _GATE = "btgk btk", "bthv btv", "bth1 bth bt"

RECURRENCES = (
    Recurrence(
        "linear attention",
        _attention,
        (
            Role("q", _KEYS),
            Role("k", _KEYS),
            Role("v", _VALUES),
            Role("log_decay", "bthk bth btk bt h h1 h11", required=False),
            Role("rate", _GATE, required=False),
            Role("state", "bhkv bhvk b1hvk bkv", required=False),
        ),
        _attention_options,
    ),
    Recurrence(
        "Mamba-2",
        _mamba2,
        (
            Role("x", "bthv"),
            Role("dt", "bth"),
            Role("A", "h"),
            Role("B", _KEYS),
            Role("C", _KEYS),
            Role("D", "hv h", required=False),
            Role("bias", "h", required=False),
            Role("gate", "bthv", required=False),
            Role("state", "bhvk bhkv", required=False),
        ),
        _mamba2_options,
    ),
    Recurrence(
        "mLSTM",
        _mlstm,
        (
            Role("q", _KEYS),
            Role("k", _KEYS),
            Role("v", _VALUES),
            Role("write", _GATE, idle=-1e4),
            Role("forget", _GATE, idle=1e4),
            Role("state", "bhkv bhvk", required=False),
            Role("total", "bhk bhk1", required=False),
            Role("peak", "bh1 bh bh11", required=False),
        ),
        _mlstm_options,
    ),
)

# Their loops are captured.
NAMESPACES = (globals(), vars(linear_attention))
