"""The nodes and weights that take the place of one fused node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from seqx.runtime import onnx_wire as proto
from seqx.runtime.programs import writing
from seqx.runtime.programs.graph import Message, read_tensor
from seqx.runtime.programs.tensors import Unsupported
from seqx.runtime.programs.writing import Attribute, Entry
from seqx.runtime.wire import delimited, integer

MICROSOFT = b"com.microsoft"
_DOMAINS = dict.fromkeys(["MatMulIntegerToFloat", "FusedMatMul", "LinearAttention"], MICROSOFT)
_DOMAINS["SelectiveScan"] = proto.FUSED_DOMAIN
_MOST_VALUES = 1 << 40
_MODEL_VERSION, _AXES_AS_INPUT = 1, 18  # a field, and an opset
_LARGE = 1 << 16  # bytes

Operand = str | np.ndarray | list[int]  # a value's name, or a constant


@dataclass(frozen=True)
class Target:
    """What will run the graph."""

    runtime: tuple[int, ...]  # ONNX Runtime's version
    signed: bool  # whether its products with signed bytes are exact. They are faster than with unsigned ones.


ANYWHERE = Target((1, 18), signed=False)


class Draft:
    def __init__(self, prefix: str, initializers: Mapping[str, Message], target: Target, opset: int = 17) -> None:
        self.target, self._opset = target, opset
        self._names, self._initializers = (f"{prefix}.{number}" for number in count()), initializers
        self.entries: list[Entry] = []
        self.weights: dict[str, np.ndarray] = {}  # the large constants, which no entry gives

    def known(self, name: str) -> np.ndarray:
        if name not in self._initializers:
            raise Unsupported("a weight is not a constant")
        return read_tensor(self._initializers[name], _MOST_VALUES)

    def op(self, op_type: str, *inputs: Operand, into: str = "", **attributes: Attribute) -> str:
        return self.several(op_type, inputs, [into], **attributes)[0]

    def over_last(self, reduction: str, x: str) -> str:
        return self.op(reduction, x, [-1]) if self._opset >= _AXES_AS_INPUT else self.op(reduction, x, axes=[-1])

    def as_model(self) -> bytes:
        """A model with no inputs, whose output is that of the last node."""
        output = delimited(proto.GRAPH_OUTPUT, delimited(proto.VALUE_NAME, self.entries[-1].gives[0].encode()))
        graph = delimited(proto.MODEL_GRAPH, b"".join(entry.encoded for entry in self.entries) + output)
        return integer(_MODEL_VERSION, 8) + graph + writing.opset(b"", self._opset) + writing.opset(MICROSOFT, 1)

    def several(
        self, op_type: str, inputs: Sequence[Operand], outputs: Sequence[str], **attributes: Attribute
    ) -> list[str]:
        """An output with no name gets a new one."""
        needs, gives = [self.named(operand) for operand in inputs], [name or next(self._names) for name in outputs]
        self.entries.append(
            writing.node(op_type, needs, gives, attributes, _DOMAINS.get(op_type, b""), next(self._names))
        )
        return gives

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        name = next(self._names)
        array = np.array(operand, np.int64) if isinstance(operand, list) else operand
        if array.nbytes < _LARGE:
            self.entries.append(writing.initializer(name, array))
        else:
            self.weights[name] = np.ascontiguousarray(array)
        return name


def scalar(value: float) -> np.ndarray:
    return np.array(value, np.float32)
