"""Exported models, whose loops and steps a session turns into programs."""

import numpy as np
import onnx
import pytest
import torch
from exporting import Lambda, op_types
from torch import nn

import seqx
from seqx.cli import execute
from seqx.runtime import compiling
from seqx.runtime.model_file import read_model_file


class Cell(nn.Module):
    """Its first step is told by a test over the whole batch, as xLSTM's is."""

    def __init__(self, width=24):
        super().__init__()
        self.input, self.hidden, self.norm = nn.Linear(8, width), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        h = count = x.new_zeros(x.shape[0], self.hidden.in_features)
        outputs = []
        for t in range(x.shape[1]):
            gate = torch.sigmoid(self.norm(self.input(x[:, t]) + self.hidden(h)))
            h = torch.where(torch.all(count == 0), gate, h + gate * (1 - torch.tanh(h) ** 2))
            count = count + gate
            outputs.append(h / count)
        return torch.stack(outputs, 1)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, padding=2, groups=8)
        self.lstm, self.gru = nn.LSTM(8, 20, batch_first=True), nn.GRU(5, 7, batch_first=True, bidirectional=True)
        self.tanh, self.relu = (nn.RNN(5, 5, nonlinearity=kind, batch_first=True) for kind in ("tanh", "relu"))
        self.gate, self.out = nn.Linear(8, 56), nn.Linear(56, 16)

    def forward(self, x):
        y = self.lstm(nn.functional.silu(self.conv(x.mT)[..., : x.shape[1]].mT))[0]
        y = self.gru(self.relu(self.tanh(y.reshape(-1, 4, 5))[0])[0])[0].reshape(*x.shape[:2], -1).cumsum(-1)
        y = y * nn.functional.silu(self.gate(x))
        return self.out(nn.functional.rms_norm(y.unflatten(-1, (2, 28)), (28,)).flatten(2))


@pytest.fixture
def loaded(monkeypatch):
    """The op types of each graph that has been compiled."""
    graphs, compile_graph = [], compiling.with_programs

    def watched(*arguments):
        if compiled := compile_graph(*arguments):
            graphs.append([node.op_type for node in onnx.load_from_string(compiled.model).graph.node])
        return compiled

    monkeypatch.setattr(compiling, "with_programs", watched)
    return graphs


def exported(kind, path, seed=0):
    torch.manual_seed(seed)
    seqx.export(model := kind().eval(), (torch.randn(2, 5, 8),), path)
    x = torch.randn(3, 9, 8)
    return x.numpy(), model(x).detach().numpy()


def stepped(session, x):
    stream = session.stream(len(x))
    return np.concatenate([stream.feed(x[:, t : t + 1]) for t in range(x.shape[1])], 1)


def test_a_loop_becomes_a_program_and_the_file_keeps_its_scan(tmp_path, loaded, capsys):
    x, expected = exported(Cell, path := tmp_path / "m.onnx")
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    execute(["inspect", str(path)])
    assert "1 of 1 unfused loops run natively" in capsys.readouterr().out
    loaded.clear()
    session = seqx.Session(path)
    np.testing.assert_allclose(session.run(x), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(stepped(session, x), expected, rtol=1e-4, atol=1e-5)
    whole, step = loaded
    assert session.kernels and "Program" in whole and "Scan" not in whole and step == ["Program"]
    np.testing.assert_allclose(stepped(seqx.Session(path, kernels=False), x), expected, rtol=1e-4, atol=1e-5)
    assert len(loaded) == 2


def test_a_step_of_fused_layers_is_one_program(tmp_path, loaded):
    x, expected = exported(Layers, path := tmp_path / "m.onnx")
    np.testing.assert_allclose(stepped(seqx.Session(path), x), expected, rtol=1e-4, atol=1e-5)
    assert loaded[-1] == ["Program"] and {"Gate", "FusedLSTM", "FusedGRU", "RNN", "CausalConv"} <= set(op_types(path))


def test_a_large_file_keeps_its_other_weights_where_they_lie(tmp_path, loaded, monkeypatch):
    x, expected = exported(lambda: nn.Sequential(Cell(), nn.Linear(24, 4000)), path := tmp_path / "m.onnx")
    monkeypatch.setattr(compiling, "_SMALL_FILE", 0)
    compiled = compiling.Compiler(read_model_file(path), None, None).general()
    assert not compiled.loops and len(compiled.model) < path.stat().st_size / 2
    np.testing.assert_allclose(seqx.Session(path).run(x), expected, rtol=1e-4, atol=1e-5)


def test_sorting_puts_nan_first_and_keeps_the_order_of_equals(tmp_path, loaded):
    def both(m, x):
        return torch.cat([x.sort(dim=-1, stable=True, descending=way)[1] for way in (True, False)], -1).float()

    seqx.export(model := Lambda(both), (torch.randn(2, 5, 8),), path := tmp_path / "m.onnx")
    x = np.random.default_rng(0).choice(np.array([np.nan, np.inf, -np.inf, 3.4028235e38, 0, 1], np.float32), (3, 9, 8))
    np.testing.assert_array_equal(stepped(seqx.Session(path), x), model(torch.from_numpy(x)))
    assert loaded[-1] == ["Program"]


def test_a_step_is_not_compiled_from_a_file_that_has_been_replaced(tmp_path):
    x, expected = exported(Cell, path := tmp_path / "m.onnx")
    session = seqx.Session(path)
    exported(Cell, path, seed=1)
    np.testing.assert_allclose(stepped(session, x), expected, rtol=1e-4, atol=1e-5)
