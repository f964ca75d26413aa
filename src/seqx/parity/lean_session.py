"""Sessions for when the same weights are in memory in other forms too."""

from pathlib import Path

from seqx.runtime.engine import Engine, OnnxEngine
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, with_outputs
from seqx.runtime.model_file import ModelFile
from seqx.runtime.session import Session


class LeanSession(Session):
    """Maps the weights from the file instead of copying them."""

    _stock = True

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        graph = with_outputs(file.path, ()) if CAN_REFER_TO_FILES else None
        return OnnxEngine(file, self.device, threads, kernels, graph, stock=self._stock)


class PortableSession(LeanSession):
    """Without kernels it runs the file as it stands, as a program that knows nothing of seqx does."""

    _stock = False


class EditedSession(Session):
    """Runs another graph in place of the file's own. Its weights may refer to the file."""

    def __init__(self, path: Path, graph: bytes, threads: int | None) -> None:
        self._graph = graph
        super().__init__(path, threads=threads)

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        return OnnxEngine(file, self.device, threads, kernels, self._graph)
