"""Calling an op gives the values of the node that `make` gives, which is not simplified."""

import math

import pytest
import torch
from small_graphs import SMALLEST, USUAL, Dice, assert_equal, computed, graph_of, sequence, weight, zeros

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static, product, with_size
from seqx.exporter.ir.node import make
from seqx.exporter.ir.printer import show
from seqx.exporter.ir.verify import verify


def x_and_y():
    return sequence(4), sequence(4, name="y")


def filled(number):
    return build.full(number, (1, 1, 1), torch.float32)


SHORTCUTS = {
    "0 + x": lambda x, y: (ops.Add(), [filled(0), x], x),
    "x - 0": lambda x, y: (ops.Sub(), [x, filled(0)], x),
    "x / 1": lambda x, y: (ops.Div(), [x, filled(1)], x),
    "min with infinity": lambda x, y: (ops.Minimum(), [x, filled(math.inf)], x),
    "square": lambda x, y: (ops.Pow(), [x, filled(2)], ops.Mul.of(x, x)),
    "silu": lambda x, y: (ops.Mul(), [ops.Sigmoid.of(x), x], ops.Silu.of(x)),
    "positive softplus": lambda x, y: (ops.Maximum(), [ops.Softplus.of(x), filled(0)], ops.Softplus.of(x)),
    "known condition": lambda x, y: (ops.Where(), [build.full(False, x.shape, torch.bool), x, y], y),
    "one choice": lambda x, y: (ops.Where(), [ops.Lt.of(x, y), x, x], x),
    "cast of a number": lambda x, y: (ops.Cast(torch.int64), [filled(-2.5)], build.full(-2, (1, 1, 1), torch.int64)),
    "two flips": lambda x, y: (ops.Flip(1), [ops.Flip(1)(x)], x),
    "slice of a join": lambda x, y: (ops.Narrow(2, 4, 8), [build.concat([x, y], 2)], y),
    "empty product": lambda x, y: (ops.Prod((2,)), [zeros(1, 1, 0)], filled(1)),
    "outer product": lambda x, y: (ops.Matmul(), [sequence(1), weight(1, 4)], ops.Mul.of(sequence(1), weight(1, 4))),
}


def assert_simplified_rightly(op, args, dice):
    plain, simple = make(op, tuple(args)), op(*args)
    verify(graph_of(simple))
    for sizes in (USUAL, SMALLEST):
        got, want = computed([simple, plain], dice.feeds(graph_of(plain).inputs, sizes), sizes)
        assert_equal(got, want, f"{show(graph_of(plain))}\n\nbecame\n\n{show(graph_of(simple))}")


@pytest.mark.parametrize("case", SHORTCUTS)
def test_a_shortcut_is_taken_and_keeps_the_values(case):
    op, args, expected = SHORTCUTS[case](*x_and_y())
    assert op(*args) is expected
    assert_simplified_rightly(op, args, Dice(0))


@pytest.mark.parametrize(("op", "number"), [(ops.Sub, 0), (ops.Div, 1), (ops.Pow, 1), (ops.Mul, 0)])
def test_a_first_operand_that_is_not_neutral_stays(op, number):
    assert op.of(number, sequence(4)).args == (filled(number), sequence(4))


def test_slices_of_slices_and_of_joins_keep_their_values():
    for dice in map(Dice, range(20)):
        x = dice.choice([sequence(12), build.concat([*x_and_y(), sequence(4, name="z")], 2)])
        for _ in range(2):
            start, stop = sorted(dice.sample(range(x.shape[2] + 1), 2))
            assert_simplified_rightly(cut := ops.Narrow(2, start, stop, dice.randint(1, 2)), [x], dice)
            x = cut(x)


def random_call(dice, x):
    axis, size = dice.choice(list(enumerate(x.shape)))
    start = dice.randint(0, size - 1) if is_static(size) else dice.choice([0, size - 1])
    stop = dice.randint(start + 1, size) if is_static(size) else size
    kept = [place for place in range(x.rank) if x.shape[place] != 1]
    joined = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    calls = [
        (ops.View(tuple(dice.shuffled([*kept, None]))), [x]),
        (ops.Reshape(joined), [x]),
        (ops.Reshape((1, *x.shape)), [x]),
        (ops.Expand(tuple(2 if size == 1 else size for size in x.shape)), [x]),
        (ops.Narrow(axis, start, stop, dice.randint(1, 2) if is_static(size) else 1), [x]),
        (ops.Concat(axis), dice.shuffled([x, ops.Tanh.of(x), zeros(*with_size(x.shape, axis, dice.randint(0, 1)))])),
        (ops.Flip(axis), [x]),
        (ops.Sum((axis,)), [x]),
    ]
    return dice.choice(calls)


def test_chains_of_layout_ops_keep_their_values():
    simplified = 0
    for dice in map(Dice, range(60)):
        x = sequence(*dice.choice([(4,), (1, 4)]))
        for _ in range(5):
            op, args = random_call(dice, x)
            if (x := op(*args)) is not make(op, tuple(args)):
                assert_simplified_rightly(op, args, dice)
                simplified += 1
    assert simplified >= 100
