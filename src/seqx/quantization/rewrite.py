"""Puts quantised weights into a graph.

A QuantizedLinear also takes in the RMSNorm or the Gate before it, and the constant factors and biases and then the
split or the residual after it, wherever nothing else reads the values between them.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, NameFixPass, RemoveUnusedNodesPass

from seqx import ops
from seqx.quantization.encoding import Encoded, in_panels
from seqx.quantization.gathering import gather_into
from seqx.quantization.layers import OUTPUTS, Layer, constant
from seqx.quantization.routing import results_in_order, rows_and_experts
from seqx.quantization.stacks import EncodedStack

_MOST_FACTOR = 1e8  # that goes into the scales, which must neither overflow nor vanish
_SHAPE_SIZED = 32  # values: enough for arithmetic on shapes, and too few for a weight


class Rewriter:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._serial = count()
        self._no_bias = self._initializer("quantized.no_bias", np.zeros(1, np.float32))

    def halve(self, layer: Layer) -> None:
        """The arithmetic stays float32, so nothing can overflow or drift."""
        for weight, array in zip(layer.weights, layer.arrays, strict=True):
            half = self._initializer(f"{weight.name}.float16", array.astype(np.float16))
            cast = self._node(self.model.graph[0], "Cast", [half], to=ir.DataType.FLOAT.value)
            ir.convenience.replace_all_uses_with(weight, cast.outputs[0])

    def pack(self, layer: Layer, encoded: Encoded | EncodedStack) -> None:
        if isinstance(encoded, EncodedStack):
            return self._pack_experts(layer, encoded.experts)
        split = _split_after(layer)
        widths = layer.widths if split is None else _split_widths(split)
        name = layer.weights[0].name
        codes = self._initializer(f"{name}.codes", encoded.packed(widths))
        for product in layer.products:
            self._multiply(product, encoded, codes, layer.widths, split)
        if layer.lookups:
            scales = self._initializer(f"{name}.row_scales", encoded.scales)
            gain = self._initializer(f"{name}.row_gain", encoded.gain)
            for lookup in layer.lookups:
                self._look_up(lookup, [scales, gain, codes], encoded)

    def _pack_experts(self, layer: Layer, experts: Sequence[Encoded]) -> None:
        """A loop over the experts becomes one node. In a step file, each product looks up its expert's codes."""
        parts = {
            "gain": [expert.gain for expert in experts],
            "codes": [expert.packed(layer.widths) for expert in experts],
            "scales": [in_panels(expert.scales, layer.widths) for expert in experts],
        }
        stacks = [self._initializer(f"{layer.name}.{part}", np.stack(arrays)) for part, arrays in parts.items()]
        coding, (width,) = {"bits": experts[0].bits, "block": experts[0].block}, layer.widths
        for (product,) in layer.products:
            x, ids = rows_and_experts(product)
            if last := results_in_order(product, self.model.graph):
                node = self._node(last, "QuantizedExperts", [x, ids, *stacks], columns=width, **coding)
            else:
                own = [self._node(product, "Gather", [stack, ids]).outputs[0] for stack in stacks]
                plain = dict.fromkeys(("second", "third", "normalize", "biased", "added"), 0) | coding
                inputs = [x, *own, self._no_bias, x]
                node = self._node(product, "QuantizedLinear", inputs, OUTPUTS, first=width, epsilon=0.0, **plain)
            for result in node.outputs:
                result.dtype = ir.DataType.FLOAT
            _take_over((last or product).outputs, node.outputs[:1])

    def finish(self, inline: bool, static: bool) -> None:
        """`inline` leaves only standard ops, and `static` also leaves no arithmetic on shapes."""
        RemoveUnusedNodesPass()(self.model)
        self.model.graph.sort()
        if inline:
            ops.inline_definitions(self.model)
        else:
            gather_into("QuantizedMamba", self.model)
            gather_into("QuantizedGatedLinear", self.model)
        if static:
            from onnxscript.optimizer import fold_constants

            limits = {"input_size_limit": _SHAPE_SIZED, "output_size_limit": _SHAPE_SIZED}
            while fold_constants(self.model, onnx_shape_inference=True, **limits).modified:  # type: ignore[arg-type]
                RemoveUnusedNodesPass()(self.model)
        if inline:
            CommonSubexpressionEliminationPass()(self.model)
            RemoveUnusedNodesPass()(self.model)
            NameFixPass()(self.model)
        ops.attach_definitions(self.model)

    def _multiply(
        self, product: Sequence[ir.Node], encoded: Encoded, codes: ir.Value, widths: list[int], split: ir.Node | None
    ) -> None:
        x, gain, epsilon = _before_norm(product)
        factors, biases, results = zip(*map(_after_constants, product, widths), strict=True)
        scales, bias = encoded.scales * np.concatenate(factors), np.concatenate(biases)
        if split is not None:
            results, widths = tuple(split.outputs), _split_widths(split)
        residual = _residual(results[0]) if len(results) == 1 else None
        if residual is not None:
            results = tuple(results[0].consumers()[0].outputs)
        name = str(codes.name).removesuffix(".codes")
        inputs = [
            x,
            self._initializer(f"{name}.gain", encoded.gain * gain),
            codes,
            self._initializer(f"{name}.scales", in_panels(scales, widths)),
            self._initializer(f"{name}.bias", in_panels(bias, widths)) if bias.any() else self._no_bias,
            _before_gate(x) if residual is None else residual,
        ]
        flags = {"normalize": epsilon is not None, "biased": bool(bias.any()), "added": residual is not None}
        sizes: dict[str, int] = dict(zip(("first", "second", "third"), [*widths, 0, 0], strict=False))
        integers = {key: int(value) for key, value in (sizes | flags).items()}
        settings = {"bits": encoded.bits, "block": encoded.block, "epsilon": epsilon or 0.0}
        node = self._node(product[0], "QuantizedLinear", inputs, OUTPUTS, **integers, **settings)
        for unused in node.outputs[len(results) :]:
            unused.dtype = ir.DataType.FLOAT
        _take_over(results, node.outputs[: len(results)])

    def _look_up(self, lookup: ir.Node, weights: list[ir.Value], encoded: Encoded) -> None:
        ids = lookup.inputs[1]
        assert ids is not None
        if ids.dtype != ir.DataType.INT64:
            ids = self._node(lookup, "Cast", [ids], to=ir.DataType.INT64.value).outputs[0]
        # A standard Gather, so that an id outside the table is still an error.
        scales = self._node(lookup, "Gather", [weights[0], ids]).outputs[0]
        settings = {"bits": encoded.bits, "block": encoded.block, "count": len(encoded.scales)}
        node = self._node(lookup, "QuantizedEmbedding", [ids, scales, *weights[1:]], **settings)
        _take_over(lookup.outputs, node.outputs)

    def _node(
        self, before: ir.Node, op: str, inputs: list[ir.Value], outputs: int = 1, /, **settings: float
    ) -> ir.Node:
        name, domain = f"quantized/{op}_{next(self._serial)}", ops.DOMAIN if op in ops.SIGNATURES else ""
        node = ir.node(op, inputs, settings, domain=domain, num_outputs=outputs, name=name)
        for place, value in enumerate(node.outputs):
            value.name = f"{name}:{place}"
        assert before.graph is not None
        before.graph.insert_before(before, node)
        return node

    def _initializer(self, name: str, array: np.ndarray) -> ir.Value:
        if name in self.model.graph.initializers:
            name = f"{name}_{next(self._serial)}"
        tensor = ir.tensor(array, name=name)
        value = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value


