import errno
import json
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import toy_files as toy
from hypothesis import given, settings
from hypothesis import strategies as st

from seqx import InputError, Session
from seqx.runtime.files import read_arrays, replacing
from seqx.runtime.manifest import Manifest, State
from seqx.runtime.model_file import read_manifest


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return toy.language_model(tmp_path_factory.mktemp("toy") / "model.onnx")


def test_manifest_is_strict_json_and_round_trips(path):
    states = (State("a", "float32", ("batch", 2), (-math.inf, 1.5)), State("b", "float32", ("batch",), math.inf))
    manifest = replace(read_manifest(path), states=states, fixed_arguments=((("use_cache",), False), (("a", 0), None)))
    json.loads(manifest.to_json(), parse_constant=pytest.fail)
    assert Manifest.from_json(manifest.to_json()) == manifest


def test_unknown_keys_are_skipped(path):
    manifest = read_manifest(path)
    assert Manifest.from_json(json.dumps(json.loads(manifest.to_json()) | {"later": 1})) == manifest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version":1', '"format_version":3', "Upgrade seqx"),
        ('"format_version":1', '"version":1', "no format version"),
        ('"inputs":', '"inputs"', "damaged"),
        ('"inputs":', '"input":', "has no inputs"),
        ('"vocabulary":11', '"vocabulary":"many"', r"inputs\[0\].vocabulary"),
        ('"int64"', '"object"', "unknown type"),
        ('["batch",1,11]', '["batch",1,12]', "initial value of sum"),
        ('["batch",1,11]', '[1,"batch",11]', "state sum"),
        ('["batch",1,11],"initial":0', '["batch",1,12],"initial":0', "disagree about past.tail"),
        ('"name":"tokens"', '"name":"ids"', "disagree about ids"),
        ('"max_length":null', '"max_length":0', "max_length"),
        ('"quantization":null', '"quantization":{"mode":"int8"}', "budget"),
    ],
)
def test_damaged_or_newer_manifest(path, tmp_path, old, new, message):
    model = onnx.load(path)
    model.metadata_props[0].value = model.metadata_props[0].value.replace(old, new)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        Session(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not an ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(99), "cut short"),
        (onnx.parser.parse_model(toy.HEADER + "g (float x) => (float y) {y = Abs(x)}").SerializeToString(), "manifest"),
    ],
)
def test_foreign_file(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Session(tmp_path / "m.onnx")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Session(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match="folder"):
        Session(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_file_cut_anywhere(path, data):
    whole, cut = path.read_bytes(), path.with_name("cut.onnx")
    cut.write_bytes(whole[: data.draw(st.integers(3, len(whole) - 1))])
    with pytest.raises(InputError, match="cut short"):
        Session(cut)


def test_external_data_whole_cut_and_missing(tmp_path):
    options = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 200}
    path, data = toy.language_model(tmp_path / "m.onnx", save_options=options), tmp_path / "m.onnx.data"
    toy.assert_close(Session(path).run([[1, 2]]), toy.logits([[1, 2]]))
    for damage in (lambda: data.write_bytes(bytes(10)), data.unlink):
        damage()
        with pytest.raises(InputError, match="missing or cut short"):
            Session(path)


def test_replacing_moves_every_file_and_leaves_nothing_else(tmp_path):
    with replacing(tmp_path / "new" / "m.onnx") as draft:
        draft.write_text("model")
        draft.with_name("m.onnx.data").write_text("weights")
        assert not (tmp_path / "new" / "m.onnx").exists()
    assert {f.name: f.read_text() for f in (tmp_path / "new").iterdir()} == {
        "m.onnx": "model",
        "m.onnx.data": "weights",
    }


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), InputError),
        (OSError("10000 requested and 2016 written"), InputError),  # NumPy on a full disk
    ],
)
def test_failed_write_keeps_the_older_file(tmp_path, fault, raised):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(raised), replacing(tmp_path / "m.onnx") as draft:
        draft.write_text("ne")
        raise fault
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_replacing_refuses_what_is_not_a_file(tmp_path):
    (tmp_path / "file").touch()
    for target in (tmp_path, tmp_path / "file" / "m.onnx"):
        with pytest.raises(InputError, match="Cannot write"), replacing(target):
            pass


def test_arrays_cut_anywhere(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    np.savez_compressed(tmp_path / "a.npz", a=np.arange(5))
    assert read_arrays(tmp_path / "a.npy").tolist() == read_arrays(tmp_path / "a.npz")["a"].tolist() == [0, 1, 2, 3, 4]
    for whole in [file.read_bytes() for file in tmp_path.iterdir()]:
        for size in range(len(whole)):
            (tmp_path / "cut").write_bytes(whole[:size])
            with pytest.raises(InputError):
                read_arrays(tmp_path / "cut")
