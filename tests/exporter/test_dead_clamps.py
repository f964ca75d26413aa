"""A clamp that only the path for one row or one step has. It sets no limit if its input can never reach it."""

import pytest
from exporting import Lambda, assert_close, noise
from torch.nn import functional as F

import seqx

DEAD = {
    "tanh at batch 1": lambda x: x.tanh().clamp(-10, 10) if len(x) == 1 else x.tanh(),
    "a layer norm at length 1": lambda x: (y := F.layer_norm(x, (5,)), y.clamp(max=3) if x.shape[1] == 1 else y)[1],
    "an RMS norm in the trace": lambda x: (y := F.rms_norm(x, (5,)), y if x.shape[1] == 1 else y.clamp(min=-3))[1],
}


def export(function, tmp_path):
    return seqx.export(Lambda(lambda m, x: function(x)), (noise(2, 9, 5),), tmp_path / "m.onnx").manifest


@pytest.mark.parametrize("name", DEAD)
def test_a_clamp_that_cannot_act_sets_no_limit(name, tmp_path):
    assert not export(DEAD[name], tmp_path).notes
    x = noise(1, 1, 5) * 1e6
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), DEAD[name](x))


def test_a_clamp_that_could_act_on_some_input_does(tmp_path):
    def function(x):
        y = F.layer_norm(x, (5,)) * x.abs().sqrt()
        return y.clamp(max=1e10) if x.shape[1] == 1 else y

    assert export(function, tmp_path).min_length == 2
