"""Puts the ops' definitions into a model, as functions or in place of the nodes.

But for ReduceMax, a definition uses only ops whose form is the same from opset 17 on, so it takes the model's opset.
"""

import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import (
    IdentityEliminationPass,
    InlinePass,
    NameFixPass,
    RemoveUnusedNodesPass,
    ShapeInferencePass,
)

from seqx.errors import InputError
from seqx.ops.signatures import DOMAIN, SIGNATURES, VERSION, Signature

_OPSET, _IR_VERSION = 17, 8

# All that a definition does to its attributes in the condition of an `if`.
_CONDITIONS: dict[str, Callable[..., int]] = {
    "Cast": int,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "Identity": int,
    "Or": operator.or_,
}


def attach(model: ir.Model) -> None:
    used = sorted({node.op_type for node in _fused_nodes(model)})
    parts = sorted({node.op_type for name in used for node in _definition(name).node if node.domain == DOMAIN})
    for name in dict.fromkeys(parts + used):
        function = ir.serde.deserialize_function(_definition(name))
        function.opset_imports[""] = model.opset_imports[""]
        _fit_opset(function.graph, model)
        model.functions[function.identifier()] = function
        model.opset_imports[DOMAIN] = VERSION


def inline(model: ir.Model) -> None:
    for count, node in enumerate(_fused_nodes(model)):
        body = _specialized(node)
        _fit_opset(body, model)
        _prefix_names(body, f"{node.outputs[0].name or count}/{node.op_type}/")
        ir.convenience.replace_all_uses_with(body.inputs, node.inputs)  # type: ignore[arg-type]
        _splice(node, body)
    for identifier in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[identifier]
    model.opset_imports.pop(DOMAIN, None)
    # A definition names no types, and OpenVINO cannot compile a Scan whose body's inputs have no rank.
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def body_of(name: str) -> ir.Graph:
    """A fresh copy of an op's definition."""
    return ir.serde.deserialize_function(_definition(name)).graph


def append_script(graph: ir.Graph, script: Any, inputs: Sequence[ir.Value], prefix: str) -> list[ir.Value]:
    """Write a part of a definition at the end of a graph. Gives its outputs."""
    body = _flattened(script)
    _prefix_names(body, prefix)
    ir.convenience.replace_all_uses_with(body.inputs, inputs)
    nodes, outputs = list(body), list(body.outputs)
    body.outputs.clear()
    body.remove(nodes)
    graph.extend(nodes)
    return outputs


def _fit_opset(body: ir.Graph, model: ir.Model) -> None:
    """From opset 18, the axes of ReduceMax are an input."""
    for node in [node for node in body.all_nodes() if node.op_type == "ReduceMax" and model.opset_imports[""] >= 18]:
        axes = ir.node("Constant", [], {"value_ints": node.attributes.pop("axes").as_ints()})
        axes.outputs[0].name = f"{node.outputs[0].name}_axes"
        node.prepend(axes)
        node.resize_inputs(2)
        node.replace_input_with(1, axes.outputs[0])


def _fused_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == DOMAIN]


def _signature(name: str) -> Signature:
    if name not in SIGNATURES:
        raise InputError(f"This release has no op {DOMAIN}.{name}. The model may come from a newer seqx.")
    return SIGNATURES[name]


@functools.cache
def _definition(name: str) -> onnx.FunctionProto:
    """The op as one function, its helpers inlined."""
    signature = _signature(name)
    module, _, attribute = signature.definition.partition(":")
    body = _flattened(getattr(importlib.import_module(f"seqx.ops.{module}"), attribute))
    body.opset_imports.clear()
    body.opset_imports[""] = _OPSET
    if any(node.domain == DOMAIN for node in body):
        body.opset_imports[DOMAIN] = VERSION
    attributes = [ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in (*signature.integers, *signature.floats)]
    return ir.serde.serialize_function(ir.Function(DOMAIN, name, graph=body, attributes=attributes))


def _flattened(script: Any) -> ir.Graph:
    body = ir.serde.deserialize_function(script.to_function_proto()).graph
    helpers = [ir.serde.deserialize_function(helper) for helper in _helpers(script)]
    model = ir.Model(body, ir_version=_IR_VERSION, functions=helpers)
    InlinePass()(model)
    for node in list(body.all_nodes()):
        # onnxscript casts each literal to the type that it meets. Ours are written in that type already.
        if node.op_type == "CastLike":
            node.op_type = "Identity"
            node.resize_inputs(1)
    ir.passes.Sequential(IdentityEliminationPass(), NameFixPass())(model)
    return body


def _helpers(script: Any) -> Iterator[onnx.FunctionProto]:
    """Every script in the same module, which covers all that this one calls."""
    module = importlib.import_module(script.function.__module__)
    return (value.to_function_proto() for value in vars(module).values() if isinstance(value, type(script)))


def _specialized(node: ir.Node) -> ir.Graph:
    """What one node computes, in standard ops and with no branch. The passes see nothing else of its model."""
    inputs = [ir.val(tensor.name) for tensor in _signature(node.op_type).inputs]
    call = ir.Node(DOMAIN, node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs))
    model = ir.Model(ir.Graph(inputs, call.outputs, nodes=[call], opset_imports={"": _OPSET}), ir_version=_IR_VERSION)
    attach(model)
    InlinePass()(model)
    _resolve_branches(model.graph)
    # Branches that were apart may have used the same names.
    ir.passes.Sequential(IdentityEliminationPass(), RemoveUnusedNodesPass(), NameFixPass())(model)
    return model.graph


def _resolve_branches(body: ir.Graph) -> None:
    while branch := next((node for node in body.all_nodes() if node.op_type == "If"), None):
        sides = [branch.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
        _splice(branch, sides.pop(bool(_evaluate(branch.inputs[0]))))
        for node in list(sides[0].all_nodes()):
            node.resize_inputs(0)  # or what only the other side reads would seem to be in use


def _evaluate(value: ir.Value | None) -> int:
    node = value.producer() if value is not None else None
    assert value is not None and node is not None
    if node.op_type == "Constant":
        constant = ir.convenience.get_const_tensor(value)
        assert constant is not None
        return int(constant.numpy())
    return _CONDITIONS[node.op_type](*map(_evaluate, node.inputs))


def _prefix_names(body: ir.Graph, prefix: str) -> None:
    for graph in (body, *body.subgraphs()):
        for value in graph.inputs:
            value.name = f"{prefix}{value.name}"
        for node in graph:
            for value in node.outputs:
                value.name = f"{prefix}{value.name}"
            node.name = node.outputs[0].name


def _splice(node: ir.Node, body: ir.Graph) -> None:
    """Move the body's nodes to where the node is. Its outputs take over the names, types and uses of the node's."""
    nodes, outputs = list(body), list(body.outputs)
    body.outputs.clear()
    body.remove(nodes)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, outputs)
