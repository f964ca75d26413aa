"""An exported file, loaded and ready to run."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from seqx.errors import InputError, SeqxError
from seqx.runtime.device import Device
from seqx.runtime.engine import Engine, OnnxEngine
from seqx.runtime.files import PathLike
from seqx.runtime.forking import watch_forks
from seqx.runtime.hop_stream import HopStream
from seqx.runtime.inputs import Chunk, read_chunk, require_batch, require_ids, require_whole_length, select
from seqx.runtime.manifest import BATCH, TIME
from seqx.runtime.model_file import ModelFile, read_model_file
from seqx.runtime.recycling import Recycler
from seqx.runtime.scores import holds_scores
from seqx.runtime.state import StreamState, initial_values, require_fit, ring_piece
from seqx.runtime.stream import Result, Stream, raise_run_error, require_rows

# Below this, handing the state from piece to piece costs more than the processor's caches give back.
_SHORTEST_PIECE = 32
_MOST_SCORES = 2**19  # of queries times keys in a piece, for each head


class Session:
    """A model that any number of threads and streams may share."""

    def __init__(
        self, path: PathLike, device: str = "cpu", threads: int | None = None, kernels: bool = True, tf32: bool = False
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 1024):
            raise InputError(f"threads must be a whole number from 1 to 1024, not {threads!r}.")
        self.device = Device.named(device, tf32)
        file = read_model_file(path)
        self.path, self.manifest, self.fingerprint = file.path, file.manifest, file.fingerprint
        self._no_stream_reason = no_stream_reason(file)
        self._chunk_tokens = self.device.chunk_tokens(file.size)
        self.recycler = Recycler()
        self._whole_path, self._threads, self._use_kernels = file.path.absolute(), threads, kernels
        self._engine = self._load(file, threads, kernels)
        self._holds_scores = holds_scores(file, self.kernels and not self.device.is_gpu)
        self._inherited, self._reloading = False, threading.Lock()
        watch_forks(self)

    def __copy__(self) -> "Session":
        """Nothing in a session changes, so it serves as its own copy."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the file, and does not hold it."""
        settings = str(self.device), self._threads, self._use_kernels, self.device.tf32
        return _reopened, (type(self), self._whole_path, self.fingerprint, *settings)

    def after_fork(self, alone: bool) -> None:
        """Where no thread is lost, the child goes on sharing its parent's weights."""
        self._inherited |= not alone or self._threads != 1 or self.device.is_gpu
        self._reloading = threading.Lock()

    @property
    def engine(self) -> Engine:
        """A forked child loads its own, when it first needs one."""
        if self._inherited:
            if self.device.is_gpu:
                raise SeqxError("CUDA cannot be used after a fork. Start the process with multiprocessing's spawn.")
            with self._reloading:
                if self._inherited:
                    file = _same_file(self._whole_path, self.fingerprint)
                    self._engine, self._inherited = self._load(file, self._threads, self._use_kernels), False
        return self._engine

    @property
    def kernels(self) -> bool:
        """Whether fused ops run on the kernels, rather than on their portable definitions."""
        return self._engine.kernels

    @property
    def no_replay_reason(self) -> str | None:
        """Why a stream's one-token step is not replayed as a CUDA graph, or None if it is."""
        return self._engine.no_replay_reason

    @property
    def streamable(self) -> bool:
        return self._no_stream_reason is None

    def run(self, /, *inputs: Any, lengths: Any = None, **named: Any) -> Result:
        """Run whole sequences from the initial state.

        With `lengths`, row i has only that many steps, followed by padding that is never read. Its outputs there
        are zeros.
        """
        manifest = self.manifest
        chunk = read_chunk(manifest, inputs, named, lengths, manifest.fitted_batch(1))
        require_batch(manifest, chunk.batch)
        for length in [chunk.length] if chunk.lengths is None else np.unique(chunk.lengths).tolist():
            require_whole_length(manifest, length)
        if manifest.hop:
            return HopStream(self, chunk.batch).finish(chunk)
        if self.streamable and (
            chunk.lengths is not None or self.piece_length(chunk.batch, chunk.length) < chunk.length
        ):
            return self.stream(chunk.batch).feed(*chunk.arrays, lengths=chunk.lengths)
        outputs = self._one_pass(chunk) if chunk.lengths is None else self._by_length(chunk, chunk.lengths)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stream(self, batch: int | None = None) -> Stream:
        """A new stream at the initial state. The batch is by default 1, or the least that the file takes."""
        if self._no_stream_reason is not None:
            raise InputError(f"{self.path} cannot stream: {self._no_stream_reason}. It takes only whole sequences.")
        try:
            kind = HopStream if self.manifest.hop else Stream
            return kind(self, self.manifest.fitted_batch(1) if batch is None else batch)
        except MemoryError as error:
            raise_run_error(error)

    def resume(self, state: StreamState | PathLike) -> Stream:
        """A new stream that continues from a state of this model, or from the file that one was saved to."""
        if not isinstance(state, StreamState):
            state = StreamState.load(state)
        require_fit(state, self.manifest, self.fingerprint)
        stream = self.stream(len(state.steps))
        stream.restore(state)
        return stream

    def piece_length(self, batch: int, length: int, earlier: int = 0) -> int:
        """How many steps of a chunk go through the graph at once. The pieces are even, so that none is tiny."""
        if self.manifest.step_batch:
            return 1
        tokens = self._chunk_tokens
        if self._holds_scores:
            tokens = min(tokens, _MOST_SCORES // (earlier + length))
        pieces = -(-length // min(max(_SHORTEST_PIECE, tokens // batch), ring_piece(self.manifest) or length))
        return -(-length // pieces)

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        if file.torchscript:
            raise InputError(f"{file.path} is a TorchScript file. Load it with torch.jit.load, or export to ONNX.")
        return OnnxEngine(file, self.device, threads, kernels)

    def _one_pass(self, chunk: Chunk) -> list[np.ndarray]:
        require_ids(self.manifest, chunk.arrays)
        try:
            return self.engine.run(chunk.arrays, initial_values(self.manifest, chunk.batch, chunk.length))
        except Exception as error:
            raise_run_error(error)

    def _by_length(self, chunk: Chunk, lengths: np.ndarray) -> list[np.ndarray]:
        """A model that looks ahead would see padding, so rows run only with others of their own length."""
        require_rows(self.manifest.outputs)
        groups = []
        for length in np.unique(lengths).tolist():
            rows = np.flatnonzero(lengths == length)
            rows = np.resize(rows, max(len(rows), self.manifest.min_batch))
            arrays = select(self.manifest, chunk.arrays, slice(length), rows)
            groups.append((rows, self._one_pass(Chunk(arrays, len(rows), length))))
        outputs = []
        for index, spec in enumerate(self.manifest.outputs):
            whole, longest = {BATCH: chunk.batch, TIME: chunk.length}, groups[-1][1][index]
            shape = [whole.get(str(axis), size) for axis, size in zip(spec.shape, longest.shape, strict=True)]
            outputs.append(np.zeros(shape, spec.dtype))
            for rows, results in groups:
                sizes = zip(spec.shape, results[index].shape, strict=True)
                outputs[index][tuple(rows if axis == BATCH else slice(size) for axis, size in sizes)] = results[index]
        return outputs


def _reopened(kind: type[Session], path: Path, fingerprint: str, *settings: Any) -> Session:
    _same_file(path, fingerprint)
    return kind(path, *settings)


def _same_file(path: Path, fingerprint: str) -> ModelFile:
    if not path.exists() or (file := read_model_file(path)).fingerprint != fingerprint:
        raise InputError(f"This session must load {path} again, but that file has changed or gone. Open a new session.")
    return file


def no_stream_reason(file: ModelFile) -> str | None:
    manifest = file.manifest
    if not manifest.streamable:
        return manifest.no_stream_reason.rstrip(".") or "it was exported without state"
    shapes = {spec.name: spec.shape for spec in manifest.inputs} | {spec.name: spec.shape for spec in manifest.outputs}
    for name, shape in shapes.items():
        if shape.count(TIME) > 1 or any(isinstance(size, str) and size not in (BATCH, TIME) for size in shape):
            return f"{name} has the shape {list(shape)}, which cannot be cut into chunks"
    return None
