"""`seqx perplexity`, against the same sums in NumPy."""

import json

import numpy as np
import pytest
import tokenizers
import toy_files as toy
from tokenizers import decoders, models, processors

from seqx.cli import execute
from seqx.runtime.manifest import Input, Manifest, Output
from seqx.runtime.text import tokenizer_path

LETTERS = "abcdefghi\n"
IDS = np.random.default_rng(0).integers(len(LETTERS), size=700).tolist()


@pytest.fixture
def measured(tmp_path, capsys):
    def measure(model, *options, start=False, content=None):
        tokenizer = tokenizers.Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.add_special_tokens(["<s>"])
        if start:
            tokenizer.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 10)])
        tokenizer.save(str(tokenizer_path(model)))
        text = "".join(LETTERS[token] for token in IDS).replace("\n", "\r\n").encode("utf-8-sig")
        (tmp_path / "é text.txt").write_bytes(text if content is None else content)
        status = execute(["perplexity", str(model), str(tmp_path / "é text.txt"), "--json", *map(str, options)])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    return measure


def log_probabilities(windows, seed=0):
    logits = np.concatenate([toy.logits([window[:-1]], seed)[0] for window in windows])
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def expected(windows, seed=0):
    targets = [token for window in windows for token in window[1:]]
    return pytest.approx(np.exp(-log_probabilities(windows, seed)[range(len(targets)), targets].mean()), rel=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"last_only": True}, {"step_batch": 2}, {"streamable": False, "min_length": 300}]
)
def test_every_token_but_the_first_is_scored_once(measured, tmp_path, options):
    result = measured(toy.language_model(tmp_path / "m.onnx", **options))
    assert (result["perplexity"], result["tokens"]) == (expected([IDS[:513], IDS[512:]]), 699)


def test_a_start_token_opens_each_window_and_the_limit_sets_their_size(measured, tmp_path):
    result = measured(toy.language_model(tmp_path / "m.onnx", max_length=40), "-n", 90, start=True)
    assert result["perplexity"] == expected([[10, *IDS[:40]], [10, *IDS[40:80]], [10, *IDS[80:90]]])


def test_against_another_file(measured, tmp_path):
    other, windows = toy.language_model(tmp_path / "other.onnx", seed=1), [IDS[:401], IDS[400:]]
    result = measured(toy.language_model(tmp_path / "m.onnx"), "--against", other, "--window", 400)
    ours, theirs = log_probabilities(windows), log_probabilities(windows, seed=1)
    assert result["reference"] == expected(windows, seed=1)
    assert result["kl"] == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=1e-4)
    assert result["top1"] == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).mean())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "too short"),
        (b"a", [], "too short"),
        ("abc".encode("utf-16"), [], "not UTF-8"),
        ("abc".encode("utf-16-le"), [], "not UTF-8"),
        (b"abz", [], "cannot encode 'z'"),
        (None, ["--window", 41], "at most 40 steps"),
    ],
)
def test_bad_input_is_named(measured, tmp_path, content, options, message):
    assert message in measured(toy.language_model(tmp_path / "m.onnx", max_length=40), *options, content=content)


def test_a_model_that_sees_later_tokens_is_refused(measured, tmp_path):
    text = """
    toy (int64[batch,time] tokens) => (float[batch,time,11] logits) <int64 one = {1}> {
        embedded = Gather(table, tokens)
        logits = CumSum<reverse = 1>(embedded, one)
    }"""
    inputs = (Input("tokens", "int64", ("batch", "time"), (0,), 11),)
    manifest = Manifest(inputs, (Output("logits", "float32", ("batch", "time", 11), (), True),), streamable=False)
    assert "looks ahead" in measured(toy.save(tmp_path / "m.onnx", text, manifest, {"table": toy.table()}))
