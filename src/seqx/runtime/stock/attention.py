"""Plain causal attention over the filled part of its cache. The definition reads all of it, to keep its shapes fixed.

GroupQueryAttention would need its queries in the cache's type, and older releases refuse a batch of chunks.
"""

import numpy as np

from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.tensors import Unsupported
from seqx.runtime.stock.draft import Draft, scalar

_BY_HEAD = [0, 2, 1, 3]


def softmax_attention(d: Draft, node: Node) -> None:
    given = node.attributes
    if not (given["cached"] and given["causal"]):
        raise Unsupported("it has no cache")
    if any(given[key] for key in ("window", "capped", "biased", "sunk", "guarded")):
        raise Unsupported("it is not plain")
    q, k, v, gains, cos, sin, _, _, positions, past_keys, past_values = node.inputs
    out, peaks, present_keys, present_values = node.outputs
    heads, groups, depth, width = (given[key] for key in ("heads", "groups", "depth", "width"))
    queries, new_keys = (
        _prepared(d, node, d.op("Reshape", x, [0, 0, count, depth]), d.op("Slice", gains, [row], [row + 1]), cos, sin)
        for row, (x, count) in enumerate([(q, heads), (k, groups)])
    )
    # All layers have the same positions, so ONNX Runtime computes what follows from them once.
    end = d.op("Add", d.op("Reshape", d.op("ReduceMax", positions), [1]), [1])
    places = _places(d, positions, groups)

    def cached(past: str, new: str, present: str) -> str:
        d.op("ScatterND", past, places, d.op("Cast", new, to=given["cache_type"]), into=present)
        return d.op("Cast", d.op("Slice", present, [0], end, [2]), to=1)

    keys = cached(past_keys, new_keys, present_keys)
    values = cached(past_values, d.op("Reshape", v, [0, 0, groups, width]), present_values)
    # The heads of a group become more rows of one product.
    rows = d.op("Reshape", d.op("Transpose", queries, perm=_BY_HEAD), [0, groups, -1, depth])
    scores = d.op("FusedMatMul", rows, keys, transB=1, alpha=given["scale"])
    slots = d.op("Range", np.array(0, np.int64), d.op("Squeeze", end), np.array(1, np.int64))
    now = d.op("Unsqueeze", d.op("Tile", positions, [1, heads // groups]), [1, 3])
    ceiling = d.op("Where", d.op("LessOrEqual", slots, now), scalar(np.inf), scalar(-np.inf))
    scores = d.op("Min", scores, ceiling)  # as Where has no vector code
    mixed = d.op("Reshape", d.op("MatMul", d.op("Softmax", scores, axis=3), values), [0, heads, -1, width])
    d.op("Reshape", d.op("Transpose", mixed, perm=_BY_HEAD), [0, 0, heads * width], into=out)
    d.op("Transpose", d.op("Reshape", d.over_last("ReduceMax", scores), [0, heads, -1]), perm=[0, 2, 1], into=peaks)


def _prepared(d: Draft, node: Node, x: str, gain: str, cos: str, sin: str) -> str:
    """Each head's norm and rotary turn."""
    given = node.attributes
    depth, turned = given["depth"], given["turned"]
    if given["normalize"]:
        x = d.op("SimplifiedLayerNormalization", x, d.op("Squeeze", gain, [0]), axis=-1, epsilon=given["epsilon"])
    if not turned:
        return x
    front, *back = (x,) if turned == depth else d.several("Split", [x, [turned, depth - turned]], ["", ""], axis=3)
    if given["interleaved"]:
        partners = d.op("Gather", front, np.arange(turned, dtype=np.int64) ^ 1, axis=3)
    else:
        partners = d.op("Concat", *d.several("Split", [front, [turned // 2] * 2], ["", ""], axis=3)[::-1], axis=3)
    parts = (d.op("Mul", part, d.op("Unsqueeze", angle, [2])) for part, angle in [(front, cos), (partners, sin)])
    mixed = d.op("Add", *parts)
    return d.op("Concat", mixed, *back, axis=3) if back else mixed


def _places(d: Draft, positions: str, groups: int) -> str:
    """[batch, time, groups, 3], as ScatterND takes them."""
    batch = d.op("Squeeze", d.op("Shape", positions, end=1))
    rows = d.op("Unsqueeze", d.op("Range", np.array(0, np.int64), batch, np.array(1, np.int64)), [1, 2, 3])
    heads = d.op("Add", d.op("Mul", rows, [1, 0, 0]), np.outer(np.arange(groups, dtype=np.int64), [0, 1, 0]))
    return d.op("Add", heads, d.op("Mul", d.op("Unsqueeze", positions, [2, 3]), [0, 0, 1]))
