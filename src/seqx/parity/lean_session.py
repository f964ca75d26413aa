"""A session for when the same weights are in memory in other forms too."""

from seqx.runtime.engine import Engine, OnnxEngine
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, with_outputs
from seqx.runtime.model_file import ModelFile
from seqx.runtime.session import Session


class LeanSession(Session):
    """Maps the weights from the file instead of copying them."""

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        if not CAN_REFER_TO_FILES:
            return super()._load(file, threads, kernels)
        return OnnxEngine(file, self.device, threads, kernels, with_outputs(file.path, ()))
