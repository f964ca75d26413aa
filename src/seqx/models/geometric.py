"""Geometric attention (Csordás, Irie and Schmidhuber, 2022) in three orders.

Each key takes the share sigmoid(logit) of the weight that the keys before it have left. The order says which
keys come before key j for the query at position p:

- prefix: every key left of j.
- outward: the keys between p and j. The two sides do not compete.
- nearest: both sides take turns, in the order p+1, p-1, p+2, p-2, ...

`attend` and `weigh` have the meaning and layout of the fused ops, and stay within what TorchScript compiles.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.errors import InputError

ORDERS = ("prefix", "outward", "nearest")


def geometric_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    order: str = "prefix",
    causal: bool = False,
    normalize: bool = True,
    head_first: bool = False,
    seq_start: Tensor | None = None,
    sm_scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attend over [batch, time, heads, size] tensors, or [batch, heads, time, size] with `head_first`.

    Query i stands at key i, or, when `causal`, the last query stands at the last key and sees only earlier keys.
    A query never sees the key at its own position, except in prefix order with unequal lengths and no causal mask.
    `seq_start` [batch] hides each row's keys before that index. `bias` is laid out like q with size 2, and is added
    to the logits of the keys left and right of each query. A query that sees no key gives zeros.
    """
    code = _order_code(order)
    if not q.dim() == k.dim() == v.dim() == 4:
        raise InputError(f"q, k and v must each have 4 axes, not {q.dim()}, {k.dim()} and {v.dim()}.")
    if bias is not None and bias.shape != (*q.shape[:3], 2):
        raise InputError(f"bias must have shape {[*q.shape[:3], 2]}, not {list(bias.shape)}.")
    if head_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        bias = None if bias is None else bias.transpose(1, 2)
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    if k.shape != (batch, keys, heads, size) or v.shape[:3] != k.shape[:3]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise InputError(f"q, k and v do not fit together as [batch, time, heads, size]: {shapes}.")
    if seq_start is not None and seq_start.shape != (batch,):
        raise InputError(f"seq_start must hold one index for each of {batch} rows, not shape {list(seq_start.shape)}.")

    zeros = torch.zeros(batch, dtype=torch.int64, device=q.device)
    out = attend(
        q,
        k,
        v,
        zeros if seq_start is None else seq_start.to(zeros),
        zeros + (keys - queries) if causal else zeros,
        q.new_zeros(1, 1, 1, 2) if bias is None else bias,
        code,
        causal,
        normalize,
        causal or order != "prefix" or bool(queries == keys),
        bias is not None,
        size**-0.5 if sm_scale is None else float(sm_scale),
    )
    return out.transpose(1, 2) if head_first else out


def geometric_weights(logits: Tensor, *, order: str = "prefix", normalize: bool = True) -> Tensor:
    """The weights for logits [batch, heads, queries, keys]. Query i stands at key i, and -inf masks a key."""
    if logits.dim() != 4:
        raise InputError(f"logits must be [batch, heads, queries, keys], not {list(logits.shape)}.")
    return weigh(logits, _order_code(order), normalize)


def _order_code(order: str) -> int:
    if order not in ORDERS:
        raise InputError(f"order must be one of {', '.join(ORDERS)}, not {order!r}.")
    return ORDERS.index(order)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: Tensor,
    offset: Tensor,
    bias: Tensor,
    order: int,
    causal: bool,
    normalize: bool,
    mask_self: bool,
    biased: bool,
    scale: float,
) -> Tensor:
    """The op GeometricAttention: in row b, query i stands at key offset[b] + i and keys before start[b] are hidden."""
    key = torch.arange(k.shape[1], device=q.device)
    position = offset[:, None, None, None] + torch.arange(q.shape[1], device=q.device)[:, None]
    padding = key < start[:, None]
    # Padding may hold anything, and a weight of 0 would not cancel a NaN.
    k = k.masked_fill(padding[:, :, None, None], 0.0)
    v = v.masked_fill(padding[:, :, None, None], 0.0)

    logits = scale * (_widened(q).transpose(1, 2) @ _widened(k).permute(0, 2, 3, 1))
    if biased:
        sides = bias.transpose(1, 2)
        logits = logits + sides[..., :1] * (key < position) + sides[..., 1:] * (key > position)
    hidden = padding[:, None, None]
    if causal:
        hidden = hidden | (key >= position)
    elif mask_self or order != 0:
        hidden = hidden | (key == position)
    weights = _share_out(logits.masked_fill(hidden, float("-inf")), position, order, normalize)
    return (weights @ _widened(v).transpose(1, 2)).transpose(1, 2).to(v.dtype)


def weigh(logits: Tensor, order: int, normalize: bool) -> Tensor:
    """The op GeometricWeights."""
    position = torch.arange(logits.shape[-2], device=logits.device)[:, None]
    if order != 0:
        logits = logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) == position, float("-inf"))
    return _share_out(_widened(logits), position, order, normalize).to(logits.dtype)


def _widened(x: Tensor) -> Tensor:
    """Half precision cannot hold long sums of logarithms."""
    return x if x.dtype == torch.float64 else x.float()


def _share_out(logits: Tensor, position: Tensor, order: int, normalize: bool) -> Tensor:
    # log(1 - sigmoid). It is exactly 0 for a masked key, which therefore hides nothing.
    passed = F.logsigmoid(-logits)
    if order == 0:
        remaining = F.pad(passed, [1, 0]).cumsum(-1)[..., :-1]
    else:
        remaining = _remaining_around(passed, position, order == 2)
    weights = torch.sigmoid(logits) * remaining.exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12) if normalize else weights


def _remaining_around(passed: Tensor, position: Tensor, take_turns: bool) -> Tensor:
    """The logarithm of the weight that reaches each key on the way out from the query.

    Both sums start at the query. A difference of two prefix sums would lose the digits of the near keys,
    which hold nearly all the weight.
    """
    keys = passed.shape[-1]
    key = torch.arange(keys, device=passed.device)
    right = F.pad(passed.masked_fill(key <= position, 0.0), [1, 0]).cumsum(-1)
    left = F.pad(passed.masked_fill(key >= position, 0.0), [0, 1]).flip([-1]).cumsum(-1).flip([-1])
    remaining = right[..., :-1] + left[..., 1:]
    if take_turns:
        # Entry e of right + left sums the keys between the query and the gap before key e.
        mirror = (2 * position - key + 1).clamp(0, keys)
        remaining = remaining + (right + left).gather(-1, mirror.expand_as(passed))
    return remaining
