"""Bounds on the values of a node, for every input. A NaN is not counted."""

import math
from collections.abc import Callable

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.torch_source import evaluate

Range = tuple[float, float]

LARGEST_LOG = 88.73  # of a finite float32, rounded up
_ANY = (-math.inf, math.inf)
_FIXED = {"sigmoid": (0, 1), "tanh": (-1, 1), **dict.fromkeys(("softplus", "exp", "abs", "sqrt"), (0, math.inf))}


def _product(x: Range, y: Range) -> Range:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


_RULES: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(("view", "reshape", "expand", "narrow"), lambda x: x),
    "neg": lambda x: (-x[1], -x[0]),
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "mul": _product,
    "div": lambda x, y: _product(x, (1 / y[1], 1 / y[0])) if y[0] > 0 else _ANY,
    "relu": lambda x: (max(x[0], 0), max(x[1], 0)),
    "maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "where": lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
    "log": lambda x: (-math.inf, min(math.log(x[1]), LARGEST_LOG) if x[1] > 0 else -math.inf),
}


def value_range(root: Node) -> Range:
    """The logarithm of an infinity is not counted either."""
    ranges: dict[Node, Range] = {}
    for node in walk([root], stop=lambda node: node.is_constant or node.op not in _RULES):
        if node.is_constant:
            values = evaluate(build.unexpanded(node))
            found = (float(values.min()), float(values.max())) if values.numel() else _ANY
        elif node.op == "cast" and node.args[0].op in build.PREDICATES:
            found = 0, 1
        elif node.op in _RULES and node.dtype.is_floating_point:
            found = _RULES[node.op](*(ranges[arg] for arg in node.args))
        else:
            found = _FIXED.get(node.op, _ANY) if node.dtype.is_floating_point else _ANY
        ranges[node] = _ANY if any(map(math.isnan, found)) else found
    return ranges[root]
