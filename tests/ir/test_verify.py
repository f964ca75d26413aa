import pytest
import torch
from small_graphs import graph_of, sequence, weight, zeros

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import Origin, coming_from, make
from seqx.exporter.ir.rewrite import Graph, StateSlot
from seqx.exporter.ir.verify import InvalidGraph, verify
from seqx.ops.signatures import RMS_NORM


def x():
    return sequence(3)


def ids():
    return sequence(3, dtype=torch.int64)


def scan(step=ops.Add.of, initial=(BATCH, 3), count=TIME):
    carry, item = (build.variable((BATCH, 3), torch.float32) for _ in range(2))
    body = ops.Body((carry,), (item,), (), (step(carry, item),), ())
    return ops.Scan(body, count)(zeros(*initial), build.move_axis(x(), 1, 0))


def last(*args, **options):
    return build.result(scan(*args, **options), 0)


def norm(values, gain):
    return ops.Fused.of(RMS_NORM, x=values, weight=gain, epsilon=0.1)


BROKEN = {
    "captured": (lambda: ops.Captured()(x()), "should not have outlived"),
    "at a step": (lambda: ops.Take(1, 1, 0)(x(), build.scalar(0, torch.int64)), "should not have outlived"),
    "group": (lambda: ops.Group()(x()), "should not have outlived"),
    "free variable": (lambda: build.like(x()), "is supplied by nothing"),
    "outer value in a step": (lambda: last(lambda h, item: build.select(x(), 1, 0)), "is supplied by nothing"),
    "several results": (lambda: ops.LogicalNot.of(scan()), "mistakes a node with several results"),
    "negative size": (lambda: ops.Narrow(2, 2, 1)(x()), "negative or not tidy"),
    "untidy size": (lambda: ops.Iota(BATCH * (TIME + 1))(), "negative or not tidy"),
    "not simplified": (lambda: make(ops.Flip(1), (ops.Flip(1)(x()),)), "was not simplified"),
    "sum of two types": (lambda: ops.Add.of(x(), ids()), "mixes types"),
    "comparison of two types": (lambda: ops.Lt.of(x(), ids()), "mixes types"),
    "join of two types": (lambda: build.concat([x(), ids()], 2), "mixes types"),
    "product of two types": (lambda: build.matmul(ids(), weight(3, 3)), "mixes types"),
    "number as a condition": (lambda: ops.Where.of(ids(), x(), 0), "mixes types"),
    "fault in a step": (lambda: last(lambda h, item: ops.Add.of(build.cast(h, torch.int64), item)), "mixes types"),
    "reshape": (lambda: build.reshape(weight(2, 3), (5,)), "changes the number of elements"),
    "expand": (lambda: build.expand(x(), (BATCH, TIME, 6)), "stretches an axis"),
    "initial carry": (lambda: last(initial=(3,)), "arguments that do not fit its body"),
    "count": (lambda: last(count=TIME + 1), "arguments that do not fit its body"),
    "growing carry": (lambda: last(lambda h, item: build.concat([h, item], 1)), "carry that changes"),
    "fused size": (lambda: norm(x(), weight(4)), r"takes `weight` as \[channels\], not \[4\]"),
    "fused rank": (lambda: norm(x(), weight(1, 3)), r"takes `weight` as \[channels\], not \[1, 3\]"),
    "fused type": (lambda: norm(ids(), weight(3)), "takes `x` in float32, not torch.int64"),
}


def test_the_graphs_are_valid_without_their_faults():
    verify(graph_of(last(), norm(x(), weight(3))))


@pytest.mark.parametrize(("broken", "fault"), BROKEN.values(), ids=BROKEN)
def test_a_fault_is_found(broken, fault):
    with pytest.raises(InvalidGraph, match=fault):
        verify(graph_of(broken()))


def test_an_input_must_be_one_of_the_graph():
    with pytest.raises(InvalidGraph, match="from a pass is supplied by nothing"):
        verify(Graph((ids(),), (x(),)))


@pytest.mark.parametrize("change", [lambda past: build.concat([past, past], 1), lambda past: ops.Lt.of(past, 0)])
def test_a_state_must_go_out_as_it_came_in(change):
    past = build.graph_input("past.h", (BATCH, 3), torch.float32)
    verify(Graph((), (), (StateSlot("h", past, ops.Tanh.of(past)),)))
    with pytest.raises(InvalidGraph, match="The state h comes in as"):
        verify(Graph((), (), (StateSlot("h", past, change(past)),)))


def test_a_fault_names_the_line_of_the_model():
    with coming_from(Origin(line="model.py:7")):
        graph = graph_of(ops.Add.of(x(), ids()))
    with pytest.raises(InvalidGraph, match=r"<add \[batch, time, 3\]> from model\.py:7 mixes types"):
        verify(graph)
