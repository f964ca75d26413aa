"""The main job: a selective-scan model, in the many ways in which one is written."""

import contextlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise, op_types
from torch import nn
from torch.nn import functional as F

import seqx
from seqx import onnx_file
from seqx.exporter import pipeline
from seqx.exporter.ir import ops
from seqx.models import Mamba2LM, MambaLM, SelectiveLM

CHANNELS, STATES = 300, 16


def ids(batch, length):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))


def language_model(kind=SelectiveLM, **options):
    torch.manual_seed(0)
    return kind(50, 64, 2, **options).eval()


def scanning(step, read=lambda h, C: (h * C[:, None]).sum(-1)):
    """A layer with `h = step(h, dt, A, B, x)`, where each is [batch, channels, states] or broadcasts to it."""

    def forward(m, x):
        x, (B, C) = m.widen(x), m.to_states(x).chunk(2, -1)
        dt, h, ys = F.softplus(x.flip(-1)), x.new_zeros(len(x), CHANNELS, STATES), []
        for t in range(x.shape[1]):
            h = step(h, dt[:, t, :, None], -m.A_log.exp(), B[:, t, None], x[:, t, :, None])
            ys.append(read(h, C[:, t]))
        return torch.stack(ys, 1)

    torch.manual_seed(0)
    parts = {"widen": nn.Linear(4, CHANNELS), "to_states": nn.Linear(4, 2 * STATES)}
    return Lambda(forward, A_log=noise(CHANNELS, STATES) - 2, **parts)


def euler(h, dt, A, B, x):
    return torch.exp(dt * A) * h + dt * B * x


FUSING = {
    "reordered": scanning(lambda h, dt, A, B, x: x * (B * dt) + h * (A * dt).exp()),
    "negated twice": scanning(lambda h, dt, A, B, x: torch.exp(-dt * -A) * h + 0.5 * (dt * x) * B),
    "read by matmul": scanning(euler, lambda h, C: (C[:, None] @ h.mT)[:, 0]),
    "read by einsum": scanning(euler, lambda h, C: torch.einsum("bn,bdn->bd", C, h)),
    "outer product by matmul": scanning(lambda h, dt, A, B, x: torch.exp(dt * A) * h + (dt * x) @ B),
}
NOT_FUSING = {
    "zero-order hold": scanning(lambda h, dt, A, B, x: torch.exp(dt * A) * h + torch.expm1(dt * A) / A * B * x),
    "bilinear": scanning(lambda h, dt, A, B, x: ((1 + dt * A / 2) * h + dt * B * x) / (1 - dt * A / 2)),
    "no step size on the input": scanning(lambda h, dt, A, B, x: torch.exp(dt * A) * h + B * x),
    "tanh on the state": scanning(lambda *parts: torch.tanh(euler(*parts))),
    "tanh before the readout": scanning(euler, lambda h, C: (h.tanh() * C[:, None]).sum(-1)),
}


@pytest.mark.parametrize("name", FUSING)
def test_fuses_by_meaning(name, tmp_path):
    manifest = export_and_compare(FUSING[name], noise(2, 50, 4), tmp_path / "m.onnx")
    assert manifest.fused == ("model: SelectiveScan",)


@pytest.mark.parametrize("name", NOT_FUSING)
def test_other_updates_stay_one_scan(name, tmp_path):
    manifest = export_and_compare(NOT_FUSING[name], noise(2, 50, 4), tmp_path / "m.onnx")
    assert op_types(tmp_path / "m.onnx").count("Scan") == 1 and not manifest.fused
    assert ("tanh" if name == "tanh on the state" else "no fused op fits") in manifest.unfused[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(SelectiveLM, {}), (MambaLM, {}), (Mamba2LM, {"headdim": 16}), (Mamba2LM, {"headdim": 16, "ngroups": 2})],
)
def test_built_in_models_leave_nothing_unfused(kind, options, tmp_path):
    export_and_compare(language_model(kind, **options), ids(3, 70), tmp_path / "m.onnx")
    plumbing = {"Gather", "MatMul", "Add", "Split", "Reshape", "Transpose", "Mul", "Less", "Where"}
    assert [op_types(tmp_path / "m.onnx").count(op) for op in ("Less", "Where")] == [1, 1]  # they reject a negative id
    fused = {"SplitConv", "MultiHeadScan"} if kind is Mamba2LM else {"CausalConv", "SelectiveScan"}
    assert set(op_types(tmp_path / "m.onnx")) - plumbing - {"Gate"} == {"RMSNorm", *fused}
    assert op_types(tmp_path / "m.onnx").count("Transpose") <= 1  # the tied head
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)


def test_graph_does_not_depend_on_the_example(tmp_path):
    for name, example in {"short": ids(1, 1), "long": ids(5, 200)}.items():
        seqx.export(language_model(), (example,), tmp_path / name)
    assert onnx.load(tmp_path / "short").graph == onnx.load(tmp_path / "long").graph


