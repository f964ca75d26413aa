import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir
import pytest
import tokenizers
import torch
import toy_files as toy
import toy_pair
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from seqx import InputError, SeqxError, Session
from seqx.cli import execute
from seqx.onnx_file import save_onnx
from seqx.runtime.generation import GenerationSession, generate, generate_ids
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES
from seqx.runtime.manifest import Head
from seqx.runtime.model_file import read_manifest
from seqx.runtime.sampling import Sampler
from seqx.runtime.text import Tokenizer, tokenizer_path, until

LETTERS = "abcdefghi"  # with the end token, one fewer than the model's padded vocabulary


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    path = toy.language_model(tmp_path_factory.mktemp("toy") / "model.v1.onnx")
    tokenizer = tokenizers.Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tokenizer_path(path)))
    return Session(path, threads=1)


def greedy(prompt, count, vocabulary=toy.VOCABULARY):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(toy.logits([ids])[0, -1, :vocabulary].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("options", [{}, {"last_only": True}, {"step_batch": 2}])
@pytest.mark.parametrize("opener", [Session, GenerationSession])
def test_greedy_ids_from_every_kind_of_file(tmp_path, options, opener):
    prompt = toy.tokens(1, 2100)[0]
    session = opener(toy.language_model(tmp_path / "m.onnx", **options), threads=1)
    assert list(generate_ids(session, prompt, max_tokens=30)) == greedy(prompt, 30)


@pytest.mark.skipif(not CAN_REFER_TO_FILES, reason="needs ONNX Runtime 1.21")
def test_head_runs_on_the_last_step_only(tmp_path, monkeypatch):
    monkeypatch.setattr("seqx.runtime.graph_edits._LARGE_TENSOR", 100)
    model, ids = toy_pair.Model(), toy.tokens(2, 700)
    session = GenerationSession(toy_pair.write(tmp_path / "m é.onnx", model))
    state = [np.zeros((2, toy_pair.WIDTH), np.float32)] * 2
    with torch.no_grad():
        toy.assert_close(session.engine.run([ids], state)[0], model(torch.tensor(ids)).numpy()[:, -1:])
        tokens = ids[0].tolist()
        for _ in range(5):
            tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert list(generate_ids(session, ids[0], max_tokens=5)) == tokens[-5:]


def resaved(path, **changes):
    """Saved as an export is, and then with these changes to the manifest alone."""
    save_onnx(onnx_ir.load(path), path)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"seqx": replace(read_manifest(path), **changes).to_json()})
    onnx.save(model, path)
    return path


def test_saving_records_the_head_of_the_graph_that_is_saved(tmp_path):
    path = toy_pair.write(tmp_path / "m.onnx", toy_pair.Model(), heads=(Head("logits", "of", "another graph"),))
    assert read_manifest(resaved(path)).heads == (Head("logits", "x2", "logits"),)


@pytest.mark.skipif(not CAN_REFER_TO_FILES, reason="needs ONNX Runtime 1.21")
@pytest.mark.parametrize(
    ("changes", "steps"), [({}, 1), ({"heads": ()}, 7), ({"heads": (Head("logits", "renamed", "logits"),)}, 7)]
)
def test_a_recorded_head_is_used_with_no_search(tmp_path, monkeypatch, changes, steps):
    model, ids = toy_pair.Model(), toy.tokens(2, 7)
    path = resaved(toy_pair.write(tmp_path / "m.onnx", model), **changes)
    monkeypatch.delattr("seqx.runtime.generation.find_heads")
    with torch.no_grad():
        toy.assert_close(GenerationSession(path).run(ids), model(torch.tensor(ids)).numpy()[:, -steps:])


def test_text_is_the_decoded_ids_and_skips_the_padded_vocabulary(session):
    expected = "".join(LETTERS[token : token + 1] for token in greedy([1, 0, 3, 6, 4], 60, vocabulary=10))
    assert "".join(generate(session, "badge", max_tokens=60)) == expected


