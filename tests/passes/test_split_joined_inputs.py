import pytest
from small_graphs import assert_left_alone, assert_same_values, graph_of, nodes_of, sequence, states_of, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import walk
from seqx.exporter.passes.hoist import hoist
from seqx.exporter.passes.split_joined_inputs import split_joined_inputs


def cell(order, width=40):
    matrix = ops.Mul.of(weight(len(order) * width, width), 0.1)

    def step(h, x):
        parts = {"h": h, "x": x, "a": ops.Abs.of(x), "t": ops.Tanh.of(h)}
        return ops.Tanh.of(build.matmul(build.concat([parts[key] for key in order], h.rank - 1), matrix))

    return states_of(step, sequence(width))


@pytest.mark.parametrize("order", ["xh", "hx", "xha", "htax"])
def test_only_the_state_s_weights_stay_in_the_loop(order):
    before = graph_of(cell(order))
    after = hoist(split_joined_inputs(before), set())
    (scan,) = nodes_of(after, ops.Scan)
    depths = [node.args[1].shape[0] for node in walk(scan.op.inner) if node.is_(ops.Matmul)]
    assert depths == [80 if "t" in order else 40]
    assert_same_values(before, after)


def test_a_small_product_and_one_of_states_alone_stay_whole():
    assert_left_alone(split_joined_inputs, cell("xh", width=4))
    assert_left_alone(split_joined_inputs, cell("ht"))
