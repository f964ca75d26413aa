"""Causal computations that relate each step to every earlier one stream from a cache."""

import itertools
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.parity.torchscript import open_session
from seqx.runtime.slots import BoundSlots


def heads(x, count=2):
    return [part.unflatten(-1, (count, -1)).transpose(1, 2) for part in x.chunk(3, -1)]


def merged(y):
    return y.transpose(1, 2).flatten(2)


def age(x):
    places = torch.arange(x.shape[1])
    return places[:, None] - places


def attending(weigh, **parts):
    """`weigh` turns scores [batch, 2, time, time] into weights."""

    def forward(self, x):
        q, k, v = heads(x)
        return merged(weigh(self, q @ k.mT / 2, x) @ v)

    return Lambda(forward, **parts)


def hiding(hidden, value=-math.inf):
    return attending(lambda _, scores, x: scores.masked_fill(hidden(age(x)), value).softmax(-1))


def grouped(self, x):
    q = x.unflatten(-1, (6, 2)).transpose(1, 2)
    k, v = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in self.narrow(x).chunk(2, -1))
    return merged(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


def multi_head(need_weights):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.attention(x, x, x, attn_mask=mask, need_weights=need_weights)[0]

    return Lambda(forward, attention=nn.MultiheadAttention(12, 3, batch_first=True, add_bias_kv=need_weights is None))


def with_sink(self, scores, x):
    sinks = self.sinks.view(1, 2, 1, 1).expand(len(x), 2, x.shape[1], 1)
    scores = torch.cat([scores.masked_fill(age(x) < 0, -math.inf), sinks], -1)
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1]


def biased_from_the_end(power):
    def weigh(self, scores, x):
        return (scores + self.bias[..., -x.shape[1] :]).masked_fill(age(x) < 0, -math.inf).softmax(-1)

    return attending(weigh, bias=torch.tensor([0.5, 0.01]).view(2, 1, 1) * -(torch.arange(79.0, -1, -1) ** power))


def with_memory(self, x):
    q, k, v = heads(x)
    k, v = (torch.cat([self.memory.expand(len(x), -1, -1, -1), part], 2) for part in (k, v))
    seen = torch.ones(x.shape[1], x.shape[1] + 3, dtype=torch.bool).tril(3)
    return merged(F.scaled_dot_product_attention(q, k, v, seen))


def by_hand(_, scores, x):
    scores = scores + torch.full(scores.shape[-2:], -1e9).triu(1)
    powers = (scores - scores.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True)


def with_forget_gates(_, scores, x):
    totals = F.pad(F.logsigmoid(x[..., :2].mT + 3).cumsum(-1), (1, 0))
    decays = (totals[..., :, None] - totals[..., None, :])[..., 1:, 1:]
    weights = scores * torch.where(age(x) >= 0, decays, -math.inf).exp()
    return weights / weights.sum(-1, keepdim=True).abs().clamp(min=1)


def keys_first(self, x):
    scores = torch.einsum("bsd,btd->bst", x, self.mix(x)).masked_fill(age(x) > 0, -math.inf)
    return torch.einsum("bst,bsd->btd", scores.softmax(1), x)


def additive(self, x):
    scores = (x[:, :, None] + self.mix(x)[:, None]).tanh().sum(-1)
    return (scores.masked_fill(age(x) < 0, -math.inf).softmax(-1)[..., None] * x[:, None]).sum(2)


def from_table(table):
    def weigh(self, scores, x):
        return scores.masked_fill(self.table[: x.shape[1], : x.shape[1]] == 0, -math.inf).softmax(-1)

    model = attending(weigh)
    model.register_buffer("table", table)
    return model


def same_segment(_, scores, x):
    segments = (x[..., 0] > 1).cumsum(1)
    seen = (segments[:, :, None] == segments[:, None]) & (age(x) >= 0)
    return torch.where(seen[:, None], scores, -2e38).softmax(-1)


def reverse_sums(_, scores, x):
    gates = scores.sigmoid() * (age(x) >= 0)
    return gates * (-gates.flip(-1).cumsum(-1).flip(-1)).exp()


def segment_sums(_, scores, x):
    rates = -x[..., :2].mT.exp()[..., None].expand(-1, -1, -1, x.shape[1])
    return scores * rates.masked_fill(age(x) <= 0, 0).cumsum(-2).masked_fill(age(x) < 0, -math.inf).exp()


