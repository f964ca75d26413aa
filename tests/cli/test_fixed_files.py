"""Every command on files with no time axis, no batch axis, a fixed size or a remainder."""

import json

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, noise
from torch import nn
from typer.testing import CliRunner

import seqx
from seqx.cli import app

WIDTH = 128
CASES = {
    "no time": (lambda m, x: m.head(x), (3, 2, WIDTH), None, "no time axis"),
    "no batch": (lambda m, x: m.head(x), (WIDTH,), {"x": (WIDTH,)}, "no time axis"),
    "a window": (lambda m, x: m.head(x + m.places), (3, 4, WIDTH), 1, "exactly 4 steps"),
    "three rows": (lambda m, x: m.head(x + m.places[:3, None]).cumsum(1), (3, 9, WIDTH), 1, "a batch of exactly 3"),
    "pairs": (lambda m, x: m.head(x[:, ::2] + x[:, 1::2]), (3, 10, WIDTH), 1, "a length that is a multiple of 2"),
}


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("name", CASES)
def test_every_command_takes_the_file(name, tmp_path):
    function, shape, time_axis, limit = CASES[name]
    torch.manual_seed(0)
    model, path = Lambda(function, head=nn.Linear(WIDTH, WIDTH), places=noise(4, WIDTH)), tmp_path / "m.onnx"
    seqx.export(model, (noise(*shape),), path, time_axis=time_axis)
    assert limit in command("inspect", path)
    command("check", path, "--report", tmp_path / "report.html")
    assert seqx.check(path, model).passed
    assert json.loads(command("bench", path, "--seconds", 0, "--json"))["prefill_seconds"] > 0
    np.save(tmp_path / "x.npy", x := noise(*shape, seed=1))
    command("run", path, tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert_close(np.load(tmp_path / "y.npy"), model(x))
    command("quantize", path, "-o", tmp_path / "q.onnx")
    assert_close(seqx.Session(tmp_path / "q.onnx").run(x), model(x), 0.05)
    command("package", path, "--target", "web", "-o", tmp_path / "web")
