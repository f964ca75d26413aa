"""Conversations, against transformers on the same folder."""

import io
from dataclasses import replace

import chat_models as tiny
import pytest
import toy_files as toy

import seqx
from seqx import InputError
from seqx.cli import execute
from seqx.runtime.chat import Chat, ChatSettings, ConversationTooLong
from seqx.runtime.model_file import read_manifest
from seqx.runtime.stream import Stream

TURNS = ["the quick fox", "and then? é", "the other dog"]


@pytest.fixture
def fed(monkeypatch):
    """The ids that reach any stream in a prefill."""
    ids, prefill = [], Stream.prefill
    monkeypatch.setattr(Stream, "prefill", lambda self, x: ids.extend(x[0].tolist()) or prefill(self, x))
    return ids


def command(monkeypatch, capsys, lines, *options, model=None):
    path = model or tiny.exported()
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines)))
    return execute(["chat", str(path), *options]), *capsys.readouterr()


@pytest.mark.parametrize("name", tiny.TEMPLATES)
def test_replies_are_those_of_transformers(name):
    chat = Chat(tiny.session(tiny.TEMPLATES[name]), "rest there", max_tokens=8)
    want = tiny.replies(TURNS, tiny.TEMPLATES[name], "rest there")
    assert [chat.send(turn) for turn in TURNS] == want and len(set(want)) == 3
    assert [message["content"] for message in chat.messages[2::2]] == want


@pytest.mark.parametrize(("name", "times"), [("plain", 1), ("rewriting", 2), ("counting", 4)])
def test_an_old_turn_is_fed_again_only_if_the_template_rewrites_it(name, times, fed):
    chat = Chat(tiny.session(tiny.TEMPLATES[name]), "rest", max_tokens=8)
    for turn in ["Q" * 50, *TURNS]:
        chat.send(turn)
    assert fed.count(tiny.byte_level().token_to_id("Q")) // 50 == times


def test_a_reply_that_tokenises_as_it_was_made_is_not_fed_again(fed):
    chat = Chat(tiny.session(), max_tokens=3)
    wanted = iter(tiny.byte_level().encode("QQQ" * 2).ids)
    chat._sampler = lambda scores, earlier: next(wanted)
    assert [chat.send(turn) for turn in TURNS[:2]] == ["QQQ"] * 2
    assert fed.count(tiny.byte_level().token_to_id("Q")) == 1  # the last token of a reply is fed with the next message


def test_edits_resets_and_unfinished_replies():
    chat, want = Chat(tiny.session(), "rest", max_tokens=8), tiny.replies(TURNS[:2], system="rest")
    pieces = chat.stream(TURNS[2])
    first = next(pieces)
    assert chat.messages[-1] == {"role": "assistant", "content": first}
    chat.reset()
    assert chat.send(TURNS[0]) == want[0] and list(pieces) == []
    chat.send(TURNS[2])
    del chat.messages[-2:]
    assert chat.send(TURNS[1]) == want[1]


def test_end_tokens_and_stops():
    (whole,) = tiny.replies(TURNS[:1], max_tokens=30)
    letter = next(letter for letter in whole[2:] if letter.isascii())
    chat = Chat(tiny.session(), stop=letter)
    assert chat.send(TURNS[0]) == whole.partition(letter)[0] and chat.cut_by is None
    ends = chat._ids[-1:]
    chat = Chat(tiny.session(end_tokens=tuple(ends)), max_tokens=30)
    want = tiny.replies(TURNS[:2], max_tokens=30, eos_token_id=ends)
    assert chat.send(TURNS[0]) == want[0] != whole and chat.cut_by is None
    assert chat.send(TURNS[1]) == want[1]


def test_the_files_sampling_is_the_default_and_can_be_overruled():
    session = tiny.session()
    plain = Chat(session, max_tokens=40, repetition_penalty=1.0).send(TURNS[0])
    assert [plain] == tiny.replies(TURNS[:1], max_tokens=40, repetition_penalty=1.0)
    assert [plain] != [Chat(session, max_tokens=40).send(TURNS[0])] == tiny.replies(TURNS[:1], max_tokens=40)
    hot = replace(session.manifest.chat, sampling={"temperature": 9.0, "from_a_later_version": 1})
    session.manifest = replace(session.manifest, chat=hot)
    assert Chat(session, max_tokens=40, seed=0).send(TURNS[0]) != plain
    assert Chat(session, max_tokens=40, min_p=1.0).send(TURNS[0]) == plain


def test_the_length_limit_cuts_a_reply_and_then_refuses_a_message():
    chat = Chat(tiny.session(max_length=20))
    chat.send(TURNS[0])
    assert chat.cut_by == "length limit"
    with pytest.raises(ConversationTooLong, match=r"takes 20\. Send a shorter message or start a new"):
        chat.send(TURNS[1])
    assert len(chat.messages) == 2
    chat.reset()
    assert chat.send(TURNS[0])


def test_bad_requests_are_named(tmp_path):
    with pytest.raises(InputError, match="has no chat template"):
        Chat(toy.language_model(tmp_path / "m.onnx"))
    with pytest.raises(InputError, match="drops a system prompt"):
        Chat(tiny.session("{{ messages[-1].content }}"), "rest")
    with pytest.raises(InputError, match="No system role"):
        Chat(tiny.session("{{ raise_exception('No system role') if messages[0].role == 'system' }}x"), "rest")
    with pytest.raises(InputError, match="role and content are text"):
        Chat(tiny.session()).send(None)


def test_the_command_takes_a_turn_for_each_line(monkeypatch, capsys):
    lines = "\r\n \r\n".join(TURNS).encode("utf-8-sig")
    status, out, err = command(monkeypatch, capsys, lines, "--system", "rest", "-n", "8")
    shown = "".join(f"{reply}\n" for reply in tiny.replies(TURNS, system="rest"))
    assert status == 0 and "Raise --max-tokens" in err
    assert out == shown.translate(seqx.cli.terminal._CONTROL_CHARACTERS)
    for encoding in ("latin-1", "utf-16-le"):
        status, _, err = command(monkeypatch, capsys, "é\n".encode(encoding))
        assert status == 2 and "Line 1 of standard input is not UTF-8" in err


def test_a_quantised_file_and_its_package_still_chat(monkeypatch, capsys, tmp_path):
    small = seqx.quantize(tiny.exported(), tmp_path / "q.onnx", "fp16", threads=1).path
    assert execute(["package", str(small), "-t", "web", "-o", str(tmp_path / "web")]) == 0
    tokens = {"bos_token": "<s>", "eos_token": "<|end|>"}
    assert read_manifest(tmp_path / "web/model.onnx").chat == ChatSettings(
        tiny.PLAIN, tokens, {"repetition_penalty": 1.3}
    )
    assert Chat(tmp_path / "web/model.onnx", max_tokens=8).send(TURNS[0]) == tiny.replies(TURNS[:1])[0]
