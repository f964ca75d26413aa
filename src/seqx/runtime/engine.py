"""Runs a graph in ONNX Runtime."""

import ctypes
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime as ort

from seqx.errors import InputError, SeqxError
from seqx.runtime.compiling import CompiledSlots, Compiler
from seqx.runtime.device import CPU, Device
from seqx.runtime.files import weights_beside
from seqx.runtime.forking import never_free, watch_forks
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, ORT_VERSION
from seqx.runtime.huge_pages import gather_pages, private_memory
from seqx.runtime.in_place import LEAST_BYTES, InPlaceSlots, owned_states
from seqx.runtime.model_file import ModelFile
from seqx.runtime.replay import GpuRunner
from seqx.runtime.slots import Arrays, BoundSlots, Slots
from seqx.runtime.stock.rewriting import has_stock_form, stock_graph

LIBRARIES = Path(__file__).with_name("lib")  # this machine's, and those for other devices in folders
_LIBRARY = {"win32": "seqx_kernels.dll", "darwin": "libseqx_kernels.dylib"}.get(sys.platform, "libseqx_kernels.so")
CUDA_LIBRARY, CUDA_KERNELS_VARIABLE = "libseqx_cuda.so", "SEQX_CUDA_KERNELS"
_FATAL_ONLY = 4  # errors reach the caller as exceptions, so the log would only repeat them


class Engine(Protocol):
    """What a session needs of whatever runs its graph."""

    kernels: bool

    @property
    def no_replay_reason(self) -> str | None:
        """Why a step is not replayed as a CUDA graph."""

    def run(self, inputs: Arrays, past: Arrays) -> list[np.ndarray]:
        """One pass, whose state is dropped."""

    def slots(self, batch: int, state: Arrays) -> Slots: ...


def kernel_library(device: Device = CPU) -> Path | None:
    """The library of the device's fused kernels, if this installation has one. CUDA's must be asked for."""
    if not device.is_gpu:
        path = LIBRARIES / _LIBRARY
        return path if path.is_file() else None
    if os.environ.get(CUDA_KERNELS_VARIABLE) != "1":
        return None
    if not (LIBRARIES / CUDA_LIBRARY).is_file():
        raise InputError(
            f"{CUDA_KERNELS_VARIABLE} is 1, but the CUDA kernels are not built. "
            "Run `pip install triton ziglang`, then `python -m seqx.kernels.build --cuda`."
        )
    return LIBRARIES / CUDA_LIBRARY


