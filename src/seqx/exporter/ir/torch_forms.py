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


def complex_recurrence(
    a_real: Tensor, a_imag: Tensor, b_real: Tensor, b_imag: Tensor, past_real: Tensor, past_imag: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b, past = torch.complex(a_real, a_imag), torch.complex(b_real, b_imag), torch.complex(past_real, past_imag)
    h, last = blocked_recurrence(a, b, past)
    return h.real, h.imag, last.real, last.imag


def modal_scan(
    x: Tensor,
    rate_real: Tensor,
    rate_imag: Tensor,
    weight_real: Tensor,
    weight_imag: Tensor,
    past_real: Tensor,
    past_imag: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """As a convolution by FFT, plus what is left of the state."""
    length, weights, past = x.shape[1], torch.complex(weight_real, weight_imag), torch.complex(past_real, past_imag)
    poles = torch.complex(rate_real.double() + 1, rate_imag.double())
    steps = torch.cat([torch.ones_like(poles)[None], poles.expand(length, -1, -1)])
    powers = steps.cumprod(0).to(weights.dtype)
    kernel = torch.fft.rfft((powers[:-1] * weights).sum(1).real, 2 * length, 0)
    y = torch.fft.irfft(torch.fft.rfft(x, 2 * length, 1) * kernel, 2 * length, 1)[:, :length]
    y = y + torch.einsum("tnc,bnc->btc", powers[1:], weights * past).real
    present = powers[-1] * past + torch.einsum("tnc,btc->bnc", powers[:-1], x.flip(1).to(weights.dtype))
    return y, present.real, present.imag


def real_fft(x: Tensor, window: Tensor) -> Tensor:
    spectrum = torch.fft.rfft(x * window)
    return torch.cat([spectrum.real, spectrum.imag], -1)


def inverse_real_fft(real: Tensor, imag: Tensor, window: Tensor) -> Tensor:
    return torch.fft.irfft(torch.complex(real, imag), len(window), norm="forward") * window


def complex_fft(real: Tensor, imag: Tensor, window: Tensor) -> Tensor:
    spectrum = torch.fft.fft(torch.complex(real * window, imag * window))
    return torch.cat([spectrum.real, spectrum.imag], -1)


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
