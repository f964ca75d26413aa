"""Decides which layers are rounded plainly at 8 bits, from what reads their weights and what they read.

Rotation spreads each input's rounding error over every output. That suits what comes out of a norm, whose channels keep
their proportions. In a raw signal one band can be a thousand times as loud as the next, and its error then drowns it.
A small loop's weights are plain too, since a program can run those.
"""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from seqx.parity.probes import is_measure
from seqx.quantization.layers import Layer, find_layers
from seqx.quantization.plain import Axes, is_sparse
from seqx.runtime.manifest import Manifest
from seqx.runtime.programs.lowerings.quantized import MOST_WEIGHTS_IN_A_LOOP

_NORMS = ("RMSNorm", "LayerNormalization")
_AXES = {
    "Conv": Axes(1, (0,)),
    "ConvTranspose": Axes(0, (1,)),
    "DenseConv": Axes(2, (0, 3)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), Axes(2, (1,))),
    **dict.fromkeys(("FusedGRU", "FusedLSTM"), Axes(1, (0, 2, 3))),
}


def layers_of(model: ir.Model, manifest: Manifest) -> list[Layer]:
    names = {spec.name for spec in manifest.inputs if is_measure(spec)}
    signals = [value for value in model.graph.inputs if value.name in names]
    raw, reached = _readers(signals, past_norms=False), _readers(signals, past_norms=True)
    return [_with_form(layer, raw, reached) for layer in find_layers(model)]


def _with_form(layer: Layer, raw: set[ir.Node], reached: set[ir.Node]) -> Layer:
    uses = [use for weight in layer.weights for use in weight.uses()]
    forms = {_axes(node, place, layer.arrays[0].ndim) for node, place in uses}
    if layer.is_stack or len(forms) > 1 or (axes := forms.pop()) is None:
        return layer
    nodes = {node for node, _ in uses}
    sparse = not reached.isdisjoint(nodes) and any(is_sparse(array, axes) for array in layer.arrays)
    in_cell = layer.size <= MOST_WEIGHTS_IN_A_LOOP and any(node.graph is not layer.weights[0].graph for node in nodes)
    if not sparse and not in_cell and raw.isdisjoint(nodes) and all(node.op_type == "MatMul" for node in nodes):
        return layer
    floats = sum(array.shape[axes.depth] + axes.count_columns(array) for array in layer.arrays)
    if 4 * floats >= layer.size:  # its gains and scales would make it larger than in float16
        return replace(layer, packable=False)
    return replace(layer, plain=axes, packable=layer.packable and not sparse and not in_cell)


def _axes(node: ir.Node, place: int, rank: int) -> Axes | None:
    if node.op_type == "MatMul" and rank >= 2:
        depth, column = (rank - 2, rank - 1) if place else (rank - 1, rank - 2)
        return Axes(depth, (*range(rank - 2), column))
    return _AXES.get(node.op_type)


def _readers(values: Iterable[ir.Value], past_norms: bool) -> set[ir.Node]:
    """The nodes that these values reach, in and out of loops too."""
    found: set[ir.Node] = set()
    waiting = list(values)
    holders: dict[ir.Graph, ir.Node] = {}
    for node in waiting[0].graph.all_nodes() if waiting and waiting[0].graph else ():
        holders |= dict.fromkeys(_bodies(node), node)
    while waiting:
        value = waiting.pop()
        holder = holders.get(value.graph) if value.graph and value.is_graph_output() else None
        for node in (*value.consumers(), *filter(None, [holder])):
            if node not in found and node.op_type != "Shape" and (past_norms or not _is_norm(node)):
                found.add(node)
                waiting += [*node.outputs, *(given for body in _bodies(node) for given in body.inputs)]
    return found


def _is_norm(node: ir.Node) -> bool:
    return node.op_type in _NORMS or (node.op_type == "Gate" and node.attributes.get_int("group", 0) > 0)


def _bodies(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
