"""What `seqx package` writes and refuses. Needs no other runtime."""

import errno
import hashlib
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from edge_models import AWKWARD, CORPUS, exported, original, packaged, slightly_wrong
from exporting import assert_close, op_types

import seqx
from seqx.cli import execute
from seqx.deploy import packaging
from seqx.deploy.packaging import TARGETS, package
from seqx.kernels.targets import DEVICE_PLATFORMS, host_platform
from seqx.runtime import engine
from seqx.runtime.engine import kernel_library
from seqx.runtime.state import initial_values


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("target", TARGETS)
def test_a_package_has_its_parts_and_true_checksums(target):
    folder = packaged("ssm", target)
    sums = dict(reversed(line.split("  ")) for line in (folder / "SHA256SUMS").read_text().splitlines())
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "SHA256SUMS"}
    assert sums == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert {"README.md", "manifest.json", "cases.bin"} < set(files)
    assert CORPUS.tokenizer_json().encode() in files.values()
    assert not any(str(folder.parent).encode() in data for data in files.values()), "a path of this machine"


@pytest.mark.parametrize(("target", "machine"), [("linux-x86_64", 62), ("linux-aarch64", 183)])
def test_a_linux_package_has_the_kernels_of_its_own_cpu(target, machine):
    folder = packaged("ssm", target)
    library = (folder / "libseqx_kernels.so").read_bytes()
    assert library[:4] == b"\x7fELF" and library[18] == machine
    with zipfile.ZipFile(next(folder.glob(f"*_{target.removeprefix('linux-')}.whl"))) as wheel:
        assert wheel.read("seqx/runtime/lib/libseqx_kernels.so") == library
        assert not any(name.startswith(("seqx/exporter", "seqx/kernels", "seqx/models")) for name in wheel.namelist())


@pytest.mark.parametrize("name", ["ssm", "shift"])
def test_the_ort_file_streams_like_pytorch_on_the_listed_operators(name):
    folder, ids = packaged(name, "mobile"), torch.randint(100, (2, 30), generator=torch.Generator().manual_seed(0))
    manifest = seqx.Session(exported(name)).manifest
    stock = onnxruntime.InferenceSession(folder / "model.ort", providers=["CPUExecutionProvider"])
    names, state, pieces = [spec.name for spec in manifest.inputs], initial_values(manifest, 2), []
    names += [spec.past for spec in manifest.states]
    for chunk in np.split(ids.numpy(), [1, 2, 9], axis=1):
        logits, *state = stock.run(None, dict(zip(names, [chunk, *state], strict=True)))
        pieces.append(logits)
    assert (folder / "model.ort").read_bytes()[4:8] == b"ORTM"
    assert_close(np.concatenate(pieces, 1), original(name)(ids))
    operators = (folder / "required_operators.config").read_text()
    assert "Scan" in operators and "Gather" in operators and "seqx" not in operators


@pytest.mark.parametrize("name", ["ssm-int8", "ssm-int4"])
def test_quantised_weights_stay_integers_without_kernels_and_lose_no_more(name):
    ids = torch.arange(60).reshape(2, 30)
    want = original("ssm")(ids).detach().numpy()
    paths = packaged(name, "web") / "model.onnx", exported(name)
    ours, kernels = (np.linalg.norm(seqx.Session(path).run(ids.numpy()) - want) for path in paths)
    assert ours < 1.25 * kernels
    assert "MatMulInteger" in op_types(paths[0])
    assert "MatMulInteger" in (packaged(name, "mobile") / "required_operators.config").read_text()


@pytest.mark.parametrize("name", ["ssm-int8", "ssm-int4"])
def test_plain_onnx_runtime_gets_the_products_of_a_session_without_kernels(name):
    path, ids = packaged(name, "onnxruntime") / "model.onnx", np.arange(60).reshape(2, 30)
    assert "MatMulIntegerToFloat" in op_types(path) and not any("Quantized" in kind for kind in op_types(path))
    session = seqx.Session(exported(name), kernels=False)
    plain = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = session.engine.feeds([ids], initial_values(session.manifest, 2, 30))
    np.testing.assert_array_equal(plain.run(None, feeds)[0], session.run(ids))


