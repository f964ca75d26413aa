from dataclasses import replace

import pytest
import torch
from small_graphs import USUAL, assert_keeps_values, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.node import walk
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.linear_steps import LinearStep, linear_step


def carry_and_item():
    return [build.graph_input(name, (BATCH, 3), torch.float32) for name in "hx"]


def test_a_step_is_split_into_its_decay_and_its_drive():
    h, x = carry_and_item()
    gate = ops.Sigmoid.of(x)
    step = linear_step(ops.Add.of(ops.Mul.of(h, gate), ops.Tanh.of(x)), h)
    assert step == LinearStep(gate, ops.Tanh.of(x), reads_carry_twice=False)


def test_a_step_towards_the_input_reads_its_carry_twice():
    h, x = carry_and_item()
    assert linear_step(ops.Add.of(h, ops.Mul.of(ops.Sub.of(x, h), 0.25)), h).reads_carry_twice


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, x: ops.Mul.of(h, ops.Add.of(h, x)), "not an element-wise linear"),
        (lambda h, x: ops.Div.of(x, h), "not an element-wise linear"),
        (lambda h, x: build.matmul(h, weight(3, 3)), "not an element-wise linear"),
        (lambda h, x: ops.Where.of(ops.Lt.of(x, 0), x, h), "resets the state"),
        (lambda h, x: ops.Sub.of(h, ops.Mul.of(h, 1e-6)), "so close to 1"),
    ],
)
def test_an_obstacle_names_its_node_and_its_reason(step, reason):
    h, x = carry_and_item()
    obstacle = linear_step(step(h, x), h)
    assert obstacle.node is step(h, x)
    assert reason in str(obstacle)


def random_step(dice, h, x):
    known = [h]
    for _ in range(4):
        value, other, free = known[-1], dice.choice(known), dice.pointwise(x)
        forms = [
            dice.either_way(dice.choice([ops.Add, ops.Sub, ops.Mul]), value, free),
            dice.either_way(dice.choice([ops.Add, ops.Sub]), value, other),
            ops.Div.of(value, ops.Exp.of(free)),
            ops.Where.of(ops.Lt.of(free, 0), value, dice.choice([other, other, free])),
            ops.Neg.of(value),
        ]
        known.append(dice.choice(forms))
    return known[-1]


def test_the_linear_form_has_the_values_of_the_step():
    def in_linear_form(graph):
        h, _ = carry_and_item()
        if not isinstance(step := linear_step(*graph.outputs, h), LinearStep):
            return graph
        assert h not in walk([step.a, step.b])
        return replace(graph, outputs=(ops.Add.of(ops.Mul.of(step.a, h), step.b),))

    def random_graph(dice):
        return Graph(tuple(carry_and_item()), (random_step(dice, *carry_and_item()),))

    assert_keeps_values(in_linear_form, random_graph, 60, sizes=[USUAL])
