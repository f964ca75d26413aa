from small_graphs import assert_keeps_values, assert_left_alone, graph_of, logcumsumexp, nodes_of, sequence

from seqx.exporter.ir import ops
from seqx.exporter.passes.fuse_log_scan import fuse_log_scan


def log_scan(log_decay, log_drive):
    total = ops.Cumsum(1)(log_decay)
    return ops.Exp.of(ops.Add.of(total, logcumsumexp(ops.Sub.of(log_drive, total))))


def log_sigmoid(x):
    return ops.Neg.of(ops.Softplus.of(ops.Neg.of(x)))


def test_bounded_logarithms_become_a_recurrence_and_cancel():
    graph = fuse_log_scan(graph_of(log_scan(log_sigmoid(sequence(3)), log_sigmoid(sequence(3, name="v")))))
    assert len(nodes_of(graph, ops.Recurrence)) == 1
    assert not nodes_of(graph, ops.Cumsum, ops.Scan, ops.Softplus, ops.Exp)


def test_a_state_that_could_overflow_is_carried_as_its_logarithm():
    graph = fuse_log_scan(graph_of(log_scan(sequence(3), sequence(3, name="v"))))
    (scan,) = nodes_of(graph, ops.Scan)
    assert "logarithm is carried" in scan.op.body.why_unfused
    assert not nodes_of(graph, ops.Cumsum, ops.Recurrence)


def test_two_different_running_sums_are_left_alone():
    x, v = sequence(3), sequence(3, name="v")
    logs = ops.Add.of(ops.Cumsum(1)(x), logcumsumexp(ops.Sub.of(v, ops.Cumsum(1)(v))))
    assert_left_alone(fuse_log_scan, ops.Exp.of(logs))


def random_logarithm(dice, x):
    forms = [
        log_sigmoid,
        ops.Tanh.of,
        lambda x: ops.Log.of(ops.Sigmoid.of(x)),
        lambda x: ops.Add.of(log_sigmoid(x), ops.Log.of(ops.Sigmoid.of(ops.Sin.of(x)))),
        lambda x: ops.Where.of(ops.Lt.of(x, 0), log_sigmoid(x), ops.Log.of(ops.Sigmoid.of(ops.Neg.of(x)))),
    ]
    return dice.choice(forms)(dice.pointwise(x))


def random_graph(dice):
    return graph_of(log_scan(*(random_logarithm(dice, sequence(3, name=name)) for name in "cv")))


def test_values_are_kept():
    assert_keeps_values(fuse_log_scan, random_graph, 30)