def test_stops(session):
    options = {"temperature": 3.0, "seed": 1}
    ids, text = list(generate_ids(session, "abc", **options)), "".join(generate(session, "abc", **options))
    before_end = ids[: ids.index(9)]
    assert list(generate_ids(session, "abc", stop=9, **options)) == before_end
    assert list(generate_ids(session, "abc", stop="<end>", **options)) == before_end
    assert "".join(generate(session, "abc", stop="<end>", **options)) == text[: len(before_end)]
    assert "".join(generate(session, "abc", stop=[text[20:23]], **options)) == text[: text.index(text[20:23])]


def test_text_stops_at_the_usual_end_token(session, tmp_path):
    renamed, options = tmp_path / "tokenizer.json", {"temperature": 3.0, "seed": 1}
    renamed.write_text(tokenizer_path(session.path).read_text().replace("<end>", "<|endoftext|>"))
    text = "".join(generate(session, "abc", tokenizer=renamed, **options))
    assert len(text) == list(generate_ids(session, "abc", **options)).index(9)


def test_a_files_own_end_tokens_stop_every_driver_but_not_in_the_prompt(session, tmp_path, capsys):
    prompt = [1, 0, 3, 6, 4]
    ids = greedy(prompt, 60, vocabulary=10)
    end = list(dict.fromkeys(ids))[2]
    path = toy.language_model(tmp_path / "m.onnx", end_tokens=(99, end))
    shutil.copy(tokenizer_path(session.path), tokenizer_path(path))
    want = "".join(LETTERS[token : token + 1] for token in ids[: ids.index(end)])
    assert "".join(generate(Session(path), "badge")) == want
    assert execute(["generate", str(path), "--prompt", "badge"]) == 0 and capsys.readouterr().out == f"badge{want}\n"
    ids = greedy([end], 200)
    assert list(generate_ids(Session(path), [end])) == ids[: ids.index(end)]


def test_seed_repeats_a_sample(session):
    first, again, other = (list(generate_ids(session, [1], temperature=1, seed=seed)) for seed in (5, 5, 6))
    assert first == again != other


def test_generation_ends_at_the_length_limit(tmp_path):
    session = Session(toy.language_model(tmp_path / "m.onnx", max_length=6))
    assert list(generate_ids(session, [1, 2, 3])) == greedy([1, 2, 3], 4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([11], {}, "id 11"),
        ([1.5], {}, "must hold int64"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_k": 0}, "top-k"),
        ("a", {"top_p": 1.5}, "top-p"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"tokenizer": "absent.json"}, "needs a tokenizer"),
        ("a", {"tokenizer": __file__}, "not a tokenizer"),
        ("abz", {}, "cannot encode 'z'"),
    ],
)
def test_bad_arguments_raise_at_the_call(session, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generate(session, prompt, **options)


def test_model_that_is_no_language_model(tmp_path):
    with pytest.raises(InputError, match="only input is token ids"):
        generate_ids(Session(toy.cached_model(tmp_path / "m.onnx")), [1])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.04, 0.09]),
        ({"temperature": 1, "top_k": 3}, [0, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_p": 0.65}, [0, 0.4, 0, 0.3]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_their_distribution(options, weights):
    sampler, scores = Sampler(seed=0, **options), np.append(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), [-np.inf] * 99)
    shares = np.bincount([sampler(scores) for _ in range(3000)], minlength=4) / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.25)


def test_top_p_over_a_flat_vocabulary():
    sampler = Sampler(temperature=1, top_p=0.5, seed=0)
    assert 2400 < max(sampler(np.zeros(5000, np.float32)) for _ in range(300)) < 2500


def test_nan_scores_are_an_error():
    with pytest.raises(SeqxError, match="nan"):
        Sampler()(np.float32([1, np.nan]))


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def byte_tokenizer(request, tmp_path_factory):
    if request.param == "byte level":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
    else:
        vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"▁": 256, "a": 257}
        tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return Tokenizer(path)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text("a é語🙂", max_size=30))
def test_pieces_never_split_a_character(byte_tokenizer, text):
    prompt, ids = byte_tokenizer.encode("a語🙂語"), byte_tokenizer.encode(text)
    assert [piece for piece in byte_tokenizer.pieces(ids, prompt) if piece] == list(text)
    assert "".join(byte_tokenizer.pieces(ids + byte_tokenizer.encode("🙂")[:2], prompt)) == text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_text_ends_just_before_a_stop(pieces, stop):
    assert "".join(until(pieces, [stop])) == "".join(pieces).partition(stop)[0]
