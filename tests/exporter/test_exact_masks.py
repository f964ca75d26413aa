"""The proof that two masks are equal, against their values at every position."""

import random

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import workspace
from seqx.exporter.passes.exact_masks import MaskReader


def random_mask(draw, query, key, depth):
    if depth and draw.random() < 0.7:
        parts = [random_mask(draw, query, key, depth - 1) for _ in range(2)]
        return draw.choice([ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor]).of(*parts)
    left = ops.Add.of(query, draw.choice([0, 0, 0, 1, -1, -40]))
    if depth:
        left = ops.Where.of(random_mask(draw, query, key, 0), left, draw.choice([key, 0, 30]))
    return draw.choice([ops.Lt, ops.Le, ops.Eq]).of(*draw.sample([left, key], 2))


def test_masks_are_proved_equal_just_when_they_are():
    draw, equal = random.Random(0), 0
    with workspace():
        query, key = build.view(build.iota(TIME), [None, 0, None]), build.view(build.iota(TIME), [None, None, 0])
        reader = MaskReader((BATCH, TIME, TIME))
        for _ in range(80):
            causal = ops.Le.of(query, key)
            mask = draw.choice([ops.LogicalOr, ops.LogicalAnd]).of(causal, random_mask(draw, query, key, 2))
            same = torch.equal(*(evaluate(node, {TIME: 200}) for node in (mask, causal)))
            assert reader.are_equal(mask, causal) == same
            equal += same
    assert 8 < equal < 72
