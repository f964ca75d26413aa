import pytest
import torch
from small_graphs import Dice, computed, sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, product
from seqx.exporter.streaming.follow_rows import follow_rows


def merged(x, order):
    """The axes of x other than time, in this order, as one axis before time."""
    return build.reshape(build.view(x, [*order, 1]), (product(x.shape[axis] for axis in order), TIME))


@pytest.mark.parametrize(("order", "span"), [((0, 2), 3), ((2, 0), 1)], ids=["(b h)", "(h b)"])
def test_the_span_is_the_size_of_what_follows_the_batch(order, span):
    assert follow_rows([merged(sequence(3), order)]) == {3 * BATCH: {span}}


def test_two_orders_of_one_size_are_both_reported():
    assert follow_rows([merged(sequence(3), (0, 2)), merged(sequence(3), (2, 0))]) == {3 * BATCH: {1, 3}}


def test_a_split_in_the_other_order_is_not_the_batch():
    rows = merged(sequence(3), (0, 2))
    assert None in follow_rows([build.reshape(rows, (3, BATCH, TIME))])[BATCH]
    assert None not in follow_rows([build.reshape(ops.Tanh.of(rows), (BATCH, 3, TIME))])[BATCH]


def test_a_slice_that_begins_within_a_row_loses_the_span():
    rows = merged(sequence(3), (2, 0))
    assert follow_rows([build.narrow(rows, 0, BATCH, 3 * BATCH)])[2 * BATCH] == {1}
    assert follow_rows([build.narrow(rows, 0, 1, 2 * BATCH + 1)])[2 * BATCH] == {None}


def test_the_span_says_which_row_each_place_came_from():
    spans = set()
    for dice in map(Dice, range(30)):
        x = sequence(*dice.sample([2, 3, 5], dice.randint(1, 2)))
        rows = merged(x, dice.shuffled([0, *range(2, x.rank)]))
        rows = build.concat([rows] * dice.randint(1, 2), 0)
        (span,) = follow_rows([rows])[rows.shape[0]]
        row_numbers = torch.arange(4.0).expand(*x.shape[:1:-1], 1, 4).permute(*reversed(range(x.rank)))
        (values,) = computed([rows], {x: row_numbers}, {BATCH: 4, TIME: 1})
        assert values.flatten().tolist() == [place // span % 4 for place in range(len(values))]
        spans.add(span)
    assert len(spans) >= 4
