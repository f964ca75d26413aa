"""Encodes nodes and constants, and a model that has them in place of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from seqx.runtime import onnx_wire as proto
from seqx.runtime import wire
from seqx.runtime.programs import graph as read
from seqx.runtime.programs.graph import DTYPES, Graph, Message, Node
from seqx.runtime.wire import Data, delimited, integer

TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
OPSET_VERSION = 2
_FLOAT_KEY, _STRING, _INTS = b"\x15", 4, 8  # an attribute's fields

Attribute = int | float | str | list[int]


@dataclass(frozen=True)
class Entry:
    needs: Sequence[str]
    gives: Sequence[str]
    encoded: bytes  # as fields of the graph
    is_node: bool = True


def node(
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Mapping[str, Attribute] | None = None,
    domain: bytes = b"",
    name: str = "",
) -> Entry:
    texts = [*((proto.NODE_INPUT, text) for text in inputs), *((proto.NODE_OUTPUT, text) for text in outputs)]
    texts += [(proto.NODE_TYPE, op_type), (read.NODE_NAME, name), (proto.NODE_DOMAIN, domain.decode())]
    fields = [delimited(number, text.encode()) for number, text in texts]
    fields += [delimited(read.NODE_ATTRIBUTE, _attribute(*item)) for item in (attributes or {}).items()]
    return Entry(inputs, outputs, delimited(proto.GRAPH_NODE, b"".join(fields)))


def initializer(name: str, array: np.ndarray, contents: bytes | None = None) -> Entry:
    """`contents` are fields that say where the values lie, if not in the graph."""
    fields = b"".join(integer(proto.TENSOR_DIMS, size) for size in array.shape)
    fields += integer(proto.TENSOR_TYPE, TYPE_NUMBERS[array.dtype]) + delimited(proto.TENSOR_NAME, name.encode())
    fields += contents or delimited(proto.TENSOR_RAW, array.tobytes())
    return Entry((), [name], delimited(proto.GRAPH_INITIALIZER, fields), False)


def unchanged(part: Node) -> Entry:
    return Entry(part.needs, part.outputs, _whole(part))


def initializers(graph: Graph) -> list[Entry]:
    return [Entry((), [name], _whole(part), False) for name, part in graph.initializers.items()]


def needed(graph: Graph, entries: Sequence[Entry]) -> list[Entry]:
    wanted, kept = {*graph.outputs, *graph.inputs}, []
    for entry in reversed(entries):
        if wanted.intersection(entry.gives):
            wanted.update(entry.needs)
            kept.append(entry)
    return kept[::-1]


def model_with(graph: Graph, entries: Sequence[Entry], domain: bytes) -> bytes:
    """The graph's model, with these nodes and constants alone. It imports version 1 of `domain`."""
    data, field = graph.source.data, graph.field
    others = (f for f in wire.fields(data, field) if f.number not in (proto.GRAPH_NODE, proto.GRAPH_INITIALIZER))
    parts = [*(copied(data, other) for other in others), *(entry.encoded for entry in entries)]
    around = [other for other in wire.fields(data) if other != field]
    opsets = (wire.values(data, other, proto.ENTRY_KEY) for other in around if other.number == proto.MODEL_OPSET)
    head = [*(copied(data, other) for other in around), b"" if [domain] in opsets else opset(domain, 1)]
    return b"".join([*head, wire.header(proto.MODEL_GRAPH, sum(map(len, parts))), *parts])


def opset(domain: bytes, version: int) -> bytes:
    return delimited(proto.MODEL_OPSET, delimited(proto.ENTRY_KEY, domain) + integer(OPSET_VERSION, version))


def copied(data: Data, field: wire.Field) -> bytes:
    return data[field.first : field.end]


def _whole(part: Message) -> bytes:
    return copied(part.source.data, part.field)


def _attribute(name: str, value: Attribute) -> bytes:
    if isinstance(value, float):
        kind, encoded = 1, _FLOAT_KEY + np.array(value, "<f4").tobytes()
    elif isinstance(value, int):
        kind, encoded = 2, integer(read.ATTRIBUTE_INT, value % 2**64)
    elif isinstance(value, str):
        kind, encoded = 3, delimited(_STRING, value.encode())
    else:
        kind, encoded = 7, b"".join(integer(_INTS, item % 2**64) for item in value)
    return delimited(read.ATTRIBUTE_NAME, name.encode()) + encoded + integer(read.ATTRIBUTE_TYPE, kind)
