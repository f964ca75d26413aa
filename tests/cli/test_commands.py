import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import seqx
from seqx.cli import execute
from seqx.models import MambaLM
from seqx.models.characters import Corpus

CORPUS = Corpus("?abcdefgh ")
CLASS = ["seqx.models:MambaLM", "--arg", "vocab_size=10", "--arg", "d_model=8", "--arg", "n_layer=1"]
CUDA_ONLY = """
import torch
from mamba_ssm import Mamba

class Sensor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = Mamba(4)
        print("chatter")

    def forward(self, signal, gain):
        from causal_conv1d import causal_conv1d_fn

        smooth = causal_conv1d_fn(signal.transpose(1, 2), self.mixer.conv1d.weight[:4, 0]).transpose(1, 2)
        return {"level": self.mixer(smooth) * gain[:, None], "file": smooth}
"""


def words(*arguments):
    return [str(argument) for argument in arguments]


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        got = execute(words(*arguments))
        printed = capsys.readouterr()
        assert got == status, printed
        return printed

    return call


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my modèl [1]")
    torch.manual_seed(0)
    model = MambaLM(10, 8, 1)
    for weight in model.parameters():
        weight.data += 0.4 * torch.randn_like(weight)
    torch.save(model.state_dict(), folder / "w.pt")
    (folder / "tokenizer.json").write_text(CORPUS.tokenizer_json())
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 99]}')
    assert execute(words("export", folder / "w.pt", "-o", folder / "out" / "m.onnx")) == 0
    return SimpleNamespace(model=model, weights=folder / "w.pt", file=folder / "out" / "m.onnx")


def test_check_passes_the_right_source_and_fails_another(cli, mamba, tmp_path):
    assert json.loads(cli("check", mamba.file, *CLASS, "--weights", mamba.weights, "--quick", "--json").out)["passed"]
    wrong = cli("check", mamba.file, *CLASS, "--untrained", "--quick", "--report", tmp_path / "r.html", status=1)
    assert "backbone" in wrong.out
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_inspect_shows_inputs_states_and_fused_ops(cli, mamba):
    shown = cli("inspect", mamba.file).out
    assert all(part in shown for part in ("int64[batch,time]", "ids 0 to 9", "SelectiveScan", "seqx.models.MambaLM"))
    states = json.loads(cli("inspect", mamba.file, "--json").out)["states"]
    assert len(states) == 2
    assert all(state["name"] in shown for state in states)


def test_the_folders_end_tokens_are_kept_and_shown(cli, mamba):
    assert "End tokens\n  0\n" in cli("inspect", mamba.file).out


def test_an_adapter_counts_in_export_and_check_and_the_verdict_names_seqxs_class(cli, mamba, tmp_path):
    factors = {"lm_head.lora_A.weight": torch.ones(1, 8), "lm_head.lora_B.weight": torch.arange(10.0)[:, None]}
    torch.save(factors, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    source, verdict = [*CLASS, "--weights", mamba.weights, "--adapter", tmp_path], "own class MambaLM"
    assert f"Passed against seqx's {verdict}" in cli("export", *source, "-o", tmp_path / "M.PT").out
    assert zipfile.is_zipfile(tmp_path / "M.PT")
    report = cli("check", tmp_path / "M.PT", *source, "--quick", "--json", "--report", tmp_path / "r.html").out
    assert verdict in json.loads(report)["against"]
    assert verdict in (tmp_path / "r.html").read_text()
    cli("check", tmp_path / "M.PT", mamba.weights, "--quick", status=1)


def test_run_takes_one_sequence_and_names_in_capitals(cli, mamba, tmp_path):
    np.save(tmp_path / "in.npy", [3, 1, 4])
    cli("run", mamba.file, (tmp_path / "in.npy").rename(tmp_path / "IN.NPY"), "-o", tmp_path / "OUT.NPY")
    want = mamba.model(torch.tensor([[3, 1, 4]])).detach()
    np.testing.assert_allclose(np.load(tmp_path / "OUT.NPY"), want, atol=1e-4)


def test_an_argument_whose_type_fails_in_forward_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "heads.py").write_text("import torch\ndef make(n): return torch.nn.Softmax(n)")
    source = [f"{tmp_path}/heads.py:make", "--arg", "n=2.0", "--input", "input:float32[batch,time,4]"]
    assert "n=2.0" in cli("export", *source, "-o", tmp_path / "m.onnx", status=2).err


def test_bench_times_both_sides(cli, mamba):
    figures = json.loads(cli("bench", mamba.file, mamba.weights, "--seconds", 0, "--length", 9, "--json").out)
    assert figures["prefill_tokens_per_second"] == pytest.approx(9 / figures["prefill_seconds"])
    assert figures["pytorch_prefill_seconds"] > 0
    assert figures["state_bytes"] == 4 * 16 * (16 + 3)


def test_run_equals_pytorch(cli, mamba, tmp_path):
    tokens = torch.randint(10, (2, 7))
    np.save(tmp_path / "in.npy", tokens.numpy().astype("uint8"))
    cli("run", mamba.file, tmp_path / "in.npy", "-o", tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), mamba.model(tokens).detach(), atol=1e-4)


def test_generate_equals_greedy_pytorch_with_the_kept_tokenizer(cli, mamba):
    ids = CORPUS.encode("bad")
    for _ in range(12):
        ids.append(int(mamba.model(torch.tensor([ids]))[0, -1].argmax()))
    assert cli("generate", mamba.file, "-p", "bad", "-n", 12).out == CORPUS.decode(ids) + "\n"
    assert cli("generate", mamba.file, "--ids", ids[:3], "-n", 12).out == ",".join(map(str, ids)) + "\n"