STREAMING = {
    "segment_sums": lambda: attending(segment_sums),
    "log_softmax": lambda: attending(lambda _, s, x: s.masked_fill(age(x) < 0, -math.inf).log_softmax(-1).exp()),
    "sums_by_a_triangle": lambda: attending(lambda _, s, x: (s.sigmoid().tril() @ (age(x) > 0).float()).tanh()),
    "fused_call": lambda: Lambda(lambda _, x: merged(F.scaled_dot_product_attention(*heads(x), is_causal=True))),
    "boolean_mask": lambda: Lambda(lambda _, x: merged(F.scaled_dot_product_attention(*heads(x), age(x) >= 0))),
    "grouped": lambda: Lambda(grouped, narrow=nn.Linear(12, 8)),
    "multi_head": lambda: multi_head(False),
    "multi_head_with_weights": lambda: multi_head(True),
    "multi_head_with_a_bias_key": lambda: multi_head(None),
    "finite_mask": lambda: hiding(lambda age: age < 0, torch.finfo(torch.float32).min),
    "by_hand": lambda: attending(by_hand),
    "alibi_and_cap": lambda: attending(
        lambda _, s, x: ((s / 5).tanh() * 5 - age(x).abs() / 8).masked_fill(age(x) < 0, -math.inf).softmax(-1)
    ),
    "sink": lambda: attending(with_sink, sinks=noise(2)),
    "memory": lambda: Lambda(with_memory, memory=noise(1, 2, 3, 2)),
    "retention": lambda: attending(lambda _, scores, x: scores * (0.9 ** age(x).abs()).tril()),
    "forget_gates": lambda: attending(with_forget_gates),
    "keys_first": lambda: Lambda(keys_first, mix=nn.Linear(12, 12)),
    "additive": lambda: Lambda(additive, mix=nn.Linear(12, 12)),
    "table": lambda: from_table(torch.ones(80, 80).tril()),
    "learned_table": lambda: attending(
        lambda self, s, x: (s * self.gains[: x.shape[1], : x.shape[1]]).tril(), gains=noise(70, 70)
    ),
    "alibi_from_the_end": lambda: biased_from_the_end(1),
    "segments": lambda: attending(same_segment),
    "reverse_sums": lambda: attending(reverse_sums),
    "triangle_of_ones": lambda: Lambda(lambda _, x: torch.ones(x.shape[1], x.shape[1]).tril() @ x),
}


@pytest.mark.parametrize("name", STREAMING)
def test_it_streams(name, tmp_path):
    torch.manual_seed(0)
    export_and_compare(STREAMING[name](), noise(3, 70, 12), tmp_path / "m.onnx")


LOOKING_AHEAD = {
    "no_mask": lambda: attending(lambda _, scores, x: scores.softmax(-1)),
    "one_step_ahead": lambda: hiding(lambda age: age < -1),
    "far_ahead": lambda: hiding(lambda age: (age < 0) & (age > -50)),
    "weak_mask": lambda: hiding(lambda age: age < 0, -30.0),
    "no_visible_key": lambda: hiding(lambda age: age <= 0, -1e9),
    "mask_from_values": lambda: attending(
        lambda _, s, x: (s / 99 + (1 - (x[..., 0] > -9).cumprod(1))[:, None, None] * -3e38).exp()
    ),
    "masked_too_late": lambda: attending(lambda _, scores, x: scores.softmax(-1).tril()),
    "capped_mask": lambda: attending(lambda _, s, x: s.masked_fill(age(x) < 0, -math.inf).tanh().softmax(-1)),
    "over_queries": lambda: attending(lambda _, s, x: s.masked_fill(age(x) < 0, -math.inf).softmax(-2)),
    "mean_over_keys": lambda: Lambda(lambda _, x: (x @ x.mT).tril().mean(-1, keepdim=True) * x),
    "curved_bias_from_the_end": lambda: biased_from_the_end(0.5),
    "hole_in_a_table": lambda: from_table(torch.ones(80, 80).tril().index_fill(1, torch.tensor([60]), 1)),
}


