import json
import math
from dataclasses import replace

import numpy as np
import pytest

from seqx.parity import cases, schedule
from seqx.parity.comparison import compare
from seqx.parity.draws import Draws
from seqx.parity.probes import describe, draw, draw_special
from seqx.runtime.manifest import Input, Manifest, Output

SEQUENCE = ("batch", "time")
OUTPUT = Output("y", "float32", SEQUENCE, ())
PLAIN = Manifest((Input("x", "float32", SEQUENCE, ("x",)),), (OUTPUT,))


def described(example, name="x", shape=SEQUENCE, vocabulary=None, synthetic=False):
    spec = Input(name, str(example.dtype), shape, (name,), vocabulary)
    return replace(spec, sampler=describe(example, spec, synthetic))


def like(example, *details, batch=8, length=50, drawing=draw, **named):
    """Fresh values like the example, after a trip through the manifest's JSON."""
    example = np.asarray(example)
    manifest = Manifest((described(example, *details, **named),), (OUTPUT,))
    (drawn,) = drawing(Manifest.from_json(manifest.to_json()), batch, length)
    assert drawn.dtype == example.dtype
    return drawn


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def test_draws_follow_splitmix64():
    """Recorded cases hold only a seed, so these numbers may never change."""
    state, expected = 0xD3D99E8B << 32, []  # the CRC-32 of "A"
    for count in range(1, 4):
        z = (state + count) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(((z ^ z >> 31) >> 11) / 2**53)
    assert Draws("A").uniform((3,)).tolist() == expected


def test_ids_cover_the_vocabulary_whatever_the_example():
    for example in (np.zeros((1, 4), int), np.ones((1, 4), int), np.arange(20)[None]):
        assert set(like(example, "input_ids", vocabulary=21).flat) == set(range(21))


def test_floats_keep_their_scale_and_sign():
    noise = np.random.default_rng(0).standard_normal((2, 500))
    drawn = like(100 + 900 * noise)
    assert (drawn.mean(), drawn.std()) == (pytest.approx(100, abs=150), pytest.approx(900, rel=0.15))
    assert like(np.abs(noise)).min() >= 0
    assert like(np.zeros((1, 4))).std() > 0.5


@pytest.mark.parametrize("shape", [("batch", "time", 4), ("batch", 4, "time"), ("time", "batch", 2, 2)])
def test_each_feature_keeps_its_own_mean_and_scale(shape):
    means, spreads = np.array([0, 0, 1e4, -3e-3]), np.array([1000, 1e-3, 5, 1e-4])
    axes = [shape.index("batch"), shape.index("time")]
    example = (means + spreads * normal(4, 200, 4)).reshape(4, 200, *(n for n in shape if isinstance(n, int)))
    drawn = like(np.moveaxis(example, (0, 1), axes), shape=shape, length=500)
    drawn = np.moveaxis(drawn, axes, (0, 1)).reshape(-1, 4)
    assert (np.abs(drawn.mean(0) - means) < 0.3 * spreads).all()
    assert (np.abs(np.log(drawn.std(0) / spreads)) < 0.7).all()


def test_a_lopsided_feature_keeps_its_range_and_its_mean():
    example = np.stack([np.exp(2 * normal(2, 500)), 1 / (1 + np.exp(-4 * normal(2, 500)))], -1)
    drawn = like(example, shape=(*SEQUENCE, 2), length=5000)
    assert (drawn.min((0, 1)) >= example.min((0, 1))).all() and (drawn.max((0, 1)) <= example.max((0, 1))).all()
    assert drawn.mean((0, 1)) == pytest.approx(example.mean((0, 1)), rel=0.25)


@pytest.mark.parametrize("steps", [1, 2, 8, 300])
def test_the_manifest_holds_none_of_the_examples_measurements(steps):
    example = normal(1, steps, 64) * np.float32([1000] + [1] * 63)
    sampler = described(example, shape=(*SEQUENCE, 64)).sampler
    assert sampler["kind"] == "features" and "special" not in sampler
    assert not np.isin(np.concatenate(sampler["figures"]).astype(np.float32), example).any()
    assert described(normal(1, steps, 64), shape=(*SEQUENCE, 64)).sampler.keys() == {"kind", "mean", "spread"}


@pytest.mark.parametrize("pad", [0, 1, 777, 29_999])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_padding_id_keeps_its_side(pad, direction):
    example = np.array([[15, 16, 17, 18], [25, 26, pad, pad]])[:, ::direction]
    padded = like(example, vocabulary=30_000, drawing=draw_special)[:, ::direction] == pad
    assert (padded[:, :-1] <= padded[:, 1:]).all() and padded[-1, -1] and not padded[:, 0].any()


def test_a_large_example_keeps_its_scales_and_padding():
    example = normal(2, 9000, 64) * np.float32([100] + [1] * 63)
    example[1, -2:] = -7
    drawn = like(example, shape=(*SEQUENCE, 64), drawing=draw_special)
    assert (drawn[-1, -1] == -7).all() and drawn[0, :, 0].std() > 50 * drawn[0, :, 1].std()


