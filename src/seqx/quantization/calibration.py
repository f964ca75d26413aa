"""Watches what goes into each layer as the float model runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from seqx.parity.lean_session import EditedSession
from seqx.quantization.encoding import Moments
from seqx.quantization.layers import find_layers
from seqx.quantization.passes import Inputs, pieces
from seqx.quantization.routing import expose_with_experts
from seqx.quantization.stacks import SumsByExpert

_ROWS_AT_ONCE = 512
_LOUDEST = 8  # times the power of a typical token


class _Sum:
    def __init__(self, full: bool, evened: bool, at_once: int = _ROWS_AT_ONCE) -> None:
        self.full, self.evened, self.at_once, self.count = full, evened, at_once, 0
        self.total: np.ndarray | float = 0.0
        self.waiting: list[np.ndarray] = []
        self.waiting_rows = 0

    def add(self, x: np.ndarray) -> None:
        self.waiting.append(x.reshape(-1, x.shape[-1]))
        self.waiting_rows += len(self.waiting[-1])
        if self.waiting_rows >= self.at_once:
            self._take_waiting()

    def moments(self) -> Moments | None:
        self._take_waiting()
        self.total /= max(self.count, 1)
        return Moments(np.asarray(self.total), self.count) if self.count else None

    def _take_waiting(self) -> None:
        if self.waiting:
            x = np.concatenate(self.waiting)
            with np.errstate(all="ignore"):
                x = _evened(x) if self.evened else x
                self.total += x.T @ x if self.full else np.einsum("tk,tk->k", x, x)
            self.count += len(x)
            self.waiting, self.waiting_rows = [], 0


def _evened(x: np.ndarray) -> np.ndarray:
    """Scales down the rows that are far larger than the rest.

    In a language model a few tokens, such as the first, can be thousands of times as large as the others. The next norm
    scales their errors down with them, and rounding that is fitted to them is poor for every other token.
    """
    power = np.einsum("tk,tk->t", x, x)
    most = _LOUDEST * np.median(power[power > 0]) if (power > 0).any() else 1
    return x * np.sqrt(most / np.maximum(power, most))[:, None]


def observe(
    model: ir.Model, batches: Sequence[Inputs], full: bool, evened: bool, source: Path, threads: int | None
) -> dict[str, Any]:
    """Moments by the layer's name, with a list for a stack of experts. The model, loaded from `source`, is changed.

    With `full`, the products of different channels are kept too. With `evened`, no token far outweighs the others.
    """
    sums: dict[str, _Sum | SumsByExpert] = {}
    watched: dict[str, _Sum | SumsByExpert] = {}
    bodies = ((node, attribute) for node in model.graph.all_nodes() for attribute in node.attributes.values())
    holders = {body.as_graph(): node for node, body in bodies if body.type == ir.AttributeType.GRAPH}
    for layer in find_layers(model):
        sums[layer.name] = _Sum(full, evened)
        if layer.is_stack:
            sums[layer.name] = SumsByExpert(layer.arrays[0].shape, full, lambda own, rows: _Sum(own, evened, rows))
        for first, *_ in layer.products:
            label = f"watched.{len(watched)}"
            name = expose_with_experts(first, model.graph, label) if layer.is_stack else _expose(first, label, holders)
            if name:
                watched[name] = sums[layer.name]
    if watched:
        session = EditedSession(source, ir.to_proto(model).SerializeToString(), threads)
        for inputs in batches:
            for piece in pieces(session, inputs, list(watched)):
                for total, x in zip(watched.values(), piece.values, strict=True):
                    total.add(x)
    return {name: total.moments() for name, total in sums.items()}


def _expose(product: ir.Node, name: str, holders: dict[ir.Graph, ir.Node]) -> str | None:
    """Make a product's input an output of the main graph. A Scan stacks it; in any other body it is out of reach."""
    scans, graph = [], product.graph
    while graph in holders:
        scans.append(holders[graph])
        graph = scans[-1].graph
    if any(scan.op_type != "Scan" for scan in scans):
        return None
    copy = ir.node("Identity", product.inputs[:1])
    assert product.graph is not None
    product.graph.insert_before(product, copy)
    values = [copy.outputs[0]]
    for scan in scans:
        scan.resize_outputs(len(scan.outputs) + 1)
        values.append(scan.outputs[-1])
        for key in scan.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
            scan.attributes[key] = ir.AttrInt64s(key, [*scan.attributes[key].as_ints(), 0])
    for depth, (value, node) in enumerate(zip(values, [product, *scans], strict=True)):
        value.name, value.dtype = f"{name}.{depth}", ir.DataType.FLOAT
        assert node.graph is not None
        node.graph.outputs.append(value)
    return values[-1].name