def test_the_genai_graph_is_right_with_one_buffer_for_past_and_present():
    stock = onnxruntime.InferenceSession(packaged("shift", "genai") / "model.onnx", providers=["CPUExecutionProvider"])
    ids, binding, pieces = torch.arange(20)[None] * 7 % 100, stock.io_binding(), []
    buffers = [np.zeros(past.shape, np.float32) for past in stock.get_inputs()[1:]]
    for past, present, buffer in zip(stock.get_inputs()[1:], stock.get_outputs()[1:], buffers, strict=True):
        binding.bind_input(past.name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output(present.name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    for chunk in np.split(ids.numpy(), [1, 2, 9], axis=1):
        binding.bind_cpu_input("input_ids", chunk)
        binding.bind_output("logits")
        stock.run_with_iobinding(binding)
        pieces.append(binding.copy_outputs_to_cpu()[-1])
    logits = np.concatenate(pieces, 1)
    assert_close(logits[..., :-1], original("shift")(ids))
    assert (logits[..., -1] == -np.inf).all()


@pytest.mark.parametrize("target", ["linux-x86_64", "web", "mobile"])
def test_a_readme_speaks_of_streams_only_if_the_model_has_them(target):
    whole, streaming = ((packaged(name, target) / "README.md").read_text() for name in ("centre", "ssm"))
    assert "stream" in streaming and "stream" not in whole.lower() and "past." not in whole


def test_the_cases_allow_what_the_files_tolerance_does(tmp_path):
    def first_allowance(folder):
        data = (folder / "cases.bin").read_bytes()
        batch, _, length = struct.unpack_from("<3I", data, 8)
        return struct.unpack_from("<f", data, 20 + 8 * batch * length + 12)[0]

    loose, default = slightly_wrong("web", tmp_path), packaged("shift", "web")
    assert first_allowance(loose) == pytest.approx(100 * first_allowance(default)) and first_allowance(default) > 0


@pytest.mark.parametrize(("target", "file"), [("mobile", "model.ort"), ("genai", "model.onnx")])
def test_a_rewritten_graph_keeps_its_guards(target, file):
    stock = onnxruntime.InferenceSession(packaged("limited", target) / file, providers=["CPUExecutionProvider"])
    ids, *states = stock.get_inputs()
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    past = {s.name: np.zeros([1 if size == "batch" else size for size in s.shape], types[s.type]) for s in states}
    past = dict(zip(past, stock.run(None, {ids.name: np.ones((1, 40), np.int64), **past})[1:], strict=True))
    with pytest.raises(Exception, match="at most 40 steps"):
        stock.run(None, {ids.name: np.ones((1, 1), np.int64), **past})
    with pytest.raises(Exception, match="out of data bounds"):
        stock.run(None, {ids.name: np.array([[-1]]), **{name: 0 * value for name, value in past.items()}})


@pytest.mark.parametrize("name", ["M.ONNX", "m.json"])
def test_a_files_suffix_does_not_matter(name, tmp_path):
    package(shutil.copy(exported("shift"), tmp_path / name), "genai", tmp_path / "out")
    assert (tmp_path / "out/model.onnx").read_bytes() == (packaged("shift", "genai") / "model.onnx").read_bytes()


def test_a_name_stays_text_in_the_c_header():
    header = (packaged("signal", "linux-x86_64") / "model.h").read_text()
    literal = next(line for line in header.splitlines() if "script" in line).split('"')[1]
    assert not set(literal) & set("<>?*\n ")
    assert literal.encode().decode("unicode_escape").encode("latin-1").decode().endswith(AWKWARD)


def test_the_command_lists_what_it_wrote_and_takes_an_empty_folder(tmp_path, capsys):
    out = tmp_path / "my däpp [1]"
    out.mkdir()
    assert execute(["package", str(exported("shift")), "--target", "web", "-o", str(out)]) == 0
    printed = capsys.readouterr().out
    assert "index.html" in printed and "no tokenizer" in printed
    assert [path.name for path in tmp_path.iterdir()] == [out.name]
    assert (out / "model.onnx").read_bytes() == exported("shift").read_bytes()


@pytest.mark.parametrize("out", ["full", "full/notes.txt", "link", ".", "m.onnx", "m.onnx/inside"])
def test_nothing_that_exists_is_touched(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(exported("shift"), "m.onnx")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("full")
    before = contents(tmp_path)
    with pytest.raises(seqx.InputError, match=r"already exists|Cannot write"):
        package("m.onnx", "web", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), seqx.InputError)],
)
def test_a_failure_midway_leaves_nothing(failure, raised, tmp_path, monkeypatch):
    def fail(model, path):
        assert (path.parent / "model.onnx").exists()
        raise failure

    monkeypatch.setattr(packaging, "write_cases", fail)
    with pytest.raises(raised):
        package(exported("shift"), "web", tmp_path / "out")
    assert contents(tmp_path) == {}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(packaging, "write_cases", lambda model, path: (tmp_path / "new.txt").write_text("mine"))
    with pytest.raises(seqx.InputError, match="Cannot write"):
        package(exported("shift"), "web", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["new.txt"]


def test_a_model_with_damaged_weights_is_not_packaged(tmp_path):
    model = onnx.load(exported("shift"))
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = bytes(len(weight.raw_data))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(seqx.CheckError, match="fails its own recorded cases"):
        package(tmp_path / "m.onnx", "linux-x86_64", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_external_weights_travel_under_the_name_that_the_graph_knows(tmp_path):
    onnx.save(onnx.load(exported("shift")), tmp_path / "m.onnx", save_as_external_data=True, location="old.onnx.data")
    package(tmp_path / "m.onnx", "linux-x86_64", tmp_path / "out")
    with pytest.raises(seqx.InputError, match="one file"):
        package(tmp_path / "m.onnx", "web", tmp_path / "web")
    (tmp_path / "old.onnx.data").unlink()
    assert seqx.check(tmp_path / "out/model.onnx").passed
    with pytest.raises(seqx.InputError, match="not beside it"):
        package(tmp_path / "m.onnx", "linux-x86_64", tmp_path / "again")


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("shift", "android", "linux-aarch64, onnxruntime, web"),
        ("signal", "genai", "language models"),
        ("ssm-step", "genai", "--step"),
    ],
)
def test_what_a_target_cannot_run_is_refused(name, target, message, tmp_path):
    with pytest.raises(seqx.InputError, match=message):
        package(exported(name), target, tmp_path / "out")
    assert contents(tmp_path) == {}


