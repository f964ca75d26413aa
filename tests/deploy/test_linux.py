"""The Linux packages on the real runtimes: from Python and C, on x86-64 and, under emulation, on aarch64."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import edge_tools as tools
import onnxruntime
import pytest
from edge_models import PROMPT, greedy, greedy_text, packaged, slightly_wrong, with_end_token
from edge_tools import run

pytestmark = pytest.mark.edge

FUSED = ["ssm", "mamba2", "attention", "networks", "ssm-int8", "ssm-int4", "mamba-int4", "codec"]
FUSED += ["softmax", "ring", "softmax-int8"]
PLAIN = ["attention-step", "softmax-step", "shift", "signal", "centre", "limited", "codec-step"]
GENERATORS = ["ssm", "mamba2", "attention", "attention-step", "softmax", "ring", "shift"]
# Checks the file of each folder, and prints the instruction set and what ran.
CHECK = """
import ctypes, json, sys, onnxruntime, seqx
from seqx.runtime.engine import kernel_library
reports = [seqx.check(f"{folder}/model.onnx") for folder in sys.argv[1:]]
assert all(report.passed and "kernels" in {row.runner for row in report.rows} for report in reports), reports
level = ctypes.CDLL(str(kernel_library())).seqx_instruction_set
level.restype = ctypes.c_char_p
print(json.dumps([onnxruntime.__version__, level().decode(), seqx.__file__]))
"""
BREAK_LIMITS = """
import sys, numpy as np, onnxruntime
stock = onnxruntime.InferenceSession(sys.argv[1])
ids, *states = stock.get_inputs()
for batch, length, token in (1, 41, 0), (5, 1, 0), (1, 1, -1):
    past = {s.name: np.zeros([batch, *s.shape[1:]], "i8" if "int" in s.type else "f4") for s in states}
    try:
        stock.run(None, {ids.name: np.full((batch, length), token), **past})
    except Exception as error:
        print(error)
"""


def wheel_of(target):
    return next(packaged("ssm", target).glob("*.whl"))


def install(folder, *arguments):
    run(sys.executable, "-m", "pip", "install", "--target", folder, *arguments)
    return os.environ | {"PYTHONPATH": str(folder)}


def built(name, target, tmp_path, *variables):
    return made(shutil.copytree(packaged(name, target), tmp_path / name), *variables)


def made(folder, *variables):
    flags = "CFLAGS=-std=c99 -O1 -Wall -Wextra -Werror"
    run("make", f"ONNXRUNTIME={tools.onnxruntime_cpp()}", flags, *variables, cwd=folder)
    return folder


def runtime_prefix(folder, library):
    """A folder of the usual layout, from conda-forge's headers and the shared library of a wheel."""
    (folder / "lib").mkdir(parents=True)
    (folder / "include").symlink_to(tools.onnxruntime_cpp() / "include")
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (folder / "lib" / name).symlink_to(library)
    return f"ONNXRUNTIME={folder}"


def aarch64(cpu, tmp_path):
    """The emulator's command. ONNX Runtime crashes on this machine's /proc/cpuinfo, so it is shown an ARM one."""
    root = tmp_path / "root"
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to(tools.AARCH64_ROOT / "lib")
    entry = (
        "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\n"
    )
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {core}\n{entry}\n" for core in range(os.cpu_count())))
    return ["qemu-aarch64", "-cpu", cpu, "-L", root]


def generated(folder, *emulator):
    return [int(word) for word in run(*emulator, "./generate", 24, 1, 2, 3, cwd=folder).split()]


def test_the_wheel_needs_only_numpy_and_onnxruntime(tmp_path):
    python = tools.environment(tmp_path, wheel_of("linux-x86_64"))
    installed = {path.name.partition("-")[0] for path in tmp_path.glob("lib/*/site-packages/*.dist-info")}
    assert {"numpy", "onnxruntime"} < installed and not installed & {"torch", "onnx", "typer", "tokenizers", "numba"}
    *_, source = json.loads(run(python, "-c", CHECK, *(packaged(name, "linux-x86_64") for name in FUSED)))
    assert Path(source).is_relative_to(tmp_path)


