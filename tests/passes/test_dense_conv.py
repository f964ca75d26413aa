"""Convolutions with channels last, and batch norms within their weights."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import seqx
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.interpret import Interpreter
from seqx.exporter.ir.node import workspace
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.verify import verify
from seqx.exporter.passes import fuse_dense_conv
from seqx.exporter.passes.fold_into_conv import fold_into_conv


def by_panels(x, weight, bias, columns, taps, stride, dilation):
    """DenseConv, as docs/ops.md states it."""
    matrix = weight.permute(0, 3, 2, 1).flatten(0, 1)[:columns]
    return torch.conv1d(x.mT, matrix, bias[:columns], stride, 0, dilation).mT


def values(graph, x):
    """With each fused node's value worked out beforehand."""
    given = {graph.inputs[0]: x}
    interpreter = Interpreter({BATCH: x.shape[0], TIME: x.shape[2]})
    for node in graph.nodes():
        if fused := node.as_(ops.Fused):
            given[node] = by_panels(*interpreter.run(node.args, given), **dict(fused.attributes))
    return interpreter.run(graph.outputs, given)[0]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(sizes=st.tuples(*[st.integers(1, 5)] * 3), pads=st.tuples(*[st.integers(-2, 6)] * 2), transposed=st.booleans())
def test_any_window_gives_the_same_values(sizes, pads, transposed):
    (width, stride, dilation), x = sizes, torch.randn(2, 3, 29)
    pads = (min(pads[0], width - 1), pads[1]) if transposed else pads  # it can only crop its start
    with workspace():
        source = build.graph_input("x", (BATCH, 3, 29), torch.float32)
        weight, bias = build.constant(torch.randn(3, 3, width)), build.constant(torch.randn(3))
        op = (
            ops.ConvTranspose((stride,), (pads,), (1,), 1)
            if transposed
            else ops.Conv((stride,), (pads,), (dilation,), 1)
        )
        graph = Graph((source,), (op(source, weight, bias),))
        fused = graph.rewrite(fuse_dense_conv._fuse)
        verify(fused)
        assert any(node.is_(ops.Fused) for node in fused.nodes())
        torch.testing.assert_close(values(fused, x), values(graph, x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", [ops.Conv, ops.ConvTranspose])
@pytest.mark.parametrize("case", ["folded", "read twice", "along time", "zero"])
def test_only_factors_for_each_channel_are_folded(kind, case):
    x, factors = torch.randn(2, 4, 9), torch.randn(1, 6, 1)
    with workspace():
        source = build.graph_input("x", (BATCH, 4, 9), torch.float32)
        weight = build.constant(torch.randn((6, 2, 3) if kind is ops.Conv else (4, 3, 3)))
        conv = kind((2,), ((1, 1),), (1,), 2)(source, weight, build.constant(torch.randn(6)))
        factors = torch.randn(1, 1, conv.shape[2]) if case == "along time" else factors * (case != "zero")
        y = ops.Add.of(ops.Mul.of(conv, build.constant(factors)), build.constant(torch.randn(1, 6, 1)))
        graph = Graph((source,), (y, conv) if case == "read twice" else (y,))
        folded = fold_into_conv(graph)
        assert folded.outputs[0].is_(kind) == (case == "folded")
        torch.testing.assert_close(values(folded, x), values(graph, x), atol=1e-5, rtol=1e-5)


def test_a_decoder_keeps_its_channels_last_throughout(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 40, 5, padding=2), nn.BatchNorm1d(40), nn.ELU(0.5), nn.ConvTranspose1d(40, 24, 8, 4, 2)
    model, x = (
        nn.Sequential(*layers, nn.Conv1d(24, 24, 3, dilation=2, groups=24), nn.Conv1d(24, 3, 3, stride=2)).eval(),
        torch.randn(2, 8, 30),
    )
    path = seqx.export(model, (x,), tmp_path / "m.onnx", time_axis=2, stateless=True, max_length=64).path
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert (
        kinds.count("DenseConv") == 3
        and kinds.count("Transpose") == 2
        and kinds.count("Elu") == kinds.count("DepthwiseConv") == 1
    )
    for kernels in (True, False):
        np.testing.assert_allclose(seqx.Session(path, kernels=kernels).run(x.numpy()), model(x).detach(), atol=1e-5)
