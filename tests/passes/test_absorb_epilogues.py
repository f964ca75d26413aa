import torch
from small_graphs import (
    USUAL,
    assert_keeps_values,
    assert_left_alone,
    fused,
    graph_of,
    nodes_of,
    sequence,
    weight,
    zeros,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.passes.absorb_epilogues import absorb_epilogues
from seqx.ops.signatures import CAUSAL_CONV, SELECTIVE_SCAN


def conv(x):
    given = {"weight": weight(2, 3), "bias": weight(3), "past": zeros(BATCH, 1, 3), "silu": False}
    return build.results(ops.Fused.of(CAUSAL_CONV, x=x, **given))


def scan(x):
    given = {name: sequence(width, name=name) for name, width in (("dt", 3), ("B", 2), ("C", 2))}
    given |= {"A": ops.Neg.of(ops.Exp.of(weight(2, 3))), "dt_bias": weight(3), "past": zeros(BATCH, 2, 3)}
    return build.results(ops.Fused.of(SELECTIVE_SCAN, x=x, skip=zeros(3), gate=x, gated=False, softplus=True, **given))


def test_a_convolution_takes_its_silu():
    y, present = conv(sequence(3))
    graph = absorb_epilogues(graph_of(ops.Silu.of(y), present))
    assert fused(graph)[1]["silu"] == 1
    assert not nodes_of(graph, ops.Silu)


def test_a_scan_takes_its_skip_and_its_gate():
    x, gate, skip = sequence(3), sequence(3, name="gate"), weight(3)
    graph = absorb_epilogues(graph_of(ops.Mul.of(ops.Add.of(scan(x)[0], ops.Mul.of(x, skip)), ops.Silu.of(gate))))
    _, given = fused(graph)
    assert (given["skip"], given["gate"], given["gated"]) == (skip, gate, 1)
    assert graph.outputs[0].is_(ops.Result)


def test_an_output_that_is_also_used_elsewhere_is_left_alone():
    y, _ = conv(sequence(3))
    assert_left_alone(absorb_epilogues, ops.Silu.of(y), y)


def test_an_op_takes_no_second_silu_and_no_second_gate():
    gate = ops.Silu.of(sequence(3, name="gate"))
    once = absorb_epilogues(graph_of(ops.Silu.of(conv(sequence(3))[0]), ops.Mul.of(scan(sequence(3))[0], gate)))
    assert_left_alone(absorb_epilogues, ops.Silu.of(once.outputs[0]), ops.Mul.of(once.outputs[1], gate))


def test_a_skip_that_holds_a_zero_is_left_alone():
    x, skip = sequence(3), build.constant(torch.tensor([1.0, 0.0, 2.0]))
    assert_left_alone(absorb_epilogues, ops.Add.of(scan(x)[0], ops.Mul.of(x, skip)))


def random_graph(dice):
    x, is_conv = dice.pointwise(sequence(3)), dice.chance(0.25)
    y, present = conv(x) if is_conv else scan(x)
    epilogues = [
        lambda y: dice.either_way(ops.Add, y, dice.either_way(ops.Mul, x, dice.weight(3))),
        lambda y: dice.either_way(ops.Mul, y, ops.Silu.of(sequence(3, name="gate"))),
    ]
    for epilogue in [ops.Silu.of] * dice.randint(1, 2) if is_conv else dice.choices(epilogues, k=dice.randint(1, 3)):
        y = epilogue(y)
    return graph_of(y, present)


def test_values_are_kept():
    assert_keeps_values(absorb_epilogues, random_graph, 8, sizes=[USUAL])