@pytest.mark.parametrize("name", LOOKING_AHEAD)
def test_what_reads_a_later_step_has_no_state(name, tmp_path):
    export_and_compare(LOOKING_AHEAD[name](), noise(3, 70, 12), tmp_path / "m.onnx", streams=False)


def test_scores_that_outgrow_a_finite_mask_are_rejected(tmp_path):
    model, x = hiding(lambda age: age < 0, -1e4), noise(3, 70, 12)
    export_and_compare(model, x, tmp_path / "m.onnx")
    assert not torch.allclose(model(1000 * x)[:, :9], model(1000 * x[:, :9]))
    with pytest.raises(seqx.InputError, match="too large for its mask"):
        seqx.Session(tmp_path / "m.onnx").run(1000 * x)


def stick_breaking(later_keys, hidden=lambda age: age <= 0, bias=0.0):
    def weigh(_, scores, x):
        scores = scores + bias * x[:, None, None, :, 0] if bias else scores
        stays = F.logsigmoid(-scores).masked_fill(hidden(age(x)), 0)
        return (F.logsigmoid(scores).masked_fill(hidden(age(x)), -1e5) + later_keys(stays, age(x))).exp()

    return attending(weigh)


SUMS_OF_LATER_KEYS = {
    "strict_triangle": lambda stays, age: torch.einsum("bhij,jk->bhik", stays, (age > 0).float()),
    "whole_triangle": lambda stays, age: stays @ torch.ones(age.shape).tril() - stays,
    "cumsum": lambda stays, age: stays.flip(-1).cumsum(-1).flip(-1) - stays,
}


@pytest.mark.parametrize("name", SUMS_OF_LATER_KEYS)
def test_stick_breaking_is_fused(name, tmp_path):
    manifest = export_and_compare(stick_breaking(SUMS_OF_LATER_KEYS[name]), noise(3, 70, 12), tmp_path / "m.onnx")
    assert manifest.fused == ("model: GeometricAttention",)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_geometric_weights_of_other_logits_stream(format, tmp_path):
    model, x = stick_breaking(SUMS_OF_LATER_KEYS["strict_triangle"], bias=0.5), noise(2, 40, 12)
    seqx.export(model, (x[:, :9],), tmp_path / "m", format=format)
    assert_close(in_chunks(open_session(tmp_path / "m"), x, [1, 20]), model(x))


NEAR_MISSES = {
    "own_key_counted": lambda: stick_breaking(lambda stays, age: stays @ (age >= 0).float()),
    "band": lambda: stick_breaking(lambda stays, age: stays @ ((age > 0) & (age < 40)).float()),
    "doubled": lambda: stick_breaking(lambda stays, age: stays @ ((age > 0) * 2.0)),
    "sees_itself": lambda: stick_breaking(SUMS_OF_LATER_KEYS["strict_triangle"], lambda age: age < 0),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_stick_breaking_is_not_fused(name, tmp_path):
    model, x = NEAR_MISSES[name](), noise(3, 70, 12)
    assert not seqx.export(model, (x[:, :9],), tmp_path / "m.onnx").manifest.fused
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def test_shared_heads_are_cached_once_and_never_copied(tmp_path):
    manifest = seqx.export(STREAMING["grouped"](), (noise(1, 9, 12),), tmp_path / "m.onnx").manifest
    assert [state.shape for state in manifest.states if state.in_place] == [("batch", 2, "capacity", 2)] * 2
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(tmp_path / "m.onnx", options, providers=["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "optimised.onnx").graph
    caches = {name for state in manifest.states if state.in_place for name in (state.past, state.present)}
    assert {node.op_type for node in graph.node if caches & set(node.input)} <= {
        "Shape",
        "ScatterND",
        "MatMul",
        "FusedMatMul",
    }


def two_layers(window):
    near, far = hiding(lambda age: (age < 0) | (age >= window)), hiding(lambda age: age < 0)
    return Lambda(lambda self, x: self.near(x) + self.far(x), near=near, far=far)


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("ring") / "m.onnx", hiding(lambda age: (age < 0) | (age.abs() > 6))
    seqx.export(model, (noise(1, 9, 12),), path)
    return model, seqx.Session(path)


def test_a_window_keeps_a_ring(ring):
    model, session = ring
    assert {state.window for state in session.manifest.states if state.in_place} == {7}
    x, stream, sizes = noise(1, 3000, 12), session.stream(), []
    for chunk in np.split(x.numpy(), 3, axis=1):
        last = stream.feed(chunk)
        sizes.append(sum(value.nbytes for value in stream.state().values.values()))
    assert len(set(sizes)) == 1
    assert_close(last, model(x[:, 1900:])[:, 100:])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200), st.booleans()), min_size=1, max_size=5))