def test_padding_agrees_with_the_mask():
    ids = np.array([[15, 16, 17, 18], [25, 26, 9, 9]])
    manifest = Manifest((described(ids, "ids", vocabulary=30_000), described(ids != 9, "mask")), (OUTPUT,))
    drawn, mask = draw_special(manifest, 8, 50)
    assert ((drawn != 9) == mask).all() and not mask.all()


@pytest.mark.parametrize("value", [-1, 0, -9999, 999.9, math.nan, math.inf])
def test_a_sentinel_keeps_its_feature_and_does_not_widen_the_others(value):
    example = 5 + normal(2, 40, 3) / 2
    example[1, 7, 2] = value
    usual, special = (like(example, shape=(*SEQUENCE, 3), drawing=drawing) for drawing in (draw, draw_special))
    marked = np.isclose(special, value, equal_nan=True)
    assert marked.any((0, 1)).tolist() == [False, False, True] and not marked[0].any()
    assert (np.abs(usual - 5) < 3).all() and (usual == special)[~marked].all()


@pytest.mark.parametrize(("keep", "drop"), [(1, 0), (True, False), (False, True), (0.0, -math.inf), (0.0, -1e9)])
@pytest.mark.parametrize("direction", [1, -1])
def test_padding_masks_keep_their_side_and_values(keep, drop, direction):
    example = np.array([[keep] * 4, [keep, keep, drop, drop]])[:, ::direction]
    drawn = like(example, "mask")[:, ::direction]
    kept = (drawn == keep).sum(1)
    assert (drawn == np.where(np.arange(50) < kept[:, None], keep, drop)).all()
    assert 1 <= kept.min() < kept.max() == 50


def test_causal_mask_stays_a_triangle():
    def causal(length):
        return np.triu(np.full((length, length), -np.inf), 1)

    assert (like(causal(4), shape=("time", "time")) == causal(50)).all()


def test_reset_flags_stay_scattered_and_keep_their_first_step():
    drawn = like([[True, False, False, True, False], [True, False, True, False, False]])
    assert drawn[:, 0].all()
    assert 0.2 < drawn.mean() < 0.6


@pytest.mark.parametrize("length", [1, 2, 50])
def test_lengths_and_starts_fit_the_sequence(length):
    for name, example, low, high in [("lengths", [8, 8], 1, length), ("seq_start", [0, 0], 0, length // 2)]:
        drawn = like(example, name, ("batch",), batch=500, length=length)
        assert (drawn.min(), drawn.max()) == (low, high)
    assert like([3, 8], "n", ("batch",), length=length).max() == min(8, length)


def test_positions_and_timestamps_rise():
    assert (like([[0, 1, 2]], "position_ids", vocabulary=64) == np.arange(50)).all()
    assert np.diff(like([[0.5, 0.75, 2.0]], "t")).min() >= 0.25


def test_initial_state_of_zeros_is_drawn_so_that_ignoring_it_shows():
    assert like(np.zeros((1, 3)), "state", ("batch", 3)).std() > 0.1
    assert np.isneginf(like(np.full((1, 3), -np.inf), "peak", ("batch", 3))).all()


def test_probes_stop_where_a_cubic_original_gets_slow(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(schedule.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(schedule.time, "process_time", lambda: clock[0])

    def cubic(x):
        clock[0] += 3 * len(x) * (x.shape[1] / 128) ** 3
        return (x,)

    done = schedule.Schedule(cubic, PLAIN, seed=0).run(schedule.QUICK)
    assert 100 < done.probes[-1].length < 200
    assert clock[0] < 2 * schedule.QUICK.seconds
    assert f"stop at length {done.probes[-1].length}" in done.notes[0]


@pytest.mark.parametrize(("outputs", "logits"), [(1, True), (1, False), (7, True), (60, False)])
def test_cases_stay_within_32_kb(outputs, logits):
    specs = tuple(Output(f"y{n}", "float32", (*SEQUENCE, 900), (n,), logits) for n in range(outputs))
    recorded = cases.record(
        lambda x: (x[..., None] * np.arange(900, dtype="f"),) * outputs, replace(PLAIN, outputs=specs)
    )
    assert 16_000 < len(json.dumps(recorded)) <= 32_000
    assert recorded[-1]["length"] > 100


def test_figures_of_a_comparison():
    p, q = np.array([[[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]]), np.array([[[0.5, 0.3, 0.2], [0.6, 0.2, 0.2]]])
    difference = compare(np.log(q), np.log(p), (*SEQUENCE, 3), logits=True)
    assert difference.kl == pytest.approx((p * np.log(p / q)).sum() / 2)
    assert difference.relative == pytest.approx(math.log(6) / math.log(10))
    assert (difference.top1, difference.first_step_over(1e-4)) == (0.5, 1)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_masked_scores_must_match_and_do_not_set_the_scale(hidden):
    expected = np.array([1.0, hidden])
    assert compare(expected, expected, logits=True).within(0)
    assert not compare(np.array([1.01, hidden]), expected).within(1e-4)
    assert not compare(np.array([1.0, 0.0]), expected).within(1e-4)


def test_ids_must_be_equal_and_shapes_too():
    assert not compare(np.array([50_001]), np.array([50_000])).within(1e-4)
    assert not compare(np.ones((1, 2)), np.ones((2, 2))).within(1e-4)
