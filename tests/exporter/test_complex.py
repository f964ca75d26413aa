"""Complex numbers and Fourier transforms against PyTorch. x is [batch, time, 6]."""

from itertools import product

import numpy as np
import pytest
import torch
from complex_models import Several, complex_noise
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from torch import fft
from torch.nn import functional as F

import seqx
from seqx.calling.precision import as_pairs
from seqx.exporter.capture.lowerings import LOWERINGS
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import workspace

W, KERNEL, WINDOW = complex_noise(3, 3), complex_noise(3, 3, 2), torch.hann_window(12) + 0.1


def written(z):
    y = z.clone()
    y.real.mul_(2)
    y.imag[..., :1] = 3
    y.conj()[..., 1].add_(1j)
    torch.view_as_real(y)[..., 2, 0] = z.imag[..., 0]
    y *= z
    return y


ARITHMETIC = {
    "parts": lambda z: z.real - 2 * z.imag + z.conj().imag,
    "sums": lambda z: (1 - z + z.real).add(z.flip(-1), alpha=2j) - (-z).conj(),
    "products": lambda z: z * z.conj() * 1j * z.imag * W[0].conj(),
    "quotients": lambda z: z / (z.flip(-1) + 9) + z.real / W[1] + z / 3 + (z + 9j).reciprocal(),
    "phases": lambda z: torch.polar(z.abs().sqrt(), 2 * z.angle()) + torch.exp(1j * z.real) + z.sgn(),
    "exponentials": lambda z: z.exp() + z.expm1() + z.log() + z.log10() + z.sqrt() + (z + 9).rsqrt(),
    "powers": lambda z: z**3 + (z + 9) ** -2 + z**0.3 + 2**z + W[0] ** z.real + z.square(),
    "waves": lambda z: z.sin() + 2 * z.cos() + 3 * z.sinh() + 4 * z.cosh(),
    "ratios": lambda z: (z / 9).tanh() + 2 * (z / 9).tan() + (z / 9).sigmoid(),
    "choices": lambda z: torch.where(z.real > 0, z, 2j).masked_fill(z == z.flip(-1), 1) * z.isfinite() * z.bool(),
    "matrices": lambda z: F.linear(z @ W.mH, W, W[0]) + torch.einsum("bti,ij,btj->btj", z, W, z),
    "reductions": lambda z: z.sum(-1) + z.mean(-1) + z.norm(dim=-1) + z.var(-1) + z.cumprod(-1)[..., -1],
    "over_time": lambda z: z.cumsum(1) + F.conv1d(F.pad(z.mT, (1, 0)), KERNEL, W[0]).mT,
    "moves": lambda z: torch.cat([z.roll(1, -1), z[..., [2, 0]], z.gather(-1, z.real.argsort(-1))], -1).repeat(1, 1, 2),
    "casts": lambda z: z.to(torch.complex128).mul(z).to(torch.complex64) + z.new_full((3,), 2 - 1j),
    "writes": written,
}
ACROSS_A_FRAME = {
    "fft": lambda x: fft.fft(x) + fft.ifft(x * 1j + x.flip(-1), norm="ortho"),
    "rfft": lambda x: fft.rfft(x, 16, norm="forward") + fft.ihfft(x, 17),
    "irfft": lambda x: fft.irfft(x + 2j) + fft.hfft(x * (1 + 1j)) + fft.irfft2(x * 1j, dim=-1),
    "cut": lambda x: fft.irfft(fft.rfft(x, 5) * (1 + 1j), 5),
    "planes": lambda x: fft.fft2(x.unflatten(-1, (2, 3))) + fft.irfft2(fft.rfft2(x.unflatten(-1, (2, 3))) * 1j, (2, 3)),
    "centred": lambda x: fft.fftshift(fft.fft(x), -1) * fft.fftfreq(6),
    "phase_of_real_bins": lambda x: fft.rfft(x).angle()[..., ::3] + fft.rfft(x, 2048).angle()[..., ::1024],
}
OVER_TIME = {
    "mixed": lambda x: fft.fft2(x).real,
    "filtered": lambda x: fft.irfft(fft.rfft(x, dim=1) * (1 + 2j), x.shape[1], dim=1),
    "padded": lambda x: fft.ifft(fft.fft(x, 2 * x.shape[1] + 1, 1).square(), dim=1, norm="ortho"),
    "shifted": lambda x: fft.ifftshift(fft.fftshift(fft.fft(x, dim=1), 1).cumsum(1), 1).mT * fft.fftfreq(x.shape[1]),
    "by_frequency": lambda x: fft.rfft(x.mT) * fft.rfftfreq(x.shape[1], 0.5).exp(),
    "every_axis": lambda x: fft.irfftn(fft.rfftn(x, dim=(2, 1)) * (1 + 2j), (6, x.shape[1]), (2, 1)),
}


def spectrum(x, **options):
    return torch.stft(x[..., 0], 16, 4, 12, WINDOW, return_complex=True, **options)


FRAMED = {
    "centred": spectrum,
    "plain": lambda x: spectrum(x, center=False, normalized=True, onesided=False),
    "of_complex": lambda x: spectrum(x * (1 + 2j), pad_mode="constant"),
    "inverse": lambda x: torch.istft(spectrum(x) * 1j, 16, 4, 12, WINDOW),
    "to_length": lambda x: torch.istft(spectrum(x).conj(), 16, 4, 12, WINDOW, normalized=True, length=x.shape[1]),
    "to_complex": lambda x: torch.istft(spectrum(x * 1j), 16, 4, 12, WINDOW, onesided=False, return_complex=True),
}


