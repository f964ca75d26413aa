from itertools import pairwise

from small_graphs import (
    assert_keeps_values,
    assert_left_alone,
    assert_same_values,
    graph_of,
    nodes_of,
    sequence,
    weight,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.passes.split_projections import split_projections


def projection(width):
    return ops.Add.of(build.matmul(sequence(3), weight(3, width)), weight(width))


def slices(whole, *edges):
    return [build.narrow(whole, 2, start, stop) for start, stop in pairwise(edges)]


def test_each_slice_of_a_wide_projection_gets_its_own_product():
    graph = split_projections(graph_of(*slices(projection(200), 0, 130, 200)))
    assert [product.shape[-1] for product in nodes_of(graph, ops.Matmul)] == [130, 70]
    assert not nodes_of(graph, ops.Narrow)


def test_narrow_slices_are_left_alone():
    assert_left_alone(split_projections, *slices(projection(200), 0, 100, 200))


def test_a_projection_that_is_also_used_whole_is_left_alone():
    whole = projection(200)
    assert_left_alone(split_projections, whole, *slices(whole, 0, 130, 200))


def test_slices_of_each_head_get_their_own_products():
    heads = build.reshape(whole := projection(400), (*whole.shape[:2], 4, 100))
    before = graph_of(build.narrow(heads, 3, 0, 40), build.narrow(heads, 3, 40, 100))
    after = split_projections(before)
    assert [product.shape[-1] for product in nodes_of(after, ops.Matmul)] == [160, 240]
    assert_same_values(before, after)


def test_parts_of_heads_that_are_joined_again_are_left_alone():
    heads = build.reshape(whole := projection(400), (*whole.shape[:2], 4, 100))
    turned, kept = ops.Sin.of(build.narrow(heads, 3, 0, 40)), build.narrow(heads, 3, 40, 100)
    assert_left_alone(split_projections, build.concat([turned, kept], 3))


def random_graph(dice):
    product = build.matmul(dice.pointwise(sequence(3)), dice.weight(3, 400))
    whole = ops.Add.of(product, dice.weight(*dice.choice([(400,), (400,), (400,), ()]))) if dice.chance() else product
    edges = sorted(dice.sample(range(0, 401, 80), dice.randint(2, 4)))
    return graph_of(*map(dice.pointwise, slices(whole, *edges)))


def test_values_are_kept():
    assert_keeps_values(split_projections, random_graph, 30)
