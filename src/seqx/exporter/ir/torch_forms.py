"""The functions that the ops' PyTorch forms call, as `torch_forms.NAME`. They stay within what TorchScript compiles."""

import math

import torch
from torch import Tensor


def blocked_recurrence(a: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`h = a * h + b` over [batch, time, channels], in a number of calls that grows with the root of the length.

    In TorchScript each call costs more than a step's arithmetic.
    Time is cut into blocks that advance side by side: once from zero, to learn each one's start, and once from that.
    """
    length = b.shape[1]
    size = max(int(math.sqrt(length / 2)), 1)
    blocks = length // size
    decays = a[:, : blocks * size].unflatten(1, [blocks, size]).unbind(2)
    drives = b[:, : blocks * size].unflatten(1, [blocks, size]).unbind(2)
    kept, added = decays[0], drives[0]
    for step in range(1, size):
        kept, added = kept * decays[step], torch.addcmul(drives[step], decays[step], added)
    starts = []
    for decay, drive in zip(kept.unbind(1), added.unbind(1)):  # noqa: B905 (TorchScript has no `strict`)
        starts.append(state)
        state = torch.addcmul(drive, decay, state)
    h, result = torch.stack(starts, 1), torch.empty_like(b)
    for step in range(size):
        h = torch.addcmul(drives[step], decays[step], h)
        result[:, step : blocks * size : size] = h
    done = blocks * size  # padding the last block would copy both inputs
    if size > 1 and not bool((result[:, :done].sum() + state.sum()).isfinite()):
        # A block's whole decay may have overflowed or vanished, and made a NaN that single steps would not.
        done, state = 0, starts[0]
    for step in range(done, length):
        state = torch.addcmul(b[:, step], a[:, step], state)
        result[:, step] = state
    return result, state


def running_log_sum_exp(total: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    totals = torch.logaddexp(total, steps.logcumsumexp(0))
    return totals[-1], totals


def recurrence(a: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`h = a * h + b` along axis 0."""
    states = []
    for step in range(len(a)):
        state = a[step] * state + b[step]
        states.append(state)
    return torch.stack(states), state


def checked(x: Tensor, valid: Tensor, message: str) -> Tensor:
    if not bool(valid.all()):
        raise RuntimeError(message)
    return x


def routed(x: Tensor, ids: Tensor, matrices: Tensor) -> Tensor:
    rows, choices = x.reshape(ids.numel(), x.shape[-1]), ids.flatten()
    result = rows.new_zeros([rows.shape[0], matrices.shape[2]])
    experts: list[int] = torch.unique(choices).tolist()
    for expert in experts:
        if expert < matrices.shape[0]:
            own = (choices == expert).nonzero().flatten()
            result.index_copy_(0, own, rows[own] @ matrices[expert])
    return result.reshape(list(x.shape[:-1]) + [matrices.shape[2]])  # noqa: RUF005 (TorchScript cannot unpack a shape)
