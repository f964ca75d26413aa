"""Several prompts at once, and the options that narrow sampling."""

import chat_models as tiny
import numpy as np
import pytest
import torch
import toy_files as toy
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import seqx
from seqx import InputError, Session
from seqx.cli import execute
from seqx.models import GeometricLM
from seqx.runtime.generation import GenerationSession, generate, generate_ids
from seqx.runtime.sampling import Sampler
from seqx.runtime.stream import Stream

PROMPTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 1, 2], [4], [0, 0]]


@pytest.mark.parametrize(
    "options", [{}, {"last_only": True}, {"step_batch": 2}, {"max_batch": 3}, {"max_length": 9}, {"end_tokens": (3,)}]
)
def test_each_row_is_as_it_would_be_alone(tmp_path, options):
    session = GenerationSession(toy.language_model(tmp_path / "m.onnx", **options), threads=1)
    sampling = {"max_tokens": 12, "temperature": 1.0, "repetition_penalty": 1.5}
    alone = [list(generate_ids(session, prompt, seed=7 + row, **sampling)) for row, prompt in enumerate(PROMPTS)]
    assert generate_ids(session, PROMPTS, seed=7, **sampling) == alone and alone[1] != alone[3]


def test_rows_of_a_cache_keep_their_own_lengths_and_share_each_step(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = GeometricLM(20, 16, 1, positions="learned", max_length=80).eval()
    path = seqx.export(model, (torch.zeros(2, 8, dtype=torch.long),), tmp_path / "m.onnx").path
    prompts, batches, feed = [[1, 2, 3], list(range(19)) * 4, [7]], [], Stream.feed
    monkeypatch.setattr(Stream, "feed", lambda self, x: batches.append(len(x)) or feed(self, x))
    for prompt, made in zip(prompts, generate_ids(Session(path), prompts, max_tokens=8), strict=True):
        assert made == model(torch.tensor([prompt + made[:-1]]))[0, len(prompt) - 1 :].argmax(-1).tolist()
    assert batches == [3] * 4 + [2] * 3


def test_texts_end_at_their_own_stops():
    session, prompts = tiny.session(end_tokens=(299,)), ["the quick", "é", "the lazy dog and then"]
    stops = ["".join(generate(session, prompt, max_tokens=20))[5:7] for prompt in prompts]
    alone = ["".join(generate(session, prompt, stop=stops)) for prompt in prompts]
    assert generate(session, prompts, stop=stops, max_tokens=10**9) == alone
    assert generate(session, prompts[:1], max_tokens=0) == [""]
    assert generate_ids(session, np.array([[5, 6], [7, 8]]), max_tokens=3)[1] == list(generate_ids(session, [7, 8]))[:3]
    with pytest.raises(InputError, match="prompt at index 1 is empty"):
        generate(session, ["a", ""])


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 99), st.sampled_from([0.0, 0.2, 0.6]), st.sampled_from([0.7, 1.0, 2.0]), st.floats(0.5, 1))
def test_samples_follow_the_distribution_that_transformers_gives(seed, min_p, penalty, top_p):
    scores, earlier = np.random.default_rng(seed).normal(size=8).astype(np.float32), [1, 3, 3, 6]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    want = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), torch.tensor(scores[None])).softmax(-1)[0]
    sampler = Sampler(0.8, 6, top_p, seed, min_p, penalty)
    shares = np.bincount([sampler(scores, earlier) for _ in range(1000)], minlength=8) / 1000
    assert np.array_equal(shares > 0, want > 0) and np.abs(shares - want.numpy()).max() < 0.06


@pytest.mark.parametrize("options", [{"min_p": 1.5}, {"min_p": "a"}, {"repetition_penalty": 0}])
def test_bad_values_are_named(options):
    with pytest.raises(InputError, match=r"min-p|repetition penalty"):
        Sampler(**options)


def test_the_command_takes_both_options(tmp_path, capsys):
    path, ids = toy.language_model(tmp_path / "m.onnx"), [1, 2]
    for _ in range(9):
        scores = toy.logits([ids])[0, -1]
        scores[ids] *= np.where(scores[ids] < 0, 4, 1 / 4)
        ids.append(int(scores.argmax()))
    options = ["--temperature", "5", "--min-p", "1", "--repetition-penalty", "4"]
    assert execute(["generate", str(path), "--ids", "1,2", "-n", "9", *options]) == 0
    assert capsys.readouterr().out == ",".join(map(str, ids)) + "\n"
