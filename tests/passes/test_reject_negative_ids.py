import pytest
import torch
from small_graphs import (
    SMALLEST,
    assert_equal,
    assert_keeps_values,
    assert_left_alone,
    computed,
    graph_of,
    loop,
    nodes_of,
    sequence,
    weight,
    zeros,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import Origin, coming_from
from seqx.exporter.passes.reject_negative_ids import reject_negative_ids


def looked_up(ids, call="embedding", rows=5):
    with coming_from(Origin(call=call)):
        return build.gather(weight(rows, 3), ids, 0)


def tokens():
    return sequence(dtype=torch.int64)


def in_a_loop(ids, call="embedding"):
    return loop(lambda h, item: [ops.Add.of(h, looked_up(item, call))] * 2, [zeros(BATCH, 3)], ids)[0]


@pytest.mark.parametrize("lookup", [looked_up, in_a_loop])
def test_a_negative_id_fails_where_it_would_have_counted_from_the_end(lookup):
    graph, feeds = graph_of(lookup(tokens())), {tokens(): torch.tensor([[-1]])}
    assert_equal(
        computed(graph.outputs, feeds, SMALLEST), computed(graph.outputs, {tokens(): torch.tensor([[4]])}, SMALLEST)
    )
    with pytest.raises(IndexError):
        computed(reject_negative_ids(graph).outputs, feeds, SMALLEST)


@pytest.mark.parametrize("lookup", [looked_up, in_a_loop])
def test_plain_indexing_is_left_alone(lookup):
    assert_left_alone(reject_negative_ids, lookup(tokens(), "index"))


def test_positions_need_no_guard_unless_they_can_fall_below_zero():
    assert_left_alone(reject_negative_ids, looked_up(ops.Add.of(build.iota(TIME), 2)))
    assert nodes_of(reject_negative_ids(graph_of(looked_up(ops.Add.of(build.iota(TIME), -2)))), ops.Where)


def random_graph(dice):
    ids = dice.choice([ops.Add, ops.Mul, ops.Maximum]).of(tokens(), dice.randint(0, 2))
    lookup = dice.choice([looked_up, in_a_loop])
    return graph_of(dice.pointwise(lookup(ids, dice.choice(["embedding", "index_select", "gather", "index"]))))


def test_values_are_kept():
    assert_keeps_values(reject_negative_ids, random_graph, 20)
