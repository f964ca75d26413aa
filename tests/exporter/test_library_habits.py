"""Habits of published packages: sizes tested as fractions, kernels for inference alone, and time on the first axis."""

import math

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise
from torch import is_grad_enabled
from torch.nn import functional as F

import seqx


@torch.library.custom_op("habits::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


def by_blocks(x):
    blocks = x.shape[1] // 4
    return x.reshape(x.shape[0], blocks, -1, x.shape[2]).softmax(2).flatten(1, 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "is_whole",
    [lambda n: (n / 4).is_integer(), lambda n: n / 4 == n // 4, lambda n: math.ceil(n / 4) * 4 == n],
    ids=["is_integer", "two divisions", "ceil"],
)
def test_a_multiple_may_be_tested_by_true_division(is_whole, tmp_path):
    def forward(m, x):
        length = x.shape[1]
        if not is_whole(length):
            x = F.pad(x, (0, 0, 0, math.ceil(length / 4) * 4 - length))
        return by_blocks(x)[:, :length]

    model, path = Lambda(forward), tmp_path / "m.onnx"
    seqx.export(model, (noise(2, 16, 3),), path)
    session = seqx.Session(path)
    for length in (3, 4, 21, 22, 23, 40):
        assert_close(session.run(noise(3, length, 3)), model(noise(3, length, 3)))


@pytest.mark.parametrize("asks", [lambda: torch.is_grad_enabled(), lambda: is_grad_enabled()], ids=["dotted", "bare"])
def test_a_kernel_for_inference_gives_way_to_the_path_with_gradients(asks, tmp_path):
    model = Lambda(lambda m, x: x.cumsum(1) if asks() else running_total(x))
    with torch.no_grad():
        manifest = export_and_compare(model, noise(3, 40, 2), tmp_path / "m.onnx")
        assert not asks()
    assert any("is_grad_enabled" in note for note in manifest.notes)


def test_the_path_without_gradients_comes_first(tmp_path):
    model = Lambda(lambda m, x: -x if torch.is_grad_enabled() else x.cumsum(1))
    assert not export_and_compare(model, noise(3, 40, 2), tmp_path / "m.onnx").notes


def test_a_path_with_gradients_that_computes_something_else_is_not_written(tmp_path):
    model = Lambda(lambda m, x: -x if torch.is_grad_enabled() else running_total(x))
    with pytest.raises(seqx.CheckError):
        seqx.export(model, (noise(2, 9, 2),), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_a_kernel_with_no_other_path_is_blamed_and_not_the_length(tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_library_habits.py:\d+ calls `running_total`") as refusal:
        seqx.export(Lambda(lambda m, x: running_total(x)), (noise(2, 9, 2),), tmp_path / "m.onnx")
    assert "length" not in str(refusal.value)


def test_a_model_that_takes_time_first_is_told_how_to_say_so(tmp_path):
    def forward(m, x):
        h, outputs = torch.zeros_like(x[0]), []
        for step in x:
            outputs.append(h := torch.tanh(h + step))
        return torch.stack(outputs)

    model, example, path = Lambda(forward), (noise(5, 9, 2),), tmp_path / "m.onnx"
    assert "the time axis 0" in " ".join(seqx.export(model, example, path).manifest.notes)
    assert not seqx.export(model, example, path, time_axis=0).manifest.notes


def test_a_fixed_window_is_reported_without_empty_phrases(tmp_path):
    def forward(m, x):
        if x.shape[1] != 6:
            raise AssertionError
        return x.mean(1)

    result = seqx.export(Lambda(forward), (noise(2, 6, 2),), tmp_path / "m.onnx")
    assert "fails with AssertionError. " in result.manifest.notes[0]
    assert "lengths" not in result.report.summary()
