"""Runs a TorchScript file behind the interface of a session, so that one checker serves both formats."""

import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np

from seqx.errors import InputError
from seqx.parity.tf32 import torch_tf32
from seqx.parity.torch_device import require_in_torch
from seqx.runtime.device import Device
from seqx.runtime.engine import Engine
from seqx.runtime.files import PathLike
from seqx.runtime.model_file import ModelFile, read_model_file
from seqx.runtime.session import Session
from seqx.runtime.slots import Arrays, Slots


def open_session(
    path: PathLike, device: str = "cpu", threads: int | None = None, kernels: bool = True, tf32: bool = False
) -> Session:
    """A session on an ONNX or a TorchScript file. The second needs torch, and uses torch's own threads."""
    return (ScriptSession if read_model_file(path).torchscript else Session)(path, device, threads, kernels, tf32)


class ScriptSession(Session):
    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        return _ScriptEngine(file, self.device)


class _ScriptEngine:
    kernels = False
    no_replay_reason: str | None = "it is a TorchScript file"

    def __init__(self, file: ModelFile, device: Device) -> None:
        try:
            import torch
        except ImportError as error:
            raise InputError(f"{file.path} is a TorchScript file, which needs torch. Install it.") from error
        require_in_torch(device)
        self._torch, self._outputs = torch, len(file.manifest.outputs)
        self._device = str(device)
        self._precision = partial(torch_tf32, device.tf32) if device.is_gpu else nullcontext
        try:
            with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
                self._module = torch.jit.load(file.path, map_location=self._device)
        except RuntimeError as error:
            raise InputError(f"torch cannot load {file.path}: {str(error).strip().splitlines()[0]}") from error

    def call(self, inputs: Arrays, past: Arrays) -> tuple[list[np.ndarray], list[np.ndarray]]:
        torch = self._torch
        arguments = [torch.from_numpy(np.array(array, order="C")).to(self._device) for array in (*inputs, *past)]
        # The optimiser would compile the graph again for each new shape.
        with torch.no_grad(), torch.jit.optimized_execution(False), self._precision():
            results = self._module(*arguments)
        arrays = [tensor.cpu().numpy() for tensor in (results if isinstance(results, tuple | list) else [results])]
        return arrays[: self._outputs], arrays[self._outputs :]

    def run(self, inputs: Arrays, past: Arrays) -> list[np.ndarray]:
        return self.call(inputs, past)[0]

    def slots(self, batch: int, state: Arrays) -> Slots:
        return _ScriptSlots(self, state)


class _ScriptSlots:
    def __init__(self, engine: _ScriptEngine, state: Arrays) -> None:
        self._engine, self._slots = engine, {0: [array.copy() for array in state]}

    def read(self, slot: int) -> list[np.ndarray]:
        return [array.copy() for array in self._slots[slot]]

    def run(self, inputs: Arrays, outputs: Arrays, source: int, target: int) -> None:
        for output, result in zip(outputs, self.step(inputs, source, target), strict=True):
            output[...] = result.reshape(output.shape)

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        outputs, self._slots[target] = self._engine.call(inputs, self._slots[source])
        return [output.copy() for output in outputs]  # an output may be a view of the state
