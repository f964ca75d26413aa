import math

import pytest
import torch
from small_graphs import USUAL, Dice, assert_equal, computed, graph_of, sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.printer import show
from seqx.exporter.passes.value_ranges import value_range


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.Sub.of(ops.Mul.of(ops.Sigmoid.of(x), -2), 1), (-3, -1)),
        (lambda x: ops.Neg.of(ops.Softplus.of(build.transpose(x))), (-math.inf, 0)),
        (lambda x: ops.Log.of(ops.Sigmoid.of(x)), (-math.inf, 0)),
        (lambda x: build.cast(ops.Lt.of(x, 0), x.dtype), (0, 1)),
        (lambda x: ops.Add.of(ops.Tanh.of(x), build.constant(torch.tensor([1.0, 2.0, 5.0]))), (0, 6)),
    ],
)
def test_bounds_follow_from_the_ops(function, expected):
    assert value_range(function(sequence(3))) == expected


@pytest.mark.parametrize("function", [ops.Cumsum(1), lambda x: ops.Div.of(1, x)], ids=["sum", "divisor near 0"])
def test_a_bounded_argument_can_give_any_value(function):
    assert value_range(function(ops.Tanh.of(sequence(3)))) == (-math.inf, math.inf)


def random_value(dice, depth):
    if not depth:
        squashed = dice.choice([ops.Tanh, ops.Sigmoid]).of(sequence(3, name=dice.choice("xy")))
        return dice.choice([squashed, squashed, dice.weight(3)])
    x, y = (random_value(dice, depth - 1) for _ in range(2))
    forms = [op.of(x, y) for op in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum)]
    forms += [op.of(x) for op in (ops.Neg, ops.Relu, ops.Log)]
    return dice.choice([*forms, ops.Where.of(ops.Lt.of(x, y), y, x)])


def test_every_value_lies_within_its_range():
    bounded = 0
    for dice in map(Dice, range(60)):
        graph = graph_of(random_value(dice, 2))
        low, high = value_range(*graph.outputs)
        feeds = {node: 4 * value for node, value in dice.feeds(graph.inputs, USUAL).items()}
        (values,) = computed(graph.outputs, feeds, USUAL)
        values = values[~values.isnan()]
        assert_equal(values.clamp(low, high), values, show(graph))
        bounded += math.isfinite(high - low)
    assert bounded >= 30


def normalised(x, epsilon):
    return ops.Div.of(x, ops.Sqrt.of(ops.Add.of(ops.Mean.over(ops.Mul.of(x, x), [2]), epsilon)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, dice: ops.LayerNorm(1e-5)(x, dice.weight(3), dice.weight(3)),
        lambda x, dice: normalised(x, 1e-6),
        lambda x, dice: build.matmul(ops.Softmax(2)(x), dice.weight(3, 4)),
        lambda x, dice: ops.Mean.over(build.concat([ops.Tanh.of(x), ops.Sigmoid.of(x)], 1), [2]),
    ],
)
def test_the_bounds_that_need_a_size_hold(function):
    for dice in map(Dice, range(5)):
        graph = graph_of(function(sequence(3), dice))
        low, high = value_range(*graph.outputs)
        spikes = {node: (3 * value).exp() * value.sign() for node, value in dice.feeds(graph.inputs, USUAL).items()}
        (values,) = computed(graph.outputs, spikes, USUAL)
        assert -30 < low <= values.min() <= values.max() <= high < 30


def test_a_norm_with_no_epsilon_is_not_bounded():
    assert value_range(normalised(sequence(3), 0))[1] == torch.inf
