import pytest
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.fold_positions import fold_positions


def restarts(first):
    """Counts where the positions do not go up by 1, with `first` put before them."""
    places = build.broadcast(build.iota(TIME), (BATCH, TIME))
    joined = build.concat([ops.Add.of(build.narrow(places, 1, 0, 1), first), places], 1)
    gaps = ops.Sub.of(build.narrow(joined, 1, 1, TIME + 1), build.narrow(joined, 1, 0, TIME))
    return ops.Cumsum(1)(build.cast(ops.LogicalNot.of(ops.Eq.of(gaps, 1)), torch.int64))


CASES = {
    "no restart": (lambda: restarts(-1), True),
    "a restart": (lambda: restarts(-2), False),
    "a count of threes": (lambda: ops.Cumsum(1)(build.full(3, (BATCH, TIME), torch.int64)), True),
    "a count of rows": (lambda: ops.Cumsum(0)(build.full(3, (BATCH, TIME), torch.int64)), False),
    "a sum of positions": (lambda: ops.Cumsum(0)(build.iota(TIME)), False),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_line_is_folded(name):
    make, folds = CASES[name]
    graph, sizes = fold_positions(Graph((), (make(),))), {BATCH: 2, TIME: 6}
    assert any(node.is_(ops.Cumsum) for node in graph.nodes()) != folds
    assert torch.equal(evaluate(graph.outputs[0], sizes), evaluate(make(), sizes))
