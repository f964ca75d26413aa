"""A loop's record comes only from a trace, and has no values until it is lifted. So PyTorch is the reference here."""

from contextlib import nullcontext

import pytest
import torch
from exporting import Lambda, noise
from small_graphs import Dice, assert_equal, computed, nodes_of, sequence

from seqx.errors import ExportError
from seqx.exporter.capture.recorder import Recorder, Way
from seqx.exporter.example import Example
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import walk
from seqx.exporter.ir.printer import show
from seqx.exporter.ir.verify import verify


def lifted(function):
    model = Lambda(lambda self, x: function(x))
    example = Example.of(model, (noise(2, 8, 3),), 1, None)
    return Recorder(model, example, None, nullcontext()).trace(Way()).graph


def assert_computes(graph, function, lengths=(3, 4, 11)):
    verify(graph)
    for length in lengths:
        x = noise(3, length, 3)
        assert_equal(
            computed(graph.outputs, {graph.inputs[0]: x}, {BATCH: 3, TIME: length}), [function(x)], show(graph)
        )


def only_scan(function):
    assert_computes(graph := lifted(function), function)
    (scan,) = nodes_of(graph, ops.Scan)
    return scan


def test_a_loop_becomes_a_scan_with_its_carry_and_its_sequence():
    def function(x):
        h, every = torch.ones_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = torch.tanh(h + x[:, t])
            every.append(h)
        return torch.stack(every, 1)

    scan = only_scan(function)
    assert scan.op.count == TIME
    assert scan.args == (build.full(1, (BATCH, 3), torch.float32), build.move_axis(sequence(3), 1, 0))


def test_a_first_step_that_differs_is_computed_before_the_scan():
    def function(x):
        h = None
        for t in range(x.shape[1]):
            h = x[:, t].cos() if h is None else torch.tanh(h + x[:, t])
        return h

    initial = only_scan(function).args[0]
    assert any(node.is_(ops.Cos) for node in walk([initial]))


def test_a_slice_that_was_written_two_steps_ago_is_carried():
    def function(x):
        y = x.clone()
        for t in range(2, x.shape[1]):
            y[:, t] = torch.tanh(y[:, t - 2] + x[:, t])
        return y

    scan = only_scan(function)
    assert (len(scan.op.body.carries), scan.op.count) == (2, TIME)


def test_a_loop_of_fixed_length_is_left_unrolled():
    def function(x):
        for _ in range(3):
            x = x.sin()
        return x

    assert lifted(function).outputs == (ops.Sin.of(ops.Sin.of(ops.Sin.of(sequence(3)))),)


def test_indexing_a_tensor_that_changes_as_a_whole_is_refused():
    def function(x):
        for t in range(x.shape[1]):
            x = x + x[:, t].unsqueeze(1)
        return x

    with pytest.raises(ExportError, match="changes as a whole"):
        lifted(function)


def random_function(dice):
    start, is_backward, writes, is_first_special = dice.randint(0, 1), dice.chance(0.3), dice.chance(), dice.chance(0.3)
    lag, decay, squash = dice.randint(0, start), dice.tensor(3), dice.choice([torch.tanh, torch.sin])

    def function(x):
        h, y, every = None if is_first_special else x[:, 0] * 2, torch.zeros_like(x), []
        steps = range(start, x.shape[1])
        for t in reversed(steps) if is_backward else steps:
            h = x[:, t].cos() if h is None else squash(h * decay + x[:, t - lag])
            if writes:
                y[:, t] = h
            else:
                every.append(h)
        return (y if writes else torch.stack(every, 1)) + h.unsqueeze(1)

    return function


@pytest.mark.parametrize("seed", range(12))
def test_a_random_loop_becomes_one_scan_with_its_values(seed):
    assert only_scan(random_function(Dice(seed))).op.body.carries
