"""onnxruntime-genai and OpenVINO, each in an environment of its own."""

import json
import shutil
import subprocess

import edge_tools as tools
import numpy as np
import pytest
import torch
from edge_models import PROMPT, exported, greedy, greedy_text, original, packaged, with_end_token
from edge_tools import run
from exporting import assert_close

import seqx
from seqx.runtime.generation import generate_ids
from seqx.runtime.state import initial_values

pytestmark = pytest.mark.edge

GENAI_SEARCH = """
import json, sys, onnxruntime_genai as genai
model, options = genai.Model(sys.argv[1]), json.loads(sys.argv[2])
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=8, **options)
generator = genai.Generator(model, parameters)
generator.append_tokens([1, 2] * options.get("batch_size", 1))
generator.generate_next_token()
"""
OPENVINO_STREAM = """
import sys, numpy as np, openvino
graph = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
given, pieces = dict(np.load("given.npz")), []
ids, cuts = given.pop("ids"), given.pop("cuts")
for chunk in np.split(ids, cuts, axis=1):
    results = graph({graph.input(0): chunk, **given})
    given = {name: results[name.replace("past.", "present.", 1)] for name in given}
    pieces.append(results[0])
np.save("logits.npy", np.concatenate(pieces, 1))
"""


def genai_ids(folder):
    printed = run(tools.genai() / "bin/python", folder / "example.py", "--ids", 1, 2, 3, "--max-tokens", 24)
    return [int(word) for word in printed.split()[3:]]


@pytest.mark.parametrize("name", ["ssm", "mamba2", "attention", "softmax", "ring", "networks", "shift", "limited"])
def test_genai_gives_pytorchs_greedy_tokens(name):
    assert genai_ids(packaged(name, "genai")) == greedy(name)


def test_genai_stops_at_an_end_token(tmp_path):
    folder, want = with_end_token("genai", tmp_path)
    assert genai_ids(folder) == want


def test_genai_continues_text():
    example = packaged("ssm", "genai") / "example.py"
    printed = run(tools.genai() / "bin/python", example, "--prompt", PROMPT, "--max-tokens", 24)
    assert printed == f"{PROMPT}{greedy_text()}\n"


@pytest.mark.parametrize("name", ["ssm-int8", "mamba-int8", "softmax-int8"])
def test_genai_runs_an_int8_file_as_seqx_does(name):
    want = generate_ids(seqx.Session(exported(name)), [1, 2, 3], max_tokens=24)
    assert genai_ids(packaged(name, "genai")) == list(want)


def test_genai_uses_the_kernels_and_can_do_without(tmp_path, monkeypatch):
    folder = shutil.copytree(packaged("ssm", "genai"), tmp_path / "copy")
    monkeypatch.setenv("SEQX_INSTRUCTION_SET", "none")  # which only a kernel objects to
    with pytest.raises(AssertionError, match="SEQX_INSTRUCTION_SET is 'none'"):
        genai_ids(folder)
    config = json.loads((folder / "genai_config.json").read_text())
    del config["model"]["decoder"]["session_options"]["custom_ops_library"]
    (folder / "genai_config.json").write_text(json.dumps(config))
    assert genai_ids(folder) == greedy("ssm")


@pytest.mark.parametrize(("options", "runs"), [({}, True), ({"batch_size": 2}, False), ({"num_beams": 2}, False)])
def test_genai_refuses_the_searches_that_would_be_wrong(options, runs):
    command = [tools.genai() / "bin/python", "-c", GENAI_SEARCH, packaged("ssm", "genai"), json.dumps(options)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 if runs else "invalid dimensions" in result.stderr, result.stderr


@pytest.mark.parametrize("name", ["ssm-inline", "attention-inline", "networks-inline", "ssm-step", "attention-step"])
def test_openvino_streams_like_pytorch(name, tmp_path):
    manifest = seqx.Session(exported(name)).manifest
    batch, cuts = (manifest.step_batch, range(1, 40)) if manifest.step_batch else (2, [1, 2, 9, 10])
    ids = torch.randint(100, (batch, 40), generator=torch.Generator().manual_seed(0))
    past = dict(zip((state.past for state in manifest.states), initial_values(manifest, batch, 64), strict=True))
    np.savez(tmp_path / "given.npz", ids=ids.numpy(), cuts=cuts, **past)
    run(tools.openvino() / "bin/python", "-c", OPENVINO_STREAM, exported(name), cwd=tmp_path)
    assert_close(np.load(tmp_path / "logits.npy"), original(name)(ids))
