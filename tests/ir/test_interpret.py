import pytest
import torch
from small_graphs import SMALLEST, sequence, states_of

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.interpret import Interpreter, evaluate


def test_sizes_take_the_values_that_are_given():
    places = ops.Add.of(build.iota(TIME + 1), 10 * BATCH)
    assert evaluate(places, {BATCH: 2, TIME: 3}).tolist() == [20, 21, 22, 23]


def test_a_scan_takes_its_steps_in_order_and_each_is_observed():
    x, seen = sequence(), []
    every = states_of(lambda h, item: ops.Sub.of(item, h), x)
    interpreter = Interpreter({BATCH: 1, TIME: 3}, observe=lambda node, args: seen.append(type(node.op)))
    assert interpreter.run([every], {x: torch.tensor([[1.0, 10.0, 100.0]])})[0].tolist() == [[1, 9, 91]]
    assert seen.count(ops.Sub) == 3


@pytest.mark.parametrize(("precise", "expected"), [(False, 0), (True, 1)])
def test_a_precise_one_keeps_what_float32_rounds_away(precise, expected):
    x = sequence()
    difference = ops.Sub.of(ops.Add.of(x, 2**30), 2**30)
    assert Interpreter(SMALLEST, precise).run([difference], {x: torch.ones(1, 1)})[0].item() == expected
