"""Once a stream of hops is under way, its masks are settled as its step is compiled."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from program_graphs import serialized, session, typed
from torch import nn

import seqx
from seqx.runtime.programs.splicing import with_programs


@pytest.mark.parametrize(
    ("op", "other", "is_settled"),
    [("Less", 9, True), ("Less", 16, False), ("Equal", 14, True), ("Equal", 15, False), ("LessOrEqual", 60, True)],
)
def test_a_mask_is_settled_only_if_the_bounds_decide_it(op, other, is_settled):
    links = [("Mul", ["position", "three"], "steps"), (op, ["steps", "other"], "mask"), ("Neg", ["x"], "a")]
    links += [("Where", ["mask", "a", "x"], "b"), ("Tanh", ["b"], "c"), ("Exp", ["c"], "d"), ("Neg", ["d"], "y")]
    constants = [numpy_helper.from_array(np.array(n, np.int64), name) for name, n in (("three", 3), ("other", other))]
    inputs = [typed("x", [2]), helper.make_tensor_value_info("position", onnx.TensorProto.INT64, [2])]
    nodes = [helper.make_node(kind, given, [output]) for kind, given, output in links]
    model = serialized(helper.make_graph(nodes, "main", inputs, [typed("y", [2])], constants))
    program = with_programs(model, Path(), {}, bounds={"position": (5, 20)})
    compiled = program.model if program else model
    assert (len(onnx.load_from_string(compiled).graph.node) == 1) == is_settled
    for position in range(5, 21):
        feeds = {"x": np.array([1, 2], np.float32), "position": np.array([position, 25 - position])}
        np.testing.assert_allclose(session(compiled).run(None, feeds), session(model).run(None, feeds), rtol=1e-6)


def test_single_hops_are_right_from_the_first_to_the_flush(tmp_path):
    torch.manual_seed(0)
    first = nn.Conv1d(1, 8, 8, 4, padding=4, padding_mode="reflect")
    model = nn.Sequential(
        first, nn.ELU(), nn.Conv1d(8, 8, 3, padding=2, dilation=2, groups=8), nn.ConvTranspose1d(8, 1, 8, 4, 2)
    )
    x = torch.randn(2, 1, 120)
    opened = seqx.Session(seqx.export(model, (x,), tmp_path / "m.onnx", time_axis=2).path, threads=1)
    stream = opened.stream(2)
    for _ in range(2):
        parts = [*(stream.feed(hop.numpy()) for hop in x.split(4, 2)), stream.flush()]
        np.testing.assert_allclose(np.concatenate(parts, 2), model(x).detach(), atol=1e-5)
    assert opened.engine._compiler.steps[2] is not None
