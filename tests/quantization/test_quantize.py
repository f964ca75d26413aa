"""From an exported file to a quantised one."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import seqx
from seqx.cli import execute
from seqx.errors import CheckError, InputError
from seqx.models import GeometricLM, Mamba2LM
from seqx.runtime.generation import GenerationSession
from seqx.runtime.model_file import read_manifest

MOST = {"fp16": (0.53, 0.001), "int8": (0.31, 0.025), "int4": (0.21, 0.2)}  # of the weights' bytes, and error


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def eager(model, x):
    with torch.no_grad():
        return model(torch.as_tensor(x)).numpy()


def weight_bytes(path):
    """In so small a model, the graph and the manifest are a good part of the file."""
    return sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)


def op_types(graph):
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [node.op_type for node in graph.node] + [kind for body in bodies for kind in op_types(body)]


@pytest.fixture
def ids(corpus):
    return corpus.ids[:150].reshape(3, 50).numpy()


@pytest.mark.parametrize("mode", MOST)
def test_small_close_and_checked_on_kernels_and_without(mode, quantized, full, mamba, ids):
    report = quantized(mode)
    assert report.size.after == report.path.stat().st_size
    assert weight_bytes(report.path) < MOST[mode][0] * weight_bytes(full)
    onnx.checker.check_model(report.path)
    for kernels in (True, False):
        session = seqx.Session(report.path, kernels=kernels)
        assert session.kernels == kernels and 0 < error(session.run(ids), eager(mamba, ids)) < MOST[mode][1]
    checked = seqx.check(report.path, mamba, quick=True)
    assert checked.passed
    assert {row.runner for row in checked.rows} == {"kernels", "portable"} | ({"stock"} if mode != "fp16" else set())
    assert not seqx.check(report.path, tolerance=1e-5).passed
    assert report.accuracy.drift_steps == 4096 and len(report.accuracy.drift) == 4
    assert report.path.with_suffix(".tokenizer.json").read_bytes() == full.with_suffix(".tokenizer.json").read_bytes()


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("kernels", [True, False])
def test_chunks_and_batch_mates_change_no_bit(mode, kernels, quantized, ids):
    session = seqx.Session(quantized(mode).path, kernels=kernels)
    assert session.engine.stock != kernels
    stream = session.stream()
    pieces = [stream.feed(part) for part in np.split(ids[:1], [1, 3, 20], axis=1)]
    np.testing.assert_array_equal(np.concatenate(pieces, 1), session.run(ids)[:1])


def test_what_is_fused_stored_once_and_left_in_float32(quantized, full):
    graph = onnx.load(quantized("int4").path).graph
    computing = [kind for kind in op_types(graph) if kind not in ("Less", "Where")]  # those two reject a negative id
    assert computing == ["Gather", "QuantizedEmbedding", "QuantizedMamba", "QuantizedMamba", "QuantizedLinear"]
    assert sum(tensor.data_type == onnx.TensorProto.UINT8 for tensor in graph.initializer) == 2 * 4 + 1
    before, after = ({tensor.name: tensor for tensor in g.initializer} for g in (onnx.load(full).graph, graph))
    assert all(after[name] == before[name] for name in graph.node[-2].input[13:18])  # of the convolution and the scan
    assert GenerationSession(quantized("int4").path).manifest.outputs[0].last_of is not None


def test_the_figures_for_text_are_those_of_pytorch(full, mamba, corpus, tmp_path):
    text = corpus.decode(corpus.ids[: 3 * 257].tolist())
    (tmp_path / "é text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    report = seqx.quantize(full, tmp_path / "q.onnx", "int4", data=tmp_path / "é text.txt")
    held_out = corpus.ids[None, 2 * 257 : 3 * 257]
    logits = [run(held_out[:, :-1].numpy()) for run in (lambda x: eager(mamba, x), seqx.Session(report.path).run)]
    p, q = (torch.from_numpy(scores[0]).double().log_softmax(-1) for scores in logits)
    expected = [nn.functional.nll_loss(scores, held_out[0, 1:]).exp().item() for scores in (p, q)]
    assert [report.perplexity.before, report.perplexity.after] == pytest.approx(expected, rel=1e-4)
    assert report.accuracy.held_out.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-2)
    assert report.accuracy.held_out.top1 == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())


@pytest.mark.parametrize("options", [{"step": True, "batch": 3}, {"stateless": True}, {"inline": True, "opset": 21}])
def test_other_kinds_of_file(options, exported, ids, tmp_path):
    torch.manual_seed(0)
    model = Mamba2LM(ids.max() + 1, 64, 1, d_state=8, headdim=32).eval()
    path = exported(model, torch.from_numpy(ids), max_length=64, **options)
    report = seqx.quantize(path, tmp_path / "q.onnx", "int8")
    assert error(seqx.Session(report.path).run(ids), eager(model, ids)) < 0.025
    assert weight_bytes(report.path) < 0.36 * weight_bytes(path) and set(report.bits.values()) == {8}
    written = onnx.load(report.path)
    assert ([entry.domain for entry in written.opset_import] == [""]) == ("stateless" not in options)
    assert "step" not in options or not {"Scan", "Loop", "If", "Shape"} & set(op_types(written.graph))


def test_attention_with_a_cache_and_a_table_of_positions(exported, ids, tmp_path):
    torch.manual_seed(0)
    model = GeometricLM(ids.max() + 1, 32, 1, positions="learned", max_length=64).eval()
    report = seqx.quantize(exported(model, torch.from_numpy(ids), last_only=True), tmp_path / "q.onnx", "int8")
    assert error(seqx.Session(report.path).run(ids), eager(model, ids)[:, -1:]) < 0.03
    assert "MatMul" not in op_types(onnx.load(report.path).graph) and report.accuracy.drift_steps == 64


class Recurrent(nn.Module):
    """The state has an outlier, so the product in the loop is accurate only if its input was watched."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.recur, self.out = nn.Linear(24, 64), nn.Linear(64, 64), nn.Linear(64, 20)
        self.register_buffer("size", torch.ones(64).index_fill(0, torch.tensor(5), 100))
        self.recur.weight.data /= self.size
        self.out.weight.data /= self.size

    def forward(self, x):
        h, steps = x.new_zeros(x.shape[0], 64), []
        for t in range(x.shape[1]):
            h = torch.tanh(self.read(x[:, t]) + self.recur(h)) * self.size
            steps.append(h)
        return self.out(torch.stack(steps, 1))


