"""Opens a fused op that the file defines by other fused ops."""

from seqx.runtime import onnx_wire as proto
from seqx.runtime.programs.graph import ATTRIBUTE_NAME, NODE_ATTRIBUTE, Graph, Message, Node, Source
from seqx.runtime.programs.writing import copied
from seqx.runtime.wire import Field, delimited, fields

_MODEL_FUNCTION = 25
_NAME, _INPUT, _OUTPUT, _NODE, _DOMAIN = 1, 4, 5, 7, 10  # a function's fields
_ATTRIBUTE_REFERENCE = 21


def fused_functions(source: Source) -> dict[str, Message]:
    functions = (Message(source, field) for field in fields(source.data) if field.number == _MODEL_FUNCTION)
    return {function.text(_NAME): function for function in functions if function.raw(_DOMAIN) == proto.FUSED_DOMAIN}


def opened(call: Node, function: Message, prefix: str) -> list[Node]:
    """The function's nodes, with the call's values and attributes. They must have no bodies."""
    names = dict(zip(function.texts(_INPUT) + function.texts(_OUTPUT), call.inputs + call.outputs, strict=True))
    given = {part.text(ATTRIBUTE_NAME): part for part in call.messages(NODE_ATTRIBUTE)}
    nodes = []
    for node in function.messages(_NODE):
        parts = [delimited(number, node.raw(number)) for number in (proto.NODE_TYPE, proto.NODE_DOMAIN)]
        for number in (proto.NODE_INPUT, proto.NODE_OUTPUT):
            parts += [delimited(number, names.get(name, f"{prefix}.{name}").encode()) for name in node.texts(number)]
        for attribute in node.messages(NODE_ATTRIBUTE):
            reference = attribute.text(_ATTRIBUTE_REFERENCE)
            value = _without_name(given[reference] if reference else attribute)
            parts.append(delimited(NODE_ATTRIBUTE, delimited(ATTRIBUTE_NAME, attribute.raw(ATTRIBUTE_NAME)) + value))
        nodes.append(delimited(proto.GRAPH_NODE, b"".join(parts)))
    data = b"".join(nodes)
    return Graph(Source(data, call.source.folder, {}), Field(proto.MODEL_GRAPH, 0, 0, len(data))).nodes


def _without_name(attribute: Message) -> bytes:
    data = attribute.source.data
    return b"".join(copied(data, field) for field in fields(data, attribute.field) if field.number != ATTRIBUTE_NAME)
