"""Whether a call holds a value for each pair of a query and a cached key, which limits how long a piece may be."""

from seqx.runtime import wire
from seqx.runtime.model_file import ModelFile
from seqx.runtime.onnx_wire import FUSED_DOMAIN, mapped, nodes

_NODE_ATTRIBUTE, _ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER = 5, 1, 3
_TILED = b"SoftmaxAttention", b"HalfCacheAttention"


def holds_scores(file: ModelFile, kernels: bool) -> bool:
    """The kernel of softmax attention holds none, but its bias may."""
    caches = {state.past.encode() for state in file.manifest.states if state.in_place and not state.window}
    if not caches or not kernels:
        return bool(caches)
    with mapped(file.path) as data:
        for node in nodes(data, mentioning=b"Attention"):
            flags = [
                wire.values(data, field, _ATTRIBUTE_INTEGER)
                for field in wire.fields(data, node.field)
                if field.number == _NODE_ATTRIBUTE and wire.values(data, field, _ATTRIBUTE_NAME) == [b"biased"]
            ]
            if node.domain == FUSED_DOMAIN and node.op_type in _TILED and flags == [[b"\0"]]:
                caches -= set(node.inputs)
    return bool(caches)
