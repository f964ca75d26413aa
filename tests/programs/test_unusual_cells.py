"""Loops with less common operations run as programs, and give what PyTorch does."""

from dataclasses import dataclass

import pytest
import torch
from exporting import assert_close, noise
from unusual_cells import STEPS, Looped

import seqx
from seqx.exporter import pipeline
from seqx.runtime.programs.report import loops_of

LEFT = {"wide": "it computes in float64"}


@dataclass
class Unchecked:
    """In place of the export's own check, whose long sequences are slow and add nothing here."""

    file: str = ""
    passed: bool = True


@pytest.mark.parametrize("name", STEPS)
def test_the_loop(name, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "check", lambda *args, **options: Unchecked())
    torch.manual_seed(0)
    model, x = Looped(name).eval(), noise(3, 11, 8)
    seqx.export(model, (x[:2, :5],), path := tmp_path / "m.onnx")
    ((_, obstacle),) = loops_of(path)
    assert LEFT[name] in obstacle if name in LEFT else obstacle is None
    assert_close(seqx.Session(path).run(x.numpy()), model(x))
