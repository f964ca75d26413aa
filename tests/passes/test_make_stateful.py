from functools import partial

import pytest
import torch
from small_graphs import (
    Dice,
    assert_chunks_equal_one_pass,
    assert_equal,
    computed,
    convolved,
    delayed,
    first_states,
    graph_of,
    sequence,
    states_of,
    weight,
    zeros,
)

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, CAPACITY, TIME
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import Origin, coming_from
from seqx.exporter.streaming.make_stateful import make_stateful
from seqx.ops.signatures import CAUSAL_CONV, GEOMETRIC_ATTENTION, LINEAR_RECURRENCE


def by_step(numbers):
    return build.view(build.cast(numbers, torch.float32), [None, 0, None])


def with_positions(x):
    return ops.Add.of(x, by_step(build.iota(TIME)))


def with_table(x):
    return ops.Add.of(x, build.narrow(weight(20, 4), 0, 0, TIME))


def causal_conv(x):
    given = {"weight": weight(3, 4), "bias": weight(4), "past": zeros(BATCH, 2, 4), "silu": True}
    return build.result(ops.Fused.of(CAUSAL_CONV, x=x, **given), 0)


def linear_recurrence(x):
    past = build.broadcast(weight(4), (BATCH, 4))
    return build.result(ops.Fused.of(LINEAR_RECURRENCE, a=ops.Sigmoid.of(x), b=x, past=past), 0)


def attention(x, causal=True):
    heads, rows = build.reshape(x, (BATCH, TIME, 2, 2)), build.full(0, (BATCH,), torch.int64)
    given = dict.fromkeys("qkv", heads) | {"start": rows, "offset": rows, "bias": zeros(1, 1, 1, 2), "scale": 0.5}
    flags = {"order": 1, "causal": causal, "normalize": False, "mask_self": True, "biased": False}
    return build.reshape(ops.Fused.of(GEOMETRIC_ATTENTION, **given, **flags), x.shape)


def network(kind, gates, states, x):
    weights = [weight(4 * gates, 4)] * 2 + [weight(4 * gates)] * 2
    return build.move_axis(
        build.result(kind()(build.move_axis(x, 1, 0), *weights, *[zeros(BATCH, 4)] * states), 0), 0, 1
    )


def merged_rows(x):
    """A shift of [(heads batch), time, width]."""
    rows = build.reshape(build.view(build.reshape(x, (BATCH, TIME, 2, 2)), [2, 0, 1, 3]), (2 * BATCH, TIME, 2))
    return build.reshape(build.view(build.reshape(delayed(rows), (2, BATCH, TIME, 2)), [1, 2, 0, 3]), x.shape)


CAUSAL = {
    "step by step": (ops.Softmax(2), {}),
    "shift": (lambda x: delayed(x, 2), {"shift": (2, 4)}),
    "merged rows": (merged_rows, {"shift": (2, 1, 2)}),
    "convolution": (lambda x: convolved(build.pad(x, 1, 2, 0), weight(4, 4, 3)), {"shift": (2, 4)}),
    "sum": (ops.Cumsum(1), {"sum": (1, 4), "remainder": (1, 4)}),
    "first step": (lambda x: ops.Sub.of(x, build.narrow(x, 1, 0, 1)), {"position": (), "first": (1, 4)}),
    "positions": (with_positions, {"position": ()}),
    "table": (with_table, {"position": ()}),
    "loop": (partial(states_of, lambda h, x: ops.Tanh.of(ops.Add.of(h, x))), {"carry": (4,)}),
    "recurrence": (linear_recurrence, {"recurrence": (4,)}),
    "lstm": (partial(network, ops.Lstm, 4, 2), {"lstm": (4,), "lstm2": (4,)}),
    "gru": (partial(network, ops.Gru, 3, 1), {"gru": (4,)}),
    "attention": (attention, {"position": (), "keys": (CAPACITY, 2, 2), "values": (CAPACITY, 2, 2)}),
}


@pytest.mark.parametrize(("layer", "rows"), [*CAUSAL.values(), (causal_conv, {"conv": (2, 4)})], ids=[*CAUSAL, "fused"])
def test_what_reaches_back_becomes_state_with_the_batch_first(layer, rows):
    whole = graph_of(layer(sequence(4)))
    stateful = make_stateful(whole)
    assert {state.name: state.past.shape for state in stateful.states} == {k: (BATCH, *row) for k, row in rows.items()}
    assert_chunks_equal_one_pass(whole, stateful)


def test_a_row_of_a_state_holds_only_its_own_row_of_a_merged_batch():
    x = sequence(4)
    graph, values = make_stateful(graph_of(merged_rows(x))), Dice(0).tensor(3, 2, 4)

    def state_after(rows):
        sizes = {BATCH: len(rows), TIME: 2}
        return computed(graph.roots, {x: rows} | first_states(graph, sizes), sizes)[-1]

    assert_equal(state_after(values), torch.cat([state_after(row) for row in values.split(1)]))


def test_a_state_is_named_after_its_module():
    with coming_from(Origin(module="layers.0")):
        graph = graph_of(delayed(sequence(4)))
    assert [state.name for state in make_stateful(graph).states] == ["layers.0.shift"]


def test_steps_are_counted_on_request():
    assert [state.name for state in make_stateful(graph_of(sequence(4)), max_length=100).states] == ["position"]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (ops.Flip(1), "runs backward in time"),
        (ops.Softmax(1), "mixes steps"),
        (lambda x: build.narrow(build.pad(x, 1, 0, 1), 1, 1, TIME + 1), "looks ahead"),
        (lambda x: convolved(x, weight(4, 4, 3), (1, 1)), "looks ahead"),
        (lambda x: convolved(x, weight(4, 4, 1), stride=2), "takes strides in time"),
        (lambda x: ops.Div.of(x, TIME), "uses the length of the whole sequence"),
        (lambda x: ops.Sub.of(x, build.narrow(x, 1, TIME - 1, TIME)), "uses the last step for earlier ones"),
        (lambda x: build.matmul(x, build.transpose(x)), "has two time axes"),
        (lambda x: build.pad(x, 1, 1, 0), "does not have one entry for each step"),
        (partial(attention, causal=False), "is not causal"),
    ],
)
def test_what_a_chunk_cannot_compute_is_refused_with_its_reason(layer, reason):
    with pytest.raises(NotStreamable, match=reason):
        make_stateful(graph_of(layer(sequence(4))))


def random_graph(dice):
    known = [sequence(4)]
    for layer, _ in dice.choices(list(CAUSAL.values()), k=3):
        known.append(ops.Add.of(layer(dice.pointwise(known[-1])), ops.Tanh.of(dice.choice(known))))
    return graph_of(known[-1])


def test_chunks_equal_one_pass():
    with_state = 0
    for dice in map(Dice, range(25)):
        stateful = make_stateful(whole := random_graph(dice))
        assert_chunks_equal_one_pass(whole, stateful, dice.shuffled([1, 2, dice.randint(1, 5)]))
        with_state += bool(stateful.states)
    assert with_state >= 20
