import pytest
from small_graphs import USUAL, assert_keeps_values, assert_left_alone, fused, graph_of, sequence, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.passes.fuse_gates import fuse_gates
from seqx.ops.signatures import GATE, GATE_FIRST, GATE_LAST, RMS_NORM, SIGMOID, SILU

FLAT, HEADS, FOLDED = (BATCH, TIME, 6), (BATCH, TIME, 2, 3), (2 * BATCH * TIME, 3)


def normed(x, shape=HEADS):
    return ops.Fused.of(RMS_NORM, x=build.reshape(x, shape), weight=weight(shape[-1]), epsilon=0.25)


def projected(x):
    return build.matmul(build.reshape(x, FLAT), weight(6, 4))


def settings(x):
    signature, given = fused(fuse_gates(graph_of(projected(x))))
    assert signature is GATE and given["x"] is sequence(6)
    return given["activation"], given["gating"], given["group"]


def test_each_kind_of_gate():
    x, gate = sequence(6), sequence(6, name="gate")
    assert settings(ops.Mul.of(ops.Silu.of(gate), x)) == (SILU, GATE_FIRST, 0)
    assert settings(normed(ops.Mul.of(x, ops.Sigmoid.of(gate)), FLAT)) == (SIGMOID, GATE_FIRST, 6)
    assert settings(ops.Mul.of(normed(x, FOLDED), ops.Silu.of(build.reshape(gate, FOLDED)))) == (SILU, GATE_LAST, 3)
    assert settings(ops.Mul.of(build.reshape(normed(x), FLAT), weight(6))) == (0, 0, 3)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: normed(x, FLAT),
        lambda x: ops.Mul.of(x, ops.Sigmoid.of(sequence(1, name="gate"))),
        lambda x: ops.Mul.of(x, ops.Add.of(ops.Tanh.of(x), 1)),
        lambda x: build.view(normed(x), [0, 1, 3, 2]),
    ],
    ids=["a whole norm", "one gate for all channels", "GELU", "a transposed norm"],
)
def test_left_alone(before):
    assert_left_alone(fuse_gates, projected(before(sequence(6))))


def test_a_norm_that_is_read_elsewhere_is_left_alone():
    norm = normed(sequence(6))
    assert_left_alone(fuse_gates, norm, projected(norm))


def random_graph(dice):
    x = sequence(6)
    for step in dice.shuffled(["gate", *dice.sample(["norm", "norm", "weight", "gate"], dice.randint(0, 3))]):
        x = build.reshape(x, dice.choice([FLAT, HEADS, FOLDED]))
        if step == "gate":
            gate = dice.choice([ops.Silu, ops.Sigmoid, ops.Tanh]).of(build.reshape(sequence(6, name="gate"), x.shape))
            x = dice.either_way(ops.Mul, x, gate)
        elif step == "norm":
            x = normed(x, x.shape)
        else:
            x = dice.either_way(
                ops.Mul, x, dice.weight(*dice.choice([(), x.shape[-1:], (2, 1) if x.rank == 4 else ()]))
            )
    return graph_of(projected(x))


def test_values_are_kept():
    assert_keeps_values(fuse_gates, random_graph, 30, sizes=[USUAL])
