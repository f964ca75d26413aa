"""Reads an ONNX graph from its bytes, as far as it is asked to. Anything malformed raises ValueError."""

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqx.runtime import onnx_wire as proto
from seqx.runtime import wire
from seqx.runtime.programs.tensors import Dim, Free, Shape, Unsupported
from seqx.runtime.wire import Data, Field

_TYPE_NAMES = "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64"
DTYPES = {number: np.dtype(name) for number, name in enumerate(_TYPE_NAMES.split(), 1) if name != "object"}

GRAPH_INPUT, GRAPH_VALUE = 11, 13
NODE_NAME, NODE_ATTRIBUTE = 3, 5
ATTRIBUTE_NAME, ATTRIBUTE_INT, ATTRIBUTE_TYPE = 1, 3, 20
_FLOAT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS = 2, 4, 5, 6, 7, 8, 9  # an attribute's other fields
_TENSOR_FLOATS, _TENSOR_INTS, _TENSOR_LONGS = 4, 5, 7
_VALUE_TYPE, _TYPE_TENSOR, _ELEMENT, _SHAPE, _DIM, _DIM_VALUE, _DIM_NAME = 2, 1, 1, 2, 1, 1, 2

_MOST_VALUES = 1 << 23  # of a constant that is read
_FORMULAS: dict[Any, Callable[..., int]] = {
    ast.USub: operator.neg,
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{"Max": max, "Min": min, "Mod": operator.mod, "PythonMod": operator.mod},
}


@dataclass(frozen=True)
class Source:
    data: Data
    folder: Path  # which holds any weights that lie outside the data
    sizes: Mapping[str, int]  # those that are fixed, such as a step's batch and time


class Message:
    def __init__(self, source: Source, field: Field) -> None:
        self.source, self.field = source, field
        self.fields: dict[int, list[Field]] = defaultdict(list)
        for inner in wire.fields(source.data, field):
            self.fields[inner.number].append(inner)

    def raw(self, number: int) -> bytes:
        return b"".join(self.source.data[field.start : field.end] for field in self.fields[number])

    def texts(self, number: int) -> list[str]:
        return [self.source.data[field.start : field.end].decode() for field in self.fields[number]]

    def text(self, number: int) -> str:
        return self.raw(number).decode()

    def integers(self, number: int) -> list[int]:
        return wire.integers(self.raw(number))

    def messages(self, number: int) -> list["Message"]:
        return [Message(self.source, field) for field in self.fields[number]]

    def within(self, *numbers: int) -> "Message | None":
        inner = self.messages(numbers[0]) if numbers else [self]
        return None if not inner else inner[0].within(*numbers[1:]) if numbers[1:] else inner[0]


class Node(Message):
    def __init__(self, graph: "Graph", field: Field) -> None:
        super().__init__(graph.source, field)
        self.graph, self.op_type = graph, self.text(proto.NODE_TYPE)
        self.inputs, self.outputs = self.texts(proto.NODE_INPUT), self.texts(proto.NODE_OUTPUT)
        self.is_standard = self.text(proto.NODE_DOMAIN) in ("", "ai.onnx")
        self.is_fused = self.raw(proto.NODE_DOMAIN) == proto.FUSED_DOMAIN

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {part.text(ATTRIBUTE_NAME): _attribute(part) for part in self.messages(NODE_ATTRIBUTE)}

    @cached_property
    def captured(self) -> list[str]:
        """The values that its bodies read from the graphs around them."""
        bodies = [] if self.op_type not in ("Scan", "Loop", "If") else self.attributes.values()
        return list(dict.fromkeys(name for body in bodies if isinstance(body, Graph) for name in body.captured))

    @property
    def needs(self) -> list[str]:
        return [name for name in self.inputs if name] + self.captured

    def declared_shape(self) -> Shape:
        if (declared := self.graph.declared(self.outputs[0])) is None:
            raise Unsupported("its shape is not known")
        return declared[0]


