"""Finds where a language model's head begins. Saving a file records that, and an older file is searched as it loads."""

from collections import Counter
from pathlib import Path

from seqx.runtime import onnx_wire
from seqx.runtime.manifest import TIME, Head, Manifest
from seqx.runtime.onnx_wire import FUSED_DOMAIN, GRAPH_INITIALIZER, GRAPH_OUTPUT, TENSOR_NAME, VALUE_NAME
from seqx.runtime.wire import Data

# With one varying input, each of these leaves the axes before the last where they are.
_KEEP_AXES = frozenset(b"MatMul MatMulNBits Add Sub Mul Div Cast Tanh Softmax LogSoftmax Identity".split())
_HAVE_BODIES = frozenset([b"If", b"Loop", b"Scan"])


def find_heads(path: Path, manifest: Manifest) -> tuple[Head, ...]:
    """One for each output that scores every step, if its head can be told from the rest of the graph."""
    with onnx_wire.mapped(path) as data:
        found = [_head(data, spec.name) for spec in manifest.outputs if spec.logits and TIME in spec.shape]
    return tuple(filter(None, found))


def _head(data: Data, logits: str) -> Head | None:
    """The longest chain of nodes that leads to the logits and to nothing else."""
    nodes = onnx_wire.nodes(data)
    constants = {b"", *_names(data, GRAPH_INITIALIZER, TENSOR_NAME)}
    uses = Counter(_names(data, GRAPH_OUTPUT, VALUE_NAME))
    for node in nodes:
        uses.update(set(node.inputs))
        if constants.issuperset(node.inputs) and node.op_type not in _HAVE_BODIES:
            constants.update(node.outputs)
    value, found = logits.encode(), None
    for node in reversed(nodes):
        if node.op_type in _HAVE_BODIES:  # whose bodies may use earlier values without listing them
            break
        if value in node.outputs:
            varying = set(node.inputs) - constants
            keeps_axes = node.op_type in _KEEP_AXES or node.domain == FUSED_DOMAIN
            alone = sum(uses[output] for output in node.outputs) == 1
            if not keeps_axes or not alone or varying != set(node.inputs[:1]):
                break
            found, value = Head(logits, node.inputs[0].decode(), value.decode()), node.inputs[0]
    return found


def _names(data: Data, *numbers: int) -> list[bytes]:
    return [data[field.start : field.end] for field in onnx_wire.in_graph(data, *numbers)]
