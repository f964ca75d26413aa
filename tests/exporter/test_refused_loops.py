"""Loops that cannot be followed. Each function takes a module, and x of [batch, time, 5]."""

import numpy as np
import pytest
import torch
from exporting import Lambda, noise

import seqx

REFUSED = []


def refused(advice):
    return lambda function: REFUSED.append(pytest.param(function, advice, id=function.__name__))


@refused("`gain` never settles")
def decays_in_python(m, x):
    h, gain = torch.zeros_like(x[:, 0]), 1.0
    for x_t in x.unbind(1):
        gain *= 0.9
        h = h + gain * x_t
    return h


@refused("enumerate")
def stops_with_a_list(m, x):
    return torch.stack([x_t * gain for x_t, gain in zip(x.unbind(1), [2] * 5000, strict=False)], 1)


@refused("one length alone")
def loops_with_while(m, x):
    t, h = 0, 0
    while t != x.shape[1]:
        t, h = t + 1, h + x[:, t]
    return h


@refused("NumPy")
def goes_through_numpy(m, x):
    return x + torch.from_numpy(np.cumsum(x.numpy(), 1))


@refused("early")
def breaks(m, x):
    for t in range(x.shape[1]):
        return x[:, t]


@refused("cumsum")
def growing_slice(m, x):
    return torch.stack([x[:, : t + 1].softmax(1)[:, -1] for t in range(x.shape[1])], 1)


@refused("passed in|pass it in")
def keeps_state_in_a_weight(m, x):
    m.h0.add_(x.mean((0, 1)))
    return x + m.h0


@refused("random")
def draws_noise(m, x):
    return x + torch.randn(5)


@pytest.mark.parametrize(("function", "advice"), REFUSED)
def test_refusal_names_the_line_and_the_fix(function, advice, tmp_path):
    with pytest.raises(seqx.ExportError, match=advice) as caught:
        seqx.export(Lambda(function, h0=noise(5)), (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=60)
    assert "test_refused_loops.py:" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_state_kept_outside_the_model_is_named_as_the_cause(tmp_path):
    totals = [0]

    def remembers(m, x):
        totals[0] += 1
        return x + totals[0]

    with pytest.raises(seqx.CheckError, match="state between calls"):
        seqx.export(Lambda(remembers), (noise(2, 9, 5),), tmp_path / "m.onnx")


def test_loop_with_a_fixed_count_is_not_unrolled_in_silence(tmp_path):
    model = Lambda(lambda m, x: torch.stack([x[:, t].exp() for t in range(6)], 1))
    manifest = seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx").manifest
    assert manifest.min_length == 6
    assert any("6 fixed steps" in note for note in manifest.notes)
