"""A quick share of `tests/generated_models.py`, and proof that its judge can tell right from wrong."""

import numpy as np
from generator import judging
from generator.comparing import difference
from generator.writing import write

from seqx.exporter import pipeline
from seqx.exporter.ir import ops

SEEDS = range(50)


def test_generated_models_are_right_or_refused():
    verdicts = list(map(judging.judge, SEEDS))
    failures = [verdict.with_source() for verdict in verdicts if verdict.fails]
    assert not failures, "\n".join(failures)
    assert sum(not verdict.reason.startswith("At export") for verdict in verdicts) >= 0.55 * len(SEEDS)


def test_a_fault_that_the_export_does_not_see_is_found(monkeypatch):
    seed = next(seed for seed in range(999) if write(seed).ordinary and write(seed).kinds == ("convolution",))
    assert judging.judge(seed).outcome == judging.RIGHT

    def capped(node):
        return ops.Minimum.of(node, 100) if node.is_(ops.Input) else None

    optimize, check = pipeline.optimize, pipeline.check
    monkeypatch.setattr(pipeline, "optimize", lambda graph, kernels: optimize(graph.rewrite(capped), kernels))
    monkeypatch.setattr(pipeline, "check", lambda draft, original, **options: check(draft, quick=True))
    assert judging.judge(seed).outcome == judging.WRONG


def test_rounding_excuses_only_as_much_as_it_moves_the_model():
    want, got = np.float32([1, 2, np.nan]), np.float32([1, 2.01, np.nan])
    assert difference(got, want) and difference(got, want, [want + 1e-5])
    assert not difference(got, want, [want + 0.005])
    assert difference(np.float32([1, 2, np.inf]), want, [want + 0.005])
    assert not difference(np.float32([1, 2, 3]), want, [np.float64([1, 2, 1e39])])