def test_an_installation_with_no_kernels_works_and_says_so(tmp_path, monkeypatch, capsys):
    path = exported("ssm")
    monkeypatch.setattr(engine, "LIBRARIES", tmp_path)
    monkeypatch.setattr("seqx.deploy.linux.LIBRARIES", tmp_path)
    assert not seqx.Session(path).kernels
    assert execute(["inspect", str(path)]) == 0 and "portable definitions" in capsys.readouterr().out
    package(path, "genai", tmp_path / "genai")
    assert "custom_ops_library" not in (tmp_path / "genai/genai_config.json").read_text()
    with pytest.raises(seqx.InputError, match="no kernels for linux-aarch64"):
        package(path, "linux-aarch64", tmp_path / "out")


def test_importing_seqx_turns_off_onnx_runtimes_telemetry_before_it_starts():
    code = "import os, sys, seqx; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True).stdout == "1 False\n"


@pytest.mark.skipif(host_platform() not in DEVICE_PLATFORMS, reason="runs the package's library")
def test_a_linux_package_gives_plain_onnx_runtime_its_loop_as_a_program():
    folder, options = packaged("shift", host_platform()), onnxruntime.SessionOptions()
    assert "Program" in op_types(folder / "programs.onnx") and "Scan" not in op_types(folder / "programs.onnx")
    assert '#define MODEL_FILE "programs.onnx"' in (folder / "model.h").read_text()
    options.register_custom_ops_library(str(kernel_library()))  # the package's is a copy
    ids, session = np.array([[1, 2, 3, 4]]), seqx.Session(folder / "model.onnx", kernels=False)
    feeds = session.engine.feeds([ids], initial_values(session.manifest, 1, 4))
    plain = onnxruntime.InferenceSession(folder / "programs.onnx", options, ["CPUExecutionProvider"])
    assert_close(plain.run(None, feeds)[0], session.run(ids))
