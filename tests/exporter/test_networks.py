"""Which op a layer of nn.LSTM or nn.GRU becomes."""

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types

import seqx


def network(kind, hidden):
    torch.manual_seed(0)
    return Lambda(lambda m, x: m.layer(x)[0], layer=getattr(torch.nn, kind)(20, hidden, batch_first=True))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("hidden", "options", "prefix"), [(37, {}, "Fused"), (37, {"inline": True}, ""), (400, {}, "Fused")], ids=str
)
def test_layers_are_fused_and_run_without_the_kernels_too(kind, hidden, options, prefix, tmp_path):
    model, x, path = network(kind, hidden), noise(3, 40, 20), tmp_path / "m.onnx"
    export_and_compare(model, x, path, **options)
    assert [op for op in op_types(path) if op.endswith(kind)] == [prefix + kind]
    assert seqx.Session(path).kernels or not prefix  # programs may take the nodes around an inlined layer
    assert_close(seqx.Session(path, kernels=False).run(x.numpy()), model(x))


def test_a_fused_layer_can_be_stored_in_float16(tmp_path):
    model, x = network("LSTM", 64), noise(3, 40, 20)
    report = seqx.quantize(seqx.export(model, (x,), tmp_path / "m.onnx").path, tmp_path / "q.onnx", "fp16")
    assert list(report.bits.values()) == [16, 16] and "FusedLSTM" in op_types(report.path)
    assert_close(seqx.Session(report.path).run(x.numpy()), model(x), tolerance=2e-3)
