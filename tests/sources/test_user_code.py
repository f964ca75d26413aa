import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqx import InputError
from seqx.sources import SourceOptions, load_source
from seqx.sources.arguments import parse_arguments

CODE = """
from __future__ import annotations
import argparse, dataclasses, random
import numpy, torch
from neighbour import OUTPUTS

argparse.ArgumentParser().parse_args()

@dataclasses.dataclass
class Config:
    width: int
    bias: bool = True

class Net(torch.nn.Linear):
    def __init__(self, width, bias=True):
        super().__init__(width, OUTPUTS, bias)
        self.weight.data += random.random() + numpy.random.rand()

class Annotated(Net):
    def __init__(self, config: Config, scale=1):
        super().__init__(config.width * scale, config.bias)

class Plain(Net):
    def __init__(self, cfg):
        super().__init__(cfg.width, cfg.bias)

class Typed(Net):
    def __init__(self, width: int, name="net", gain=0.5):
        super().__init__(width * 2)
        self.given = name, gain

def make(width=2):
    return torch.nn.DataParallel(Net(width).half())

def broken():
    return torch.nn.Linear(1 // 0, 1)

def number():
    return 3

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "my modèls"
    folder.mkdir()
    (folder / "neighbour.py").write_text("OUTPUTS = 3")
    (folder / "types.py").write_text(CODE, encoding="utf-8-sig", newline="\r\n")
    yield folder / "types.py"
    sys.modules.pop("neighbour", None)


def untrained(source, config_class=None, **arguments):
    return load_source(source, SourceOptions(arguments, config_class, untrained=True)).model


def test_untrained_weights_repeat_and_leave_the_generators_alone(file):
    first = untrained(f"{file}:Net", width=4)
    torch.manual_seed(5)
    second, after = untrained(f"{file}:Net", width=4), torch.rand(1)
    assert first.weight.shape == (3, 4)
    assert torch.equal(first.weight, second.weight)
    assert after == torch.rand(1, generator=torch.Generator().manual_seed(5))
    assert sys.modules["types"].SimpleNamespace


def test_a_config_object_is_built_from_the_arguments(file):
    model = untrained(f"{file}:Annotated", width=4, bias=False, scale=2)
    assert (model.in_features, model.bias) == (8, None)
    assert untrained(f"{file}:Plain", "Config", width=5).in_features == 5
    assert untrained(f"{file}:Plain", "argparse:Namespace", width=6, bias=True).in_features == 6


def test_a_function_needs_no_weights_and_its_model_is_made_plain(file):
    source = load_source(f"{file}:make")
    assert (type(source.model).__name__, source.model.weight.dtype) == ("Net", torch.float32)
    assert "float16" in source.notes[0]
    assert file in source.files


def test_a_module_is_found_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("own_package").mkdir()
    Path("own_package/layers.py").write_text("from mamba_ssm import Mamba")
    Path("own_package/net.py").write_text("from .layers import Mamba")
    with pytest.raises(InputError, match=r"package\.module:Name"):
        untrained("own_package/net.py:Mamba", d_model=4)
    assert untrained("own_package.net:Mamba", d_model=4).d_inner == 8


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("", {}, "Say which model.*Net, Annotated, Plain"),
        (":net", {}, "has no 'net'. It has: Net"),
        (":Net", {}, "needs --arg width=VALUE"),
        (":Net", {"widht": 2}, "no argument widht. It takes: width, bias"),
        (":Net", {"width": 2, "bias": "no"}, "true or false"),
        (":Plain", {"width": 2}, "--config-class"),
        (":broken", {}, r"ZeroDivisionError.*\n.*types\.py:36: return torch\.nn\.Linear"),
        (":number", {}, "not a torch.nn.Module"),
    ],
)
def test_mistakes_are_explained(file, name, arguments, message):
    with pytest.raises(InputError, match=message):
        untrained(f"{file}{name}", **arguments)


def test_a_class_needs_weights(file):
    with pytest.raises(InputError, match="--weights FILE, or --untrained"):
        load_source(f"{file}:Net", SourceOptions({"width": 2}))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.recursive(st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9), st.lists, max_leaves=4))
def test_a_value_is_read_as_python_prints_it(value):
    assert repr(parse_arguments([f"x={value!r}"])["x"]) == repr(value)


def test_values_as_people_type_them(tmp_path):
    (tmp_path / "c.json").write_text('{"a": 1, "kept": 2}', encoding="utf-16")
    pairs = ["a = FALSE", "b=null", "c=1e-5", "d=silu", 'e={"x": true}', "f=a=b", "g=none"]
    want = {"a": False, "kept": 2, "b": None, "c": 1e-5, "d": "silu", "e": {"x": True}, "f": "a=b", "g": "none"}
    options = SourceOptions(parse_arguments(pairs), config=tmp_path / "c.json")
    assert options.with_config_as_arguments().arguments == want
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse_arguments(["dim"])


def test_the_suffix_may_be_in_capitals(file):
    assert untrained(f"{file.rename(file.with_name('NET.PY'))}:Net", width=4).in_features == 4


@pytest.mark.parametrize("width", [16.0, "16", " 16.0"])
def test_whole_numbers_in_other_spellings(width, file):
    loose, exact = (untrained(f"{file}:Net", width=value) for value in (width, 16))
    assert loose.weight.equal(exact.weight)
    assert untrained(f"{file}:Annotated", width=width, scale=2.0).in_features == 32
    typed = untrained(f"{file}:Typed", width=width, name="16", gain="2")
    assert (typed.in_features, repr(typed.given)) == (32, "('16', 2.0)")


@pytest.mark.parametrize("width", [16.5, "wide"])
def test_an_argument_of_the_wrong_type_is_named(width, file):
    with pytest.raises(InputError, match=f"width={width!r}"):
        untrained(f"{file}:Net", width=width)
