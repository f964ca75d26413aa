from small_graphs import USUAL, assert_keeps_values, assert_left_alone, assert_same_values, graph_of, sequence, weight

from seqx.exporter.ir import ops
from seqx.exporter.passes.fuse_norm import fuse_norm
from seqx.ops.signatures import RMS_NORM


def root_mean_square(x, epsilon=0.25, axis=-1):
    return ops.Sqrt.of(ops.Add.of(ops.Mean.over(ops.Pow.of(x, 2), [axis % x.rank]), epsilon))


def test_a_norm_and_the_weight_after_it_become_one_op():
    x, gain = sequence(3), weight(3)
    graph = fuse_norm(graph_of(ops.Mul.of(ops.Div.of(x, root_mean_square(x)), gain)))
    assert graph.outputs == (ops.Fused.of(RMS_NORM, x=x, weight=gain, epsilon=0.25),)


def test_a_mean_over_another_axis_is_left_alone():
    x = sequence(3, 3)
    assert_left_alone(fuse_norm, ops.Div.of(x, root_mean_square(x, axis=2)))


def test_the_norm_of_another_value_is_left_alone():
    assert_left_alone(fuse_norm, ops.Div.of(sequence(3), root_mean_square(sequence(3, name="y"))))


def random_graph(dice):
    x = dice.pointwise(sequence(*dice.choice([(3,), (3, 3)])))
    root = root_mean_square(x, dice.uniform(0.01, 1))
    y = ops.Div.of(x, root) if dice.chance() else dice.either_way(ops.Mul, x, ops.Reciprocal.of(root))
    for _ in range(dice.randint(0, 2)):
        y = dice.either_way(ops.Mul, y, dice.weight(*dice.choice([(), (3,), x.shape[2:]])))
    return graph_of(y)


def test_values_are_kept():
    assert_keeps_values(fuse_norm, random_graph, 12, sizes=[USUAL])


def test_a_scaled_unit_vector_is_a_norm():
    x = sequence(2, 3)
    length = ops.Sqrt.of(ops.Add.of(ops.Sum.over(ops.Mul.of(x, x), [3]), 0.5))
    graph = graph_of(ops.Mul.of(ops.Mul.of(x, ops.Reciprocal.of(length)), 0.25))
    assert fuse_norm(graph).outputs[0].is_(ops.Fused)
    assert_same_values(graph, fuse_norm(graph))