def test_products_in_a_loop_with_arrays_as_data(exported, tmp_path):
    model, x = Recurrent().eval(), np.random.default_rng(0).standard_normal((6, 40, 24), np.float32)
    np.savez(tmp_path / "data.npz", x=x.astype(np.float64))
    report = seqx.quantize(exported(model, torch.from_numpy(x)), tmp_path / "q.onnx", data=tmp_path / "data.npz")
    kinds = op_types(onnx.load(report.path).graph)
    assert "Scan" in kinds and "MatMul" not in kinds and not report.promoted
    assert read_manifest(report.path).quantization["metric"] == "relative"
    for kernels in (True, False):
        assert error(seqx.Session(report.path, kernels=kernels).run(x), eager(model, x)) < 0.02


class Branches(nn.Module):
    """Five equal layers, of which one matters far more than the others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(5))

    def forward(self, x):
        return sum(layer(x + i) * (1 if i == 3 else 0.02) for i, layer in enumerate(self.layers))


def test_the_sensitive_layer_gets_the_bits_and_a_hopeless_budget_writes_nothing(exported, tmp_path):
    model, x = Branches().eval(), torch.randn(2, 30, 64)
    path, out = exported(model, x), tmp_path / "q.onnx"
    before = path.read_bytes()
    report = seqx.quantize(path, out, "int4", budget=0.02)
    assert report.promoted == ("layers.3.weight",) and "layers.3.weight: " in report.summary()
    assert error(seqx.Session(out).run(x.numpy()), eager(model, x)) < 0.02
    written = out.read_bytes()
    with pytest.raises(CheckError, match="int4 cannot meet the budget"):
        seqx.quantize(path, out, "int4", budget=1e-5)
    assert execute(["quantise", str(path), "-o", str(out), "--mode", "int4", "--budget", "1e-5"]) == 1
    assert (path.read_bytes(), out.read_bytes(), list(tmp_path.iterdir())) == (before, written, [out])


def test_weights_beyond_float16_stay_float32(exported, tmp_path):
    model, x = Branches().eval(), torch.randn(2, 8, 64)
    model.layers[0].weight.data *= 1e7
    report = seqx.quantize(exported(model, x), tmp_path / "q.onnx", "fp16")
    assert sorted(report.bits.values()) == [16, 16, 16, 16, 32]
    assert error(seqx.Session(report.path).run(x.numpy()), eager(model, x)) < 1e-5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "plain words ".encode("utf-16") * 50, "neither UTF-8"),
        ("a.txt", "plain words ".encode("utf-16-le") * 50, "neither UTF-8"),
        ("a.txt", b"short", "holds 5 tokens"),
        ("a.txt", None, "Cannot read"),
        ("a.npz", b"PK", "not a whole"),
        ("a.npz", {"input_ids": np.full((4, 9), 9999)}, "valid ids are"),
        ("a.npz", {"x": np.zeros((4, 9), int), "y": np.zeros(3)}, "inputs are input_ids"),
        ("a.npz", {"input_ids": np.zeros((1, 1), int)}, "too short"),
    ],
)
def test_bad_data_is_named(name, content, message, full, tmp_path):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    elif content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        seqx.quantize(full, tmp_path / "q.onnx", data=tmp_path / name)
    assert not (tmp_path / "q.onnx").exists()


def test_bad_requests_are_named(full, quantized, tmp_path):
    out = tmp_path / "q.onnx"
    (tmp_path / "link.onnx").symlink_to(full)
    for arguments, options, message in [
        ((full, tmp_path / "link.onnx"), {}, "is the input"),
        ((quantized("int8").path, out), {}, "already quantised"),
        ((full, out, "int3"), {}, "int8, int4 or fp16"),
        ((full, out), {"budget": float("nan")}, "finite number above 0"),
        ((full, out), {"tokenizer": tmp_path / "none.json"}, "no tokenizer at"),
    ]:
        with pytest.raises(InputError, match=message):
            seqx.quantize(*arguments, **options)


def test_the_command_needs_no_torch(full, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from seqx.cli import main; main()"
    command = [sys.executable, "-c", program, "quantize", full, "-o", tmp_path / "q.onnx", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(json.loads(result.stdout)["bits"].values()) == {8}


def test_export_quantises_in_one_command(tmp_path, capsys):
    sizes = ["--arg", "vocab_size=50", "--arg", "d_model=32", "--arg", "n_layer=1", "--max-length", "64"]
    command = ["export", "seqx.models:MambaLM", *sizes, "--untrained", "-o", str(tmp_path / "m.onnx")]
    assert execute([*command, "--quantize", "int8", "--budget", "1e-30"]) == 1
    assert f"so {tmp_path / 'm.onnx'} was not written" in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert execute([*command, "--quantize", "int4"]) == 0
    assert "Drift" in capsys.readouterr().out and list(tmp_path.iterdir()) == [tmp_path / "m.onnx"]
    assert read_manifest(tmp_path / "m.onnx").quantization["mode"] == "int4"


@pytest.mark.parametrize("oddity", ["a large feature", "an offset", "a sentinel"])
def test_with_no_data_the_reported_error_is_that_on_inputs_like_the_example(oddity, exported, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(48, 96), nn.Tanh(), nn.Linear(96, 48)), torch.randn(8, 60, 48)
    x[..., 3] = {
        "a large feature": 500 * x[..., 3],
        "an offset": 500 + x[..., 3],
        "a sentinel": torch.where(x[..., 3] > 1, -500, x[..., 3]),
    }[oddity]
    model[0].weight.data[:, 3] /= 500
    report = seqx.quantize(exported(model, x[:4], max_length=64), tmp_path / "q.onnx", "int4")
    real = error(seqx.Session(report.path).run(x[4:].numpy()), eager(model, x[4:]))
    assert real < 0.25 and real == pytest.approx(report.accuracy.held_out.relative, rel=0.3)
    assert seqx.check(report.path, model).passed


class Opening(nn.Module):
    """Its second layer acts on sequences of up to 5 steps alone, which no sample of the quantiser's is."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(2))

    def forward(self, x):
        short = (torch.ones_like(x).sum(1, keepdim=True) < 6).float()
        return x + 0.01 * self.layers[0](x) + short * self.layers[1](x)


def test_the_gate_accepts_no_file_that_the_check_would_fail(exported, tmp_path):
    model = Opening().eval()
    path = exported(model, torch.randn(2, 30, 64), max_length=128)
    proto = onnx.load(path)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == "seqx")
    entry.value = json.dumps(json.loads(entry.value) | {"cases": []})
    onnx.save(proto, path)
    with pytest.raises(CheckError, match="inputs that seqx check draws"):
        seqx.quantize(path, tmp_path / "q.onnx", "int4", budget=0.001)


@pytest.mark.parametrize(("name", "count"), [("IDS.NPY", 200), ("ids.Npz", 30)])
def test_a_flat_array_of_tokens_is_data(name, count, exported, corpus, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(len(corpus.alphabet), 32), nn.Linear(32, len(corpus.alphabet)))
    ids = corpus.ids[:count].numpy().astype(np.uint16)
    with (tmp_path / name).open("wb") as file:
        np.save(file, ids) if name == "IDS.NPY" else np.savez(file, ids)
    path = exported(model, corpus.ids[None, :8], max_length=40)
    report = seqx.quantize(path, tmp_path / "Q.ONNX", data=tmp_path / name)
    assert report.data.endswith(name) and 0 < report.accuracy.held_out.kl < 0.01