def test_a_ring_survives_forks_and_unequal_rows(ring, feeds):
    model, session = ring
    x, stream = noise(2, 1000, 12), session.stream(batch=2)
    want, places = model(x).numpy(), np.zeros(2, int)
    for *lengths, fork in feeds:
        chunk = np.stack([x[row, at : at + max(*lengths, 1)] for row, at in enumerate(places)])
        got = stream.feed(chunk, lengths=lengths)
        for row, (at, length) in enumerate(zip(places, lengths, strict=True)):
            assert np.allclose(got[row, :length], want[row, at : at + length], atol=1e-4)
        places, stream = places + lengths, stream.fork() if fork else stream


def test_a_row_of_a_ring_is_reset_and_a_failed_feed_leaves_it(ring, monkeypatch):
    model, session = ring
    x, stream = noise(2, 700, 12), session.stream(batch=2)
    stream.feed(x[:, :300])
    stream.reset(1)
    run, calls = BoundSlots.run, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(seqx.SeqxError):
        patch.setattr(BoundSlots, "run", lambda *args: run(*args) if next(calls) < 2 else 1 / 0)
        stream.feed(x[:, 300:] + 1)
    got = stream.feed(x[:, 300:320])
    assert_close(got[:1], model(x[:1])[:, 300:320])
    assert_close(got[1:], model(x[1:, 300:320]))


def test_a_prompt_leaves_room_for_a_reply(tmp_path, monkeypatch):
    seqx.export(STREAMING["grouped"](), (noise(1, 9, 12),), tmp_path / "m.onnx")
    stream, x = seqx.Session(tmp_path / "m.onnx").stream(), noise(1, 440, 12)
    stream.feed(x[:, :400])
    monkeypatch.setattr(BoundSlots, "read", lambda *_: pytest.fail("the caches were copied"))
    for step in x[:, 400:].split(1, 1):
        stream.feed(step)


def test_a_ring_that_is_too_small_fails(ring):
    _, session = ring
    stock = onnxruntime.InferenceSession(session.path, providers=["CPUExecutionProvider"])
    feeds = {state.past: np.zeros((1, 2, 8, 2), np.float32) for state in session.manifest.states if state.in_place}
    feeds["past.position"] = np.array([50])
    stock.run(None, {"x": noise(1, 2, 12).numpy(), **feeds})
    with pytest.raises(Exception, match="ScatterND"):
        stock.run(None, {"x": noise(1, 3, 12).numpy(), **feeds})


@pytest.mark.parametrize(
    "options", [{"step": True, "batch": 2}, {"format": "torchscript"}, {"last_only": True}], ids=str
)
def test_other_forms(options, tmp_path):
    model, x = two_layers(5), noise(2, 40, 12)
    seqx.export(model, (x[:, :9],), tmp_path / "m", max_length=64, **options)
    want = model(x)[:, [0, 20, 39]] if "last_only" in options else model(x)
    assert_close(in_chunks(open_session(tmp_path / "m"), x, [1, 20]), want)


def test_a_step_file_with_only_windows_has_no_limit(tmp_path):
    model, x = hiding(lambda age: (age < 0) | (age > 3)), noise(1, 90, 12)
    assert seqx.export(model, (x[:, :9],), tmp_path / "m.onnx", step=True).manifest.max_length is None
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [1, 20]), model(x))


@pytest.mark.parametrize(("name", "is_tiled"), [("fused_call", True), ("alibi_and_cap", False), ("retention", False)])
def test_a_long_prompt_runs_in_short_pieces_where_all_scores_are_held(name, is_tiled, tmp_path):
    seqx.export(STREAMING[name](), (noise(1, 9, 12),), tmp_path / "m.onnx")
    assert seqx.Session(tmp_path / "m.onnx", kernels=False).piece_length(1, 16384) <= 64
    assert (seqx.Session(tmp_path / "m.onnx").piece_length(1, 16384) > 64) == is_tiled
