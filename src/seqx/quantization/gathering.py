"""Replaces each group of nodes that spells out an op's definition with one node of that op.

A group is left alone if anything else reads a value inside it, or reads a state that it gives.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from seqx.ops import DOMAIN
from seqx.ops.functions import body_of
from seqx.quantization.layers import constant


def gather_into(op: str, model: ir.Model) -> None:
    body = body_of(op)
    for last in list(model.graph):
        group = _Group()
        if not group.matches(body.outputs[0], last.outputs[0]):
            continue
        nodes = list(group.nodes.values())
        inputs, outputs = ([group.values[value] for value in values] for values in (body.inputs, body.outputs))
        inner = [value for node in nodes for value in node.outputs if value not in outputs]
        read = any(value.is_graph_output() or value in inputs or set(value.consumers()) - {*nodes} for value in inner)
        if not read and not any(state.uses() for state in outputs[1:]):
            whole = ir.node(op, inputs, group.attributes, domain=DOMAIN, num_outputs=len(outputs), name=last.name)
            ir.convenience.replace_nodes_and_values(model.graph, last, nodes, [whole], outputs, whole.outputs)


class _Group:
    """What each node, value and attribute of a definition stands for in a graph."""

    def __init__(self) -> None:
        self.nodes: dict[ir.Node, ir.Node] = {}
        self.values: dict[ir.Value, ir.Value] = {}
        self.attributes: dict[str, Any] = {}

    def matches(self, wanted: ir.Value | None, value: ir.Value | None) -> bool:
        if wanted is None or value is None:
            return wanted is value
        if (literal := constant(wanted)) is not None:
            return (given := constant(value)) is not None and np.array_equal(given, literal)
        if wanted in self.values or (part := wanted.producer()) is None:
            return self.values.setdefault(wanted, value) is value
        node = value.producer()
        if node is None or _form(node) != _form(part) or value.index() != wanted.index():
            return False
        self.nodes[part] = node
        self.values.update(zip(part.outputs, node.outputs, strict=True))
        return self._attributes_match(part, node) and all(map(self.matches, part.inputs, node.inputs))

    def _attributes_match(self, part: ir.Node, node: ir.Node) -> bool:
        for key, wanted in part.attributes.items():
            given, reference = node.attributes[key].value, wanted.ref_attr_name
            if given != (self.attributes.setdefault(reference, given) if reference else wanted.value):
                return False
        return True


def _form(node: ir.Node) -> tuple[object, ...]:
    return node.domain, node.op_type, len(node.inputs), len(node.outputs), set(node.attributes)
