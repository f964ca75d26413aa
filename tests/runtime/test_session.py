import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import toy_files as toy
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_files import assert_close

from seqx import InputError, SeqxError, Session
from seqx.runtime.device import Device


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return Session(toy.language_model(tmp_path_factory.mktemp("toy") / "a modèle 模型.onnx"), threads=1)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Device, "chunk_tokens", lambda self, model_bytes: 512)
        return Session(toy.cached_model(tmp_path_factory.mktemp("toy") / "cached.onnx"), threads=1)


def signal(length, batch):
    return np.random.default_rng(length).standard_normal((length, batch), np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (1, 4500), (3, 1501), (600, 70)])
def test_run_takes_any_batch_and_length(session, shape):
    ids = toy.tokens(*shape)
    assert_close(session.run(ids), toy.logits(ids))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 3), st.lists(st.sampled_from([1, 1, 1, 2, 5, 63, 700]), min_size=1, max_size=8))
def test_any_chunking_equals_one_pass(session, cached, batch, sizes):
    cuts = np.cumsum(sizes)[:-1]
    ids, stream = toy.tokens(batch, sum(sizes)), session.stream(batch)
    assert_close(np.concatenate([stream.feed(part) for part in np.split(ids, cuts, 1)], 1), toy.logits(ids))
    assert stream.steps.tolist() == [sum(sizes)] * batch

    x, gain, stream = signal(sum(sizes), batch), np.arange(1, batch + 1, dtype=np.float32), cached.stream(batch)
    results = [stream.feed(part, gain) for part in np.split(x, cuts)]
    y, total = toy.cached_outputs(x, gain)
    assert_close(np.concatenate([result[0] for result in results]), y)
    assert_close(results[-1][1], total)


def test_inputs_by_position_or_name(cached):
    x, gain = signal(700, 2), np.float32([2, 3])
    for y, total in (cached.run(x, gain), cached.run(x, gain=gain), cached.run(gain=gain, x=x)):
        assert_close(y, toy.cached_outputs(x, gain)[0])
        assert_close(total, toy.cached_outputs(x, gain)[1])
    for positional, named in [((x,), {}), ((x, gain, x), {}), ((x,), {"x": x}), ((x,), {"gian": gain})]:
        with pytest.raises(InputError, match="inputs are x, gain"):
            cached.run(*positional, **named)


def test_cache_grows_by_doubling_only(cached, monkeypatch):
    capacities, slots = [], cached.engine.slots
    monkeypatch.setattr(
        cached.engine, "slots", lambda n, state: capacities.append(state[0].shape[1]) or slots(n, state)
    )
    stream, one = cached.stream(), np.ones((1, 1), np.float32)
    assert [stream.feed(one, one[0])[0].item() for _ in range(300)] == list(range(1, 301))
    assert capacities == [64, 128, 256, 512]


def test_step_file_is_driven_token_by_token(tmp_path):
    session, ids = Session(toy.language_model(tmp_path / "m.onnx", step_batch=2)), toy.tokens(2, 9)
    assert_close(session.run(ids), toy.logits(ids))
    stream = session.stream()
    assert_close(np.concatenate([stream.feed(part) for part in np.split(ids, [1, 5, 6], 1)], 1), toy.logits(ids))
    with pytest.raises(InputError, match="exactly 2"):
        session.run(ids[:1])


@pytest.mark.parametrize("length", [1, 7, 1201])
def test_last_only_file_and_prefill_give_the_last_step(session, length, tmp_path):
    last_only, ids = Session(toy.language_model(tmp_path / "m.onnx", last_only=True)), toy.tokens(2, length)
    for got in (last_only.run(ids), last_only.stream(2).prefill(ids), session.stream(2).prefill(ids)):
        assert_close(got, toy.logits(ids)[:, -1:])


def test_limits_hold_over_all_chunks(tmp_path):
    session = Session(toy.language_model(tmp_path / "m.onnx", min_length=2, max_length=5, max_batch=2))
    for shape, message in [((1, 1), "at least 2"), ((1, 6), "at most 5"), ((3, 3), "at most 2")]:
        with pytest.raises(InputError, match=message):
            session.run(toy.tokens(*shape))
    ids, stream = toy.tokens(1, 6), session.stream()
    stream.feed(ids[:, :4])
    with pytest.raises(InputError, match="at most 5"):
        stream.feed(ids[:, 4:])
    assert_close(stream.feed(ids[:, 4:5]), toy.logits(ids)[:, 4:5])
    with pytest.raises(InputError, match="at most 5"):
        stream.feed(ids[:, 5:])


def test_model_that_looks_ahead_runs_whole_and_does_not_stream(tmp_path):
    session, x = Session(toy.centring_model(tmp_path / "m.onnx")), signal(2, 3000)
    assert_close(session.run(x), x - x.mean(1, keepdims=True))
    with pytest.raises(SeqxError, match="mean looks ahead"):
        session.stream()


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (np.array([[11]]), "id 11"),
        (np.array([[-1]]), "id -1"),
        (np.array([[0] * 900 + [11]]), "id 11"),
        (np.array([[2**63]], np.uint64), "does not fit"),
        (np.array([[1.0]]), "must hold int64"),
        (np.array([[True]]), "must hold int64"),
        ("text", "must hold int64"),
        (None, "must hold int64"),
        (np.array([[[1]]]), r"shape \[batch, time\]"),
        (np.array([[1], [1]]), "batch of 1"),
        (np.zeros((1, 0), int), "time axis has size 0"),
        (np.zeros((0, 1), int), "batch axis has size 0"),
        ([[]], "time axis has size 0"),
        ([[1, 2], [3]], "lengths="),
    ],
)
def test_bad_chunk_raises_and_leaves_the_stream(session, chunk, message):
    ids, stream = toy.tokens(1, 6), session.stream()
    stream.feed(ids[:, :3])
    with pytest.raises(InputError, match=message):
        stream.feed(chunk)
    assert_close(stream.feed(ids[:, 3:]), toy.logits(ids)[:, 3:])


