import pytest
import torch
from small_graphs import (
    assert_keeps_values,
    assert_left_alone,
    assert_same_values,
    convolved,
    fused,
    graph_of,
    sequence,
    weight,
    zeros,
)

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.passes.fuse_conv import fuse_conv, split_convs
from seqx.ops.signatures import CAUSAL_CONV, SPLIT_CONV


def test_a_depthwise_convolution_after_zeros_is_fused():
    x = sequence(3)
    signature, given = fused(fuse_conv(graph_of(convolved(build.pad(x, 1, 3, 0), weight(3, 1, 4), groups=3))))
    assert signature is CAUSAL_CONV
    assert (given["x"], given["past"], given["weight"].shape) == (x, zeros(BATCH, 3, 3), (4, 3))


@pytest.mark.parametrize(
    ("sides", "groups", "dilation"),
    [((2, 0), 1, 1), ((4, 0), 3, 2), ((1, 1), 3, 1)],
    ids=["mixes channels", "dilated", "centred"],
)
def test_any_other_is_left_alone(sides, groups, dilation):
    padded = build.pad(sequence(3), 1, *sides)
    assert_left_alone(fuse_conv, convolved(padded, weight(3, 3 // groups, 3), groups=groups, dilation=dilation))


def random_graph(dice):
    channels, width = dice.randint(2, 4), dice.randint(2, 4)
    head = build.graph_input("head", (BATCH, width - 1, channels), torch.float32)
    x = dice.pointwise(sequence(channels))
    padded = build.concat([head, x], 1) if dice.chance() else build.pad(x, 1, width - 1, 0, dice.choice([0, 1.5]))
    return graph_of(convolved(padded, dice.weight(channels, 1, width), groups=channels))


def test_values_are_kept():
    assert_keeps_values(fuse_conv, random_graph, 8)


def cut(*spans):
    graph = fuse_conv(graph_of(convolved(build.pad(sequence(9), 1, 3, 0), weight(9, 1, 4), groups=9)))
    return [build.narrow(graph.outputs[0], 2, *span) for span in spans]


def test_a_convolution_that_is_cut_in_three_writes_its_parts():
    second, first, third = cut((6, 7), (0, 6), (7, 9))
    graph = graph_of(second, build.reshape(first, (BATCH, TIME, 2, 3)), third)
    signature, given = fused(split_convs(graph))
    assert signature is SPLIT_CONV and (given["heads1"], given["width1"], given["width3"]) == (2, 3, 2)
    assert_same_values(graph, split_convs(graph))


@pytest.mark.parametrize("spans", [[(0, 6), (5, 7), (7, 9)], [(1, 6), (6, 7), (7, 9)], [(0, 6, 2), (6, 7), (7, 9)]])
def test_cuts_that_overlap_or_leave_channels_out_are_left_alone(spans):
    assert_left_alone(split_convs, *cut(*spans))
