import pytest
import torch
from small_graphs import assert_keeps_values, assert_left_alone, convolved, fused, graph_of, sequence, weight, zeros

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.passes.fuse_conv import fuse_conv
from seqx.ops.signatures import CAUSAL_CONV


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
