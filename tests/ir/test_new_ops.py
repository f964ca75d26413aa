"""What it takes to add an op: a class and its lowering, or a signature."""

import pytest
import torch
from exporting import Lambda, export_and_compare, noise, op_types
from small_graphs import (
    assert_chunks_equal_one_pass,
    assert_equal,
    assert_left_alone,
    graph_of,
    nodes_of,
    sequence,
    zeros,
)

import seqx
from seqx.exporter import stages
from seqx.exporter.capture.lowerings import LOWERINGS
from seqx.exporter.ir import build, interpret, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.streaming.make_stateful import make_stateful
from seqx.ops.signatures import RMS_NORM, Signature, Tensor


class Shrink(ops.Elementwise):
    threshold: float

    def onnx(self, node, out):
        return out.writer.op("Shrink", *self.operands(node, out), lambd=self.threshold)

    def source(self, node, out, args):
        return f"torch.hardshrink({args[0]}, {self.threshold})"


def shrinking_cell(_, x):
    h, every = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = torch.tanh(h + torch.hardshrink(x[:, t], 0.75))
        every.append(h)
    return torch.stack(every, 1)


@pytest.fixture
def graphs(monkeypatch):
    """Adds the lowering, and collects the graph after each pass."""
    monkeypatch.setitem(LOWERINGS, "hardshrink", lambda x, lambd=0.5: Shrink(lambd)(x))
    found = {}
    with stages.watched_by(found.__setitem__):
        yield found


def test_a_new_primitive_leaves_its_loop_and_streams_in_onnx(graphs, tmp_path):
    export_and_compare(Lambda(shrinking_cell), noise(2, 30, 3), tmp_path / "cell.onnx")
    assert not nodes_of(graphs["lift_loops"], Shrink)
    assert [node.op for node in nodes_of(graphs["hoist"], Shrink)] == [Shrink(0.75)]
    assert "Shrink" in op_types(tmp_path / "cell.onnx")


@pytest.mark.filterwarnings("ignore:.*(jit|TorchScript).*deprecated")
def test_a_new_primitive_streams_in_torchscript(graphs, tmp_path):
    model, x = Lambda(shrinking_cell), noise(2, 30, 3)
    seqx.export(model, (x[:, :9],), tmp_path / "cell.pt", format="torchscript")
    module = torch.jit.load(tmp_path / "cell.pt")
    early, state = module(x[:, :7], torch.zeros(2, 3))
    late, _ = module(x[:, 7:], state)
    assert_equal(torch.cat([early, late], 1), model(x))
    assert nodes_of(graphs["make_stateful"], Shrink)


# Unlike the real ones, it has time first, its states before its sequence and in another order than they come back.
ECHO = Signature(
    "Echo",
    "",
    inputs=(
        Tensor("past_total", "batch, width"),
        Tensor("past_steps", "taps, batch, width"),
        Tensor("x", "time, batch, width"),
    ),
    outputs=(
        Tensor("y", "time, batch, 2 * width"),
        Tensor("present_steps", "taps, batch, width"),
        Tensor("present_total", "batch, width"),
    ),
    floats=("gain",),
    state="echo",
    reach="taps",
)
PAIRS = Signature(
    "Pairs", "", (Tensor("x", "*rows, width"),), (Tensor("ids", "*rows, (width + 1) / 2, count", "int64"),), ("count",)
)


def echo_in_pytorch(total, steps, x, gain):
    joined, sums = torch.cat([steps, x]), total + x.cumsum(0)
    return torch.cat([gain * joined[: len(x)], sums], 2), joined[len(x) :], sums[-1]


def echo(x, total=None):
    pasts = {"past_total": total or zeros(BATCH, 3), "past_steps": zeros(2, BATCH, 3)}
    return ops.Fused.of(ECHO, x=build.move_axis(x, 1, 0), gain=0.5, **pasts)


def test_a_signature_gives_the_shapes_and_types():
    node = echo(sequence(3))
    assert [result.shape for result in build.results(node)] == [(TIME, BATCH, 6), (2, BATCH, 3), (BATCH, 3)]
    assert node.op.reach(node) == 2
    pairs = ops.Fused.of(PAIRS, x=sequence(5), count=4)
    assert (pairs.shape, pairs.dtype) == ((BATCH, TIME, 3, 4), torch.int64)


def test_a_signature_says_which_attributes_are_needed():
    with pytest.raises(TypeError, match=r"Pairs takes \('count',\), not \('size',\)"):
        ops.Fused.of(PAIRS, x=sequence(5), size=4)


def test_a_signature_gives_the_states_and_how_they_are_passed_on(monkeypatch):
    monkeypatch.setattr(interpret, "_by_definition", lambda op, args: echo_in_pytorch(*args, **dict(op.attributes)))
    whole = graph_of(build.move_axis(build.result(echo(sequence(3)), 0), 0, 1))
    stateful = make_stateful(whole)
    assert {state.name: state.past.shape for state in stateful.states} == {"echo": (BATCH, 3), "echo2": (BATCH, 2, 3)}
    assert_chunks_equal_one_pass(whole, stateful)


def test_a_state_that_starts_from_a_later_step_does_not_stream():
    x = sequence(3)
    with pytest.raises(NotStreamable, match="looks ahead"):
        make_stateful(graph_of(*build.results(echo(x, build.select(x, 1, TIME - 1)))))


def test_an_op_without_state_streams_only_if_time_is_among_its_rows():
    assert_left_alone(make_stateful, ops.Fused.of(PAIRS, x=sequence(5), count=4))
    with pytest.raises(NotStreamable, match="mixes steps"):
        make_stateful(graph_of(ops.Fused.of(RMS_NORM, x=sequence(), weight=zeros(TIME), epsilon=0.1)))
