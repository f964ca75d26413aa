"""When a file's graph is given programs: once as it loads, and again for a stream's step, whose sizes are all known."""

import copy
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnxruntime as ort

from seqx.runtime.device import CPU
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, with_outputs
from seqx.runtime.hops import opening_hops
from seqx.runtime.manifest import BATCH, LENGTH, NO_END, POSITION, TIME, Manifest
from seqx.runtime.model_file import ModelFile
from seqx.runtime.onnx_wire import mapped
from seqx.runtime.programs.ranges import Bounds
from seqx.runtime.programs.splicing import Compiled, with_programs
from seqx.runtime.slots import Arrays, BoundSlots

PROGRAMS_VARIABLE = "SEQX_PROGRAMS"

_SMALL_FILE = 32 << 20  # bytes; in a larger model the products hide what small nodes cost
_SIGNAL_FILE = 256 << 20  # a model of float inputs has long tensors for its weights, so it still gains from maps
_WIDEST_STEP = 8  # rows
_FEWEST_SPARED = 6  # nodes, for a step to be worth a session of its own
_LONGEST_OPENING = 16  # hops, for it to be worth taking them slowly so that the rest need no masks


def _under_way(manifest: Manifest) -> Bounds:
    """The states of a stream of hops that is well past its start, and has no end yet. Other files have none."""
    pasts = {state.name: state.past for state in manifest.states}
    if not manifest.hop or POSITION not in pasts or (opening := opening_hops(manifest)) > _LONGEST_OPENING:
        return {}
    return {pasts[POSITION]: (2 * opening + 4, NO_END // manifest.hop // 2), pasts[LENGTH]: (NO_END, NO_END)}


class Compiler:
    def __init__(self, file: ModelFile, edited: bytes | None, load: Callable[[bytes], ort.InferenceSession]) -> None:
        self._file, self._edited, self._load = file, edited, load
        self._path = file.path.resolve()
        self._identity = self._identify()
        self._is_on = os.environ.get(PROGRAMS_VARIABLE) != "0"
        takes_floats = any(spec.dtype == "float32" for spec in file.manifest.inputs)
        self._maps = takes_floats and file.size <= _SIGNAL_FILE
        self.bounds = _under_way(file.manifest)  # within which a step's session is right
        self._lock = threading.Lock()
        self.steps: dict[int, ort.InferenceSession | None] = {}  # by batch

    def general(self) -> Compiled | None:
        """The graph for any sizes."""
        manifest, stretches = self._file.manifest, self._file.size <= _SMALL_FILE
        return self._compile({}, stretches) if stretches or manifest.unfused or self._maps else None

    def step(self, batch: int) -> ort.InferenceSession | None:
        """A session for one step of this batch alone, if that would be faster than the general one."""
        if self._file.manifest.step_batch or self._file.size > _SMALL_FILE or batch > _WIDEST_STEP:
            return None
        with self._lock:
            if batch not in self.steps:
                compiled = self._compile({BATCH: batch, TIME: 1}, stretches=True, bounds=self.bounds)
                is_faster = compiled is not None and compiled.spared >= _FEWEST_SPARED and not compiled.loops
                # With its batch fixed, a loop has no rows to share among threads.
                inference = None
                if compiled and is_faster and not (batch > 1 and compiled.has_large_loop):
                    inference = self._load(compiled.model)
                self.steps[batch] = inference if self._identify() == self._identity else None
            return self.steps[batch]

    def _compile(self, sizes: Mapping[str, int], stretches: bool, bounds: Bounds | None = None) -> Compiled | None:
        if not self._is_on or self._identity is None or self._identify() != self._identity:
            return None
        # A large file's weights stay where they lie, or else loading would hold several copies of them.
        refers = self._file.size > _SMALL_FILE and CAN_REFER_TO_FILES
        if graph := self._edited or (with_outputs(self._path, ()) if refers else None):
            return with_programs(graph, self._path.parent, sizes, stretches, self._maps, bounds)
        with mapped(self._path) as data:
            return with_programs(data, self._path.parent, sizes, stretches, self._maps, bounds)

    def _identify(self) -> tuple[int, ...] | None:
        """A file that has been replaced since it was loaded may hold other weights."""
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns


class CompiledSlots(BoundSlots):
    def __init__(
        self, inference: ort.InferenceSession, manifest: Manifest, batch: int, state: Arrays, compiler: Compiler
    ) -> None:
        super().__init__(inference, manifest, CPU, batch, state)
        self._compiler = compiler

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        """This and all later steps go to a twin, which has the same buffers and the step's own session."""
        general, twin = copy.copy(self), copy.copy(self)
        twin._inference, twin._step_bindings = self._compiler.step(self._batch) or self._inference, {}
        places = {state.past: place for place, state in enumerate(self._manifest.states)}
        bounds = [(places[name], low, high) for name, (low, high) in self._compiler.bounds.items()]

        def step_within_bounds(inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
            for place, low, high in bounds:
                for value in twin._slots[source][place].read().tolist():
                    if not low <= value <= high:
                        return BoundSlots.step(general, inputs, source, target)
            return BoundSlots.step(twin, inputs, source, target)

        self.step = step_within_bounds if bounds else partial(BoundSlots.step, twin)  # type: ignore[method-assign]
        return self.step(inputs, source, target)
