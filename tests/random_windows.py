"""Random convolutions, poolings, paddings and interpolations of any rank, as functions of x [batch, 4, ...].

Time is one of the spatial axes. A `timing` says what a layer does along it.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

CHANNELS = 4
IDLE, PADDED, CHOPPED, FREE = "leaves time alone", "pads in front", "pads both ends and chops", "does anything"


class Axis(NamedTuple):
    width: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def reach(self):
        return self.dilation * (self.width - 1)


def any_axis(dice, dilates, is_pool):
    width, dilation = dice.randint(1, 3), dice.randint(1, 1 + dilates)
    return Axis(width, dice.randint(1, 3), dilation, dice.randint(0, width // 2 if is_pool else 2))


def axes_for(dice, rank, time, timing, dilates=True, is_pool=False):
    axes = [any_axis(dice, dilates, is_pool) for _ in range(rank)]
    if timing != FREE:
        causal = Axis(dice.randint(2, 3), 1, dice.randint(1, 1 + dilates))
        if timing == CHOPPED:
            causal = Axis(2, padding=1) if is_pool else causal._replace(padding=causal.reach)
        axes[time] = Axis() if timing == IDLE else causal
    return axes


def made_causal(layer, dice, rank, time, timing, reach):
    mode = dice.choice(["constant", "constant", "replicate"])
    pads = [0, 0] * (rank - 1 - time) + [reach, 0] + [0, 0] * time
    if timing == PADDED:
        return lambda x: layer(F.pad(x, pads, mode))
    return (lambda x: layer(x).narrow(2 + time, 0, x.shape[2 + time])) if timing == CHOPPED else layer


def weights(dice, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(dice.getrandbits(30)))


def convolution(dice, rank, time, timing):
    axes, groups = axes_for(dice, rank, time, timing), dice.choice([1, 2, 4])
    widths, strides, dilations, padding = zip(*axes, strict=True)
    given = {"weight": weights(dice, 4, CHANNELS // groups, *widths), "bias": weights(dice, 4), "groups": groups}
    layer = partial(getattr(F, f"conv{rank}d"), stride=strides, dilation=dilations, padding=padding, **given)
    return made_causal(layer, dice, rank, time, timing, axes[time].reach), axes


def transposed(dice, rank, time, timing):
    axes, groups = axes_for(dice, rank, time, timing), dice.choice([1, 2, 4])
    extra = [dice.randrange(max(axis.stride, axis.dilation)) for axis in axes]
    if timing != FREE:
        axes[time], extra[time] = axes[time]._replace(padding=axes[time].reach - axes[time].padding), 0
    widths, strides, dilations, padding = zip(*axes, strict=True)
    given = {"weight": weights(dice, CHANNELS, 2, *widths), "bias": weights(dice, 2 * groups), "groups": groups}
    given |= {"stride": strides, "dilation": dilations, "padding": padding, "output_padding": extra}
    layer = partial(getattr(F, f"conv_transpose{rank}d"), **given)
    return made_causal(layer, dice, rank, time, timing, axes[time].reach), (axes, extra)


def average(dice, rank, time, timing):
    axes = axes_for(dice, rank, time, timing, dilates=False, is_pool=True)
    widths, strides, _, padding = zip(*axes, strict=True)
    options = [dice.random() < 0.5, dice.random() < 0.5, *[dice.choice([None, None, 5])] * (rank > 1)]

    def layer(x):
        return getattr(F, f"avg_pool{rank}d")(x, widths, strides, padding, *options)

    return made_causal(layer, dice, rank, time, timing, axes[time].reach), (axes, options)


def largest(dice, rank, time, timing):
    axes, ceil = axes_for(dice, rank, time, timing, is_pool=True), dice.random() < 0.5
    widths, strides, dilations, padding = zip(*axes, strict=True)
    indices = dice.random() < 0.5 and (timing == FREE or time == 0)  # a later axis would multiply by the length

    def layer(x):
        found = getattr(F, f"max_pool{rank}d")(x.round(), widths, strides, padding, dilations, ceil, indices)
        return torch.cat([found[0], found[1] % 7], 1) if indices else found

    return made_causal(layer, dice, rank, time, timing, axes[time].reach), (axes, ceil, indices)


def adaptive(dice, rank, time, timing):
    counts, kind = [dice.choice([1, 2, 3, 4, 11]) for _ in range(rank)], dice.choice(["avg", "max", "indices"])

    def layer(x):
        sizes = [x.shape[2 + axis] if axis == time and timing != FREE else n for axis, n in enumerate(counts)]
        if kind == "indices" and (timing == FREE or time == 0):
            return getattr(F, f"adaptive_max_pool{rank}d")(x.round(), sizes, True)[1] % 7
        return getattr(F, f"adaptive_{'avg' if kind == 'avg' else 'max'}_pool{rank}d")(x, sizes)

    return layer, (counts, kind)


def unfolded(dice, rank, time, timing):
    axes = axes_for(dice, rank, time, PADDED if timing == CHOPPED and rank != 2 else timing)
    widths, strides, dilations, padding = zip(*axes, strict=True)

    def by_windows(x):
        for place, axis in enumerate(axes):
            x = x.unfold(2 + place, axis.reach + 1, axis.stride)
        return x.flatten(2 + rank)

    def by_columns(x):
        sizes = [(n + 2 * a.padding - a.reach - 1) // a.stride + 1 for n, a in zip(x.shape[2:], axes, strict=True)]
        return F.unfold(x, widths, dilations, padding, strides).unflatten(2, sizes)

    timing = PADDED if timing == CHOPPED and rank != 2 else timing
    return made_causal(by_columns if rank == 2 else by_windows, dice, rank, time, timing, axes[time].reach), axes


def folded(dice, rank, time, timing):
    axes = axes_for(dice, 2, min(time, 1), timing)
    if rank != 2:
        return unfolded(dice, rank, time, timing)
    if timing != FREE:
        axes[time] = axes[time]._replace(padding=axes[time].reach - axes[time].padding)
    widths, strides, dilations, padding = zip(*axes, strict=True)
    spread, spare = weights(dice, 2 * math.prod(widths), CHANNELS), [dice.randrange(axis.stride) for axis in axes]

    def layer(x):
        each = zip(x.shape[2:], axes, spare, strict=True)
        sizes = [(n - 1) * a.stride + a.reach + 1 - 2 * a.padding + more for n, a, more in each]
        return F.fold(spread @ x.flatten(2), sizes, widths, dilations, padding, strides)

    return made_causal(layer, dice, rank, time, timing, axes[time].reach), (axes, spare)


def padded(dice, rank, time, timing):
    sides = [[dice.randint(-1, 3), dice.randint(-1, 3)] for _ in range(rank)]
    if timing != FREE:
        sides[time] = [0, 0]
    mode = dice.choice(["constant", "reflect", "replicate", "circular"])
    return partial(F.pad, pad=[side for pair in reversed(sides) for side in pair], mode=mode), (sides, mode)


def interpolated(dice, rank, time, timing):
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    mode = dice.choice(["nearest", "nearest-exact", "area", linear, linear, *["bicubic"] * (rank == 2)])
    options = {"mode": mode}
    if mode in (linear, "bicubic"):
        options |= {"align_corners": dice.random() < 0.4, "antialias": rank == 2 and dice.random() < 0.4}
    scales = [dice.choice([0.5, 2 / 3, 1.0, 1.125, 1.5, 2.0, 2.125, 3.0]) for _ in range(rank)]
    counts = [dice.choice([1, 3, 7, 12, 18]) for _ in range(rank)]
    if timing != FREE:
        scales[time] = 1.0
    if dice.random() < 0.5:
        options |= {"scale_factor": scales, "recompute_scale_factor": dice.random() < 0.2}
        return partial(F.interpolate, **options), options

    def layer(x):
        sizes = [x.shape[2 + axis] if axis == time and timing != FREE else n for axis, n in enumerate(counts)]
        return F.interpolate(x, sizes, **options)

    return layer, (counts, options)


KINDS = [convolution, transposed, average, largest, adaptive, unfolded, folded, padded, interpolated]


class Layers(torch.nn.Module):
    """One output for each of `count` layers of each kind. `settings` describes them."""

    def __init__(self, dice, rank, time, timings, count=1, kinds=KINDS):
        super().__init__()
        drawn = [(kind, dice.choice(timings)) for kind in kinds for _ in range(count)]
        made = [kind(dice, rank, time, timing) for kind, timing in drawn]
        self.layers = [layer for layer, _ in made]
        self.settings = [f"{k.__name__} {t}: {about}" for (k, t), (_, about) in zip(drawn, made, strict=True)]

    def forward(self, x):
        return [layer(x) for layer in self.layers]
