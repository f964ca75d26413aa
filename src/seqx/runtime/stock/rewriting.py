"""Puts ONNX Runtime's own ops in place of a quantised file's fused nodes. The file stays as it is.

A definition cannot do this: it must load in any runtime, and so it unpacks its weights to float32.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from seqx.runtime import onnx_wire as proto
from seqx.runtime.device import Device
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, ORT_VERSION, with_outputs
from seqx.runtime.model_file import ModelFile
from seqx.runtime.programs import writing
from seqx.runtime.programs.graph import Graph, Message, Node, Source
from seqx.runtime.programs.survey import DECLINED
from seqx.runtime.programs.writing import Entry
from seqx.runtime.stock import attention, products, scans
from seqx.runtime.stock.draft import MICROSOFT, Draft, Target
from seqx.runtime.stock.functions import fused_functions, opened
from seqx.runtime.wire import delimited, fields, integer

# Each raises `Unsupported` for a node that must keep its definition.
_FORMS: dict[str, Callable[[Draft, Node], None]] = {
    "QuantizedLinear": products.linear,
    "QuantizedEmbedding": products.embedding,
    "SelectiveScan": scans.selective_scan,
    "MultiHeadScan": scans.multi_head_scan,
    "SoftmaxAttention": attention.softmax_attention,
    "HalfCacheAttention": attention.softmax_attention,
}
_COMPOSITES = frozenset(["QuantizedMamba", "QuantizedGatedLinear"])
_QUANTIZED = b"QuantizedLinear", b"QuantizedEmbedding", b"QuantizedMamba", b"QuantizedGatedLinear"
_HANDED_OVER = integer(proto.TENSOR_LOCATION, 1) + delimited(
    proto.TENSOR_EXTERNAL, delimited(proto.ENTRY_KEY, b"location") + delimited(proto.ENTRY_VALUE, b"seqx.memory")
)


@dataclass(frozen=True)
class StockGraph:
    graph: Graph
    entries: list[Entry]
    weights: dict[str, np.ndarray]

    def whole(self) -> bytes:
        """The model, with its new weights inside."""
        return self._with([writing.initializer(name, array) for name, array in self.weights.items()])

    def load(self, options: ort.SessionOptions) -> ort.InferenceSession:
        """The weights go beside the model's bytes, of which a session holds several copies."""
        values = [ort.OrtValue.ortvalue_from_numpy(array) for array in self.weights.values()]
        if values:
            options.add_external_initializers(list(self.weights), values)
        # Otherwise a prompt holds values of every layer at once, and a second copy of them all in the next call.
        options.execution_order, options.enable_mem_pattern = ort.ExecutionOrder.PRIORITY_BASED, False
        model = self._with([writing.initializer(name, array, _HANDED_OVER) for name, array in self.weights.items()])
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)

    def _with(self, weights: list[Entry]) -> bytes:
        return writing.model_with(self.graph, weights + self.entries, MICROSOFT)


def has_stock_form(file: ModelFile, device: Device) -> bool:
    if device.is_gpu or not (file.manifest.quantization and file.fused and CAN_REFER_TO_FILES):
        return False
    with proto.mapped(file.path) as data:
        return any(node.op_type in _QUANTIZED for node in proto.nodes(data, mentioning=b"Quantized"))


def stock_graph(file: ModelFile, edited: bytes | None = None) -> StockGraph | None:
    model = edited or with_outputs(file.path, ())
    return rewritten(model, file.path.resolve().parent, Target(ORT_VERSION, products.signed_products_are_exact()))


def rewritten(model: bytes, folder: Path, target: Target) -> StockGraph | None:
    try:
        (field,) = proto.in_graph(model)
        graph = Graph(Source(model, folder, {}), field)
        nodes, opset = list(_simple_nodes(graph)), _standard_opset(graph.source)
    except DECLINED:
        return None  # ONNX Runtime will say what is wrong with the file
    entries, weights = writing.initializers(graph), dict[str, np.ndarray]()
    for place, node in enumerate(nodes):
        draft = _drafted(node, Draft(f"seqx.stock{place}", graph.initializers, target, opset))
        entries += draft.entries if draft else [writing.unchanged(node)]
        weights |= draft.weights if draft else {}
    kept = writing.needed(graph, entries)
    used = {name for entry in kept for name in entry.needs}
    return StockGraph(graph, kept, {name: array for name, array in weights.items() if name in used})


def _standard_opset(source: Source) -> int:
    opsets = (Message(source, field) for field in fields(source.data) if field.number == proto.MODEL_OPSET)
    (version,) = (sum(opset.integers(writing.OPSET_VERSION)) for opset in opsets if not opset.raw(proto.ENTRY_KEY))
    return version


def _simple_nodes(graph: Graph) -> Iterator[Node]:
    functions = fused_functions(graph.source)
    for place, node in enumerate(graph.nodes):
        if node.is_fused and node.op_type in _COMPOSITES:
            yield from opened(node, functions[node.op_type], f"seqx.part{place}")
        else:
            yield node


def _drafted(node: Node, draft: Draft) -> Draft | None:
    if not node.is_fused or node.op_type not in _FORMS:
        return None
    try:
        _FORMS[node.op_type](draft, node)
    except DECLINED:
        return None
    return draft
