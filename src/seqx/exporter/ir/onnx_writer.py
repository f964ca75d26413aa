"""Builds ONNX nodes, constants and shape arithmetic in one graph or in a scan's body."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch

from seqx.exporter.ir.dims import Dim, Shape, at_most, bind, is_static, mentions, tidy, untranslatable

_ARITHMETIC = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(torch.empty(0, dtype=dtype).numpy().dtype)


class Writer:
    """`sizes` fixes batch, time and capacity, for a graph with static shapes."""

    def __init__(self, opset: int, sizes: Mapping[sympy.Symbol, int]) -> None:
        self.opset, self.sizes = opset, sizes
        self.root = self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="main")
        self.module = ""  # names the nodes being written
        self._serial = count()
        self._literals: dict[tuple[Any, ...], ir.Value] = {}
        self._dims: dict[Any, ir.Value] = {}
        self._homes: dict[sympy.Symbol, ir.Graph] = {}  # where each size that depends on values is defined
        self._holders: dict[sympy.Symbol, tuple[ir.Value, int]] = {}

    def fresh(self, stem: str) -> str:
        return f"{self.module}/{stem}_{next(self._serial)}"

    def typed(self, value: ir.Value, shape: Shape, dtype: torch.dtype) -> ir.Value:
        sizes = (bind(size, self.sizes) for size in shape)
        value.shape = ir.Shape([size if is_static(size) else str(size) for size in sizes])
        value.dtype = onnx_type(dtype)
        return value

    def add_input(self, name: str, shape: Shape, dtype: torch.dtype) -> ir.Value:
        value = self.typed(ir.Value(name=name), shape, dtype)
        self.graph.inputs.append(value)
        if self.graph is self.root:
            for axis, size in enumerate(shape):
                self._holders.setdefault(size, (value, axis))
        return value

    def read_sizes_from(self, copies: Mapping[ir.Value, ir.Value]) -> None:
        """From here on, sizes are taken from these copies of the inputs."""
        self._holders = {size: (copies.get(value, value), axis) for size, (value, axis) in self._holders.items()}
        self._dims.clear()

    def many(self, op: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any) -> list[ir.Value]:
        domain, _, op = op.rpartition(".")
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=outputs, name=self.fresh(op))
        for place, value in enumerate(node.outputs):
            value.name = f"{node.name}:{place}"
        self.graph.append(node)
        return list(node.outputs)

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.many(op, inputs, 1, **attributes)[0]

    def initializer(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        name = tensor.name = f"{name}_{next(self._serial)}" if name in self.root.initializers else name
        value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)  # type: ignore[arg-type]
        self.root.register_initializer(value)
        return value

    def literal(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.array(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._literals:
            self._literals[key] = self.initializer(ir.tensor(array), f"literal_{next(self._serial)}")
        return self._literals[key]

    def shape(self, sizes: Sequence[Dim]) -> ir.Value:
        """Sizes as an int64 vector. They are computed in the main graph, unless a loop's body defines one."""
        sizes = tuple(bind(size, self.sizes) for size in sizes)
        if is_static(*sizes):
            return self.literal(sizes)
        if sizes not in self._dims:
            homes = (home for symbol, home in self._homes.items() if any(mentions(size, symbol) for size in sizes))
            graph, self.graph = self.graph, next((home for home in homes if home is not self.root), self.root)
            parts = [self._size(sizes[0])] if len(sizes) == 1 else [self.shape([size]) for size in sizes]
            self._dims[sizes] = parts[0] if len(sizes) == 1 else self.op("Concat", *parts, axis=0)
            self.graph = graph
        return self._dims[sizes]

    def define_size(self, symbol: sympy.Symbol, number: ir.Value) -> None:
        self._dims = {sizes: dim for sizes, dim in self._dims.items() if not any(mentions(s, symbol) for s in sizes)}
        self._homes[symbol] = self.graph
        self._dims[symbol,] = self.op("Unsqueeze", number, self.literal([0]))

    def _size(self, size: Any) -> ir.Value:
        if size in self._holders:
            holder, axis = self._holders[size]
            return self.op("Shape", holder, start=axis, end=axis + 1)
        if size.is_Symbol:
            return self._hops(next(held for held in self._holders if is_static(tidy(held / size))), size)
        kind = type(size).__name__
        parts = [self.shape([int(arg) if arg.is_Integer else arg]) for arg in size.args]
        if kind in ("FloorDiv", "CleanDiv"):  # Div rounds toward zero
            return self.op("Div", self.op("Sub", parts[0], self.op("Mod", *parts)), parts[1])
        if kind == "Pow":
            return self.op("Pow", *parts)
        if kind not in _ARITHMETIC:
            raise untranslatable(size)
        return reduce(lambda a, b: self.op(_ARITHMETIC[kind], a, b), parts)

    def _hops(self, steps: Dim, count: sympy.Symbol) -> ir.Value:
        """A Gather fails on a part of a hop, and the error quotes its name."""
        given, hop = self.shape([steps]), self.shape([tidy(steps / count)])
        zero = self.op("Gather", self.literal([0]), self.op("Mod", given, hop))
        self.graph[-1].name = f"hop: each call takes a multiple of {steps / count} steps"
        return self.op("Add", self.op("Div", given, hop), zero)

    def number(self, size: Dim) -> ir.Value:
        size = bind(size, self.sizes)
        return self.literal(size) if is_static(size) else self.op("Squeeze", self.shape([size]))

    def reshape(self, x: ir.Value, old: Shape, new: Shape) -> ir.Value:
        """With a constant shape wherever one serves, so that no nodes are spent on sizes."""
        if old == new:
            return x
        old, new = (tuple(bind(size, self.sizes) for size in shape) for shape in (old, new))
        if all(at_most(1, size) for size in new):
            codes = [s if is_static(s) else 0 if old[axis : axis + 1] == (s,) else -1 for axis, s in enumerate(new)]
            if codes.count(-1) <= 1:
                return self.op("Reshape", x, self.literal(codes))
        if [size for size in old if size != 1] == [size for size in new if size != 1]:
            for op, shape in (("Squeeze", old), ("Unsqueeze", new)):
                if 1 in shape:
                    x = self.op(op, x, self.literal([axis for axis, size in enumerate(shape) if size == 1]))
            return x
        return self.op("Reshape", x, self.shape(new), allowzero=1)
