"""Helpers for tests that build a graph of a few nodes, and compare its values before and after a pass."""

import math
import random

import pytest
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, CAPACITY, TIME, bind
from seqx.exporter.ir.interpret import Interpreter
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import walk, workspace
from seqx.exporter.ir.printer import show
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.verify import verify

USUAL = {BATCH: 2, TIME: 7}
SMALLEST = {BATCH: 1, TIME: 1}


@pytest.fixture(autouse=True)
def in_a_workspace():
    with workspace():
        yield


class Dice(random.Random):
    """Seeded choices of values and of nodes."""

    def chance(self, share=0.5):
        return self.random() < share

    def shuffled(self, items):
        items = list(items)
        return self.sample(items, len(items))

    def tensor(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(self.getrandbits(32)))

    def weight(self, *shape):
        return build.constant(self.tensor(*shape))

    def either_way(self, op, x, y):
        return op.of(*self.shuffled([x, y]))

    def pointwise(self, x):
        """Up to two element-wise ops."""
        for _ in range(self.randint(0, 2)):
            if self.chance():
                x = self.choice([ops.Tanh, ops.Sigmoid, ops.Sin, ops.Neg]).of(x)
            else:
                x = self.either_way(self.choice([ops.Add, ops.Sub, ops.Mul]), x, self.uniform(0.5, 1.5))
        return x

    def feeds(self, nodes, sizes):
        """Integers are from 0 to 2."""
        values = {node: self.tensor(*(bind(size, sizes) for size in node.shape)) for node in nodes}
        values |= {node: torch.complex(x, x.cos()) for node, x in values.items() if node.dtype.is_complex}
        return {
            n: (x if n.dtype.to_real().is_floating_point else x.abs() * 9 % 3).to(n.dtype) for n, x in values.items()
        }


def weight(*shape):
    return Dice(sum(shape)).weight(*shape)


def zeros(*shape):
    return build.full(0, shape, torch.float32)


def sequence(*widths, name="x", dtype=torch.float32):
    return build.graph_input(name, (BATCH, TIME, *widths), dtype)


def delayed(x, steps=1):
    return build.narrow(build.pad(x, 1, steps, 0), 1, 0, TIME)


def convolved(x, kernel, pads=(0, 0), *, groups=1, dilation=1, stride=1):
    """Along axis 1 of [batch, time, channels]."""
    conv = ops.Conv((stride,), (pads,), (dilation,), groups)
    return build.transpose(conv(build.transpose(x), kernel, weight(kernel.shape[0])))


def loop(step, initial, *sequences):
    """`step` takes the carries and a step of each sequence [batch, time, ...]. It gives new carries and an output.

    Returns that output at every step, then the last carries.
    """
    carries = [build.like(value) for value in initial]
    items = {build.variable((BATCH, *x.shape[2:]), x.dtype): build.move_axis(x, 1, 0) for x in sequences}
    *nexts, output = step(*carries, *items)
    first, following = (dict(zip(carries, values, strict=True)) for values in (initial, nexts))
    last, (every,) = close_scan(first, following, [output], items, TIME)
    return build.move_axis(every, 0, 1), *last


def states_of(step, x):
    """Every `h = step(h, x[:, t])`, from zeros."""
    return loop(lambda h, item: [step(h, item)] * 2, [zeros(BATCH, *x.shape[2:])], x)[0]


def logcumsumexp(x):
    from seqx.exporter.capture.lowerings import LOWERINGS

    return LOWERINGS["logcumsumexp"](x, 1)


def graph_of(*outputs):
    return Graph(tuple(node for node in walk(outputs) if node.is_(ops.Input)), outputs)


def nodes_of(graph, *kinds):
    """Outside its loops, and apart from constants."""
    return [node for node in graph.nodes() if node.is_(*kinds) and not node.is_constant]


def fused(graph):
    """The signature of its one fused op, and what that op takes."""
    (node,) = nodes_of(graph, ops.Fused)
    return node.op.signature, node.op.named(node.args)


def computed(roots, feeds, sizes):
    """It also checks that each value has the shape and type that its node states."""
    values = Interpreter(sizes).run(roots, feeds)
    for root, value in zip(roots, values, strict=True):
        assert (tuple(value.shape), value.dtype) == (tuple(bind(size, sizes) for size in root.shape), root.dtype), root
    return values


def assert_equal(got, want, about=""):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True, msg=lambda text: f"{text}\n{about}")


def assert_same_values(before, after, sizes=(USUAL, SMALLEST), wanted=lambda value: value):
    verify(before)
    verify(after)
    for bound in sizes:
        feeds = Dice(0).feeds(before.inputs, bound)
        want = [wanted(value) for value in computed(before.outputs, feeds, bound)]
        assert_equal(computed(after.outputs, feeds, bound), want, f"{show(before)}\n\nbecame\n\n{show(after)}")


def assert_keeps_values(step, random_graph, count, **options):
    """On `count` seeded graphs, of which the pass must change at least half."""
    changed = 0
    for seed in range(count):
        before = random_graph(Dice(seed))
        if (after := step(before)).outputs != before.outputs:
            assert_same_values(before, after, **options)
            changed += 1
    assert changed >= count / 2


def assert_left_alone(step, *outputs):
    verify(graph := graph_of(*outputs))
    assert step(graph).outputs == outputs


def first_states(graph, sizes):
    def filled(state):
        shape = [bind(size, sizes) for size in state.past.shape]
        row = torch.tensor(state.initial, dtype=state.past.dtype).flatten()
        return row.expand(shape[0], math.prod(shape[1:])).reshape(shape)

    return {state.past: filled(state) for state in graph.states}


def assert_chunks_equal_one_pass(whole, stateful, chunks=(1, 3, 1, 4)):
    """Inputs and outputs have time on axis 1."""
    verify(stateful)
    sizes = {BATCH: 2, TIME: sum(chunks), CAPACITY: sum(chunks)}
    feeds, past, parts = Dice(0).feeds(whole.inputs, sizes), first_states(stateful, sizes), []
    for place, length in enumerate(chunks):
        chunk = {node: value.split(chunks, 1)[place] for node, value in feeds.items()}
        results = computed(stateful.roots, chunk | past, sizes | {TIME: length})
        parts.append(results[: len(whole.outputs)])
        past = dict(zip(past, results[len(whole.outputs) :], strict=True))
    joined = [torch.cat(part, 1) for part in zip(*parts, strict=True)]
    assert_equal(joined, computed(whole.outputs, feeds, sizes), f"{show(whole)}\n\nbecame\n\n{show(stateful)}")
