"""Sessions and streams that are copied, pickled, or inherited by a forked process."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toy_files as toy
from toy_files import assert_close

from seqx import InputError, Session
from seqx.runtime.generation import GenerationSession

COPIERS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
# Each child ends as a program does, so that what it inherited is finalised too.
FORKS = """
import gc, os, signal, sys, threading
import numpy as np, seqx

path, threads = sys.argv[1], int(sys.argv[2])
held = {"session": seqx.Session(path, threads=threads)}
held["stream"] = held["session"].stream()
held["stream"].feed([[1], [2]], [1])

def drop():
    held.clear()
    gc.collect()
    assert seqx.Session(path, threads=threads).run([[5]], [1])[1] == 5

def use():
    assert held["stream"].feed(np.float32([[4]]), np.float32([1]))[1] == 7
    assert held["session"].run(np.ones((1500, 2)), [1, 1])[1].tolist() == [1500, 1500]

def lose_the_file():
    os.remove(path)
    try:
        use()
    except seqx.InputError as error:
        assert threads > 1 and "changed or gone" in str(error)
    else:
        assert threads == 1

feeding = threading.Thread(target=held["stream"]._lock.acquire)
feeding.start()
feeding.join()
for job in (drop, lambda: None, use, lambda: (use(), drop()), lose_the_file):
    if not (child := os.fork()):
        signal.alarm(30)
        job()
        sys.exit(0)
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_of_a_stream_goes_its_own_way(copier, tmp_path):
    stream = Session(toy.cached_model(tmp_path / "m.onnx"), threads=1).stream()
    stream.feed([[1], [2]], [1])
    twin, state = copier(stream), copier(stream.state())
    for _ in range(3):
        twin.feed([[100]], [1])
    assert stream.feed([[4]], [1])[1] == 7 and twin.feed([[4]], [1])[1] == 307
    assert copier(stream.session).resume(state).feed([[5]], [1])[1] == 8


def test_a_pickled_session_keeps_its_kind_and_refuses_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = GenerationSession(toy.language_model(Path("m.onnx")), threads=1)
    monkeypatch.chdir(tmp_path.parent)
    pickled = pickle.dumps(session)
    twin = pickle.loads(pickled)
    assert type(twin) is GenerationSession
    assert_close(twin.run([[1, 2]])[:, -1], toy.logits([[1, 2]])[:, -1])
    toy.language_model(tmp_path / "m.onnx", seed=1)
    with pytest.raises(InputError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize("rows", [[1], [2], [2, 1, 1]])
def test_rows_without_the_longest_go_on(rows, tmp_path):
    session = Session(toy.cached_model(tmp_path / "m.onnx"), threads=1)
    stream, lengths = session.stream(3), np.array([70, 3, 0])
    stream.feed(np.ones((70, 3)), np.ones(3), lengths=lengths)
    stream.state().rows(rows).save(tmp_path / "rows.npz")
    for chosen in (stream.fork(rows), session.resume(tmp_path / "rows.npz")):
        assert chosen.feed(np.ones((80, len(rows))), np.ones(len(rows)))[1].tolist() == (lengths[rows] + 80).tolist()


def test_a_cache_shorter_than_its_steps_is_still_damaged(tmp_path):
    stream = Session(toy.cached_model(tmp_path / "m.onnx"), threads=1).stream()
    stream.feed([[1], [2]], [1])
    state = stream.state()
    state.values["cache"] = state.values["cache"][:, :1]
    with pytest.raises(InputError, match="damaged: cache"):
        stream.restore(state)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_forked_child_drops_or_uses_what_it_inherits(threads, tmp_path):
    command = [sys.executable, "-u", "-c", FORKS, toy.cached_model(tmp_path / "m.onnx"), str(threads)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["0"] * 5, result.stderr
