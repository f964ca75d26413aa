"""Compiles the kernels that have changed, and links them with the bridge."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seqx.kernels.build.table import table_source
from seqx.kernels.catalog import KERNELS, Kernel
from seqx.kernels.targets import (
    DEVICE_PLATFORMS,
    INSTRUCTION_SETS,
    PLATFORMS,
    TARGET_VARIABLE,
    InstructionSet,
    Platform,
    host_platform,
)

SOURCE_ROOT = Path(__file__).parents[3]
BRIDGE = SOURCE_ROOT / "seqx" / "kernels" / "bridge"
INSTALLED = SOURCE_ROOT / "seqx" / "runtime" / "lib"
CACHE = SOURCE_ROOT.parent / "build" / "kernels"

C_FLAGS = ("-shared", "-O2", "-s", "-fvisibility=hidden", "-Wall", "-Werror", f"-I{BRIDGE}")
# ONNX Runtime unloads a library with its last session, but the registered domain lives on.
ELF_FLAGS = ("-Wl,-z,nodelete", "-Wl,-z,defs")


def build_installed(folder: Path = INSTALLED, native: bool = False) -> list[Path]:
    """Build this machine's library into `folder`, and those for other devices into folders named for them."""
    host = host_platform()
    folders = {host: folder} if host else {}
    if not native:
        folders |= {name: folder / name for name in DEVICE_PLATFORMS if name != host}
    return [build_library(name, destination) for name, destination in folders.items()]


def build_library(platform_name: str, folder: Path) -> Path:
    platform = PLATFORMS[platform_name]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        groups = pool.map(lambda level: _objects(platform_name, level), INSTRUCTION_SETS[platform.architecture])
        objects = [path for group in groups for path in group]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        table, built = Path(staging) / "table.c", Path(staging) / platform.library
        table.write_text(table_source(platform.architecture), encoding="utf-8")
        _link(platform, [table, *sorted(BRIDGE.glob("*.c")), *objects], built)
        # A rename, since a running process may have the old library mapped.
        return built.replace(folder / platform.library)


def _objects(platform_name: str, level: InstructionSet) -> list[Path]:
    folder = CACHE / platform_name / level.name
    paths = {
        kernel.module: folder / f"{kernel.module}-{_fingerprint(kernel)}.o"
        for kernel in KERNELS
        if kernel.built_for(level)
    }
    missing = [f"{module}={path}" for module, path in paths.items() if not path.exists()]
    if missing:
        folder.mkdir(parents=True, exist_ok=True)
        # A process for each instruction set, since Numba freezes constants such as the vector's width.
        platform = PLATFORMS[platform_name]
        environment = os.environ | {
            TARGET_VARIABLE: f"{platform.architecture}:{level.name}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SOURCE_ROOT), os.environ.get("PYTHONPATH")])),
            "NUMBA_CPU_NAME": "generic",
            "NUMBA_DISABLE_JIT": "0",
        }
        command = [sys.executable, "-m", "seqx.kernels.build.objects", platform.llvm_triple, *missing]
        # From the source's folder too: where seqx is already installed as editable, pip strips it from PYTHONPATH.
        subprocess.run(command, env=environment, cwd=SOURCE_ROOT, check=True)
    return list(paths.values())


def _fingerprint(kernel: Kernel) -> str:
    """A hash of all that a kernel's object depends on."""
    digest = hashlib.sha256(f"{kernel} {[importlib.metadata.version(name) for name in ('numba', 'llvmlite')]}".encode())
    modules = [f"seqx.kernels.cpu.{kernel.module}", "seqx.kernels.build.objects"]
    for module in modules:
        source = (SOURCE_ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        digest.update(source.encode())
        imported = re.findall(r"^from (seqx\.(?:kernels|ops|runtime)\.[\w.]+) import", source, re.MULTILINE)
        modules += [name for name in imported if name not in (*modules, "seqx.kernels.catalog")]
    return digest.hexdigest()[:16]


def _link(platform: Platform, inputs: list[Path], output: Path) -> None:
    flags = ["-target", platform.zig_target, *C_FLAGS, *(ELF_FLAGS if "linux" in platform.zig_target else ())]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, *inputs, "-o", output], check=True)
