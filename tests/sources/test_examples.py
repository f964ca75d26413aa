import numpy as np
import pytest
import torch
from torch import nn

from seqx import InputError
from seqx.exporter.example import Example
from seqx.models import SelectiveLM
from seqx.sources import make_example


class Masked(nn.Linear):
    def forward(self, x, mask, scale=1.0):
        return super().forward(x) * mask[..., None] * scale


class Positioned(nn.Embedding):
    def forward(self, signal):
        return signal + super().forward(torch.arange(signal.shape[1]))[:, 0]


def described(example):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in example.inputs.items()}


def test_model_that_is_right_only_for_one_row_is_accepted():
    class OneRow(nn.Module):
        def forward(self, x, start):
            return x + start.view(1, 1, 1)

    assert make_example(OneRow(), ["x:float32[batch,time,3]", "start:int64[batch]"]).synthetic


def test_token_ids_are_inferred():
    example = make_example(SelectiveLM(5, 4, 1), max_length=6)
    assert described(example) == {"tokens": (torch.int64, (2, 6))}
    assert example.synthetic


def test_a_table_of_positions_is_not_mistaken_for_tokens():
    with pytest.raises(InputError, match="does not start with an embedding"):
        make_example(Positioned(99, 1))


def test_declared_inputs_follow_the_signature():
    example = make_example(Masked(3, 2), ["mask:bool[time, batch]", " x : torch.Float32 [Time, batch, 3]"])
    assert list(described(example).items()) == [("x", (torch.float32, (16, 2, 3))), ("mask", (torch.bool, (16, 2)))]
    assert example.time_axis == {"x": ("time", "batch", 3), "mask": ("time", "batch")}


def test_a_forward_with_no_named_parameters_takes_the_inputs_in_order():
    class Sum(nn.Module):
        def forward(self, *parts):
            return parts[0] + parts[1][:, None]

    example = make_example(Sum(), ["b:float32[batch,time]", "a:float32[batch]"])
    assert example.time_axis == {"parts.0": ("batch", "time"), "parts.1": ("batch",)}


@pytest.mark.parametrize("save", [lambda f, x, mask: np.savez(f, x, mask), lambda f, **arrays: np.savez(f, **arrays)])
def test_real_inputs_keep_their_values(save, tmp_path):
    x = np.asfortranarray(np.arange(30, dtype=">f8").reshape(2, 5, 3))
    save(tmp_path / "in.npz", x=x, mask=np.ones((2, 5), "int32"))
    example = make_example(Masked(3, 2), file=tmp_path / "in.npz")
    assert described(example) == {"x": (torch.float32, (2, 5, 3)), "mask": (torch.int64, (2, 5))}
    assert example.inputs["x"].tolist() == x.tolist()
    assert not example.synthetic


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([], "--input 'x:float32"),
        (["x"], "Write it like"),
        (["x:real[batch,time]"], "real .* not a type"),
        (["x:float32[batch,seq,3]"], "seq .* not an axis"),
        (["x:float32[batch,time,99999999999]"], "Check its sizes"),
        (["x:float32[batch,time,3]"], "also needs mask"),
        (["y:float32[batch,time,3]"], r"forward\(x, mask, scale\) has no input 'y'"),
        (["x:float32[batch,time,4]", "mask:bool[batch,time]"], r"cannot be multiplied.*\n.*test_examples\.py:\d+"),
    ],
)
def test_mistakes_are_explained(specs, message):
    with pytest.raises(InputError, match=message):
        make_example(Masked(3, 2), specs)


@pytest.mark.parametrize(
    ("specs", "axis", "want"),
    [([], 1, [[3, 1, 4]]), ([], 0, [[3], [1], [4]]), (["tokens:long[batch,time]"], 1, [[3, 1, 4]])],
)
def test_one_row_of_token_ids(specs, axis, want, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([3, 1, 4], "uint16"))
    example = make_example(SelectiveLM(5, 4, 1), specs, tmp_path / "ids.npy", time_axis=axis)
    assert example.inputs["tokens"].tolist() == want


class Caching(nn.Module):
    def forward(self, x, use_cache=True):
        return x


class Passing(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.caching, self.plain, self.call, self.calls = Caching(), nn.Tanh(), call, 0

    def forward(self, x, **kwargs):
        self.calls += 1
        return self.call(self, x, kwargs)


@pytest.mark.parametrize(
    ("call", "turned_off"),
    [
        (lambda model, x, kwargs: model.caching(x, **kwargs), True),
        (lambda model, x, kwargs: model.plain(model.caching(x), **kwargs), False),
        (lambda model, x, kwargs: model.caching(x, use_cache=False, **kwargs), False),
    ],
)
def test_use_cache_goes_through_kwargs_only_where_it_is_taken(call, turned_off):
    model = Passing(call)
    example = Example.of(model, (torch.ones(1, 4, 2),), 1, None)
    assert example.fixed_arguments == (((("use_cache",), False),) if turned_off else ())
    assert model.calls == 0