class Graph(Message):
    def __init__(self, source: Source, field: Field) -> None:
        super().__init__(source, field)
        self.nodes = [Node(self, inner) for inner in self.fields[proto.GRAPH_NODE]]
        self.initializers = {part.text(proto.TENSOR_NAME): part for part in self.messages(proto.GRAPH_INITIALIZER)}
        self.inputs, self.outputs = (
            [value.text(proto.VALUE_NAME) for value in self.messages(part)]
            for part in (GRAPH_INPUT, proto.GRAPH_OUTPUT)
        )

    @cached_property
    def captured(self) -> list[str]:
        own = {*self.inputs, *self.initializers, *(name for node in self.nodes for name in node.outputs)}
        used = [*(name for node in self.nodes for name in node.needs), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in own]

    @cached_property
    def _values(self) -> dict[str, Message]:
        values = (value for part in (proto.GRAPH_OUTPUT, GRAPH_VALUE, GRAPH_INPUT) for value in self.messages(part))
        return {value.text(proto.VALUE_NAME): value for value in values}

    def declared(self, name: str) -> tuple[Shape, np.dtype] | None:
        """A value's shape and type, if the file gives them."""
        tensor = self._values[name].within(_VALUE_TYPE, _TYPE_TENSOR) if name in self._values else None
        if tensor is None or (shape := tensor.within(_SHAPE)) is None:
            return None
        sizes, dtype = tuple(map(self._size, shape.messages(_DIM))), DTYPES.get(sum(tensor.integers(_ELEMENT)))
        return None if None in sizes or dtype is None else (sizes, dtype)

    def _size(self, dim: Message) -> Dim:
        if not (formula := dim.text(_DIM_NAME)):
            return next((size for size in dim.integers(_DIM_VALUE) if size >= 0), None)
        try:
            size = _evaluate(ast.parse(formula, mode="eval").body, self.source.sizes) if self.source.sizes else -1
        except (SyntaxError, LookupError, TypeError, ZeroDivisionError):
            size = -1
        return size if size >= 0 else Free(formula)


def _evaluate(formula: ast.expr, sizes: Mapping[str, int]) -> int:
    match formula:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, op, right):
            return _FORMULAS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.UnaryOp(op, operand):
            return _FORMULAS[type(op)](_evaluate(operand, sizes))
        case ast.Call(ast.Name(name), arguments):
            return _FORMULAS[name](*(_evaluate(argument, sizes) for argument in arguments))
    raise LookupError


def _attribute(part: Message) -> Any:
    (kind,) = part.integers(ATTRIBUTE_TYPE)
    readers: dict[int, Callable[[], Any]] = {
        1: lambda: float(np.frombuffer(part.raw(_FLOAT), "<f4").sum()),
        2: lambda: sum(part.integers(ATTRIBUTE_INT)),
        3: lambda: part.text(_STRING),
        4: lambda: part.within(_TENSOR),
        5: lambda: Graph(part.source, part.fields[_GRAPH][0]),
        6: lambda: np.frombuffer(part.raw(_FLOATS), "<f4").tolist(),
        7: lambda: part.integers(_INTS),
        8: lambda: part.texts(_STRINGS),
    }
    return readers[kind]() if kind in readers else None


def read_tensor(tensor: Message, most: int = _MOST_VALUES) -> np.ndarray:
    shape, dtype = tensor.integers(proto.TENSOR_DIMS), DTYPES.get(sum(tensor.integers(proto.TENSOR_TYPE)))
    if dtype is None or not 0 <= math.prod(shape) <= most:
        raise Unsupported("a constant is too large, or of a rare type")
    place = {
        entry.text(proto.ENTRY_KEY): entry.text(proto.ENTRY_VALUE) for entry in tensor.messages(proto.TENSOR_EXTERNAL)
    }
    if place:
        name = place.get("location", "")
        if Path(name).name != name or not (path := tensor.source.folder / name).is_file() or path.is_symlink():
            raise Unsupported("a constant does not lie beside the file")
        return np.fromfile(path, dtype, math.prod(shape), offset=int(place.get("offset", 0))).reshape(shape)
    if whole := tensor.integers(_TENSOR_INTS) + tensor.integers(_TENSOR_LONGS):
        return np.array(whole).astype(np.uint16 if dtype == np.float16 else dtype).view(dtype).reshape(shape)
    return np.frombuffer(tensor.raw(proto.TENSOR_RAW) or tensor.raw(_TENSOR_FLOATS), dtype).reshape(shape)
