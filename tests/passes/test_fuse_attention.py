import math

import torch
from small_graphs import (
    USUAL,
    assert_keeps_values,
    assert_left_alone,
    assert_same_values,
    fused,
    graph_of,
    sequence,
    states_of,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import walk_deep
from seqx.exporter.passes.fuse_attention import fuse_attention, fuse_weights
from seqx.ops.signatures import GEOMETRIC_ATTENTION, GEOMETRIC_WEIGHTS

QUERY, KEY = "query", "key"


def position(role):
    return build.unsqueeze(build.iota(TIME), int(role == QUERY))


def logits_and_values(heads=2):
    q, k, v = (build.move_axis(sequence(heads, 3, name=name), 1, 2) for name in "qkv")
    return build.matmul(q, build.transpose(k)), v


def hiding(mask, logits, fill=-math.inf):
    return ops.Where.of(mask, fill, logits)


def future():
    return ops.Le.of(position(QUERY), position(KEY))


def before_start():
    return ops.Lt.of(
        position(KEY), build.view(build.graph_input("start", (BATCH,), torch.int64), [0, None, None, None])
    )


def attended(logits, v, order=1, normalize=False):
    return build.matmul(ops.GeometricWeights(order, normalize)(logits), v)


def test_a_scale_and_a_causal_mask_become_attributes():
    logits, v = logits_and_values()
    signature, given = fused(fuse_attention(graph_of(attended(hiding(future(), ops.Div.of(logits, 4)), v))))
    assert signature is GEOMETRIC_ATTENTION
    assert (given["scale"], given["causal"], given["mask_self"], given["order"]) == (0.25, 1, 1, 1)
    assert [build.input_name(given[name]) for name in "qkv"] == list("qkv")


def test_a_mask_of_padding_becomes_the_start():
    logits, v = logits_and_values()
    _, given = fused(fuse_attention(graph_of(attended(hiding(before_start(), logits), v))))
    assert (build.input_name(given["start"]), given["causal"]) == ("start", 0)


def test_a_mask_that_is_off_by_one_is_left_alone():
    logits, v = logits_and_values()
    mask = ops.Le.of(ops.Add.of(position(QUERY), 2), position(KEY))
    assert_left_alone(fuse_attention, attended(hiding(mask, logits), v))


def test_a_finite_fill_is_left_alone():
    logits, v = logits_and_values()
    assert_left_alone(fuse_attention, attended(hiding(future(), logits, -9), v))


def random_attention(dice):
    logits, v = logits_and_values(dice.randint(1, 2))
    steps = [
        lambda x: dice.either_way(ops.Mul, x, dice.uniform(0.2, 2)),
        lambda x: ops.Div.of(x, dice.uniform(1, 3)),
        lambda x: hiding(dice.choice([future(), ops.Eq.of(position(QUERY), position(KEY))]), x),
        lambda x: ops.Where.of(ops.LogicalNot.of(before_start()), x, -math.inf),
    ]
    for step in dice.sample(steps, dice.randint(1, 3)):
        logits = step(logits)
    return graph_of(attended(logits, v, dice.randint(0, 2), dice.chance()))


def test_fusing_attention_keeps_values():
    assert_keeps_values(fuse_attention, random_attention, 16)


def test_weights_of_any_rank_are_given_four_axes():
    graph = fuse_weights(graph_of(ops.GeometricWeights(2, True)(sequence(TIME))))
    signature, given = fused(graph)
    assert signature is GEOMETRIC_WEIGHTS
    assert (given["logits"].shape, given["order"], given["normalize"]) == ((BATCH, 1, TIME, TIME), 2, 1)
    assert graph.outputs[0].shape == (BATCH, TIME, TIME)


def test_weights_within_a_loop_are_fused():
    weigh = ops.GeometricWeights(1, False)
    graph = graph_of(states_of(lambda h, x: weigh(ops.Add.of(h, x)), sequence(2, 3, 3)))
    after = fuse_weights(graph)
    assert not any(node.is_(ops.GeometricWeights) for node in walk_deep(after.roots))
    assert_same_values(graph, after, [USUAL])


def test_a_softmax_is_left_alone():
    assert_left_alone(fuse_weights, ops.Softmax(2)(sequence(TIME)))


def random_weights(dice):
    lead = dice.choice([(), (BATCH,), (BATCH, 2), (2, BATCH, 3)])
    logits = build.graph_input("logits", (*lead, TIME, TIME), torch.float32)
    return graph_of(ops.GeometricWeights(dice.randint(0, 2), dice.chance())(dice.pointwise(logits)))


def test_fusing_weights_keeps_values():
    assert_keeps_values(fuse_weights, random_weights, 6, sizes=[USUAL])