def compare(model, path, example, *inputs, **options):
    manifest = seqx.export(model, (example,), path, **options).manifest
    for kernels in (True, False) if options.get("format") != "torchscript" else ():
        session = seqx.Session(path, kernels=kernels)
        for x in inputs:
            for got, (name, want) in zip(session.run(x.numpy()), model(x).items(), strict=True):
                print(name)  # shown if it fails
                assert_close(got, as_pairs(want), 1e-5)
    return manifest


def test_arithmetic_streams(tmp_path):
    model = Several({name: lambda x, f=f: f(torch.complex(*x.chunk(2, -1))) for name, f in ARITHMETIC.items()})
    manifest = compare(model, tmp_path / "m.onnx", noise(2, 9, 6), noise(3, 21, 6))
    assert manifest.streamable and not any("translation" in note for note in manifest.notes)


def test_sizes_and_quotients_neither_overflow_nor_vanish(tmp_path):
    model = Lambda(lambda m, x: (z := torch.complex(x, x.flip(-1))).abs() * (z / z.roll(1, -1)).real)
    export_and_compare(model, noise(2, 30, 6), tmp_path / "m.onnx")
    for scale in (1e-30, 1e30):
        x = noise(2, 5, 6) * scale
        np.testing.assert_allclose(seqx.Session(tmp_path / "m.onnx").run(x), model(x), rtol=1e-4)


def test_a_transform_across_a_frame_streams(tmp_path):
    manifest = compare(Several(ACROSS_A_FRAME), tmp_path / "m.onnx", noise(2, 9, 6), noise(3, 21, 6))
    assert manifest.streamable and not manifest.states
    assert {"RealFFT", "InverseRealFFT", "ComplexFFT"} <= set(op_types(tmp_path / "m.onnx"))


@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_several_axes_with_any_sizes_and_norm(kind):
    x = (noise if kind in ("rfft", "ihfft") else complex_noise)(3, 4, 5)
    options = [{}, {"s": (6, 3), "norm": "ortho"}, {"dim": (2, 0), "norm": "forward"}, {"s": (-1, -1), "dim": (0, 1)}]
    for name, given in product([f"{kind}2", f"{kind}n"], options):
        with workspace(), Sizes(2, 8).installed():
            got = evaluate(LOWERINGS[f"fft_{name}"](build.constant(x), **given))
        torch.testing.assert_close(got, getattr(fft, name)(x, **given))


def test_a_transform_over_time_takes_any_length(tmp_path):
    inputs = [noise(3, length, 6) for length in (1, 2, 64, 101, 3000)]
    manifest = compare(Several(OVER_TIME), tmp_path / "m.onnx", noise(2, 9, 6), *inputs)
    assert not manifest.streamable and manifest.max_length is None


def test_frames_and_their_inverse(tmp_path):
    compare(Several(FRAMED), tmp_path / "m.onnx", noise(2, 40, 6), *(noise(3, length, 6) for length in (16, 51, 62)))


def test_torchscript(tmp_path):
    model, x = Several(ACROSS_A_FRAME | OVER_TIME), noise(3, 21, 6)
    compare(model, tmp_path / "m.pt", noise(2, 9, 6), format="torchscript")
    for got, want in zip(torch.jit.load(tmp_path / "m.pt")(x), model(x).values(), strict=True):
        assert_close(got.numpy(), as_pairs(want))


def test_a_step_file_has_only_standard_ops(tmp_path):
    model = Lambda(lambda m, x: fft.irfft(fft.rfft(x) * m.mask), mask=complex_noise(4))
    export_and_compare(model, noise(1, 30, 6), tmp_path / "m.onnx", step=True)
    assert not {"RealFFT", "InverseRealFFT", "DFT"} & set(op_types(tmp_path / "m.onnx"))


def test_complex_inputs_and_outputs_are_pairs(tmp_path):
    model, z = Lambda(lambda m, z: (z * m.mask).cumsum(1).conj(), mask=complex_noise(6)), complex_noise(3, 21, 6)
    manifest = seqx.export(model, (z[:, :9],), tmp_path / "m.onnx").manifest
    assert manifest.inputs[0].is_complex and manifest.inputs[0].shape == ("batch", "time", 6, 2)
    stream = seqx.Session(tmp_path / "m.onnx").stream(batch=3)
    assert_close(np.concatenate([stream.feed(z[:, :5]), stream.feed(as_pairs(z[:, 5:]))], 1), as_pairs(model(z)))
    assert seqx.check(tmp_path / "m.onnx", model, quick=True).passed


def test_a_call_with_no_form_is_kept_whole_in_torchscript(tmp_path):
    model = Lambda(lambda m, x: torch.linalg.matrix_exp(torch.view_as_complex(x[..., None, None, :2] / 9)).imag)
    assert seqx.export(model, (noise(2, 9, 6),), tmp_path / "m.pt", format="torchscript").report.passed


def test_a_write_that_cannot_be_followed_is_refused(tmp_path):
    def strided(m, x):
        z = x * 1j
        z.real[:, ::2] = 1
        return z.abs()

    with pytest.raises(seqx.ExportError, match="writes through a view of complex numbers"):
        seqx.export(Lambda(strided), (noise(2, 9, 6),), tmp_path / "m.onnx", step=True)