def _take_over(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    """The old values' nodes go at once, so that they do not count as uses when a later layer is rewritten."""
    for before, after in zip(old, new, strict=True):
        after.name, before.name = before.name, after.name
        after.type, after.shape = before.type, before.shape
        ir.convenience.replace_all_uses_with(before, after, replace_graph_outputs=True)
    for value in old:
        _remove_if_unused(value.producer())


def _remove_if_unused(node: ir.Node | None) -> None:
    if node is not None and node.graph is not None and not any(v.uses() or v.is_graph_output() for v in node.outputs):
        producers = [value.producer() for value in node.inputs if value is not None]
        if node.op_type == "Loop":  # its body's nodes would still count as uses
            body = node.attributes["body"].as_graph()
            body.outputs.clear()
            body.remove(list(body), safe=True)
        node.graph.remove(node, safe=True)
        for producer in producers:
            _remove_if_unused(producer)


def _only_use(value: ir.Value, *kinds: str) -> ir.Node | None:
    uses = list(value.uses())
    alone = len(uses) == 1 and not value.is_graph_output()
    return uses[0].node if alone and uses[0].node.op_type in kinds and uses[0].node.graph is value.graph else None


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value | None:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def _before_norm(product: Sequence[ir.Node]) -> tuple[ir.Value, np.ndarray | float, float | None]:
    """The input, and the weight and epsilon of a norm. It costs the op so little that every reader takes it in."""
    x = product[0].inputs[0]
    assert x is not None
    norm = x.producer()
    if norm is None or (norm.domain, norm.op_type, norm.graph) != (ops.DOMAIN, "RMSNorm", product[0].graph):
        return x, 1.0, None
    raw, weight = norm.inputs[0], constant(norm.inputs[1])
    if raw is None or weight is None:
        return x, 1.0, None
    return raw, weight, norm.attributes["epsilon"].as_float()


def _before_gate(x: ir.Value) -> ir.Value:
    """Something of its shape to pass for an unused residual, which does not keep a Gate's result alive."""
    gate = x.producer()
    return gate.inputs[0] or x if gate is not None and (gate.domain, gate.op_type) == (ops.DOMAIN, "Gate") else x


def _after_constants(product: ir.Node, width: int) -> tuple[np.ndarray, np.ndarray, ir.Value]:
    """The last value that is the product times a factor plus a bias, for each column. Also those two."""
    factor, bias, result = np.ones(width, np.float32), np.zeros(width, np.float32), product.outputs[0]
    while node := _only_use(result, "Add", "Mul", "Div"):
        given = constant(node.inputs[1] if node.op_type == "Div" else _other_input(node, result))
        if given is None or given.shape not in ((), (1,), (width,)):
            break
        if node.op_type == "Add":
            bias = bias + given
        elif ((np.abs(given) > 1 / _MOST_FACTOR) & (np.abs(given) < _MOST_FACTOR)).all():
            given = 1 / given if node.op_type == "Div" else given
            factor, bias = factor * given, bias * given
        else:
            break
        result = node.outputs[0]
    return factor, bias, result


def _residual(result: ir.Value) -> ir.Value | None:
    add = _only_use(result, "Add")
    other = None if add is None else _other_input(add, result)
    known = result.shape is not None and not result.shape.has_unknown_dim()
    return other if other is not None and known and other.shape == result.shape else None


def _split_after(layer: Layer) -> ir.Node | None:
    if layer.lookups or len(layer.products) != 1 or len(layer.weights) != 1:
        return None
    *_, result = _after_constants(layer.products[0][0], layer.widths[0])
    split = _only_use(result, "Split")
    if split is None or result.shape is None or split.attributes.get_int("axis", 0) not in (-1, len(result.shape) - 1):
        return None
    widths = _split_widths(split)
    return split if 0 < len(widths) <= OUTPUTS and min(widths) > 0 else None


def _split_widths(split: ir.Node) -> list[int]:
    sizes = constant(split.inputs[1]) if len(split.inputs) > 1 else None
    return [] if sizes is None else sizes.tolist()
