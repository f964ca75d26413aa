"""Compares each output of a file with its model, where time may be on any axis."""

import numpy as np
import torch
from exporting import assert_close
from torch.utils._pytree import tree_leaves

from seqx.runtime.manifest import TIME


def assert_each_close(got, want, names=None):
    for place, (mine, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        try:
            assert_close(mine, theirs)
        except AssertionError as error:
            raise AssertionError(names[place] if names else f"output {place}") from error


def assert_streams(session, model, x, axis, names=None):
    """In one pass, and in uneven chunks. Then one row starts again while the others go on."""
    assert session.manifest.streamable, session.manifest.no_stream_reason
    with torch.no_grad():
        want = tree_leaves(model(x))
    assert_each_close(session.run(x.numpy()), want, names)
    stream, axes = session.stream(len(x)), [spec.shape.index(TIME) for spec in session.manifest.outputs]

    def fed(steps):
        pieces = [tree_leaves(stream.feed(chunk)) for chunk in np.split(steps.numpy(), [1, 2, 5, 6], axis)]
        return [np.concatenate(parts, place) for parts, place in zip(zip(*pieces, strict=True), axes, strict=True)]

    assert_each_close(fed(x), want, names)
    stream.reset(0)
    with torch.no_grad():
        twice = tree_leaves(model(torch.cat([x, x], axis)))
    later = [whole.chunk(2, place)[1] for whole, place in zip(twice, axes, strict=True)]
    assert_each_close(fed(x), [torch.cat([new[:1], old[1:]]) for new, old in zip(want, later, strict=True)], names)
