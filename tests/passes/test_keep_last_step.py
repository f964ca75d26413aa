from small_graphs import assert_keeps_values, assert_left_alone, delayed, graph_of, sequence, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.passes.keep_last_step import keep_last_step


def last(x):
    return build.narrow(x, 1, TIME - 1, TIME)


def head(x):
    return ops.Softmax(2)(build.matmul(x, weight(3, 5)))


def test_the_head_runs_on_one_step_and_what_mixes_steps_on_all():
    sums = ops.Cumsum(1)(sequence(3))
    assert keep_last_step(graph_of(head(sums))).outputs == (head(last(sums)),)


def test_a_value_whose_other_steps_are_needed_is_computed_once():
    shared = ops.Tanh.of(sequence(3))
    sums = ops.Cumsum(1)(shared)
    assert keep_last_step(graph_of(ops.Add.of(shared, sums))).outputs == (ops.Add.of(last(shared), last(sums)),)


def test_an_output_without_time_is_left_alone():
    assert_left_alone(keep_last_step, ops.Mean.over(head(sequence(3)), [1]))


def random_graph(dice):
    known = [sequence(4)]
    for _ in range(5):
        x, y = known[-1], dice.choice(known)
        forms = [
            ops.Add.of(dice.pointwise(x), y),
            build.matmul(ops.Tanh.of(x), dice.weight(4, 4)),
            dice.choice([ops.Cumsum, ops.Softmax, ops.Flip])(dice.randint(1, 2))(x),
            ops.Sub.of(x, ops.Mean.over(y, [dice.randint(1, 2)])),
            build.reshape(build.transpose(build.reshape(x, (BATCH, TIME, 2, 2))), x.shape),
            delayed(x),
        ]
        known.append(dice.choice(forms))
    return graph_of(known[-1], dice.choice(known))


def test_the_last_step_keeps_its_values():
    def if_it_cuts_early(graph):
        after = keep_last_step(graph)
        return graph if after.outputs == tuple(map(last, graph.outputs)) else after

    assert_keeps_values(if_it_cuts_early, random_graph, 40, wanted=lambda value: value[:, -1:])
