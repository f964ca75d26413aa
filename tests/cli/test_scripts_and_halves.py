"""TorchScript files and half-precision code as sources."""

import pytest
import torch
from exporting import assert_close
from torch import nn

import seqx
from seqx.cli import execute

HALF = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.half()).cumsum(1)

def build():
    return Net(4, 4).half()
"""


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10)

    def forward(self, tokens):
        return self.head(self.embed(tokens).cumsum(1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_file_is_run_only_when_trusted(tmp_path, capsys):
    model, source, out = Scores().bfloat16(), str(tmp_path / "s.pt"), str(tmp_path / "m.onnx")
    torch.jit.save(torch.jit.script(model), source)
    assert execute(["export", source, "-o", out]) != 0
    assert "--trust-code" in capsys.readouterr().err
    assert execute(["export", source, "--trust-code", "-o", out]) == 0
    tokens = torch.randint(10, (2, 30))
    assert_close(seqx.Session(out).run(tokens.numpy()), model.float()(tokens))


def test_half_precision_code_and_inputs(tmp_path, capsys):
    (tmp_path / "halved.py").write_text(HALF)
    source, out = f"{tmp_path / 'halved.py'}:build", str(tmp_path / "m.onnx")
    assert execute(["export", source, "--input", "x:float16[batch,time,4]", "-o", out]) == 0
    manifest = seqx.Session(out).manifest
    assert "float16 to float32" in manifest.notes[0]
    assert [spec.dtype for spec in (*manifest.inputs, *manifest.outputs)] == ["float32"] * 2
    assert execute(["check", out, source, "--quick"]) == 0, capsys.readouterr()
