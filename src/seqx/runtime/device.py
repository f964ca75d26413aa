"""All that differs between the CPU and a GPU: providers, buffers and the size of a chunk."""

import ctypes
import io
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from seqx.errors import InputError

_CUDA = "CUDAExecutionProvider"
_INSTALL = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
_CUDNN = re.compile(r"libcudnn\.so\.\d+|cudnn64_\d+\.dll")
_CACHE_LINE = 64
_NARROW_MODEL = 1 << 20  # bytes; so small a model has small activations, and feels the cost of each call

Layout = tuple[tuple[int, ...], np.dtype]


class Buffer(NamedTuple):
    """A tensor at a fixed address on a device."""

    value: ort.OrtValue
    write: Callable[[np.ndarray], None]
    read: Callable[[], np.ndarray]  # gives a copy


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    tf32: bool = False  # matrix products may round their inputs to 11 bits

    @classmethod
    def named(cls, name: str, tf32: bool = False) -> "Device":
        match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
        if not match:
            raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
        if tf32 and name == "cpu":
            raise InputError("TF32 is a setting of NVIDIA's GPUs. Use it with the device cuda.")
        return cls(match[0].partition(":")[0], int(match[1] or 0), bool(tf32))

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.is_gpu else self.kind

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def chunk_tokens(self, model_bytes: int) -> int:
        """How many tokens, over all rows, go through the graph at once. On a CPU they should stay in its caches."""
        # More would fill a GPU little better, and attention's definition holds a queries x keys matrix.
        return 2048 if self.is_gpu or model_bytes < _NARROW_MODEL else 512

    def require(self) -> None:
        """Say what is missing, if ONNX Runtime cannot have this device."""
        if not self.is_gpu:
            return
        if _CUDA not in ort.get_available_providers():
            cause = "this ONNX Runtime is a CPU build"
            if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
                cause = "onnxruntime and onnxruntime-gpu are both installed, and the first has overwritten the other"
            raise InputError(
                f"Cannot use CUDA: {cause}. Run `pip uninstall -y onnxruntime onnxruntime-gpu`, then {_INSTALL}."
            )
        if (count := _gpu_count()) <= self.index:
            raise InputError(f"Cannot use {self}: the NVIDIA driver sees {count} GPUs.")
        built_for = str(getattr(ort, "cuda_version", "")).partition(".")[0]
        if built_for.isdigit() and (newest := _newest_cuda()) < int(built_for):
            raise InputError(
                f"Cannot use CUDA: this ONNX Runtime needs CUDA {built_for}, but the NVIDIA driver supports only CUDA "
                f"{newest}. Update the driver, or install an onnxruntime-gpu that was built for CUDA {newest}."
            )
        # ONNX Runtime may open cuDNN only when a node first needs it.
        if missing := list(filter(_CUDNN.fullmatch, _preload_libraries())):
            raise InputError(f"Cannot use CUDA: cuDNN ({missing[0]}) could not be loaded. Run {_INSTALL}.")

    def providers(self, replays: bool) -> list[Any]:
        gpu = {"device_id": self.index, "use_tf32": int(self.tf32), "enable_cuda_graph": int(replays)}
        return [*[(_CUDA, gpu)] * self.is_gpu, "CPUExecutionProvider"]

    def confirm(self, inference: ort.InferenceSession) -> None:
        """ONNX Runtime moves to the CPU with no error when it cannot load CUDA's libraries."""
        if self.is_gpu and _CUDA not in inference.get_providers():
            raise InputError(
                f"Cannot use CUDA: ONNX Runtime could not load {', '.join(_preload_libraries()) or 'CUDA or cuDNN'}. "
                f"Run {_INSTALL}, and see that the driver is new enough for them."
            )

    def held_elsewhere(self, inference: ort.InferenceSession) -> list[str]:
        """The graph's inputs and outputs that are not in the GPU's memory when its nodes meet them."""
        values = [*inference.get_inputs(), *inference.get_outputs()]
        places = [*inference.get_input_memory_infos(), *inference.get_output_memory_infos()]
        return [value.name for value, place in zip(values, places, strict=True) if not place or place.name != "Cuda"]

    def buffers(self, layouts: Sequence[Layout]) -> list[Buffer]:
        """New buffers, with undefined contents."""
        if not self.is_gpu:
            return [
                Buffer(ort.OrtValue.ortvalue_from_numpy(host), partial(host.__setitem__, ...), host.copy)
                for host in _in_one_block(layouts)
            ]
        return [self._on_gpu(*layout) for layout in layouts]

    def _on_gpu(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype.type, self.kind, self.index)
        return Buffer(value, lambda array: value.update_inplace(np.ascontiguousarray(array, dtype)), value.numpy)


CPU = Device()


def _is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))


def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise InputError("Cannot use CUDA: no NVIDIA driver is installed. Use the device cpu.") from error


def _newest_cuda() -> int:
    """The major version that the driver supports."""
    version = ctypes.c_int(0)
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _gpu_count() -> int:
    driver, count = _driver(), ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


@cache
def _preload_libraries() -> list[str]:
    """Load CUDA and cuDNN from their pip packages, which are on no search path. Gives the libraries not found."""
    with redirect_stdout(io.StringIO()) as printed:
        if hasattr(ort, "preload_dlls"):  # from ONNX Runtime 1.21
            ort.preload_dlls()
    return re.findall(r"Failed to load (\S+): ", printed.getvalue())


def _in_one_block(layouts: Sequence[Layout]) -> list[np.ndarray]:
    """NumPy puts only a large block on huge pages. Each array starts on a cache line, for the sake of wide vectors."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
    raw = np.empty(sum(sizes) + _CACHE_LINE * len(sizes), np.uint8)
    arrays, start, address = [], 0, raw.ctypes.data
    for (shape, dtype), size in zip(layouts, sizes, strict=True):
        start += -(address + start) % _CACHE_LINE
        arrays.append(raw[start : start + size].view(dtype).reshape(shape))
        start += size
    return arrays
