"""Evenly spaced values and window functions, of a length that may vary."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes


def is_sized_ramp(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Such a call must come here directly, since PyTorch's own function would fix the length."""
    if name in ("fft_fftfreq", "fft_rfftfreq"):
        return isinstance(kwargs.get("n", *args[:1]), torch.SymInt) and "out" not in kwargs
    if name not in ("linspace", "logspace", "hann_window", "hamming_window") or "out" in kwargs:
        return False
    length = (
        kwargs.get("steps", args[2:3] and args[2]) if name.endswith("space") else kwargs.get("window_length", *args[:1])
    )
    return isinstance(length, torch.SymInt) and (kwargs.get("dtype") or torch.float32).is_floating_point


@decomposes("linspace")
def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Any:
    """Each half is measured from its own end, so both ends are exact."""
    dtype = dtype or torch.float32
    if not dtype.is_floating_point or all(isinstance(part, int | float) for part in (start, end, steps)):
        return NotImplemented
    start, end = (x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype) for x in (start, end))
    places, last = torch.arange(steps), torch.scalar_tensor(steps - 1, dtype=torch.int64).clamp(min=1)
    step = ((end - start) / last).double()  # so that a value is rounded once, as by PyTorch's fused multiply-add
    is_early = 2 * places < last
    origin, distance = torch.where(is_early, start, end), torch.where(is_early, places, places - last)
    return (origin.double() + step * distance.double()).to(dtype)


@decomposes("logspace")
def _logspace(start: Any, end: Any, steps: Any, base: float = 10, dtype: Any = None, **options: Any) -> Any:
    if isinstance(steps, int):
        return NotImplemented
    return (base ** _linspace(start, end, steps, torch.float64)).to(dtype or torch.float32)


def _raised_cosine(
    share: float, window_length: Any, periodic: bool = True, alpha: Any = None, beta: Any = None, **options: Any
) -> Any:
    """`share` is the window's own `alpha`."""
    if isinstance(window_length, int):
        return NotImplemented
    length: Tensor = torch.scalar_tensor(window_length, dtype=torch.float64)
    angles = 2 * math.pi * torch.arange(window_length).double() / (length if periodic else length - 1)
    window = (share if alpha is None else alpha) - (1 - share if beta is None else beta) * angles.cos()
    return torch.where(length == 1, 1, window).to(options.get("dtype") or torch.float32)


def _frequencies(is_onesided: bool, n: Any, d: Any = 1.0, dtype: Any = None, **options: Any) -> Any:
    if isinstance(n, int):
        return NotImplemented
    bins = torch.arange(n // 2 + 1 if is_onesided else n)
    bins = bins if is_onesided else torch.where(2 * bins >= n, bins - n, bins)
    return (bins / (torch.scalar_tensor(n, dtype=torch.float32) * d)).to(dtype or torch.float32)


decomposes("fft_fftfreq")(partial(_frequencies, False))
decomposes("fft_rfftfreq")(partial(_frequencies, True))
decomposes("hann_window")(partial(_raised_cosine, 0.5))
decomposes("hamming_window")(partial(_raised_cosine, 0.54))