def test_tied_head_is_stored_once(tmp_path):
    model = MambaLM(4000, 32, 1)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for format in ("onnx", "torchscript"):
        assert seqx.export(model, (ids(1, 8),), tmp_path / format, format=format).path.stat().st_size < 1.2 * weights


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
@pytest.mark.parametrize("kind", [SelectiveLM, Mamba2LM])
def test_step_graph(kind, format, tmp_path):
    result = seqx.export(language_model(kind), (ids(1, 8),), tmp_path / "m", step=True, batch=2, format=format)
    assert result.manifest.step_batch == 2 and result.report.passed
    if format == "onnx":
        graph = onnx.load(tmp_path / "m").graph
        assert {node.domain for node in graph.node} == {""}
        assert not {"Scan", "Shape", "If"} & {node.op_type for node in graph.node}
        assert all(size.dim_value for value in graph.input for size in value.type.tensor_type.shape.dim)


def test_stateless_file_has_only_the_models_inputs(tmp_path):
    model, x = language_model(), ids(2, 30)
    seqx.export(model, (x,), tmp_path / "m.onnx", stateless=True)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"tokens": x.numpy()})
    assert_close(logits, model(x))


def test_last_only_computes_the_head_for_one_step(tmp_path):
    model, x = language_model(), ids(2, 30)
    seqx.export(model, (x,), tmp_path / "m.onnx", last_only=True)
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [7]), model(x)[:, [6, 29]])
    types = op_types(tmp_path / "m.onnx")
    assert types[len(types) - types[::-1].index("Slice") :].count("MatMul") >= 1


def test_inlined_file_has_no_functions(tmp_path):
    export_and_compare(language_model(), ids(2, 30), tmp_path / "m.onnx", inline=True)
    written = onnx.load(tmp_path / "m.onnx")
    assert not written.functions and [opset.domain for opset in written.opset_import] == [""]


def test_weights_past_the_file_limit_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_LARGEST_FILE", 100_000)
    export_and_compare(language_model(), ids(2, 30), tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert (tmp_path / "m.onnx").stat().st_size < 100_000


@pytest.mark.parametrize("renames", range(5))
def test_a_model_in_two_files_is_whole_wherever_its_replacement_stops(renames, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_LARGEST_FILE", 5000)
    path, x, rename = tmp_path / "m.onnx", torch.ones(1, 4, 40), Path.replace
    older, newer = (torch.nn.Sequential(torch.nn.Linear(40, wide), torch.nn.Linear(wide, 9)) for wide in (60, 50))
    seqx.export(older, (x,), path)
    allowed = iter([rename] * renames)
    monkeypatch.setattr(Path, "replace", lambda *names: next(allowed)(*names))
    with contextlib.suppress(seqx.ExportError):
        seqx.export(newer, (x,), path)
    assert_close(seqx.Session(path).run(x.numpy()), (older if renames < 2 else newer)(x))
    assert renames < 4 or sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]


def test_failed_check_keeps_the_older_file(tmp_path, monkeypatch):
    path, optimize = tmp_path / "m.onnx", pipeline.optimize
    path.write_bytes(b"older")

    def faulty(graph, kernels):
        return optimize(
            graph.rewrite(lambda node: node.args[0] if isinstance(node.op, ops.Softplus) else None), kernels
        )

    monkeypatch.setattr(pipeline, "optimize", faulty)
    with pytest.raises(seqx.CheckError, match=r"layers\.0"):
        seqx.export(language_model(), (ids(1, 8),), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"older"


def test_model_that_amplifies_rounding_needs_a_stated_tolerance(tmp_path):
    model, path = Lambda(lambda m, x: torch.sin(x.exp().sigmoid() * 3e4)), tmp_path / "m.onnx"
    with pytest.raises(seqx.CheckError, match="amplifies rounding"):
        seqx.export(model, (noise(1, 8, 64),), path)
    seqx.export(model, (noise(1, 8, 64),), path, tolerance=0.05)
    assert seqx.check(path).tolerance == 0.05
    assert seqx.check(path).passed and not seqx.check(path, tolerance=1e-4).passed


def test_export_leaves_the_model_as_it_was(tmp_path):
    model = language_model().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    seqx.export(model, (ids(1, 8),), tmp_path / "m.onnx")
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert "range" not in vars(seqx.models.scans)
    model(ids(1, 5)).sum().backward()


@pytest.mark.parametrize(
    ("example", "options", "cause"),
    [
        ((ids(1, 8), ids(1, 8)), {}, "do not fit forward"),
        ((ids(1, 8),), {"time_axis": 2}, "cannot have time on axis 2"),
        ((ids(1, 8)[:0],), {}, "is empty"),
        ((ids(1, 8).float(),), {}, "fails on one row"),
        (([1, 2, 3],), {}, "no tensor"),
        ((ids(1, 8),), {"opset": 11}, "opset"),
        ((ids(1, 8),), {"outputs": ["loss"]}, "no output 'loss'"),
        ((ids(1, 8),), {"step": True, "stateless": True}, "either"),
        ((ids(1, 8),), {"time_axis": {"words": 1}}, "no input 'words'"),
    ],
)
def test_bad_request_names_its_cause(example, options, cause, tmp_path):
    with pytest.raises(seqx.InputError, match=cause):
        seqx.export(language_model(), example, tmp_path / "m.onnx", **options)


def test_numpy_example_without_a_tuple(tmp_path):
    assert (
        seqx.export(language_model(), np.ones((1, 3), np.int32), tmp_path / "m.onnx").manifest.inputs[0].vocabulary
        == 50
    )
