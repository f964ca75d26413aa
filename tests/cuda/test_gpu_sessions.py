"""The device path of the runtime, the check and the commands, on a stand-in for ONNX Runtime's CUDA provider."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch
import toy_files
from toy_files import assert_close, logits, tokens
from typer.testing import CliRunner

import seqx
from seqx.cli import app
from seqx.models import HybridLM, Mamba2LM
from seqx.parity import across_devices
from seqx.parity.tf32 import torch_tf32
from seqx.runtime.graph_edits import ORT_VERSION
from seqx.runtime.placement import read_placement

replays = pytest.mark.skipif(ORT_VERSION < (1, 31, 1), reason="seqx replays no CUDA graph on an older ONNX Runtime")


@pytest.fixture
def toy(tmp_path):
    return toy_files.language_model(tmp_path / "toy.onnx")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """One scan layer and one attention layer."""
    torch.manual_seed(0)
    model, path = HybridLM(20, 8, 2, 1, d_state=2).eval(), tmp_path_factory.mktemp("hybrid") / "hybrid.onnx"
    seqx.export(model, (torch.randint(20, (2, 9)),), path)
    return model, path


def fed(stream, ids, sizes):
    return np.concatenate([stream.feed(chunk) for chunk in np.split(ids, np.cumsum(sizes), axis=1)], axis=1)


@replays
def test_steps_replay_between_chunks_and_other_streams(gpu, toy):
    session, ids = seqx.Session(toy, "cuda:1"), tokens(2, 30)
    first, second = session.stream(2), session.stream(2)
    for stream, part in ((first, ids), (second, ids[::-1].copy())):
        assert_close(fed(stream, part[:, :20], [1, 1, 1, 5, 1, 1, 1]), logits(part)[:, :20])
        assert_close(session.run(part), logits(part))
    assert_close(fed(first, ids[:, 20:], [1] * 9), logits(ids)[:, 20:])
    (inference,) = gpu.sessions
    assert inference.settings == {"device_id": 1, "use_tf32": 0, "enable_cuda_graph": 1}
    assert session.no_replay_reason is None and len(inference.graphs) == 4 and inference.replays == 18


def test_a_step_moves_only_its_inputs_and_outputs(gpu, toy):
    stream, ids = seqx.Session(toy, "cuda").stream(), tokens(1, 1)
    gpu.bytes_moved = 0
    assert sum(ids.nbytes + stream.feed(ids).nbytes for _ in range(5)) == gpu.bytes_moved


@replays
def test_finished_streams_hand_on_their_graphs_but_not_their_state(gpu, toy):
    session = seqx.Session(toy, "cuda")
    for length in range(3, 9):
        assert_close(fed(session.stream(), tokens(1, length), [1] * (length - 1)), logits(tokens(1, length)))
    assert len(gpu.sessions[0].graphs) == 2


@replays
def test_steps_stay_right_when_the_graphs_run_out(gpu, toy, monkeypatch):
    monkeypatch.setattr("seqx.runtime.replay._MOST_GRAPHS", 3)
    session = seqx.Session(toy, "cuda")

    def work(batch):
        assert_close(fed(session.stream(batch), tokens(batch, 9), [1] * 8), logits(tokens(batch, 9)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 2, 3, 4] * 3))
    assert len(gpu.sessions[0].graphs) == 3 and "recorded all the graphs" in session.no_replay_reason


@replays
@pytest.mark.parametrize(("most_bytes", "graphs"), [(1 << 30, 32), (0, 32 + 2 * 2 * 8)])
def test_many_streams_hand_on_their_graphs_while_their_buffers_fit(gpu, toy, monkeypatch, most_bytes, graphs):
    monkeypatch.setattr("seqx.runtime.replay._MOST_IDLE_BYTES", most_bytes)
    session, ids = seqx.Session(toy, "cuda"), tokens(1, 3)
    for _ in range(3):
        streams = [session.stream() for _ in range(16)]
        assert all(np.allclose(fed(stream, ids, [1, 1]), logits(ids), atol=1e-5) for stream in streams)
        streams.clear()
        session.stream(2)  # which fits none of their buffers
    assert len(gpu.sessions[0].graphs) == graphs and session.no_replay_reason is None


@pytest.mark.parametrize("on_cpu", [set(), {"past.position"}, {"x"}])
@replays
def test_a_growing_cache_with_inputs_that_the_cpu_reads(gpu, tmp_path, on_cpu):
    gpu.read_on_cpu = on_cpu
    session = seqx.Session(toy_files.cached_model(tmp_path / "cached.onnx"), "cuda")
    x, gain, stream = np.arange(140, dtype=np.float32).reshape(70, 2), np.float32([1, 2]), session.stream(2)
    got = np.concatenate([stream.feed(step[None], gain)[0] for step in x])
    assert_close(got, toy_files.cached_outputs(x, gain)[0])
    assert session.no_replay_reason == next((f"a node on the CPU reads or writes {name}" for name in on_cpu), None)
    assert bool(gpu.sessions[0].graphs) != bool(on_cpu)


def test_an_onnx_runtime_whose_replays_are_unsafe_records_nothing(gpu, toy, monkeypatch):
    monkeypatch.setattr("seqx.runtime.engine.ORT_VERSION", (1, 31, 0))
    session = seqx.Session(toy, "cuda", tf32=True)
    assert_close(fed(session.stream(), tokens(1, 5), [1] * 4), logits(tokens(1, 5)))
    assert gpu.sessions[0].settings == {"device_id": 0, "use_tf32": 1, "enable_cuda_graph": 0}


def test_what_is_missing_is_named(gpu, toy, hybrid, monkeypatch, tmp_path):
    def refused(text, path=toy, device="cuda", **options):
        with pytest.raises(seqx.InputError, match=text):
            seqx.Session(path, device, **options)

    refused("the NVIDIA driver sees 2 GPUs", device="cuda:2")
    refused("TF32", device="cpu", tf32=True)
    monkeypatch.setenv("SEQX_CUDA_KERNELS", "1")
    monkeypatch.setattr("seqx.runtime.engine.LIBRARIES", tmp_path)
    refused("the CUDA kernels are not built", hybrid[1])
    gpu.libraries_load = False
    refused("could not load libcublas.so.13")
    monkeypatch.setattr("seqx.runtime.device._preload_libraries", lambda: ["libcudnn.so.9"])
    refused(r"cuDNN \(libcudnn.so.9\) could not be loaded")
    monkeypatch.setattr(ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr("seqx.runtime.device._newest_cuda", lambda: 12)
    refused("needs CUDA 13, but the NVIDIA driver supports only CUDA 12")
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr("seqx.runtime.device._is_installed", lambda package: package == "onnxruntime")
    refused("a CPU build")
    monkeypatch.setattr("seqx.runtime.device._is_installed", lambda package: True)
    refused("both installed.*pip uninstall -y onnxruntime onnxruntime-gpu")


@replays
def test_by_default_a_gpu_runs_the_definitions_and_no_cpu_kernel(gpu, hybrid):
    report = seqx.check(hybrid[1], device="cuda")
    (run,) = report.gpu_runs
    assert report.passed and run.runner == "portable" and run.no_replay_reason == "the graph has a loop or a branch"
    ops = run.placement.nodes["CPU"]  # where the stand-in really runs them
    assert ops["Scan"] == 1 and not ops.keys() & seqx.ops.SIGNATURES.keys()
    assert "TF32 is off" in report.summary() and json.loads(report.to_json())["gpu_runs"][0]["placement"]["nodes"]


@replays
def test_a_model_runs_and_replays_on_the_cuda_kernels(with_kernels, cuda, gpu, hybrid):
    model, path = hybrid
    session, ids = seqx.Session(path, "cuda"), tokens(1, 7)
    assert session.kernels and session.no_replay_reason is None
    assert_close(fed(session.stream(), ids, [4, 1, 1]), model(torch.from_numpy(ids)).detach().numpy())
    assert {launch[0] for launch in cuda.launches} == {"scan", "causal_conv", "rms_norm", "one_side_at_a_time"}
    assert gpu.sessions[0].replays == 1


def test_an_op_with_no_cuda_kernel_runs_its_definition_beside_those_with_one(with_kernels, cuda, tmp_path):
    model, ids = Mamba2LM(20, 8, 1, d_state=2, headdim=4).eval(), torch.from_numpy(tokens(2, 5))
    seqx.export(model, (ids,), tmp_path / "mamba2.onnx")
    assert_close(seqx.Session(tmp_path / "mamba2.onnx", "cuda").run(ids.numpy()), model(ids).detach().numpy())
    assert {launch[0] for launch in cuda.launches} == {"causal_conv", "rms_norm"}


@pytest.mark.parametrize("drift", [0, 0.01])
def test_one_check_compares_both_frameworks_on_both_devices(gpu, hybrid, monkeypatch, drift):
    def moved(original, device):
        return lambda *inputs: [output * (1 + drift * device.is_gpu) for output in original(*inputs)]

    monkeypatch.setattr(across_devices, "moved", moved)
    report = seqx.check(*reversed(hybrid), device="cuda", quick=True)
    assert len(report.pairs) == 6 and report.passed == (not drift)
    for pair in report.pairs:
        assert pair.passed == (not drift or "PyTorch on cuda:0" not in (pair.first, pair.second))
    assert "ONNX Runtime on cuda:0 against PyTorch on cuda:0: " in report.summary()


def test_a_pytorch_with_no_gpu_is_left_out_by_name(gpu, hybrid, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    report = seqx.check(*reversed(hybrid), device="cuda", quick=True, tf32=True)
    assert len(report.pairs) == 3 and "PyTorch on cuda:0 was not compared" in report.summary()
    assert "TF32 is on" in report.summary() and all(session.settings["use_tf32"] for session in gpu.sessions)


@pytest.mark.parametrize("allowed", [False, True])
def test_pytorchs_tf32_is_set_and_put_back(allowed):
    def settings():
        return [part.fp32_precision for part in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)]

    before = settings()
    with torch_tf32(allowed):
        assert settings() == ["tf32" if allowed else "ieee"] * 2
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == allowed
    assert settings() == before and torch.backends.cudnn.allow_tf32


@replays
def test_bench_says_how_the_gpu_was_used(gpu, toy):
    result = CliRunner().invoke(app, ["bench", str(toy), "--device", "cuda", "--tf32", "--seconds", "0"])
    assert "TF32 is on. One step replays as a CUDA graph." in result.output


def test_placement_counts_nodes_once_and_copies_each_time(tmp_path):
    runs = [
        ("a", "MatMul", "CUDA"),
        ("b", "Erf", "CPU"),
        ("c", "MemcpyToHost", "CUDA"),
        ("d", "MemcpyFromHost", "CUDA"),
    ]
    events = [
        {"cat": "Node", "name": f"{name}_kernel_time", "args": {"op_name": op, "provider": f"{at}ExecutionProvider"}}
        for name, op, at in [*runs, *runs[:3]]
    ]
    (tmp_path / "profile.json").write_text(json.dumps(events))
    placement = read_placement(tmp_path / "profile.json")
    assert str(placement) == "1 on CPU (Erf) and 1 on CUDA; copies between them: 1 to the GPU, 2 back"
