"""What a user is told when a model cannot be exported."""

import importlib.util
import re
import sys

import numpy as np
import pytest
import torch
from exporting import Lambda, noise
from torch.nn import functional as F

import seqx
from seqx.exporter.ir import ops


def refusal(function, tmp_path, **options):
    with pytest.raises(seqx.ExportError) as caught:
        seqx.export(Lambda(function, total=noise(5)), (noise(2, 8, 5),), tmp_path / "m.onnx", **options)
    assert not (tmp_path / "m.onnx").exists()
    return caught.value


def lines_named(error, function):
    """Counted from the function's first."""
    return [int(line) - function.__code__.co_firstlineno for line in re.findall(r"test_refusals\.py:(\d+)", str(error))]


def has_many_obstacles(m, x):
    x = x + torch.randn_like(x)
    m.total.add_(x.mean((0, 1)))
    x = x * np.sqrt(x.abs().mean().item())
    x = x.cumsum(1) if x.mean() > 0 else x
    x = torch.from_numpy(x.numpy() * 2) + x
    return torch.linalg.eigvalsh(x.mT @ x)


def test_every_obstacle_is_listed_once(tmp_path):
    assert lines_named(refusal(has_many_obstacles, tmp_path), has_many_obstacles) == [1, 2, 3, 5, 6]


def test_an_obstacle_for_onnx_alone_is_not_listed_for_torchscript(tmp_path):
    assert lines_named(refusal(has_many_obstacles, tmp_path, format="torchscript"), has_many_obstacles) == [1, 2, 3, 5]


def test_rounding_to_float8_is_named(tmp_path):
    assert "rounds to torch.float8_e4m3fn" in str(refusal(lambda m, x: x.to(torch.float8_e4m3fn).float(), tmp_path))


def test_a_condition_that_torch_notes_is_blamed_on_the_models_line(tmp_path):
    def function(m, x):
        y = F.fold(x.mT[:, :4], (3, x.shape[1] // 2 + 1), 2)
        y = torch.broadcast_shapes(x.shape, (2, 8, 5))[0] * y
        return y.exp()

    error = refusal(function, tmp_path, max_length=50)
    assert set(re.findall(r"(\w+\.py):\d+", str(error))) == {"test_refusals.py"}
    assert set(lines_named(error, function)) <= {1, 2}


def test_a_line_of_a_package_is_said_to_be_one(tmp_path, monkeypatch):
    (file := tmp_path / "site-packages/noisy/layers.py").parent.mkdir(parents=True)
    file.write_text("def forward(m, x):\n    return x + x.new_empty(5).normal_()\n")
    spec = importlib.util.spec_from_file_location("noisy_layers", file)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert re.match(
        r"layers\.py:2 draws random.*\nlayers\.py belongs to the package noisy", str(refusal(module.forward, tmp_path))
    )


def test_a_fault_of_seqx_names_the_models_line_and_its_own(tmp_path, monkeypatch):
    def function(m, x):
        return x.cos()

    monkeypatch.setattr(ops.Cos, "onnx", lambda *args: [][0])
    error = refusal(function, tmp_path)
    assert lines_named(error, function) == [1]
    assert re.search(r"IndexError.*\n.* at seqx/exporter/\S+\.py:\d+", str(error))
    assert isinstance(error.__cause__, IndexError)
