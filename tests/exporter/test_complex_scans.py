"""Recurrences with a complex state, written as loops or as convolutions by FFT."""

from functools import partial

import pytest
import torch
from complex_models import LongConvolution, Rotating, by_fft, step_by_step, vandermonde
from exporting import Lambda, assert_close, export_and_compare, noise

import seqx
from seqx.idioms.replacements.associative_scan import for_associative_scan
from seqx.idioms.replacements.entry import Candidate

X, CLEAR = noise(3, 70, 6), torch.zeros(5, dtype=torch.complex64)


def gated(poles, drives):
    h, states = torch.zeros_like(drives[:, 0]), torch.zeros_like(drives)
    for t in range(drives.shape[1]):
        h = h * poles * drives[:, t].real.sigmoid() + drives[:, t]
        states[:, t] = h
    return states


def row_by_row(poles, drives):
    h, rows = CLEAR, []
    for row in drives:
        rows.append(torch.stack([h := poles * h + drive for drive in row]))
        h = torch.complex(torch.zeros(5), torch.zeros(5))
    return torch.stack(rows)


def associative_scan(operator, pair, axis=0):
    pair, reach = [x.movedim(axis, 0) for x in pair], 1
    while reach < len(pair[0]):
        joined = operator([x[:-reach] for x in pair], [x[reach:] for x in pair])
        pair, reach = [torch.cat([x[:reach], new]) for x, new in zip(pair, joined, strict=True)], 2 * reach
    return tuple(x.movedim(0, axis) for x in pair)


def joined(early, late):
    return early[0] * late[0], late[1] + early[1] * late[0]


def by_halves(poles, drives):
    return torch.vmap(lambda row: associative_scan(joined, (poles.tile(len(row), 1), row))[1])(drives)


@pytest.mark.parametrize(
    "operator",
    [
        lambda early, late: joined(late, early),
        lambda early, late: (early[0] * late[0], late[1] + early[1]),
        lambda early, late: [x.clamp(max=1e9) for x in joined(early, late)],
        lambda early, late: [x + 1e-9 for x in joined(early, late)],
    ],
)
def test_a_scan_with_another_operator_is_not_replaced(operator):
    (replacement,) = for_associative_scan(Candidate("associative_scan", associative_scan, ran=True))
    assert replacement.meaning.as_probed((joined, (X, X)), {"axis": 1})
    assert replacement.meaning.as_probed((operator, (X, X)), {"axis": 1}) is None


def squashed(poles, drives):
    h, states = poles.expand(len(drives), -1), []
    for drive in drives.unbind(1):
        h = poles * h.conj() / (1 + h.abs()) + drive
        states.append(h)
    return torch.stack(states, 1)


@pytest.mark.parametrize("solve", [step_by_step, gated, row_by_row, by_halves])
def test_a_linear_loop_is_fused(solve, tmp_path):
    assert export_and_compare(Rotating(solve), X, tmp_path / "m.onnx").fused == ("model: ComplexRecurrence",)


def test_any_other_loop_carries_both_parts(tmp_path):
    assert len(export_and_compare(Rotating(squashed), X, tmp_path / "m.onnx").states) == 2


def bank_of_modes(model, x, start=0):
    h, outputs = torch.full((len(x), *model.rates.shape), start, dtype=torch.complex64), []
    for step in x.unbind(1):
        h = torch.einsum("hn,bhn->bhn", model.rates.exp(), h) + model.weights.flip(0) * step[..., None]
        outputs.append(torch.einsum("hn,bhn->bh", model.weights, h))
    return torch.stack(outputs, 1), h


@pytest.mark.parametrize(("start", "op"), [(0, "ModalScan"), (1j, "ComplexRecurrence")])
def test_a_loop_that_sums_its_modes(start, op, tmp_path):
    model = Lambda(partial(bank_of_modes, start=start), **dict(LongConvolution().named_parameters()))
    assert set(seqx.export(model, (X[:, :9],), tmp_path / "m.onnx").manifest.fused) == {f"model: {op}"}
    for got, want in zip(seqx.Session(tmp_path / "m.onnx").run(X), model(X), strict=True):
        assert_close(got, torch.view_as_real(want))


def powers(model, steps):
    return (model.weights[..., None] * model.rates.exp()[..., None] ** (steps + 1)).sum(1).imag


def damped_waves(model, steps):
    rates, steps = model.rates[..., None], steps.float()
    return ((rates.real * steps).exp() * (rates.imag * steps).cos()).mean(0)[:1].expand(6, -1) + 0.9**steps


def scaled_apart(x, kernel):
    size = 2 * x.shape[-1]
    spectrum = torch.fft.rfft(x.mT, size, 1) * (torch.fft.rfft(kernel, size) / size).T
    return torch.fft.irfft(spectrum, size, 1, norm="forward")[:, : x.shape[-1]].mT


@pytest.mark.parametrize(
    ("kernel", "convolve", "modes"), [(vandermonde, by_fft, 4), (powers, scaled_apart, 4), (damped_waves, by_fft, 7)]
)
def test_a_convolution_with_exponentials_streams(kernel, convolve, modes, tmp_path):
    manifest = export_and_compare(LongConvolution(kernel, convolve), X, tmp_path / "m.onnx")
    assert manifest.fused == ("model: ModalScan",)
    assert [state.shape for state in manifest.states] == [("batch", modes, 6)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"convolve": lambda x, kernel: by_fft(x, kernel, lambda length: length + 3)},
        {"kernel": lambda model, steps: vandermonde(model, steps / len(steps))},
        {"kernel": lambda model, steps: vandermonde(model, steps).clamp(max=50)},
    ],
    ids=["wraps_around", "stretched", "clamped"],
)
def test_a_near_miss_stays_a_transform(options, tmp_path):
    export_and_compare(LongConvolution(**options), X, tmp_path / "m.onnx", streams=False)


@pytest.mark.parametrize("model", [Rotating(step_by_step), LongConvolution()], ids=["loop", "convolution"])
def test_torchscript_and_step_files(model, tmp_path):
    export_and_compare(model, X[:1, :30], tmp_path / "m.onnx", step=True)
    seqx.export(model, (X[:, :9],), tmp_path / "m.pt", format="torchscript")
    script = torch.jit.load(tmp_path / "m.pt")
    states = [torch.zeros(3, *state.shape[1:]) for state in seqx.Session(tmp_path / "m.onnx").manifest.states]
    first, *states = script(X[:, :20], *states)
    assert_close(torch.cat([first, script(X[:, 20:], *states)[0]], 1).numpy(), model(X))
