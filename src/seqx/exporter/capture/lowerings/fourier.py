"""`torch.fft`, `stft` and `istft`, on the three transforms along a last axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from seqx.exporter.capture.lowerings.arithmetic import number
from seqx.exporter.capture.lowerings.registry import LOWERINGS, lowers
from seqx.exporter.capture.sizes import fits, holds, needs
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, at_most, floor_div, is_static, tidy
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.fourier import halves
from seqx.exporter.ir.windows import Window, framed, overlap_added


def _parts(x: Node) -> tuple[Node, Node]:
    if x.dtype in (torch.float64, torch.complex128):
        raise Refusal("takes a Fourier transform in float64")
    x = build.cast(x, torch.complex64 if x.dtype.is_complex else torch.float32)
    return (ops.Real()(x), ops.Imag()(x)) if x.dtype.is_complex else (x, build.full(0, x.shape, x.dtype))


def _fitted(x: Node, size: Dim) -> Node:
    """Cut, or padded with zeros, on the last axis."""
    axis, have = x.rank - 1, x.shape[-1]
    is_padded = at_most(have, size) or (not at_most(size, have) and fits(have, size))
    return build.pad(x, axis, 0, size - have) if is_padded else build.narrow(x, axis, 0, size)


def _scale(size: Dim, norm: str | None, is_inverse: bool) -> Node:
    """As a window."""
    needs(size >= 1)
    divisor = number(size if norm == "ortho" or (norm == "forward") != is_inverse else 1, torch.float32)
    divisor = ops.Sqrt.of(divisor) if norm == "ortho" else divisor
    return build.broadcast(ops.Div.of(1, divisor), (size,))


def _real_forward(x: Node, window: Node) -> Node:
    return ops.Complex.of(*halves(ops.RealFft()(_parts(_fitted(x, window.shape[0]))[0], window)))


def _real_inverse(z: Node, window: Node) -> Node:
    return ops.InverseRealFft()(*_parts(_fitted(z, tidy(floor_div(window.shape[0], 2) + 1))), window)


def _either_way(z: Node, window: Node, is_inverse: bool) -> Node:
    """With its two parts swapped on the way in and out, the transform is the inverse one."""
    order = -1 if is_inverse else 1
    spectrum = ops.ComplexFft()(*_parts(_fitted(z, window.shape[0]))[::order], window)
    return ops.Complex.of(*halves(spectrum)[::order])


def _along_last(kind: str, x: Node, size: Dim | None, norm: str | None) -> Node:
    if size is None or size == -1:
        size = tidy(2 * (x.shape[-1] - 1)) if kind in ("irfft", "hfft") else x.shape[-1]
    window = _scale(size, norm, is_inverse=kind.startswith("i"))
    if kind in ("fft", "ifft"):
        return _either_way(x, window, kind == "ifft")
    if kind in ("rfft", "ihfft"):
        return _real_forward(x, window) if kind == "rfft" else ops.Conj()(_real_forward(x, window))
    return _real_inverse(ops.Conj()(x) if kind == "hfft" and x.dtype.is_complex else x, window)


def _transform(kind: str, x: Node, n: Dim | None = None, dim: int = -1, norm: str | None = None) -> Node:
    axis, last = dim % x.rank, x.rank - 1
    return build.move_axis(_along_last(kind, build.move_axis(x, axis, last), n, norm), last, axis)


def _transforms(
    kind: str, default: Sequence[int] | None, x: Node, s: Any = None, dim: Any = None, norm: str | None = None
) -> Node:
    """The last axis listed is the one-sided one. The values are complex along the others."""
    axes = dim if dim is not None else default or range(-len(s) if s else -x.rank, 0)
    if not axes:
        return x
    *others, last = zip(s or [None] * len(axes), axes, strict=True)
    steps = [*(("ifft" if kind.startswith("i") else "fft", *other) for other in others), (kind, *last)]
    for step, size, axis in steps if kind in ("irfft", "hfft") else steps[::-1]:
        x = _transform(step, x, size, axis, norm)
    return x


TRANSFORMS = {"stft", "istft"}
for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    lowers(f"fft_{_kind}")(partial(_transform, _kind))
    lowers(f"fft_{_kind}2")(partial(_transforms, _kind, (-2, -1)))
    lowers(f"fft_{_kind}n")(partial(_transforms, _kind, None))
    TRANSFORMS |= {f"fft_{_kind}{axes}" for axes in ("", "2", "n")}


def _centred(window: Node | None, length: Dim | None, size: Dim) -> Node:
    window = window or build.full(1, (length or size,), torch.float32)
    if window.dtype.is_complex or not is_static(size, *window.shape):
        raise Refusal("has a window that is complex, or whose size varies")
    spare = size - window.shape[0]
    return build.pad(_parts(window)[0], 0, spare // 2, spare - spare // 2)


@lowers("stft")
def _stft(
    x: Node, size: Dim, hop: Any = None, length: Any = None, window: Any = None, *rest: Any, **named: Any
) -> Node:
    """`torch.stft` has padded x by now. The other overload, which would do so itself, declines."""
    given = dict(zip(("normalized", "onesided", "return_complex", "align_to_window"), rest, strict=False)) | named
    if any(isinstance(value, str) for value in given.values()) or given.get("align_to_window") or "center" in given:
        raise Refusal("aligns its frames in a way that seqx has no form for")
    axis, norm = x.rank - 1, "ortho" if given.get("normalized") else None
    window = ops.Mul.of(_centred(window, length, size), _scale(size, norm, is_inverse=False))
    needs(size <= x.shape[axis])
    frames = framed(x, axis, Window(size, hop or size // 4), x.rank)
    is_onesided = not x.dtype.is_complex and given.get("onesided") is not False
    spectra = build.transpose(_real_forward(frames, window) if is_onesided else _either_way(frames, window, False))
    gives_pairs = given.get("return_complex") is False or not (given.get("return_complex") or x.dtype.is_complex)
    return ops.AsPairs()(spectra) if gives_pairs else spectra


@lowers("istft")
def _istft(
    z: Node,
    n_fft: Dim,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Node:
    window, spectra, axis = _centred(window, win_length, n_fft), build.transpose(z), z.rank - 2
    scale, sliding = (
        _scale(n_fft, "ortho" if normalized else None, is_inverse=True),
        Window(n_fft, hop_length or n_fft // 4),
    )
    if return_complex:
        frames = ops.Mul.of(_either_way(spectra, scale, is_inverse=True), build.cast(window, torch.complex64))
    else:
        frames = _real_inverse(spectra, ops.Mul.of(window, scale))
    squares = build.broadcast(ops.Mul.of(window, window), frames.shape[-2:])
    signal, envelope = overlap_added(frames, axis, sliding), overlap_added(squares, 0, sliding)
    start, covered = n_fft // 2 if center else 0, tidy(n_fft + sliding.stride * (frames.shape[axis] - 1))
    stop = covered - start if length is None else start + length
    # Whether the frames reach that far can depend on the length's remainder. Then zeros follow them.
    is_covered = _holds_at_every_remainder(stop, covered, sliding.stride)
    signal, envelope = (build.narrow(x, x.rank - 1, start, stop if is_covered else covered) for x in (signal, envelope))
    signal = ops.Div.of(signal, build.cast(envelope, signal.dtype))
    if is_covered:
        return signal
    return LOWERINGS["narrow"](build.pad(signal, axis, 0, length), axis, 0, length)


def _holds_at_every_remainder(small: Dim, large: Dim, period: int) -> bool:
    gap = tidy(large - small)
    if is_static(gap) or len(gap.free_symbols) != 1:
        return at_most(small, large)
    (symbol,) = gap.free_symbols
    repeats = tidy(gap.subs(symbol, symbol + period) - gap) == 0
    return all(gap.subs(symbol, left) >= 0 for left in range(period)) if repeats else holds(gap >= 0)
