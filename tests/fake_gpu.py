"""ONNX Runtime's CPU provider, made to act as its CUDA provider does in the ways that a runtime can get wrong.

It refuses to record a graph that has a loop. A graph id replays the first binding that it met, whichever is passed
later. An input that is read on the CPU is copied when it is bound. A GPU buffer is read by copying.
"""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

from seqx.runtime import device, engine  # noqa: F401 (its annotations need the real InferenceSession)

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_Session, _Binding = ort.InferenceSession, ort.IOBinding


class FakeGpu:
    def __init__(self, patch, folder):
        self.sessions = []
        self.read_on_cpu = set()  # names of inputs
        self.libraries_load = True
        self.bytes_moved = 0  # through the buffers' own reads and writes
        self.optimized = folder / "optimized.onnx"
        patch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
        patch.setattr(ort, "InferenceSession", self._open)
        patch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", self._allocate)
        patch.setattr(device, "_gpu_count", lambda: 2)
        patch.setattr(device, "_newest_cuda", lambda: 13)
        patch.setattr(device, "_preload_libraries", lambda: [] if self.libraries_load else ["libcublas.so.13"])

    def _open(self, graph, options=None, providers=(CPU,), **others):
        if providers[0] == CPU:
            return _Session(graph, options, providers, **others)
        self.sessions.append(_GpuSession(self, graph, options, {} if providers[0] == CUDA else providers[0][1]))
        return self.sessions[-1]

    def _allocate(self, shape, dtype, kind, index):
        assert kind == "cuda"
        host = np.full(shape, 99, dtype)
        value = ort.OrtValue.ortvalue_from_numpy(host)
        update = value.update_inplace

        def moved(array):
            self.bytes_moved += array.nbytes
            return array

        value.numpy, value.update_inplace = lambda: moved(host.copy()), lambda array: update(moved(array))
        return value


class _GpuSession(_Session):
    def __init__(self, gpu, graph, options, settings):
        self.gpu, self.settings, self.graphs, self.replays = gpu, settings, {}, 0
        if settings.get("enable_cuda_graph"):
            options.optimized_model_filepath = str(gpu.optimized)
        super().__init__(graph, options, [CPU])
        if settings.get("enable_cuda_graph"):
            nodes = onnx.load(gpu.optimized, load_external_data=False).graph.node
            if any(node.op_type in ("If", "Loop", "Scan") for node in nodes):
                raise RuntimeError("This session cannot use the graph capture feature: it has control flow nodes")

    def get_providers(self):
        return [CUDA, CPU] if self.gpu.libraries_load else [CPU]

    def get_input_memory_infos(self):
        pairs = zip(self.get_inputs(), super().get_input_memory_infos(), strict=True)
        return [real if value.name in self.gpu.read_on_cpu else SimpleNamespace(name="Cuda") for value, real in pairs]

    def get_output_memory_infos(self):
        return [SimpleNamespace(name="Cuda") for _ in super().get_output_memory_infos()]

    def io_binding(self):
        return _GpuBinding(self)

    def run(self, names, feeds, options=None):
        assert self._graph_id(options) == -1, "this run would be recorded, and replayed on other inputs"
        return super().run(names, feeds, options)

    def run_with_iobinding(self, binding, options=None):
        if (number := self._graph_id(options)) != -1:
            self.replays += number in self.graphs
            if number not in self.graphs:
                super().run_with_iobinding(binding)  # it warms up before it records
            binding = self.graphs.setdefault(number, binding)
        super().run_with_iobinding(binding)

    def _graph_id(self, options):
        if not self.settings.get("enable_cuda_graph"):
            return -1
        return 0 if options is None else int(options.get_run_config_entry("gpu_graph_id"))


class _GpuBinding(_Binding):
    def __init__(self, session):
        super().__init__(session)
        self.gpu, self.kept = session.gpu, []

    def bind_ortvalue_input(self, name, value):
        self.kept.append(ort.OrtValue.ortvalue_from_numpy(value.numpy()) if name in self.gpu.read_on_cpu else value)
        super().bind_ortvalue_input(name, self.kept[-1])
