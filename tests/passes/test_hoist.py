import pytest
import torch
from small_graphs import assert_keeps_values, graph_of, loop, nodes_of, sequence, states_of, weight, zeros

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.node import walk
from seqx.exporter.ir.verify import verify
from seqx.exporter.passes.hoist import hoist, wide_recurrences


def hoisted(graph):
    return hoist(graph, set())


def inside(scan):
    return {type(node.op) for node in walk(scan.op.inner) if node.args and not node.is_constant}


def test_work_that_needs_no_carry_leaves_the_loop():
    every = states_of(lambda h, x: ops.Tanh.of(ops.Add.of(h, build.matmul(x, weight(3, 3)))), sequence(3))
    graph = hoisted(graph_of(every))
    (scan,) = nodes_of(graph, ops.Scan)
    assert inside(scan) == {ops.Add, ops.Tanh}
    assert len(nodes_of(graph, ops.Matmul)) == 1


def test_a_linear_carry_becomes_a_recurrence():
    graph = hoisted(graph_of(states_of(lambda h, x: ops.Add.of(ops.Mul.of(ops.Sigmoid.of(x), h), x), sequence(3))))
    assert [type(node.op) for node in nodes_of(graph, ops.Scan, ops.Recurrence)] == [ops.Recurrence]


def test_a_carry_that_only_remembers_the_input_needs_no_loop():
    every, _ = loop(lambda earlier, x: (x, ops.Sub.of(x, earlier)), [zeros(BATCH, 3)], sequence(3))
    assert not nodes_of(hoisted(graph_of(every)), ops.Scan, ops.Recurrence)


@pytest.mark.parametrize(("feed_each_other", "carries"), [(False, [1, 1]), (True, [2])])
def test_carries_share_a_loop_only_if_they_feed_each_other(feed_each_other, carries):
    def step(g, h, x):
        g = ops.Tanh.of(ops.Add.of(ops.Add.of(g, h) if feed_each_other else g, x))
        return g, ops.Sin.of(ops.Add.of(h, g)), h

    graph = hoisted(graph_of(*loop(step, [zeros(BATCH, 3)] * 2, sequence(3))))
    assert [len(scan.op.body.carries) for scan in nodes_of(graph, ops.Scan)] == carries


def test_a_wide_linear_loop_is_opened_unless_it_must_stay_whole():
    def step(h, x):
        h = ops.Add.of(ops.Mul.of(h, 0.5), ops.Mul.of(build.unsqueeze(x, 1), build.unsqueeze(x, 2)))
        return h, build.squeeze(ops.Sum.over(h, [2]), 2)

    graph = graph_of(loop(step, [zeros(BATCH, 80, 80)], sequence(80))[0])
    wide = wide_recurrences(hoisted(graph))
    assert wide == {scan.op.body for scan in nodes_of(graph, ops.Scan)}
    (scan,) = nodes_of(hoist(graph, wide), ops.Scan, ops.Recurrence)
    assert inside(scan) >= {ops.Mul, ops.Add, ops.Sum}


def random_graph(dice):
    count = dice.randint(1, 3)

    def step(*given):
        known, nexts = list(given), []
        for h in given[:count]:
            drive, gate = dice.pointwise(dice.choice(known)), ops.Sigmoid.of(dice.pointwise(given[-1]))
            forms = [
                drive,
                ops.Add.of(dice.either_way(ops.Mul, gate, h), drive),
                ops.Add.of(h, ops.Mul.of(gate, ops.Sub.of(drive, h))),
                ops.Tanh.of(ops.Add.of(build.matmul(h, dice.weight(3, 3)), ops.Softmax(1)(drive))),
                ops.Where.of(ops.Lt.of(gate, 0.5), drive, ops.Add.of(h, drive)),
            ]
            nexts.append(dice.choice(forms))
            known.append(nexts[-1])
        return *nexts, ops.Add.of(dice.choice(known), dice.choice(nexts))

    initial = [dice.choice([zeros(BATCH, 3), build.graph_input("h", (BATCH, 3), torch.float32)]) for _ in range(count)]
    return graph_of(*loop(step, initial, sequence(3)))


def shape_of_loops(graph):
    return [len(walk(scan.op.inner)) for scan in nodes_of(graph, ops.Scan)]


def test_values_are_kept():
    def if_it_moves_work(graph):
        """Every loop is built anew, which alone is no change."""
        after = hoisted(graph)
        verify(after)
        return graph if shape_of_loops(after) == shape_of_loops(graph) else after

    assert_keeps_values(if_it_moves_work, random_graph, 50)
