"""Python state that moves from step to step, wherever it lives. Each maker gives a function that counts its calls."""

import array
import collections
import contextvars
import functools
import itertools
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from exporting import Lambda, export_and_compare, noise

import seqx

TALLY = {"calls": 0}
HOLDER = types.SimpleNamespace(inner=types.SimpleNamespace(calls=0))
CURRENT = contextvars.ContextVar("calls")
CALLS = 0
WHOLE = torch.zeros(1)
MAKERS = {}


def maker(function):
    MAKERS[function.__name__] = function


def counting_in(items, key):
    def count():
        items[key] += 1
        return items[key]

    items[key] = 0
    return count


def counting_on(holder):
    def count():
        holder.calls += 1
        return holder.calls

    holder.calls = 0
    return count


def bump_tally():
    TALLY["calls"] += 1
    return TALLY["calls"]


def bump_global():
    global CALLS
    CALLS += 1
    return CALLS


def bump_default(seen=[0]):  # noqa: B006
    seen[0] += 1
    return seen[0]


class Slotted:
    __slots__ = ("calls",)


class Shared:
    calls = 0

    def count(self):
        type(self).calls += 1
        return self.calls


@maker
def a_global_dict():
    TALLY["calls"] = 0
    return bump_tally


@maker
def a_global_number():
    globals()["CALLS"] = 0
    return bump_global


@maker
def a_default_argument():
    bump_default.__defaults__[0][0] = 0
    return bump_default


@maker
def a_class():
    Shared.calls = 0
    return Shared().count


@maker
def a_closure(calls=0):
    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


@maker
def a_context_variable():
    CURRENT.set(0)
    return lambda: CURRENT.set(CURRENT.get() + 1).old_value


@maker
def a_random_generator():
    draws = random.Random(19)
    return lambda: 40 if draws.random() < 0.025 else 0


@maker
def the_tail_of_a_list():
    counts = [0]
    return lambda: counts.append(counts[-1] + 1) or counts[-1]


@maker
def a_computed_name():
    globals()["COUNT_" + str(1)] = 0
    return lambda: globals().update({(name := "COUNT_" + str(1)): globals()[name] + 1}) or globals()[name]


@maker
def a_cached_list():
    box = functools.lru_cache(lambda: [0])
    return lambda: box().__setitem__(0, box()[0] + 1) or box()[0]


@maker
def a_tensor_through_numpy():
    WHOLE.numpy()[0] = 0
    return lambda: WHOLE.numpy().__iadd__(1)[0]


@maker
def a_set():
    seen = set()
    return lambda: seen.add(object()) or len(seen)


@maker
def a_deep_nest():
    nest = [[[[[[{"calls": 0}]]]]]]
    return lambda: (inner := nest[0][0][0][0][0][0]).update(calls=inner["calls"] + 1) or inner["calls"]


MAKERS |= {
    "a namespace": lambda: counting_on(HOLDER.inner),
    "slots": lambda: counting_on(Slotted()),
    "a function's attribute": lambda: counting_on(lambda: None),
    "a tensor's attribute": lambda: counting_on(torch.zeros(2)),
    "a module": lambda: counting_on(types.ModuleType("settings")),
    "a thread's locals": lambda: counting_on(threading.local()),
    "a Counter": lambda: counting_in(collections.Counter(), "calls"),
    "NumPy": lambda: counting_in(np.zeros(1), 0),
    "bytes": lambda: counting_in(bytearray(1), 0),
    "an array": lambda: counting_in(array.array("i", [0]), 0),
    "itertools.count": lambda: itertools.count(1).__next__,
    "a cycle": lambda: functools.partial(next, itertools.cycle([0] * 39 + [40])),
    "a generator": lambda: functools.partial(next, (calls for calls in [0] * 39 + [40] * 99)),
}


