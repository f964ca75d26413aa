from small_graphs import assert_keeps_values, assert_left_alone, convolved, graph_of, nodes_of, sequence, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.passes.trim_padding import trim_padding


def first_steps(x):
    return build.narrow(x, 1, 0, TIME)


def test_padding_on_both_sides_and_a_slice_become_zeros_in_front():
    x, kernel = sequence(3), weight(2, 3, 4)
    graph = trim_padding(graph_of(first_steps(convolved(x, kernel, (3, 3)))))
    (conv,) = nodes_of(graph, ops.Conv)
    assert conv.op.pads == ((0, 0),)
    assert conv.args[0] is build.pad(build.transpose(x), 2, 3, 0)
    assert not nodes_of(graph, ops.Narrow)


def test_the_slice_moves_up_through_ops_that_leave_time_alone():
    x = sequence(3)
    padded = ops.Tanh.of(build.pad(x, 1, 0, 2))
    assert trim_padding(graph_of(first_steps(padded))).outputs == (ops.Tanh.of(x),)


def test_a_centred_convolution_is_left_alone():
    assert_left_alone(trim_padding, convolved(sequence(3), weight(2, 3, 3), (1, 1)))


def test_a_slice_stays_after_an_op_that_reads_the_padding():
    assert_left_alone(trim_padding, first_steps(ops.Softmax(1)(build.pad(sequence(3), 1, 0, 2))))


def random_graph(dice):
    x = sequence(2)
    for _ in range(dice.randint(1, 2)):
        width, dilation = dice.randint(2, 3), dice.randint(1, 2)
        reach = (width - 1) * dilation
        before = dice.choice([reach, reach, reach - 1])
        after = dice.randint(reach - before, reach)
        x = dice.pointwise(convolved(x, dice.weight(2, 2, width), (before, after), dilation=dilation))
        x = first_steps(x) if dice.chance() else x
    return graph_of(first_steps(x))


def test_values_are_kept():
    assert_keeps_values(trim_padding, random_graph, 40)
