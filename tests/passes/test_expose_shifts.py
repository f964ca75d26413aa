from functools import reduce

import torch
from small_graphs import (
    USUAL,
    assert_keeps_values,
    assert_left_alone,
    assert_same_values,
    delayed,
    graph_of,
    sequence,
    zeros,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.streaming.expose_shifts import expose_shifts


def steps(x, start, stop):
    return build.narrow(x, 1, start, stop)


def test_a_trimmed_sequence_after_a_head_becomes_a_slice_of_the_whole():
    x = sequence(3)
    shifted = build.concat([zeros(BATCH, 2, 3), steps(x, 0, TIME - 2)], 1)
    assert expose_shifts(graph_of(shifted)).outputs == (delayed(x, 2),)


def test_a_difference_after_a_head_becomes_a_choice_by_position():
    x = sequence(3)
    differences = ops.Sub.of(steps(x, 1, TIME), steps(x, 0, TIME - 1))
    (output,) = expose_shifts(graph_of(build.pad(differences, 1, 1, 0))).outputs
    assert output.is_(ops.Where)
    assert output.args[2] is ops.Sub.of(x, delayed(x))


def test_a_short_sequence_that_mixes_its_steps_is_left_alone():
    assert_left_alone(expose_shifts, build.pad(ops.Softmax(1)(steps(sequence(3), 1, TIME)), 1, 1, 0))


def test_the_steps_that_are_made_up_divide_no_integer_by_zero():
    x = ops.Add.of(sequence(3, dtype=torch.int64), 1)
    graph = graph_of(build.pad(ops.Remainder.of(steps(x, 1, TIME), steps(x, 0, TIME - 1)), 1, 1, 0))
    after = expose_shifts(graph)
    assert after.outputs != graph.outputs
    assert_same_values(graph, after, [USUAL])


def random_graph(dice):
    x, missing = dice.pointwise(sequence(3)), dice.randint(1, 3)
    starts = [dice.randint(0, missing) for _ in range(dice.randint(1, 2))]
    short = reduce(ops.Sub.of, [dice.pointwise(steps(x, start, TIME - missing + start)) for start in starts])
    head = dice.choice([zeros(1, 1, 1), dice.weight(1, missing, 3), steps(x, 0, 1)])
    return graph_of(build.concat([build.expand(head, (BATCH, missing, 3)), short], 1))


def test_values_are_kept():
    assert_keeps_values(expose_shifts, random_graph, 40, sizes=[USUAL, {BATCH: 1, TIME: 3}])
