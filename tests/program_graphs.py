"""Random ONNX graphs of the ops that programs hold, and sessions that run them with programs and without."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from seqx.runtime.engine import kernel_library
from seqx.runtime.programs.splicing import with_programs

BATCH, FREE = "batch", ("batch", "time")
SIZES = (1, 2, 3, 4, 7, 16, 17, 32, 48)


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.register_custom_ops_library(str(kernel_library()))
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def compiled(model, **sizes):
    return with_programs(model, Path(), sizes)


def serialized(graph):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def typed(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def random_inputs(model, rng, **sizes):
    inputs = onnx.load_from_string(model).graph.input
    shapes = {x.name: [sizes.get(dim.dim_param, dim.dim_value) for dim in x.type.tensor_type.shape.dim] for x in inputs}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


class Draft:
    """A graph that grows by random nodes. Values stay near 1, so that rounding errors stay small."""

    def __init__(self, rng, outer=None):
        self.rng, self.nodes, self.depth = rng, [], outer.depth + 1 if outer else 0
        self.shapes = outer.shapes if outer else {}
        self.constants = outer.constants if outer else []
        self.values = list(outer.values[-2:]) if outer else []

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def new(self, shape):
        self.shapes[name := f"v{len(self.shapes)}"] = tuple(shape)
        return name

    def input(self, shape):
        self.values.append(self.new(shape))
        return self.values[-1]

    def constant(self, values, dtype=np.int64):
        name = self.new(np.shape(values))
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def weight(self, shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def node(self, op, inputs, shape=None, **attributes):
        name = self.new(self.shapes[inputs[0]] if shape is None else shape)
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def grow(self, count):
        moves = [self.unary, self.binary, self.binary, self.multiply_add, self.product, self.product, self.reduce]
        moves += [self.normalize, self.transpose, self.cut, self.join, self.regroup, self.choose, self.pad, self.loop]
        moves += [self.siblings]
        for _ in range(count):
            x = self.pick(self.values[-3:] if self.rng.random() < 0.6 else self.values)
            fixed = [axis for axis, size in enumerate(self.shapes[x]) if size not in FREE]
            y = self.pick(moves)(x, list(self.shapes[x]), self.pick(fixed)) if fixed else None
            if y and math.prod(size for size in self.shapes[y] if size not in FREE) < 6000:
                self.values.append(y)

    def partner(self, shape):
        def fits(other):
            return len(other) == len(shape) and all(size in (1, own) for size, own in zip(other, shape, strict=True))

        if self.rng.random() < 0.7:
            return self.pick([x for x in self.values if fits(self.shapes[x])] or [self.weight(())])
        return self.weight([1 if size in FREE or self.rng.random() < 0.3 else size for size in shape])

    def unary(self, x, shape, axis):
        if self.rng.random() < 0.15:
            one = self.constant(1, np.float32)
            return self.node("Reciprocal", [self.node("Add", [self.node("Exp", [self.node("Neg", [x])]), one])])
        return self.node(self.pick(["Tanh", "Sigmoid", "Relu", "Neg", "Abs", "Softplus", "Erf", "Sin", "Atan"]), [x])

    def binary(self, x, shape, axis):
        return self.node(
            self.pick(["Add", "Sub", "Max", "Min"]), [x, self.partner(shape)][:: self.pick([1, -1])], shape
        )

    def multiply_add(self, x, shape, axis):
        product = self.node("Mul", [self.node("Tanh", [x]), self.partner(shape)])
        if self.rng.random() < 0.5:
            return self.node(self.pick(["Add", "Sub"]), [product, self.partner(shape)][:: self.pick([1, -1])], shape)
        total = self.node("ReduceSum", [product, self.constant([axis])], [*shape[:axis], 1, *shape[axis + 1 :]])
        return self.node("Div", [total, self.constant(shape[axis], np.float32)])

    def product(self, x, shape, axis):
        width = self.pick([*SIZES, 130, 300])
        if shape[-1] in FREE or len(shape) < 2:
            return None
        if shape[-2] not in FREE and (choice := self.rng.random()) < 0.5:
            if choice < 0.25:
                left = self.weight([width, shape[-2]], shape[-2] ** -0.5)
                return self.node("MatMul", [left, x], [*shape[:-2], width, shape[-1]])
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            turned = self.node("Transpose", [self.node("Tanh", [x])], [shape[i] for i in order], perm=order)
            square = self.node("MatMul", [x, turned], [*shape[:-1], shape[-2]])
            return self.node("Div", [square, self.constant(shape[-1], np.float32)])
        groups = [1 if size in FREE else size for size in shape[:-2]][-1:] if self.rng.random() < 0.4 else []
        y = self.node("MatMul", [x, self.weight([*groups, shape[-1], width], shape[-1] ** -0.5)], [*shape[:-1], width])
        return self.node("Add", [y, self.partner(self.shapes[y])]) if self.rng.random() < 0.6 else y

    def siblings(self, x, shape, axis):
        if shape[-1] not in FREE:
            for width in self.rng.choice(SIZES, 3).tolist():
                y = self.node("MatMul", [x, self.weight([shape[-1], width], shape[-1] ** -0.5)], [*shape[:-1], width])
                self.values.append(self.node("Add", [y, self.weight([width])]))

    def reduce(self, x, shape, axis):
        axes = sorted({axis, int(self.rng.integers(len(shape)))})
        kept = [1 if place in axes else size for place, size in enumerate(shape)]
        y = self.node(self.pick(["ReduceMax", "ReduceMin", "ReduceMean"]), [x], kept, axes=axes)
        return self.node("Sub", [x, y]) if self.rng.random() < 0.5 else y

    def normalize(self, x, shape, axis):
        if axis == len(shape) - 1 and self.rng.random() < 0.5:
            return self.node("LayerNormalization", [x, self.weight(shape[-1:]), self.weight(shape[-1:])], epsilon=0.5)
        return self.node(self.pick(["Softmax", "LogSoftmax"]), [x], axis=axis)

    def transpose(self, x, shape, axis):
        order = self.rng.permutation(len(shape)).tolist()
        return self.node("Transpose", [x], [shape[i] for i in order], perm=order)

    def cut(self, x, shape, axis):
        start, step, size = int(self.rng.integers(shape[axis])), self.pick([1, 1, 1, 2, -1, -3]), shape[axis]
        if self.rng.random() < 0.2:
            shape[axis] = 5
            return self.node("Gather", [x, self.constant(self.rng.integers(-size, size, 5))], shape, axis=axis)
        end = int(self.rng.integers(start + 1, size + 1)) if step > 0 else -(2**62)
        shape[axis] = len(range(size)[start:end:step])
        return self.node("Slice", [x, *(self.constant([n]) for n in (start, end, axis, step))], shape)

    def join(self, x, shape, axis):
        def rest(sizes):
            return (*sizes[:axis], *sizes[axis + 1 :], len(sizes))

        others = [y for y in self.values if rest(self.shapes[y]) == rest(shape) and self.shapes[y][axis] not in FREE]
        parts = [x, self.pick(others), self.pick(others)][: self.pick([2, 3])]
        shape[axis] = sum(self.shapes[part][axis] for part in parts)
        return self.node("Concat", parts, shape, axis=axis)

    def regroup(self, x, shape, axis):
        if len(shape) > 2 and not set(FREE) & set(shape[axis : axis + 2]):
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        elif len(shape) < 5:
            first = self.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
            shape[axis : axis + 1] = [first, shape[axis] // first]
        if set(FREE) <= set(shape):
            return None
        return self.node("Reshape", [x, self.constant([-1 if size in FREE else size for size in shape])], shape)

    def choose(self, x, shape, axis):
        """Both sides agree where the choice turns, so that a rounding error cannot make a jump."""
        y = self.partner(shape)
        blend = self.node("Sub", [self.node("Add", [x, x]), y])
        return self.node("Where", [self.node(self.pick(["Less", "GreaterOrEqual"]), [x, y]), blend, y], shape)

    def pad(self, x, shape, axis):
        pads = np.zeros((2, len(shape)), np.int64)
        pads[:, axis] = self.rng.integers(0, min(shape[axis], 4), 2)
        shape[axis] += int(pads.sum())
        return self.node(
            "Pad", [x, self.constant(pads.ravel())], shape, mode=self.pick(["constant", "edge", "reflect"])
        )

    def loop(self, x, shape, axis):
        if shape[0] in FREE or shape[0] > 7 or len(shape) < 3 or self.depth > 1:
            return None
        return self.scan([self.pick(self.values) for _ in range(self.pick([1, 2]))], [x], 4)[-1]

    def scan(self, initial, sequences, count):
        inner = Draft(self.rng, self)
        carries = [inner.input(self.shapes[x]) for x in initial]
        items = [inner.input(self.shapes[x][1:]) for x in sequences]
        inner.grow(count)
        nexts = [inner.following(carry) for carry in carries]
        results = [inner.node("Identity", [x]) for x in (*nexts, inner.pick(inner.values), inner.values[-1])]
        inputs, outputs = ([typed(x, self.shapes[x]) for x in part] for part in (carries + items, results))
        steps = self.shapes[sequences[0]][0]
        names = [
            self.new(self.shapes[x] if i < len(carries) else (steps, *self.shapes[x])) for i, x in enumerate(results)
        ]
        body = helper.make_graph(inner.nodes, "body", inputs, outputs)
        self.nodes.append(helper.make_node("Scan", initial + sequences, names, body=body, num_scan_inputs=len(items)))
        self.values += names[: len(carries)] if steps != "time" else []
        return names

    def following(self, carry):
        """Often another carry, or what later nodes still read, which is where writing in place can go wrong."""
        shape = self.shapes[carry]
        alike = [x for x in self.values if self.shapes[x] == shape]
        if self.rng.random() < 0.3:
            return self.pick(alike)
        self.values.append(y := self.node("Tanh", [self.node("Add", [self.pick(alike), self.partner(shape)])]))
        self.grow(1)
        return y

    def model(self, inputs, outputs):
        inputs, outputs = ([typed(x, self.shapes[x]) for x in part] for part in (inputs, outputs))
        known = [typed(x, self.shapes[x]) for node in self.nodes for x in node.output if x in self.values]
        return serialized(helper.make_graph(self.nodes, "main", inputs, outputs, self.constants, value_info=known))


def random_shape(draft):
    shape = [draft.pick(SIZES) for _ in range(draft.pick([1, 1, 2]))]
    shape.insert(draft.pick([0, 0, len(shape) - 1, len(shape)]), BATCH)
    return shape


def random_loop(seed):
    """A Scan over `time`, with `batch` rows."""
    draft = Draft(np.random.default_rng(seed))
    shapes = [random_shape(draft)] * 2 + [random_shape(draft)]
    initial = [draft.input(shape) for shape in shapes[: draft.pick([1, 2, 3])]]
    fixed, sequences = draft.input(draft.pick(shapes)), [draft.new(["time", *shape]) for shape in shapes[1:]]
    return draft.model([*initial, fixed, *sequences], draft.scan(initial, sequences, 10))


def random_rows(seed):
    """Nodes outside any loop, over `batch` and `time`."""
    draft = Draft(np.random.default_rng(seed))
    rest = [draft.pick(SIZES[1:5]), 96][draft.pick([0, 1]) :]
    inputs = [draft.input([BATCH, "time", *rest]), draft.input([BATCH, 1, *rest]), draft.input([1, "time", *rest])]
    draft.grow(10)
    return draft.model(inputs, [draft.node("Tanh", [x]) for x in (*draft.values[-2:], draft.pick(draft.values))])


def random_stretch(seed):
    draft = Draft(np.random.default_rng(seed))
    inputs = [draft.input([draft.pick(SIZES[:5]), draft.pick(SIZES), draft.pick(SIZES)]) for _ in range(2)]
    draft.grow(14)
    return draft.model(inputs, [draft.node("Identity", [x]) for x in (*draft.values[-3:], draft.pick(draft.values))])