def test_a_cuda_only_model_with_several_inputs_and_outputs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sensor.py").write_text(CUDA_ONLY)
    source = ["sensor.py:Sensor", "--untrained"]
    source += ["--input", "signal:float32[batch,time,4]", "--input", "gain:float32[batch,4]"]
    exported = cli("export", *source, "-o", "m.onnx").out
    assert exported.count("causal_conv1d.causal_conv1d_fn, mamba_ssm.Mamba") == 1
    assert json.loads(cli("check", "m.onnx", *source, "--quick", "--json").out)["passed"]

    inputs = {"gain": np.ones((1, 4), "float32"), "signal": np.ones((1, 5, 4), "float32")}
    np.savez("in.npz", **inputs)
    assert ".npz" in cli("run", "m.onnx", "in.npz", "-o", "out.npy", status=2).err
    cli("run", "m.onnx", "in.npz", "-o", "out.npz")
    level, smooth = seqx.Session("m.onnx").run(**inputs)
    np.testing.assert_equal(dict(np.load("out.npz")), {"level": level, "file": smooth})


def test_no_input_is_ever_overwritten(cli, mamba, tmp_path):
    before = mamba.weights.read_bytes(), mamba.file.read_bytes()
    os.link(mamba.weights, tmp_path / "alias.pt")
    os.link(mamba.file, tmp_path / "large.onnx")
    (tmp_path / "large.onnx.data").write_bytes(b"weights")
    for arguments in (
        ["check", tmp_path / "large.onnx", "--report", tmp_path / "large.onnx.data"],
        ["export", mamba.weights, "-o", mamba.weights],
        ["export", mamba.weights.parent, "-o", mamba.weights],
        ["export", *CLASS, "--weights", mamba.weights, "-o", tmp_path / "alias.pt"],
        ["check", mamba.file, "--report", mamba.file],
        ["run", mamba.file, tmp_path / "in.npy", "-o", mamba.file],
    ):
        assert "inputs" in cli(*arguments, status=2).err
    assert (mamba.weights.read_bytes(), mamba.file.read_bytes()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", *CLASS, "-o", "m.onnx"], "--untrained"),
        (["export", "absent.py:Net", "--untrained", "-o", "m.onnx"], "absent.py does not exist"),
        (["export", "w.pt", "--batch", "4", "-o", "m.onnx"], "--batch goes with --step"),
        (["check", "absent.onnx"], "absent.onnx"),
        (["check", "m.onnx", "--weights", "w.pt"], "--weights goes with a SOURCE"),
        (["inspect", "\x1b[2J.onnx"], "\\x1b[2J.onnx"),
        (["generate", "m.onnx"], "--prompt"),
    ],
)
def test_an_error_is_short_and_has_a_traceback_only_under_debug(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli(*arguments, status=2)
    assert message in printed.err
    assert len(printed.err.splitlines()) <= 3
    assert "Traceback" in cli(*arguments, "--debug", status=2).err
    assert not printed.out
    assert not list(tmp_path.iterdir())


def test_a_failed_export_check_has_status_1(cli, mamba, monkeypatch):
    def fail(*args, **kwargs):
        raise seqx.CheckError("it differs")

    monkeypatch.setattr("seqx.exporter.pipeline.export", fail)
    assert cli("export", mamba.weights, "-o", mamba.file, status=1).err == "Error: it differs\n"


def on_a_device(absent, *commands, cwd=None):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent!r})); from seqx.cli import execute\n"
        f"sys.exit(max(execute(command) for command in {[words(*command) for command in commands]!r}))"
    )
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=cwd, check=False)


def test_help_loads_nothing_heavy():
    result = on_a_device(["numpy", "torch", "onnxruntime"], ["--help"], ["export", "--help"])
    assert (result.returncode, result.stderr) == (0, "")
    assert "--weights" in result.stdout


def test_runtime_commands_need_neither_torch_nor_onnx(mamba, tmp_path):
    np.save(tmp_path / "in.npy", [[1, 2]])
    result = on_a_device(
        ["torch", "onnx", "onnx_ir", "onnxscript", "safetensors", "sympy", "numba", "transformers"],
        ["check", mamba.file],
        ["inspect", mamba.file],
        ["bench", mamba.file, "--seconds", 0],
        ["run", mamba.file, "in.npy", "-o", "out.npz"],
        ["generate", mamba.file, "-p", "a", "-n", 3],
        cwd=tmp_path,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "tokens/s" in result.stdout


def test_demo_runs_without_the_extras(cli, tmp_path, monkeypatch):
    for extra in ("tokenizers", "transformers"):
        monkeypatch.setitem(sys.modules, extra, None)
    shown = cli("demo", "-o", tmp_path, "--seconds", 0.5).out
    assert all(part in shown for part in ("bits a character", "2 SelectiveScan", "PyTorch", "\nThe "))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["demo.onnx", "demo.pt", "demo.tokenizer.json"]


def test_check_compares_an_example_that_it_is_given(cli, mamba, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(46).reshape(2, 23) % 10)
    report = cli("check", mamba.file, mamba.weights, "--quick", "--json", "--example", tmp_path / "ids.npy").out
    assert (2, 23) in {(row["batch"], row["length"]) for row in json.loads(report)["rows"]}


def test_debug_shows_the_graph_after_each_pass(cli, mamba, tmp_path):
    shown = cli("export", mamba.weights, "-o", tmp_path / "m.onnx", "--debug").err
    assert shown.index("After lift_loops") < shown.index("= scan count=time") < shown.index("= SelectiveScan")
    assert "After" not in cli("export", mamba.weights, "-o", tmp_path / "m.onnx").err
