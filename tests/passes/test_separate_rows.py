import pytest
import torch
from small_graphs import USUAL, Dice, assert_equal, computed, sequence, states_of

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import walk
from seqx.exporter.ir.printer import show
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.verify import verify
from seqx.exporter.streaming.separate_rows import separate_rows


def shared_and_own():
    """A position that all rows share, and the input that holds one for each."""
    return build.graph_input("shared", (), torch.float32), build.graph_input("own", (BATCH,), torch.float32)


def separated(output):
    shared, own = shared_and_own()
    return separate_rows(Graph((sequence(3), own), (output,)), {shared: own})


def test_a_shared_value_has_a_batch_axis_until_it_meets_the_batch():
    (shared, own), x = shared_and_own(), sequence(3)
    expected = ops.Add.of(x, build.view(ops.Sin.of(own), [0, None, None]))
    assert separated(ops.Add.of(x, ops.Sin.of(shared))).outputs == (expected,)


def test_what_reads_no_shared_value_is_left_alone():
    output = ops.Cumsum(1)(sequence(3))
    assert separated(output).outputs == (output,)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, shared: ops.Sin.of(shared),
        lambda x, shared: ops.LayerNorm(0.1)(x, *[build.broadcast(shared, (3,))] * 2),
    ],
    ids=["an output without a batch", "a weight"],
)
def test_a_use_that_cannot_differ_by_row_is_refused(use):
    with pytest.raises(NotStreamable, match="all rows of a batch share"):
        separated(use(sequence(3), shared_and_own()[0]))


def random_output(dice):
    x, (shared, _) = dice.pointwise(sequence(3)), shared_and_own()
    places = ops.Add.of(build.cast(build.iota(TIME), torch.float32), shared)
    table = ops.Sin.of(ops.Mul.of(build.unsqueeze(places, 1), dice.weight(3)))
    steps = [
        dice.pointwise,
        ops.Softmax(1),
        lambda table: build.matmul(table, dice.weight(3, 3)),
        lambda table: build.running(lambda h, item: ops.Tanh.of(ops.Add.of(h, item)), table, 0, 0),
    ]
    for step in dice.sample(steps, 2):
        table = step(table)
    meetings = [
        dice.either_way(ops.Sub, x, table),
        build.matmul(x, build.transpose(table)),
        states_of(lambda h, item: ops.Tanh.of(ops.Add.of(ops.Mul.of(h, shared), item)), ops.Add.of(x, table)),
    ]
    return dice.choice(meetings)


def test_each_row_gives_what_it_would_alone():
    x, (shared, own) = sequence(3), shared_and_own()
    for dice in map(Dice, range(25)):
        verify(graph := separated(output := random_output(dice)))
        assert shared in walk([output])
        assert shared not in graph.nodes()
        feeds = dice.feeds([x, own], USUAL)
        rows = [{x: row[None], shared: place} for row, place in zip(feeds[x], feeds[own], strict=True)]
        alone = torch.cat([computed([output], row, USUAL | {BATCH: 1})[0] for row in rows])
        assert_equal(computed(graph.outputs, feeds, USUAL), [alone], show(graph))
