"""Operations that have no lowering. x is [batch, time, 6]."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types

import seqx
from seqx.exporter.capture.opaque import translating
from seqx.exporter.ir.ops import Translation

EXAMPLE = (noise(2, 9, 6),)


def pointwise_in_a_loop(m, x):
    h, steps = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        h = (h + step.asinh()).asinh()
        steps.append(h)
    return torch.stack(steps, 1)


def test_a_pointwise_call_streams_and_leaves_a_loop(tmp_path):
    export_and_compare(Lambda(pointwise_in_a_loop), noise(3, 40, 6), tmp_path / "m.onnx")
    assert op_types(tmp_path / "m.onnx").count("Asinh") == 1
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 17
    export_and_compare(Lambda(pointwise_in_a_loop), noise(1, 40, 6), tmp_path / "m.onnx", step=True)


def test_a_call_with_a_dim_streams_unless_that_is_time(tmp_path):
    def exported(dim):
        model = Lambda(lambda m, x: x.mode(dim, keepdim=True).values + x)
        return seqx.export(model, EXAMPLE, tmp_path / "m.pt", format="torchscript").manifest

    assert exported(2).streamable
    assert "`mode` at test_opaque.py" in exported(1).no_stream_reason


def test_the_opset_rises_only_for_a_translation_that_needs_it(tmp_path):
    model = Lambda(lambda m, x: (x * 99).long() & (x.flip(2) * 99).long())
    manifest = export_and_compare(model, noise(3, 40, 6), tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 18
    assert any("The opset is 18, because `bitwise_and` at test_opaque.py" in note for note in manifest.notes)


def test_every_call_with_no_translation_is_named(tmp_path):
    model = Lambda(lambda m, x: torch.special.airy_ai(x) + torch.special.bessel_y0(x.abs()))
    with pytest.raises(seqx.ExportError, match=r"(?s)`special_airy_ai`.*`special_bessel_y0`.*TorchScript"):
        seqx.export(model, EXAMPLE, tmp_path / "m.onnx")
    assert seqx.export(model, EXAMPLE, tmp_path / "m.pt", format="torchscript").manifest.streamable


def translated_as(monkeypatch, body):
    """Stands in for torch.onnx, with a translation of asinh in ONNX's text form."""
    text = f'<ir_version: 8, opset_import: ["": 17]> g (float[a,b,c] x) => (float[a,b,c] y) {{ {body} }}'
    monkeypatch.setattr(translating, "translate", lambda *args: (Translation(ir.from_onnx_text(text)), ()))
    return Lambda(lambda m, x: x.asinh())


@pytest.mark.parametrize(
    ("body", "reason"), [("y = Atan(x)", "other results than PyTorch"), ("y = NoSuchOp(x)", "cannot load")]
)
def test_a_faulty_translation_is_refused(body, reason, monkeypatch, tmp_path):
    with pytest.raises(seqx.ExportError, match=rf"test_opaque.py:\d+ calls `asinh`, but .*{reason}"):
        seqx.export(translated_as(monkeypatch, body), EXAMPLE, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "taken", "rejected"),
    [
        ("z = Constant<value_float = 0.0>() n = IsNaN(x) w = Where(n, z, x) y = Asinh(w)", math.inf, math.nan),
        ("n = IsInf(x) z = Sub(x, x) w = Where(n, z, x) y = Asinh(w)", 1e30, -math.inf),
        ("h = Constant<value_float = 1e12>() w = Min(x, h) y = Asinh(w)", 1e8, 1e13),
    ],
)
def test_the_file_fails_on_values_that_its_translation_gets_wrong(body, taken, rejected, monkeypatch, tmp_path):
    model, x = translated_as(monkeypatch, body), noise(2, 5, 6)
    assert "The file fails if `asinh`" in seqx.export(model, EXAMPLE, tmp_path / "m.onnx").manifest.notes[0]
    session = seqx.Session(tmp_path / "m.onnx")
    x[1, 2, 3] = taken
    np.testing.assert_allclose(session.run(x), model(x), rtol=1e-5)
    x[1, 2, 3] = rejected
    with pytest.raises(seqx.SeqxError, match=r"`asinh` at test_opaque.py:\d+ gets NaN"):
        session.run(x)


def test_a_translation_that_is_wrong_at_other_lengths_fixes_the_length(monkeypatch, tmp_path):
    body = """n = Shape<start = 1, end = 2>(x) most = Constant<value_int = 200>() long = Greater(n, most)
              right = Asinh(x) y = Where(long, x, right)"""
    model = translated_as(monkeypatch, body)
    assert seqx.export(model, EXAMPLE, tmp_path / "m.onnx").manifest.max_length == 9
    assert_close(seqx.Session(tmp_path / "m.onnx").run(*EXAMPLE), model(*EXAMPLE))
