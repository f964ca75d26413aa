"""A damaged program is refused, or stays within its memory. A stray access kills the test run."""

import ctypes

import numpy as np
import onnx
import pytest
from guard_pages import guard_pages, guarded
from onnx import numpy_helper
from program_graphs import compiled, random_inputs, random_loop, random_stretch, session

from seqx.runtime.engine import kernel_library
from seqx.runtime.programs import instructions as layout

CHECK_CODE, CHECK_SHAPES = -1, -2
TABLE_HEAD, ENTRY = 8, 18
ADDRESS, NUMBER = ctypes.c_void_p, ctypes.c_int64


class Code(ctypes.Structure):
    _fields_ = (
        ("plan", ctypes.CFUNCTYPE(None, ADDRESS, NUMBER, ADDRESS)),
        ("run", ctypes.CFUNCTYPE(None, ADDRESS, NUMBER, NUMBER, ADDRESS, ADDRESS)),
    )


class Bridge:
    """Calls the kernel as the bridge does, but with its scratch memory between guard pages too."""

    def __init__(self, model, inputs, at_end):
        find = ctypes.CDLL(str(kernel_library())).seqx_program_code
        find.restype = ctypes.POINTER(Code)
        self.kernel, self.at_end, graph = find().contents, at_end, onnx.load_from_string(model).graph
        node = next(node for node in graph.node if node.op_type == "Program")
        given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | inputs
        self.code, self.constants, *self.inputs = (guarded(given[name], at_end) for name in node.input)
        self.table = np.zeros(TABLE_HEAD + ENTRY * (len(self.inputs) + len(node.output)), np.int64)
        self.table[:2] = len(self.inputs), len(node.output)
        self.entries = self.table[TABLE_HEAD:].reshape(-1, ENTRY)
        for entry, x in zip(self.entries, self.inputs, strict=False):
            entry[: 2 + x.ndim] = x.ctypes.data, x.ndim, *x.shape
        arrays = self.code, self.constants, self.table
        self.slots = np.array([*(x.ctypes.data for x in arrays), self.code.size, self.constants.size])
        self._memory = {}

    def plan(self, phase):
        self.kernel.plan(self.slots.ctypes.data, phase, (plan := np.zeros(4, np.int64)).ctypes.data)
        return plan

    def memory(self, key, floats):
        if (key, floats) not in self._memory:
            self._memory[key, floats] = guarded(np.zeros(floats, np.float32), self.at_end)
        return self._memory[key, floats].ctypes.data

    def run(self):
        """Whether the program was accepted."""
        if self.plan(CHECK_CODE)[0] >= 0 or self.plan(CHECK_SHAPES)[0] >= 0:
            return False
        for place, entry in enumerate(self.entries[len(self.inputs) :]):
            entry[0] = self.memory(place, int(np.prod(entry[2 : 2 + entry[1]])))
        tiles, _, scratch_bytes, _ = self.plan(0)
        for tile in range(tiles):
            self.kernel.run(self.slots.ctypes.data, 0, tile, self.memory("scratch", scratch_bytes // 4), None)
        return True


def damaged(word, code, constants, rng):
    """Mostly by a little, or to the very edge of a buffer, since such damage is the likeliest to be accepted."""
    edge = rng.choice([code[layout.PITCH], constants.size]) - rng.integers(40)
    near = [word + rng.integers(-3, 4), word + rng.integers(-40, 41), rng.integers(-2, 70), word * 2, -word, edge]
    return (near + [2**31 - 1, -(2**31), word ^ layout.WHOLE_RUNS])[rng.integers(9)]  # noqa: RUF005


@guard_pages
def test_damage_is_refused_or_harmless(level):
    rng, outcomes = np.random.default_rng(level), []
    for seed in range(8 * level, 8 * level + 8):
        model = (random_loop, random_stretch)[seed // 2 % 2](seed)
        bridge = Bridge(compiled(model).model, random_inputs(model, rng, batch=5, time=2), at_end=seed % 2)
        code, sound = bridge.code, bridge.code.copy()
        assert bridge.run()
        for _ in range(500):
            used = np.flatnonzero(sound) if rng.random() < 0.7 else np.arange(sound.size)
            for place in rng.choice(used, rng.integers(1, 3)):
                code[place] = np.int64(damaged(int(sound[place]), sound, bridge.constants, rng)).astype(np.int32)
            outcomes.append(bridge.run())
            code[:] = sound
    assert 0.1 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("cut", [0, 3, layout.HEADER + 1, -1, -layout.WORDS + 1])
def test_a_program_that_is_cut_short_does_not_load(cut):
    model = onnx.load_from_string(compiled(random_loop(1)).model)
    code = next(tensor for tensor in model.graph.initializer if tensor.name.endswith(".code"))
    code.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(code)[:cut], code.name))
    with pytest.raises(Exception, match="the program is damaged at word"):
        session(model.SerializeToString())


def test_tensors_of_other_shapes_are_refused():
    model = onnx.load_from_string(compiled(source := random_loop(1)).model)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    opened, inputs = (
        session(model.SerializeToString()),
        random_inputs(source, np.random.default_rng(0), batch=2, time=3),
    )
    for name in model.graph.node[0].input[2:]:
        for wrong in (inputs[name][None], np.concatenate([inputs[name]] * 2, -1)):
            with pytest.raises(Exception, match="does not have the shape that the program needs"):
                opened.run(None, inputs | {name: wrong})