def resetting(make, reset_at):
    def forward(m, x):
        count, h, ys = make(), torch.zeros_like(x[:, 0]), []
        for x_t in x.unbind(1):
            h = x_t if count() == reset_at else 0.9 * h + x_t
            ys.append(h)
        return torch.stack(ys, 1)

    return Lambda(forward)


@pytest.mark.parametrize("name", MAKERS)
def test_a_counter_that_steers_is_refused(name, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_python_state\.py:\d+ has a loop in which `"):
        seqx.export(resetting(MAKERS[name], 40), (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=60)


def test_a_counter_that_is_not_seen_to_steer_limits_the_length(tmp_path):
    manifest = export_and_compare(resetting(MAKERS["a_global_dict"], 5000), noise(2, 90, 5), tmp_path / "m.onnx")
    assert manifest.max_length == 4096
    assert any("`TALLY.calls` changes" in note for note in manifest.notes)


def test_a_given_maximum_length_is_how_far_the_model_is_run(tmp_path):
    model = resetting(MAKERS["a_closure"], 50)
    assert export_and_compare(model, noise(2, 49, 5), tmp_path / "m.onnx", max_length=49).max_length == 49
    with pytest.raises(seqx.ExportError, match="length 50"):
        seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=50)


def sliced_steps(m, x):
    return sum_of(itertools.islice(x.unbind(1), 40))


def zipped_generator(m, x):
    return sum_of(x_t for x_t, _ in zip((x_t.exp() for x_t in x.unbind(1)), [0] * 40, strict=False))


def reduced(m, x):
    step = lambda carry, x_t: (carry[0] + 1, x_t if carry[0] == 40 else carry[1] + x_t)  # noqa: E731
    return functools.reduce(step, x.unbind(1), (0, x[:, 0]))[1]


def counted_by_sum(m, x):
    return x * (2 if sum(1 for _ in range(x.shape[1])) > 40 else 3)


def growing_tensor_cut(m, x):
    ys = x[:, :1]
    for t in range(x.shape[1]):
        ys = torch.cat([ys, x[:, t, None]], 1)[:, -40:]
    return ys.sum(1)


def bounded_queue(m, x):
    recent = collections.deque(maxlen=40)
    for x_t in x.unbind(1):
        recent.append(x_t.exp())
    return torch.stack(list(recent)).sum(0)


def sum_of(steps):
    total = 0
    for step in steps:
        total = total + step
    return total


@pytest.mark.parametrize(
    "forward", [sliced_steps, zipped_generator, reduced, counted_by_sum, growing_tensor_cut, bounded_queue]
)
def test_a_count_that_has_no_name_is_refused(forward, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_python_state\.py:\d+"):
        seqx.export(Lambda(forward), (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=60)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: sum(x[:, t].sin() for t in range(x.shape[1])),
        lambda m, x: functools.reduce(lambda h, x_t: torch.tanh(h + x_t), x.unbind(1), x[:, 0]),
        lambda m, x: torch.stack(list(itertools.accumulate(x.unbind(1), lambda h, x_t: 0.5 * h + x_t)), 1),
    ],
    ids=["sum", "reduce", "accumulate"],
)
def test_a_fold_sets_no_limit(forward, tmp_path):
    assert export_and_compare(Lambda(forward), noise(2, 40, 5), tmp_path / "m.onnx").notes == ()


@functools.lru_cache
def decay(rate):
    return 1 - rate


def test_state_that_only_receives_sets_no_limit(tmp_path):
    def forward(m, x):
        h, m.trace, notes = 0, [], {}
        print(f"A batch of {x.shape}", len(x), file=sys.stdout)
        torch._assert(x.shape[2] == 5, f"{x.shape[1]} steps are too narrow")
        for t in range(x.shape[1]):
            logging.getLogger("model").warning("step %s of %s", t, x.shape[1])
            m.last = notes["last"] = h = decay(0.1) * h + x[:, t]
            m.trace.append(h)
        return torch.stack(m.trace, 1)

    assert export_and_compare(Lambda(forward), noise(2, 40, 5), tmp_path / "m.onnx").notes == ()
