"""Finds the weights that can be quantised, in the main graph and in loop bodies.

A weight qualifies only if all its uses are as the matrix of a product or as a table of embeddings. So `A`, biases,
norms, depthwise convolutions and initial states never do.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from seqx.ops.signatures import CHUNK, PANEL
from seqx.quantization.encoding import MAX_DEPTH
from seqx.quantization.plain import Axes
from seqx.quantization.routing import expert_products, routers

OUTPUTS = 3  # of a QuantizedLinear

_FEWEST_VALUES = 256
_PLACES_OF_WEIGHTS = {"Conv": (1,), "Gemm": (1,), "GRU": (1, 2), "LSTM": (1, 2), "RNN": (1, 2), "MatMul": (0, 1)}
_PLACES_OF_WEIGHTS |= {"FusedGRU": (1, 2), "FusedLSTM": (1, 2), "DenseConv": (1,), "ConvTranspose": (1,)}


@dataclass(frozen=True)
class Layer:
    """Weights that share a precision: one, however often it is used, or a few whose products share an input."""

    weights: tuple[ir.Value, ...]
    products: tuple[tuple[ir.Node, ...], ...] = ()  # each has a MatMul for each weight
    lookups: tuple[ir.Node, ...] = ()
    transposed: bool = False  # stored as [columns, depth]
    packable: bool = True  # if not, the least that it can take is float16
    is_stack: bool = False  # of experts' matrices, one of which each product looks up
    plain: Axes | None = None  # set if its form at 8 bits is the plain one, which needs no packing

    @property
    def name(self) -> str:
        return " + ".join(str(weight.name) for weight in self.weights)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for array in map(constant, self.weights) if array is not None]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def widths(self) -> list[int]:
        return [array.shape[0 if self.transposed else -1] for array in self.arrays]

    def matrix(self) -> np.ndarray:
        """[depth, columns], with the weights side by side."""
        parts = [array.T if self.transposed else array for array in self.arrays]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def split(self, matrix: np.ndarray) -> list[np.ndarray]:
        """The reverse of `matrix`."""
        parts = np.split(matrix, np.cumsum(self.widths)[:-1], axis=1)
        return [np.ascontiguousarray(part.T if self.transposed else part) for part in parts]


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def find_layers(model: ir.Model) -> list[Layer]:
    """In the order of their first use."""
    used = dict.fromkeys(value for node in model.graph.all_nodes() for value in node.inputs if value is not None)
    groups: dict[object, list[Layer]] = defaultdict(list)
    found = list(filter(None, (_layer_of(value) for value in used if value.is_initializer())))
    precise = routers([node for layer in found if layer.is_stack for (node,) in layer.products])
    for layer in (layer for layer in found if precise.isdisjoint(node for (node,) in layer.products)):
        if len(layer.products) == 1 and not layer.lookups and not layer.is_stack:
            node = layer.products[0][0]
            groups[node.inputs[0], node.graph, layer.transposed].append(layer)
        else:
            groups[layer.name].append(layer)
    layers = []
    for group in map(iter, groups.values()):
        while few := list(islice(group, OUTPUTS)):
            layers.append(few[0] if len(few) == 1 else _merged(few))
    return [layer if _worth_packing(layer) else Layer(layer.weights, packable=False) for layer in layers]


def _worth_packing(layer: Layer) -> bool:
    """Not if padding would make 8 bits take more room than float16."""
    if not layer.packable:
        return False
    size = layer.size // (len(layer.arrays[0]) if layer.is_stack else 1)
    depth = size // sum(layer.widths)
    padded = (depth + -depth % CHUNK) * sum(width + -width % PANEL for width in layer.widths)
    return depth <= MAX_DEPTH and padded <= 2 * size


def _merged(layers: list[Layer]) -> Layer:
    product = tuple(layer.products[0][0] for layer in layers)
    return Layer(tuple(layer.weights[0] for layer in layers), (product,), transposed=layers[0].transposed)


def _layer_of(weight: ir.Value) -> Layer | None:
    array = constant(weight)
    if array is None or array.dtype != np.float32 or array.size < _FEWEST_VALUES or not np.isfinite(array).all():
        return None
    if array.ndim == 3 and (products := expert_products(weight)):
        return Layer((weight,), tuple((node,) for node in products), is_stack=True)
    uses = _uses(weight, transposed=False)
    lookups = [node for node, place, transposed in uses if _is_lookup(node, place) and not transposed]
    others = [use for use in uses if use[0] not in lookups]
    if not all(_is_matrix(node, place, array) for node, place, _ in others):
        return None
    layouts = {transposed for _, _, transposed in others} | {True for _ in lookups}
    if array.ndim == 2 and len(layouts) == 1 and all((n.op_type, place) == ("MatMul", 1) for n, place, _ in others):
        return Layer((weight,), tuple((node,) for node, _, _ in others), tuple(lookups), layouts.pop())
    return Layer((weight,), packable=False) if uses else None


def _uses(value: ir.Value, transposed: bool) -> list[tuple[ir.Node, int, bool]]:
    """Each node and input at which the value arrives, through any transposes of a matrix."""
    found = []
    for node, place in value.uses():
        turns = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
        if (turns or node.op_type == "Identity") and not node.outputs[0].is_graph_output():
            found += _uses(node.outputs[0], transposed != turns)
        else:
            found.append((node, place, transposed))
    return found


def _is_lookup(node: ir.Node, place: int) -> bool:
    by_rows = node.op_type == "Gather" and place == 0 and node.attributes.get_int("axis", 0) == 0
    return by_rows and constant(node.inputs[1]) is None


def _is_matrix(node: ir.Node, place: int, array: np.ndarray) -> bool:
    is_depthwise = node.attributes.get_int("group", 1) > 1 and array.shape[1:2] == (1,)
    return place in _PLACES_OF_WEIGHTS.get(node.op_type, ()) and not is_depthwise
