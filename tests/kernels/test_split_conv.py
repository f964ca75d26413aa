import numpy as np
import pytest
from guard_pages import guard_pages, run_guarded
from op_graphs import op_inputs, op_session
from op_references import assert_matches, reference

PARTS = [(3, 23), (1, 5), (2, 300)]
ATTRIBUTES = {"silu": 1} | {
    f"{key}{number}": size
    for number, part in enumerate(PARTS, 1)
    for key, size in zip(("heads", "width"), part, strict=True)
}
EDGES = np.cumsum([heads * width for heads, width in PARTS])


def case(batch, time):
    inputs = op_inputs("CausalConv", batch=batch, time=time, channels=EDGES[-1], taps=4)
    y, present = reference("CausalConv", inputs, silu=1)
    parts = zip(np.split(y, EDGES[:-1], 2), PARTS, strict=True)
    return inputs, [*(part.reshape(batch, time, *shape) for part, shape in parts), present]


@guard_pages
@pytest.mark.parametrize(("batch", "time"), [(1, 1), (3, 2), (2, 60)])
def test_the_kernel_gives_the_parts_of_a_convolution(kernel, batch, time):
    inputs, expected = case(batch, time)
    for at_end in (False, True):
        assert_matches(run_guarded(kernel("SplitConv", **ATTRIBUTES), inputs, expected, at_end), expected)


@pytest.mark.parametrize("form", ["function", "inline"])
def test_so_does_the_definition(form):
    inputs, expected = case(2, 5)
    assert_matches(op_session("SplitConv", form, **ATTRIBUTES).run(None, inputs), expected)


def test_parts_that_do_not_make_the_whole_are_refused(kernel):
    with pytest.raises(Exception, match="== channels"):
        kernel("SplitConv", **ATTRIBUTES | {"heads2": 2}).run(None, case(1, 1)[0])
