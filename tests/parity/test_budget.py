"""The criterion for quantised files, on errors whose distribution is known."""

import numpy as np
import pytest

from seqx.parity.comparison import Difference
from seqx.parity.criteria import Budget

BUDGET = Budget("int8", 0.01, 0.05)
TOKENS = (1, 3, 2, 6, 3, 9, 4, 12, 5, 15, 17, 57, 67, 301)


def probes(mean, tail=2.0, seed=0):
    """Each token's KL is log-normal. At a `tail` of 2, one token in a hundred is 14 times the mean."""
    rng = np.random.default_rng(seed)
    return [mean * rng.lognormal(-(tail**2) / 2, tail, count) for count in TOKENS]


def fails(kls):
    return any(BUDGET.failures([Difference(0, 1, np.zeros(len(each)), kls=each) for each in kls]))


@pytest.mark.parametrize("tail", [0.1, 2, 4])
def test_a_file_at_its_budget_passes_however_heavy_the_tail(tail):
    assert not any(fails(probes(0.01, tail, seed)) for seed in range(100))


def test_one_wild_token_fails_nothing():
    kls = probes(0.005)
    kls[2][1] = 20
    assert not fails(kls)


@pytest.mark.parametrize(("mean", "tail"), [(0.025, 0.5), (0.1, 2)])
def test_a_file_well_over_its_budget_fails(mean, tail):
    assert all(fails(probes(mean, tail, seed)) for seed in range(50))


def test_a_fault_in_short_or_late_steps_alone_fails():
    short, late = probes(0.003), probes(0.003)
    for kls in short[:4]:
        kls += 1
    late[-1][-30:] += 1
    assert fails(short) and fails(late)
