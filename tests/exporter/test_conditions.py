"""Limits and simplified sizes, against plain arithmetic."""

import operator

import sympy
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv

from seqx.exporter.capture.conditions import Limits, sizes_where
from seqx.exporter.ir.dims import TIME, bind, tidy
from seqx.exporter.ir.periods import lengths_leaving

quick = settings(max_examples=30, derandomize=True, deadline=None)
small = st.integers(1, 9)


@st.composite
def limits(draw):
    period, least = draw(small), draw(small)
    remainders = tuple(sorted(draw(st.sets(st.integers(0, period - 1), min_size=1))))
    most = draw(st.none() | st.integers(least + period, 40))
    return Limits(min_length=least, max_length=most, length_period=period, length_remainders=remainders)


@quick
@given(small, small, small, st.integers(-3, 9), st.sampled_from(["eq", "ne", "le", "gt"]), st.integers(2, 40))
def test_limits_hold_only_lengths_that_meet_the_condition(factor, shift, divisor, slack, name, hint):
    def meets(n):
        return getattr(operator, name)(factor * ((n + shift) // divisor), n + slack)

    condition = sympy.Rel(factor * FloorDiv(TIME + shift, sympy.Integer(divisor)), TIME + slack, name)
    assume(meets(hint) and condition.free_symbols)
    found = sizes_where(condition, TIME, hint, 2)
    assert found.takes_length(hint)
    assert all(meets(n) for n in (*range(1, 200), 10**6, 10**6 + 1) if found.takes_length(n))
    assert factor != divisor or all(found.takes_length(n) for n in range(1, 200) if meets(n))


@quick
@given(limits(), limits())
def test_two_limits_combine_to_the_lengths_that_both_take(first, second):
    assume(any(first.has_remainder(n) and second.has_remainder(n) for n in range(72)))
    both = first & second
    assert all(both.takes_length(n) == (first.takes_length(n) and second.takes_length(n)) for n in range(1, 150))


@quick
@given(limits(), st.integers(1, 60))
def test_a_fitted_length_is_the_longest_that_is_no_longer(found, wanted):
    taken = list(filter(found.takes_length, range(1, 100)))
    assert found.fitted_length(wanted) == max((n for n in taken if n <= wanted), default=taken[0])


@quick
@given(small, small, small, small, st.integers(2, 12), st.integers(0, 11))
def test_a_size_keeps_its_value_when_a_remainder_simplifies_it(factor, shift, inner, outer, period, remainder):
    size = factor * FloorDiv(FloorDiv(TIME + shift, sympy.Integer(inner)), sympy.Integer(outer)) * (TIME + 1)
    with lengths_leaving(remainder % period, period):
        simple = tidy(size)
        assert tidy(simple) == simple
    for n in range(remainder % period + period, 90, period):
        assert bind(simple, {TIME: n}) == factor * ((n + shift) // inner // outer) * (n + 1)