def test_the_readme_works_in_a_clean_environment(tmp_path):
    folder = shutil.copytree(packaged("ssm", "linux-x86_64"), tmp_path / "my package")
    script = (folder / "README.md").read_text().split("```sh\n")[1].partition("```")[0]
    script = script.replace("python3", sys.executable)
    printed = run("sh", "-ec", f"sha256sum --check SHA256SUMS\n{script}", cwd=folder)
    assert "with kernels" in printed and f"kernels in {folder}" in printed
    seqx = [folder / "venv/bin/seqx"]
    assert run(*seqx, "generate", "model.onnx", "-p", PROMPT, "-n", 24, cwd=folder) == f"{PROMPT}{greedy_text()}\n"
    assert "package" not in run(*seqx, "--help")
    refused = subprocess.run([*seqx, "check", "model.onnx", "a.py:B"], cwd=folder, capture_output=True, text=True)
    assert refused.returncode == 2 and "only its runtime" in refused.stderr


def test_the_oldest_onnx_runtime_runs_default_exports_on_the_kernels(tmp_path):
    python, environment = tools.oldest() / "bin/python", install(tmp_path, "--no-deps", wheel_of("linux-x86_64"))
    folders = [packaged(name, "linux-x86_64") for name in FUSED]
    assert json.loads(run(python, "-c", CHECK, *folders, env=environment))[0] == tools.OLDEST_ONNXRUNTIME
    for name in ("ssm-step", *PLAIN):
        run(python, "-m", "seqx", "check", packaged(name, "linux-x86_64") / "model.onnx", env=environment)
    text = run(python, "-m", "seqx", "generate", folders[0] / "model.onnx", "-p", PROMPT, "-n", 24, env=environment)
    assert text == f"{PROMPT}{greedy_text()}\n"


@pytest.mark.parametrize("name", FUSED + PLAIN)
def test_the_c_example_streams_like_pytorch_and_frees_what_it_takes(name, tmp_path, monkeypatch):
    (tmp_path / "leaks.txt").write_text("leak:cpuinfo_x86_linux_init\n")  # ONNX Runtime's own
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={tmp_path / 'leaks.txt'}")
    folder = built(name, "linux-x86_64", tmp_path, "CC=cc -fsanitize=address,undefined -fno-sanitize-recover=all")
    printed = run("./check", cwd=folder)
    uses_kernels = name in FUSED or (folder / "programs.onnx").exists()
    assert printed.startswith("PASS") and ("with kernels" in printed) == uses_kernels
    if name in GENERATORS:
        assert generated(folder) == greedy(name)


def test_a_ring_in_c_outlasts_its_capacity(tmp_path):
    folder = shutil.copytree(packaged("ring", "linux-x86_64"), tmp_path / "ring")
    source = folder / "generate.c"
    source.write_text(source.read_text().replace("length + count, &stream", "11, &stream"))
    assert "11, &stream" in source.read_text()
    assert generated(made(folder)) == greedy("ring")


def test_the_c_example_and_the_wheel_stop_at_an_end_token(tmp_path):
    folder, want = with_end_token("linux-x86_64", tmp_path)
    assert generated(made(folder)) == want
    python, environment = tools.oldest() / "bin/python", install(tmp_path / "lib", "--no-deps", *folder.glob("*.whl"))
    printed = run(python, "-m", "seqx", "generate", folder / "model.onnx", "--ids", "1,2,3", env=environment)
    assert json.loads(f"[{printed}]") == [1, 2, 3, *want]


def test_the_c_check_honours_the_files_tolerance(tmp_path):
    assert run("./check", cwd=made(slightly_wrong("linux-x86_64", tmp_path))).startswith("PASS")


def test_the_oldest_onnx_runtime_keeps_the_guards():
    printed = run(tools.oldest() / "bin/python", "-c", BREAK_LIMITS, packaged("limited", "linux-x86_64") / "model.onnx")
    long, wide, negative = printed.splitlines()
    assert "at most 40 steps" in long and "batch of at most 4" in wide and "out of data bounds" in negative


