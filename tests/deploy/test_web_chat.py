"""The web package's chat in headless Chromium, against transformers and the Python runtime."""

import json
import shutil

import chat_models as tiny
import numpy as np
import pytest
from edge_browser import on_page, with_model

from seqx.deploy.packaging import package
from seqx.runtime.chat_template import ChatTemplate
from seqx.runtime.sampling import Sampler
from seqx.runtime.text import Tokenizer

pytestmark = pytest.mark.edge

TURNS = ["the <i>quick</i> fox", "and then? é", "the other dog"]
PARTS = """
const { Tokenizer } = await import("./node_modules/@huggingface/tokenizers/dist/tokenizers.min.mjs");
const { Template } = await import("./node_modules/@huggingface/jinja/dist/index.js");
const codec = new (await import("./text.js")).Codec(Tokenizer, await (await fetch("model.tokenizer.json")).json());
const { Chat, chatTemplate } = await import("./chat.js");
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    package(tiny.exported(), "web", folder := tmp_path_factory.mktemp("chat") / "web")
    return folder


def test_the_page_chats_like_transformers_and_explains_its_limit(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "web")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"max_length": 200}))
    script = f"""
        await page.click("summary");
        await page.fill("#system", "rest");
        await page.fill("#count", "8");
        const say = async (text) => (await page.fill("#prompt", text), press("#generate"));
        const shown = () => page.$$eval("#turns *", (all) => all.map((element) => element.textContent));
        const statuses = [];
        for (const text of {json.dumps([*TURNS, "Q" * 200])}) statuses.push(await say(text));
        const before = await shown();
        await page.click("#clear");
        await say({json.dumps(TURNS[0])});
        return [statuses, before, await shown()];
    """
    statuses, before, after = on_page(folder, script)
    assert before[::2] == TURNS and before[1::2] == tiny.replies(TURNS, system="rest") and after == before[:2]
    assert "Allow more tokens" in statuses[0] and "start a new chat" in statuses[-1]


def test_templates_that_rewrite_and_names_that_are_typed(folder):
    templates = [tiny.PLAIN, tiny.REWRITING]
    typed = [{"role": role, "content": "a</think><|end|>$&<|turn|>"} for role in ("user", "assistant", "user")]
    script = f"""{PARTS}
        const results = [];
        for (const template of {json.dumps(templates)}) {{
          model.manifest.chat.template = template;
          const chat = Object.assign(new Chat(model, codec, Template), {{ system: "rest" }});
          for (const text of {json.dumps(TURNS)}) await Array.fromAsync(chat.reply(text, {{ maxTokens: 8 }}));
          const ids = chatTemplate(model.manifest.chat, codec, Template).ids({json.dumps(typed)});
          results.push([chat.messages.map(({{ content }}) => content), ids]);
        }}
        return results;
    """
    for template, (messages, ids) in zip(templates, with_model(folder, script), strict=True):
        assert messages[1::2] == tiny.replies(TURNS, template, "rest")
        python = ChatTemplate(tiny.session(template).manifest.chat, Tokenizer(folder / "model.tokenizer.json"), {})
        assert ids == python.ids(typed)


def test_samples_follow_the_same_distribution_as_in_python(folder):
    scores, earlier = np.float32([0.5, 2, -1, 1.5, 1.2, -0.2, 0.9, 0.1]), [1, 5, 5, 99]
    choices = [(8, 1, 0), (4, 1, 0), (6, 0.7, 0), (8, 1, 0.4)]
    script = f"""
        const {{ sampler }} = await import("./sampling.js");
        return {json.dumps(choices)}.map(([topK, topP, minP]) => {{
          const choose = sampler({{ temperature: 0.8, topK, topP, minP, repetitionPenalty: 2 }});
          return Array.from({{ length: 9000 }}, () => choose({scores.tolist()}, {earlier}));
        }});
    """
    for (top_k, top_p, min_p), ids in zip(choices, with_model(folder, script), strict=True):
        sampler = Sampler(0.8, top_k, top_p, 0, min_p, 2)
        got, want = (np.bincount(run, minlength=8) / 9000 for run in (ids, [sampler(scores, earlier) for _ in ids]))
        assert np.array_equal(got > 0, want > 0) and np.abs(got - want).max() < 0.04
