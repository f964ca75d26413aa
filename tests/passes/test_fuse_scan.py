from functools import reduce

import pytest
from small_graphs import (
    USUAL,
    assert_keeps_values,
    assert_left_alone,
    assert_same_values,
    fused,
    graph_of,
    nodes_of,
    sequence,
    states_of,
    weight,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.passes.fuse_scan import fuse_linear_recurrences, fuse_selective_scans
from seqx.ops.signatures import LINEAR_RECURRENCE, MULTI_HEAD_SCAN, SELECTIVE_SCAN


def recurrence(a, b):
    """Every state and the last, for a and b that have the batch first."""
    a, b = (build.move_axis(x, 1, 0) for x in (a, b))
    every, last = build.results(ops.Recurrence()(a, b, build.graph_input("h", b.shape[1:], b.dtype)))
    return build.move_axis(every, 0, 1), last


def factors(shapes):
    """dt, A, x, B and C, each with the axes that it varies along."""
    dt, x, B, C = (sequence(*shapes[name], name=name) for name in ("dt", "x", "B", "C"))
    return ops.Softplus.of(dt), ops.Neg.of(ops.Exp.of(weight(*shapes["A"]))), x, B, C


PER_CHANNEL = {"dt": (3, 1), "A": (3, 4), "x": (3, 1), "B": (1, 4), "C": (1, 4)}
PER_HEAD = {"dt": (2, 1, 1), "A": (2, 1, 1), "x": (2, 3, 1), "B": (2, 1, 4), "C": (2, 1, 4)}


def read_out(decay, drive, C):
    every, last = recurrence(decay, drive)
    return ops.Sum.over(ops.Mul.of(every, C), [every.rank - 1]), last


def selective(dt, A, x, B, C):
    return read_out(ops.Exp.of(ops.Mul.of(dt, A)), ops.Mul.of(ops.Mul.of(dt, x), B), C)


@pytest.mark.parametrize(("shapes", "expected"), [(PER_CHANNEL, SELECTIVE_SCAN), (PER_HEAD, MULTI_HEAD_SCAN)])
def test_the_axes_of_the_decay_choose_the_op(shapes, expected):
    graph = fuse_selective_scans(graph_of(*selective(*factors(shapes))))
    signature, given = fused(graph)
    assert signature is expected
    assert all(build.input_name(build.unviewed(given[name])[0]) == name for name in ("x", "B", "C"))
    assert not nodes_of(graph, ops.Recurrence, ops.Exp)


def test_the_softplus_and_the_bias_of_the_step_size_go_into_the_op():
    dt, bias = sequence(3, name="dt"), weight(3)
    graph = graph_of(*selective(build.unsqueeze(ops.Softplus.of(ops.Add.of(dt, bias)), 3), *factors(PER_CHANNEL)[1:]))
    _, given = fused(after := fuse_selective_scans(graph))
    assert (given["dt"], given["dt_bias"], given["softplus"]) == (dt, bias, 1)
    assert_same_values(graph, after, [USUAL])


def test_a_drive_without_the_step_size_is_left_alone():
    dt, A, x, B, C = factors(PER_CHANNEL)
    assert_left_alone(fuse_selective_scans, *read_out(ops.Exp.of(ops.Mul.of(dt, A)), ops.Mul.of(x, B), C))


def random_selective_scan(dice):
    dt, A, x, B, C = factors(dice.choice([PER_CHANNEL, PER_HEAD]))
    if dice.chance():
        dt = ops.Softplus.of(ops.Add.of(dt.args[0], dice.weight(*dt.shape[2:])))
    drive = reduce(ops.Mul.of, dice.shuffled([dt, dice.pointwise(x), B]))
    every, last = recurrence(ops.Exp.of(dice.either_way(ops.Mul, dt, A)), drive)
    summed = ops.Sum.over(dice.either_way(ops.Mul, every, C), [every.rank - 1])
    return graph_of(dice.choice([summed, build.matmul(every, build.transpose(C))]), last)


def test_fusing_selective_scans_keeps_values():
    assert_keeps_values(fuse_selective_scans, random_selective_scan, 8, sizes=[USUAL])


def test_any_recurrence_has_its_other_axes_merged_into_channels():
    graph = fuse_linear_recurrences(graph_of(*recurrence(sequence(2, 1, name="a"), sequence(2, 3))))
    signature, given = fused(graph)
    assert signature is LINEAR_RECURRENCE
    assert [given[name].shape for name in ("a", "b", "past")] == [(BATCH, TIME, 6), (BATCH, TIME, 6), (BATCH, 6)]
    assert [output.shape for output in graph.outputs] == [(BATCH, TIME, 2, 3), (BATCH, 2, 3)]


def test_a_loop_that_was_not_opened_is_left_alone():
    assert_left_alone(fuse_linear_recurrences, states_of(ops.Add.of, sequence(3)))


def random_recurrence(dice):
    widths = dice.sample([1, 2, 3], dice.randint(0, 3))
    order = dice.shuffled([0, *range(2, 2 + len(widths))])
    a = ops.Sigmoid.of(sequence(*(dice.choice([1, width]) for width in widths), name="a"))
    a, b = (build.view(x, [order[0], 1, *order[1:]]) for x in (a, sequence(*widths)))
    return graph_of(*recurrence(a, b))


def test_fusing_linear_recurrences_keeps_values():
    assert_keeps_values(fuse_linear_recurrences, random_recurrence, 30)