def test_the_c_example_reports_bad_input_and_a_lost_state(tmp_path):
    def outcome(*command):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    folder = built("attention-step", "linux-x86_64", tmp_path)
    assert outcome("./generate", "1", "100") == (2, "Error: a token id is outside the vocabulary\n")
    assert outcome("./generate", "1", "x")[0] == 2
    status, printed = outcome("./generate", "200", "1")
    assert status == 2 and "longer than the model" in printed
    source = (folder / "stream.c").read_text()
    (folder / "stream.c").write_text(source.replace("OrtValue *past = stream", "continue; OrtValue *past = stream"))
    run("make", "-B", f"ONNXRUNTIME={tools.onnxruntime_cpp()}", cwd=folder)
    status, printed = outcome("./check")
    assert status == 1 and printed.startswith("FAIL")
    os.truncate(folder / "cases.bin", 100)
    assert outcome("./check") == (2, "Error: cases.bin is missing or cut short.\n")


@pytest.mark.parametrize(
    "name",
    [
        "ssm",
        "attention",
        "attention-step",
        "signal",
        "codec",
        "networks",
        "ssm-int8",
        "ssm-int4",
        "mamba-int4",
        "ssm-fp16",
    ],
)
def test_the_mobile_package_runs_from_c(name, tmp_path):
    library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    folder = built(name, "mobile", tmp_path, runtime_prefix(tmp_path / "runtime", library))
    assert run("./check", cwd=folder).startswith("PASS")
    if name in GENERATORS:
        assert generated(folder) == greedy(name)


@pytest.mark.parametrize(("cpu", "level"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_an_older_x86_cpu_gets_kernels_that_it_can_run(cpu, level, tmp_path):
    environment = install(tmp_path, "--no-deps", wheel_of("linux-x86_64"))
    environment["OPENBLAS_CORETYPE"] = cpu  # NumPy's library misjudges the emulated CPU
    folders = [packaged(name, "linux-x86_64") for name in FUSED]
    printed = run("qemu-x86_64", "-cpu", cpu, tools.oldest() / "bin/python", "-c", CHECK, *folders, env=environment)
    assert json.loads(printed)[1] == level


def test_the_kernels_run_on_glibc_2_28(tmp_path):
    root = next(tools.old_glibc().glob("*/sysroot/lib64"))
    compiler = f"CC={sys.executable} -m ziglang cc -target x86_64-linux-gnu.2.28"
    folder = built("ssm", "linux-x86_64", tmp_path, compiler, "CFLAGS=-O1")
    loader = [root / "ld-2.28.so", "--inhibit-cache", "--library-path", root]
    assert f"libc.so.6 => {root}/" in run(*loader, "--list", "./check", cwd=folder)
    assert "with kernels" in run(*loader, "./check", cwd=folder)


@pytest.mark.parametrize(("cpu", "level"), [("cortex-a53", "baseline"), ("neoverse-n1", "dotprod")])
def test_the_aarch64_wheel_runs_its_kernels_under_emulation(cpu, level, tmp_path):
    options = ["--no-compile", "--no-index", "--find-links", tools.aarch64_wheels()]
    environment = install(tmp_path / "packages", *tools.AARCH64_PIP, *options, wheel_of("linux-aarch64"))
    python = [*aarch64(cpu, tmp_path), tools.aarch64_python() / "bin/python3.11"]
    printed = run(*python, "-c", CHECK, *(packaged(name, "linux-aarch64") for name in FUSED), env=environment)
    assert json.loads(printed)[1] == level


@pytest.mark.parametrize(("name", "target"), [("attention", "linux-aarch64"), ("ssm", "mobile")])
def test_the_c_example_runs_on_aarch64_under_emulation(name, target, tmp_path):
    with zipfile.ZipFile(next(tools.aarch64_wheels().glob("onnxruntime-*.whl"))) as wheel:
        library = wheel.extract(next(n for n in wheel.namelist() if "/libonnxruntime.so." in n), tmp_path)
    compiler = f"CC={sys.executable} -m ziglang cc -target aarch64-linux-gnu.2.28"
    folder = built(name, target, tmp_path, compiler, "CFLAGS=-O1", runtime_prefix(tmp_path / "runtime", library))
    emulator = aarch64("neoverse-n1", tmp_path)
    assert run(*emulator, "./check", cwd=folder).startswith("PASS")
    assert generated(folder, *emulator) == greedy(name)
