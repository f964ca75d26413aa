"""The parts of onnx.proto that seqx reads and writes by hand: their field numbers, and a graph's nodes."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from seqx.errors import InputError
from seqx.runtime import wire
from seqx.runtime.wire import Data, Field

MODEL_GRAPH, MODEL_OPSET, MODEL_METADATA = 7, 8, 14
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_OUTPUT = 1, 5, 12
NODE_INPUT, NODE_OUTPUT, NODE_TYPE, NODE_DOMAIN = 1, 2, 4, 7
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_RAW, TENSOR_EXTERNAL, TENSOR_LOCATION = 1, 2, 8, 9, 13, 14
VALUE_NAME = 1
ENTRY_KEY, ENTRY_VALUE = 1, 2  # an opset's domain stands where a key does

FUSED_DOMAIN = b"seqx"


@dataclass(frozen=True)
class Node:
    field: Field
    inputs: list[bytes]
    outputs: list[bytes]
    op_type: bytes
    domain: bytes


@contextmanager
def mapped(path: Path) -> Iterator[Data]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            yield data
        except ValueError as error:
            raise InputError(f"{path} is damaged. Copy or export it again.") from error


def in_graph(data: Data, *numbers: int) -> list[Field]:
    """The fields that these numbers lead to from the model's graph, each inside the one before."""
    found = [field for field in wire.fields(data) if field.number == MODEL_GRAPH]
    for number in numbers:
        found = [field for outer in found for field in wire.fields(data, outer) if field.number == number]
    return found


def nodes(data: Data, mentioning: bytes = b"") -> list[Node]:
    found = []
    for field in in_graph(data, GRAPH_NODE):
        if data.find(mentioning, field.start, field.end) < 0:
            continue
        inputs, outputs, op_type, domain = (
            wire.values(data, field, number) for number in (NODE_INPUT, NODE_OUTPUT, NODE_TYPE, NODE_DOMAIN)
        )
        found.append(Node(field, inputs, outputs, b"".join(op_type), b"".join(domain)))
    return found