def test_arrays_as_users_have_them(session, cached):
    ids = toy.tokens(2, 8)
    frozen = np.broadcast_to(ids, ids.shape)
    for same in (ids.tolist(), ids.astype(np.uint8), ids.astype(">i8"), np.asfortranarray(ids), frozen):
        assert_close(session.run(same), toy.logits(ids))
        assert_close(session.stream(2).feed(same), toy.logits(ids))
    assert_close(session.stream(2).feed(ids[::-1, ::-2]), toy.logits(ids[::-1, ::-2]))
    assert cached.run(np.float64([[0.5], [1]]), [2])[0].tolist() == [[1], [3]]
    with pytest.raises(InputError, match="does not fit in float32"):
        cached.run([[1e300]], [1])
    with pytest.raises(InputError, match="gain has 2 on its batch axis"):
        cached.run([[1]], [1, 2])


def test_nan_reaches_its_own_row_only(cached):
    y, _ = cached.run([[np.nan, 1], [1, 1]], [1, 1])
    assert np.isnan(y[:, 0]).all()
    assert y[:, 1].tolist() == [1, 2]


@pytest.mark.parametrize(("fault", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (RuntimeError, SeqxError)])
@pytest.mark.parametrize(("length", "calls"), [(1, 1), (3, 1), (2000, 1), (2000, 2), (2000, 4), (9000, 3)])
def test_failure_part_way_leaves_the_stream(cached, monkeypatch, fault, raised, length, calls):
    x, gain, stream = signal(2102, 1), np.float32([1]), cached.stream()
    stream.feed(x[:2099], gain)
    stream.feed(x[2099:2100], gain)  # doubles the cache, so that the failing feed writes into the stream's own
    run, done = cached.engine.inference.run_with_iobinding, []

    def failing(*arguments):
        done.append(run(*arguments))
        if len(done) == calls:
            raise fault

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(cached.engine.inference, "run_with_iobinding", failing)
        stream.feed(np.full((length, 1), np.nan, np.float32), gain)
    assert stream.steps.tolist() == [2100]
    for step in (2100, 2101):
        assert_close(stream.feed(x[step : step + 1], gain)[0], toy.cached_outputs(x, gain)[0][step : step + 1])


def test_results_are_never_overwritten(session):
    ids, stream = toy.tokens(1, 12), session.stream()
    results = [stream.feed(part) for part in np.split(ids, [1, 2, 3, 6, 9], 1)]
    whole = session.run(ids)
    session.run(toy.tokens(1, 12)[:, ::-1])
    assert_close(np.concatenate(results, 1), toy.logits(ids))
    assert_close(whole, toy.logits(ids))


def test_memory_of_a_large_result_is_reused_only_when_no_view_of_it_is_left(session):
    ids = toy.tokens(400, 1000)
    corner = session.run(ids)[:1, :5]
    address, other = corner.ctypes.data, session.run(ids[::-1])
    assert other.ctypes.data != address
    assert_close(corner, toy.logits(ids[:1, :5]))
    del corner
    decoy = np.ones_like(other)  # would take the address, had the block been freed
    assert session.run(ids).ctypes.data == address != decoy.ctypes.data


def test_eight_threads_share_a_session(session):
    def work(number):
        ids, stream = toy.tokens(1, 300 + number), session.stream()
        steps = [stream.feed(ids[:, step : step + 1]) for step in range(ids.shape[1])]
        assert_close(np.concatenate(steps, 1), toy.logits(ids))
        assert_close(session.run(ids), toy.logits(ids))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"device": "cuda:99"}, {"threads": 0}, {"threads": "2"}])
def test_bad_options(session, options):
    with pytest.raises(InputError, match=r"(?i)device|cuda|threads"):
        Session(session.path, **options)


@pytest.mark.parametrize("batch", [0, -1, 1.5, "2"])
def test_bad_batch(session, batch):
    with pytest.raises(InputError, match="batch"):
        session.stream(batch)


def test_needs_only_numpy_and_onnxruntime_and_is_silent(session):
    program = """
import sys
sys.modules.update(torch=None, onnx=None, numba=None, onnx_ir=None)
import seqx
session = seqx.Session(sys.argv[1])
try:
    seqx.Session(sys.argv[1], device="cuda:99")
except seqx.SeqxError:
    print(session.stream().feed([[1, 2]]).shape)
"""
    done = subprocess.run([sys.executable, "-c", program, session.path], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("(1, 2, 11)\n", "")


def test_absurd_batch_is_refused(session):
    with pytest.raises(InputError, match="at most"):
        session.stream(10**30)
