"""Linear attention and its relatives, as plain loops over a matrix state.

q and k are [batch, time, heads, keys], v and the output are [batch, time, heads, values], and the state S is
[batch, heads, keys, values]. Each step first multiplies S by exp(log_decay), which is [batch, time, heads, keys], or
has 1 in the last place for one decay a head. Each function returns the outputs and the last state. None scales q.
"""

import torch
from torch import Tensor


def gated_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """S += k vᵀ, and y = Sᵀ q."""
    state, outputs = _first(state, k, v), []
    for t in range(q.shape[1]):
        state = _decayed(state, log_decay, t) + _outer(k[:, t], v[:, t])
        outputs.append(_read(state, q[:, t]))
    return torch.stack(outputs, dim=1), state


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_decay: Tensor | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """S += k (rate (v - Sᵀ k))ᵀ, and y = Sᵀ q. The rate is [batch, time, heads, values], or has 1 in the last place."""
    state, outputs = _first(state, k, v), []
    for t in range(q.shape[1]):
        state = _decayed(state, log_decay, t)
        state = state + _outer(k[:, t], rate[:, t] * (v[:, t] - _read(state, k[:, t])))
        outputs.append(_read(state, q[:, t]))
    return torch.stack(outputs, dim=1), state


def rwkv6(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, bonus: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Gated linear attention that reads S before the step, and weighs the step's own key by `bonus` [heads, keys]."""
    state, outputs = _first(state, k, v), []
    for t in range(q.shape[1]):
        outputs.append(_read(state, q[:, t]))
        state = _decayed(state, log_decay, t) + _outer(k[:, t], v[:, t])
    return torch.stack(outputs, dim=1) + (q * bonus * k).sum(-1, keepdim=True) * v, state


def rwkv7(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """S += b (Sᵀ a)ᵀ + k vᵀ, where Sᵀ a is read before the decay, and y = Sᵀ q. a and b are laid out like k."""
    state, outputs = _first(state, k, v), []
    for t in range(q.shape[1]):
        state = _decayed(state, log_decay, t) + _outer(b[:, t], _read(state, a[:, t])) + _outer(k[:, t], v[:, t])
        outputs.append(_read(state, q[:, t]))
    return torch.stack(outputs, dim=1), state


def _first(state: Tensor | None, k: Tensor, v: Tensor) -> Tensor:
    return v.new_zeros(v.shape[0], v.shape[2], k.shape[3], v.shape[3]) if state is None else state


def _decayed(state: Tensor, log_decay: Tensor | None, t: int) -> Tensor:
    return state if log_decay is None else log_decay[:, t].exp().unsqueeze(-1) * state


def _outer(key: Tensor, value: Tensor) -> Tensor:
    return key.unsqueeze(-1) * value.unsqueeze(-2)


def _read(state: Tensor, key: Tensor) -> Tensor:
    return (key.unsqueeze(-2) @ state).squeeze(-2)
