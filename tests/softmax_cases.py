"""Inputs for SoftmaxAttention, and what it should give, computed a query at a time in float64."""

import numpy as np

PLAIN = {"heads": 6, "groups": 2, "depth": 20, "width": 7, "normalize": 0, "turned": 0, "interleaved": 0}
PLAIN |= {"causal": 0, "window": 0, "cached": 0, "capped": 0, "biased": 0, "sunk": 0, "guarded": 0, "rounded": 0}
PLAIN |= {"cache_type": 1, "epsilon": 1e-5, "scale": 0.25, "cap": 3.0, "fill": -1e9}


def op_name(settings):
    return "SoftmaxAttention" if settings["cache_type"] == 1 else "HalfCacheAttention"


def cache_type(settings):
    return np.float32 if settings["cache_type"] == 1 else np.float16


def softmax_inputs(settings, batch, queries, keys=None, starts=0, capacity=1, bias_axes=(1, 1, 1), seed=0):
    """`starts` are the rows' first positions, and `bias_axes` says along which of its first axes the bias varies."""
    rng, keys = np.random.default_rng(seed), queries if keys is None else keys
    heads, groups, depth, width, turned = (settings[key] for key in ("heads", "groups", "depth", "width", "turned"))
    cached = settings["cached"]
    leading = [size if varies else 1 for size, varies in zip((batch, heads, queries), bias_axes, strict=True)]
    shapes = {
        "q": (batch, queries, heads * depth),
        "k": (batch, keys, groups * depth),
        "v": (batch, keys, groups * width),
        "gains": (2, depth if settings["normalize"] else 1),
        **dict.fromkeys(("cos", "sin"), (batch, queries, turned) if turned else (1, 1, 1)),
        "bias": (*leading, capacity if cached else keys) if settings["biased"] else (1, 1, 1, 1),
        "sinks": (heads if settings["sunk"] else 1,),
        "past_keys": (batch if cached else 1, groups, capacity, depth),
        "past_values": (batch if cached else 1, groups, capacity, width),
    }
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    if settings["biased"] == 2:
        inputs["bias"][inputs["bias"] > 0.5] = settings["fill"]
    inputs |= {name: inputs[name].astype(cache_type(settings)) for name in ("past_keys", "past_values")}
    positions = np.broadcast_to(starts, batch)[:, None] + np.arange(queries) if cached else np.zeros((1, 1))
    return inputs | {"positions": positions.astype(np.int64)}


def _prepared(x, gain, cos, sin, settings):
    x, turned = x.reshape(*x.shape[:2], x.shape[2] // settings["depth"], settings["depth"]), settings["turned"]
    if settings["normalize"]:
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + settings["epsilon"]) * gain
    if not turned:
        return x
    partners = np.arange(turned) ^ 1 if settings["interleaved"] else np.roll(np.arange(turned), turned // 2)
    return np.concatenate([x[..., :turned] * cos[:, :, None] + x[..., partners] * sin[:, :, None], x[..., turned:]], -1)


@np.errstate(all="ignore")
def softmax_reference(inputs, settings):
    x = {name: value.astype(np.float64) for name, value in inputs.items()}
    q, k = (_prepared(x[name], gain, x["cos"], x["sin"], settings) for name, gain in zip("qk", x["gains"], strict=True))
    (batch, queries, heads, _), groups, width = q.shape, settings["groups"], settings["width"]
    v = x["v"].reshape(*k.shape[:3], width)
    if cache_type(settings) is np.float16:
        k, v = k.astype(np.float16), v.astype(np.float16)
    keys, values = (x["past_keys"], x["past_values"]) if settings["cached"] else (k.swapaxes(1, 2), v.swapaxes(1, 2))
    capacity, group = keys.shape[2], np.arange(heads) // (heads // groups)
    bias = np.broadcast_to(x["bias"], (batch, heads, queries, capacity))
    out, peaks = np.zeros((batch, queries, heads, width)), np.zeros((batch, queries, heads))
    for row, query in np.ndindex(batch, queries):
        step = inputs["positions"][row, query] if settings["cached"] else query
        if settings["cached"]:
            keys[row, :, step % capacity], values[row, :, step % capacity] = k[row, query], v[row, query]
        first = max(step + 1 - settings["window"], 0) if settings["window"] else 0
        slots = np.arange(first, step + 1 if settings["causal"] else capacity) % max(capacity, 1)
        scores = np.einsum("hd,hkd->hk", q[row, query], keys[row][:, slots][group]) * settings["scale"]
        scores = settings["cap"] * np.tanh(scores) if settings["capped"] else scores
        if settings["biased"]:
            own = bias[row, :, query][:, slots]
            scores = np.where((own == np.float32(settings["fill"])) & (settings["biased"] == 2), own, scores + own)
        peaks[row, query] = scores.max(1, initial=-np.inf)
        scores = np.concatenate([scores, x["sinks"][:, None]], 1) if settings["sunk"] else scores
        top = scores.max(1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - top) / np.exp(scores - top).sum(1, keepdims=True)
        weights = np.where((top == -np.inf) & settings["guarded"], 0, weights)
        out[row, query] = np.einsum("hk,hkw->hw", weights[:, : len(slots)], values[row][:, slots][group])
    return [out.reshape(batch, queries, heads * width), peaks, x["past_keys"], x["past_values"]]