def reason(error: BaseException) -> str:
    """An error of ONNX Runtime, without its status codes and C++ locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split())[:400] or type(error).__name__


class OnnxEngine:
    def __init__(
        self,
        file: ModelFile,
        device: Device,
        threads: int | None,
        kernels: bool,
        edited: bytes | None = None,
        profile: Path | None = None,
        stock: bool = True,
    ) -> None:
        """`edited` is a changed graph to load in place of the file's own. `profile` is a folder to write one to.

        With `stock`, a quantised file that gets no kernels on the CPU runs on ONNX Runtime's own ops.
        """
        self.manifest, self.device = file.manifest, device
        device.require()
        library = kernel_library(device) if kernels and (file.fused or not device.is_gpu) else None
        self._compiler, compiled = None, None
        if library and not device.is_gpu and (CAN_REFER_TO_FILES or file.size == file.path.stat().st_size):
            self._compiler = Compiler(file, edited, partial(_load_step, file.path.resolve(), threads, library))
            compiled = self._compiler.general()
        self.kernels = library is not None and (file.fused or compiled is not None)
        graph = compiled.model if compiled else edited
        rewritten = stock_graph(file, edited) if stock and not self.kernels and has_stock_form(file, device) else None
        self.stock = rewritten is not None
        if self.stock:
            _return_freed_memory()  # before the peak
        options = _options(threads, file.path.resolve().parent if graph or rewritten else None)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
        self._never_replays = "it is being profiled" if profile else _no_replay_reason(file, device)
        memory = private_memory()
        try:
            if self.kernels:
                options.register_custom_ops_library(str(library))
            self.inference = rewritten.load(options) if rewritten else self._open(graph or str(file.path), options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise _load_error(file.path, error) from error
        del rewritten  # whose weights ONNX Runtime has copied
        watch_forks(self)
        self.inference.disable_fallback()
        device.confirm(self.inference)
        _require_agreement(file, self.inference)
        if not self._never_replays and (strays := device.held_elsewhere(self.inference)):
            self._never_replays = f"a node on the CPU reads or writes {strays[0]}"
        replays = self._never_replays is None
        self._gpu = GpuRunner(self.inference, self.manifest, device, replays) if device.is_gpu else None
        overwrites = self.kernels and not device.is_gpu and not self.manifest.step_batch
        self._owned = owned_states(file.path, self.manifest) if overwrites else set()
        _return_freed_memory()
        if not device.is_gpu:
            gather_pages(memory)

    @property
    def no_replay_reason(self) -> str | None:
        if self._gpu and self._gpu.is_out_of_graphs:
            return "this session has recorded all the graphs that it may, so new streams get none"
        return self._never_replays

    def after_fork(self, alone: bool) -> None:
        never_free(self.inference)  # which would wait for its threads to end
        for inference in self._compiler.steps.values() if self._compiler else ():
            never_free(inference)

    def feeds(self, inputs: Arrays, past: Arrays) -> dict[str, np.ndarray]:
        names = [spec.name for spec in self.manifest.inputs] + [state.past for state in self.manifest.states]
        return {name: np.asarray(array, order="C") for name, array in zip(names, [*inputs, *past], strict=True)}

    def fetch(self, names: list[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """On a GPU, `inference.run` would record a CUDA graph, and replay it whatever the next inputs."""
        return self._gpu.fetch(names, feeds) if self._gpu else self.inference.run(names, feeds)

    def run(self, inputs: Arrays, past: Arrays) -> list[np.ndarray]:
        return self.fetch([spec.name for spec in self.manifest.outputs], self.feeds(inputs, past))

    def slots(self, batch: int, state: Arrays) -> Slots:
        if self._gpu:
            return self._gpu.slots(batch, state)
        sizes = zip(self.manifest.states, state, strict=True)
        if sum(array.nbytes for spec, array in sizes if spec.name in self._owned) >= LEAST_BYTES:
            return InPlaceSlots(self.inference, self.manifest, batch, state, self._owned)
        if self._compiler:
            return CompiledSlots(self.inference, self.manifest, batch, state, self._compiler)
        return BoundSlots(self.inference, self.manifest, self.device, batch, state)

    def _open(self, graph: bytes | str, options: ort.SessionOptions) -> ort.InferenceSession:
        """Only ONNX Runtime knows whether it can record the graph, and it tells by refusing to load it."""
        replays = self._never_replays is None
        try:
            return ort.InferenceSession(graph, options, self.device.providers(replays), enable_fallback=False)
        except Exception as error:
            if not replays or "graph capture" not in str(error):
                raise
            loops = "control flow" in str(error)
            self._never_replays = "the graph has a loop or a branch" if loops else "some nodes run on the CPU"
        return self._open(graph, options)


def _options(threads: int | None, folder: Path | None) -> ort.SessionOptions:
    """`folder` holds the weights of a graph that is given as bytes."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or _default_threads()
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return options


def _load_step(path: Path, threads: int | None, library: Path, graph: bytes) -> ort.InferenceSession:
    options = _options(threads, path.parent)
    try:
        options.register_custom_ops_library(str(library))
        return ort.InferenceSession(graph, options, CPU.providers(False), enable_fallback=False)
    except Exception as error:
        raise _load_error(path, error) from error


def _no_replay_reason(file: ModelFile, device: Device) -> str | None:
    if not device.is_gpu:
        return "it runs on the CPU"
    if not file.manifest.streamable:
        return "the model cannot stream"
    # Older ones may free a buffer that a recorded node, such as Concat or Gemm, reads again after a prefill.
    if ORT_VERSION < (1, 31, 1):
        return "that needs ONNX Runtime 1.31.1 or later"
    return None


def _return_freed_memory() -> None:
    """Loading frees about a copy of the weights, which glibc would keep resident."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _default_threads() -> int:
    """ONNX Runtime's own choice (0) is one thread for each physical core, even those that the process may not use."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return allowed if allowed and allowed != os.cpu_count() else 0


def _load_error(path: Path, error: Exception) -> SeqxError:
    if re.search(r"external|\.data\b", str(error), re.IGNORECASE):
        return InputError(
            f"{path} keeps its weights in a second file, which is missing or cut short. Copy that file (such as "
            f"{weights_beside(path).name}) beside it, under the name that it was exported with. "
            f"ONNX Runtime says: {reason(error)}"
        )
    return InputError(f"ONNX Runtime {ort.__version__} cannot load {path}: {reason(error)}")


def _require_agreement(file: ModelFile, inference: ort.InferenceSession) -> None:
    """Buffers are sized from the manifest, so it must describe this graph."""
    manifest = file.manifest
    inputs = {spec.name: spec.shape for spec in manifest.inputs} | {spec.past: spec.shape for spec in manifest.states}
    outputs = {spec.name for spec in manifest.outputs} | {spec.present for spec in manifest.states}
    declared = {value.name: value.shape for value in inference.get_inputs()}
    wrong = (inputs.keys() ^ declared.keys()) | (outputs - {value.name for value in inference.get_outputs()})
    for name in inputs.keys() & declared.keys():
        sizes = zip(inputs[name], declared[name], strict=False)
        if any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in sizes):
            wrong.add(name)
    if wrong:
        raise InputError(f"{file.path}: the manifest and the graph disagree about {min(wrong)}. Export it again.")
