"""`torch.jit.trace` keeps a size in a tensor, and reads it back. This does the same arithmetic on the number."""

import torch

from seqx.calling.scripts.graphs import Graph, Node, Value

_READERS = ("aten::Int", "aten::ScalarImplicit")
_ON_NUMBERS = {
    "aten::add": "aten::add",
    "aten::sub": "aten::sub",
    "aten::mul": "aten::mul",
    "aten::neg": "aten::neg",
    "aten::floor_divide": "aten::floordiv",
    "aten::remainder": "aten::remainder",
    "floor division": "aten::floordiv",
    "trunc division": "seqx::truncated_quotient",
}


def with_plain_sizes(graph: Graph) -> Graph:
    for reader in [node for kind in _READERS for node in graph.findAllNodes(kind)]:
        graph.setInsertPoint(reader)
        if (number := _number(graph, reader.input())) is not None:
            reader.output().replaceAllUsesWith(number)
            _remove_if_unused(reader)
    return graph


def _number(graph: Graph, value: Value) -> Value | None:
    """The whole number that a value holds, if that is known without any tensor."""
    node, constant = value.node(), value.toIValue()
    if isinstance(value.type(), torch.IntType):
        return value
    if any("!" in use.user.schema() for use in value.uses()):  # it may be written in place
        return None
    if isinstance(constant, torch.Tensor) and constant.dtype == torch.int64 and not constant.dim():
        return graph.insertConstant(int(constant))
    if node.kind() == "prim::NumToTensor":
        return _number(graph, node.input())
    kind, inputs = node.kind(), list(node.inputs())
    if kind == "aten::div" and len(inputs) == 3:
        kind, inputs = f"{inputs[2].toIValue()} division", inputs[:2]
    if kind not in _ON_NUMBERS or (len(inputs) == 3 and inputs[2].toIValue() != 1):
        return None
    operands = [_number(graph, operand) for operand in inputs[:2]]
    if any(operand is None for operand in operands):
        return None
    made = graph.insertNode(graph.create(_ON_NUMBERS[kind], operands, 1).copyMetadata(node))
    return made.output().setType(torch.IntType.get())


def _remove_if_unused(node: Node) -> None:
    if node.kind() in (*_READERS, *_ON_NUMBERS, "aten::div", "prim::NumToTensor") and not node.hasUses():
        sources = {value.debugName(): value.node() for value in node.inputs()}
        node.destroy()
        for source in sources.values():
            _remove_if_unused(source)
