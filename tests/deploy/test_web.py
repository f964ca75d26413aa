"""The web package on onnxruntime-web, in headless Chromium."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from edge_browser import on_page, with_model
from edge_models import (
    AWKWARD,
    PROMPT,
    exported,
    greedy,
    greedy_text,
    original,
    packaged,
    slightly_wrong,
    with_end_token,
)
from exporting import assert_close

from seqx.deploy.packaging import package
from seqx.runtime.generation import generate
from seqx.runtime.session import Session

pytestmark = pytest.mark.edge


def continued(folder, prompt, count=24):
    script = f"""
        await page.fill("#prompt", {json.dumps(prompt)});
        await page.fill("#count", "{count}");
        const status = await press("#generate");
        const shown = await page.$$eval("pre *", (all) => all.map((element) => element.textContent));
        return [status, ...shown, await press("#check")];
    """
    return on_page(folder, script)


@pytest.mark.parametrize("name", ["mamba2", "attention", "attention-step", "networks", "shift", "limited"])
def test_the_page_checks_and_continues_ids_like_pytorch(name):
    status, given, made, checked = continued(packaged(name, "web"), "1, 2 3")
    assert status.startswith("24 tokens") and checked.startswith("PASS")
    assert json.loads(f"[{given}{made}]") == [1, 2, 3, *greedy(name)]


def test_the_page_streams_text_and_markup_stays_text():
    _, *shown, checked = continued(packaged("ssm", "web"), PROMPT)
    assert shown == [PROMPT, greedy_text()] and checked.startswith("PASS")


def test_the_page_reads_a_byte_level_tokenizer_as_python_does(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    text = "the quick brown fox jumps over the lazy dog , and then the other foxes rest there"
    tokenizer.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False))
    path = shutil.copy(exported("attention"), tmp_path / "m.onnx")
    tokenizer.save(str(tmp_path / "m.tokenizer.json"))
    package(path, "web", tmp_path / "web")
    want = "".join(generate(Session(path), "the lazy fox", max_tokens=24))
    assert continued(tmp_path / "web", "the lazy fox")[1:3] == ["the lazy fox", want]


@pytest.mark.parametrize(
    "name", ["signal", "centre", "codec", "codec-step", "ssm-int8", "ssm-int4", "mamba-int4", "ssm-fp16"]
)
def test_other_models_pass_their_cases_and_names_stay_text(name):
    script = 'return [await press("#check"), await page.textContent("#about"), await page.locator("img").count()];'
    status, about, images = on_page(packaged(name, "web"), script)
    assert status.startswith("PASS") and not images
    assert (AWKWARD in about) == (name == "signal")


def test_the_page_stops_at_an_end_token(tmp_path):
    folder, want = with_end_token("web", tmp_path)
    _, given, made, _ = continued(folder, "1 2 3")
    assert json.loads(f"[{given}{made}]") == [1, 2, 3, *want]


def test_the_page_honours_the_files_tolerance(tmp_path):
    assert on_page(slightly_wrong("web", tmp_path), 'return press("#check");').startswith("PASS")


def test_the_readme_of_a_model_with_no_state_works():
    folder = packaged("centre", "web")
    example = (folder / "README.md").read_text().split('"./");\n')[1].partition("```")[0]
    script = f"const sequence = [1, 2, 3, 3, 6, 9]; {example} return Array.from(outputs.output.data);"
    assert with_model(folder, script) == [-1, -2, -3, 1, 2, 3]


def test_the_page_fails_a_model_that_forgets(tmp_path):
    folder = shutil.copytree(packaged("shift", "web"), tmp_path / "web")
    source = (folder / "seqx.js").read_text()
    (folder / "seqx.js").write_text(source.replace("for (const { name } of manifest.states)", "for (const name of [])"))
    assert on_page(folder, 'return press("#check");').startswith("FAIL")


def test_the_page_stops_when_asked_and_explains_bad_prompts():
    script = """
        await page.fill("#prompt", "1");
        await page.fill("#count", "10000");
        await page.click("#generate");
        await page.waitForFunction(() => document.getElementById("made").textContent);
        const statuses = [await press("#stop")];
        for (const prompt of ["", "one", "100"]) {
          await page.fill("#prompt", prompt);
          statuses.push(await press("#generate"));
        }
        return statuses;
    """
    stopped, empty, words, large = on_page(packaged("attention", "web"), script)
    assert 0 < int(stopped.split()[0]) < 10000
    assert "Type a prompt" in empty and "give ids" in words and "from 0 to 99, not 100" in large


@pytest.mark.parametrize(("name", "tolerance"), [("attention", 1e-4), ("softmax", 1e-4), ("softmax-int8", 0.05)])
def test_a_batch_grows_its_caches_and_keeps_its_order_through_a_refused_chunk(name, tolerance):
    ids = torch.randint(100, (2, 200), generator=torch.Generator().manual_seed(0))
    chunks = [chunk.ravel().tolist() for chunk in np.split(ids.numpy(), [1, 63, 64, 65, 190], axis=1)]
    script = f"""
        const [stream, chunks] = [model.stream(2), {chunks}];
        chunks.splice(2, 0, [1, -1], [1, 2, 3], [1.5, 2], [[1], [2]]);
        const [{{ name }}] = model.manifest.inputs;
        const results = await Promise.allSettled(chunks.map((chunk) => stream.feed({{ [name]: chunk }})));
        return results.map(({{ value, reason }}) => reason?.message ?? Array.from(Object.values(value)[0].data));
    """
    results = with_model(packaged(name, "web"), script)
    assert [isinstance(result, str) for result in results] == [False] * 2 + [True] * 4 + [False] * 4
    pieces = [np.reshape(result, (2, -1, 100)) for result in results if isinstance(result, list)]
    assert_close(np.concatenate(pieces, 1), original(name.removesuffix("-int8"))(ids), tolerance)


def test_a_model_with_a_hop_runs_whole_forks_and_starts_again_after_a_flush():
    x, gain = torch.linspace(-3, 3, 62).sin().view(1, 31, 2), torch.tensor([[1.0, 2]])
    script = f"""
        const [x, gain, stream] = [{x.ravel().tolist()}, [1, 2], model.stream(1)];
        const codes = (outputs) => Array.from(Object.values(outputs)[1].data);
        await stream.feed({{ x: x.slice(0, 4), gain }});
        const refused = await stream.flush().catch((error) => error.message);
        const first = codes(await stream.feed({{ x: x.slice(4, 30), gain }}));
        const twin = stream.fork();
        await stream.flush();
        const rest = [...codes(await twin.feed({{ x: x.slice(30), gain }})), ...codes(await twin.flush())];
        const wholes = [await stream.feed({{ x, gain }}, true), await model.run({{ x, gain }})];
        return [refused, [...first, ...rest], ...wholes.map(codes)];
    """
    refused, *results = with_model(packaged("codec", "web"), script)
    assert "at least 5 steps" in refused
    for result in results:
        assert_close(np.reshape(result, (1, -1, 4)), original("codec")(x, gain)[1])


def test_generation_ends_at_the_length_limit():
    assert continued(packaged("attention-step", "web"), "1 2 3", 500)[0].startswith("138 tokens")
