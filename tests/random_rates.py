"""Random stacks of layers that change the rate, pad or look ahead, and the ways to feed them."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

CHANNELS = 2


class Stack(nn.Module):
    def __init__(self, dice: random.Random, kinds, depth: int):
        super().__init__()
        self.parts = nn.ModuleList()
        self.layers = [dice.choice(kinds)(dice, self.parts.append) for _ in range(depth)]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def convolution(dice, keep):
    width, stride, dilation = dice.randint(1, 5), dice.choice([1, 1, 2, 3]), dice.choice([1, 1, 2])
    keep(layer := nn.Conv1d(CHANNELS, CHANNELS, width, stride, dice.randint(0, width), dilation))
    return layer


def transposed(dice, keep):
    width, stride = dice.randint(1, 6), dice.choice([1, 2, 2, 3])
    crop, extra = dice.randint(0, (width - 1) // 2), dice.randrange(stride)
    keep(layer := nn.ConvTranspose1d(CHANNELS, CHANNELS, width, stride, crop, extra))
    return layer


def pooling(dice, keep):
    width, stride, ceil = dice.randint(2, 4), dice.randint(1, 2), dice.random() < 0.3
    pad = dice.randint(0, width // 2)
    if dice.random() < 0.5:
        return lambda x: F.max_pool1d(x, width, stride, pad, ceil_mode=ceil)
    counts_pad = dice.random() < 0.5
    return lambda x: F.avg_pool1d(x, width, stride, pad, ceil, counts_pad)


def padding(dice, keep):
    sides, mode = (dice.randint(0, 3), dice.randint(0, 3)), dice.choice(["reflect", "replicate", "constant"])
    return lambda x: F.pad(x, sides, mode, 0.5 if mode == "constant" else None)


def to_a_multiple(dice, keep):
    period, mode = dice.randint(2, 3), dice.choice(["reflect", "replicate", "constant"])
    return lambda x: F.pad(x, (1, -x.shape[2] % period), mode)


def crop(dice, keep):
    start, dropped, step = dice.randint(0, 3), dice.randint(0, 2), dice.choice([1, 1, 2])
    return lambda x: x[:, :, start : -dropped or None : step].tanh()


def repetition(dice, keep):
    return dice.choice([lambda x: F.interpolate(x, scale_factor=2), lambda x: x.repeat_interleave(3, 2)])


def interpolation(dice, keep):
    scale, mode = dice.choice([0.25, 0.5, 2, 4]), dice.choice(["linear", "linear", "nearest", "nearest-exact"])
    return lambda x: F.interpolate(x, scale_factor=scale, mode=mode)


def framing(dice, keep):
    width, stride = dice.randint(2, 7), dice.randint(1, 3)
    keep(mix := nn.Linear(width, 1))
    return lambda x: mix(x.unfold(2, width, stride))[..., 0]


def overlap_add(dice, keep):
    width, stride = dice.randint(2, 5), dice.randint(1, 3)
    keep(spread := nn.Conv1d(CHANNELS, CHANNELS * width, 1))
    return lambda x: F.fold(spread(x), (1, (x.shape[2] - 1) * stride + width), (1, width), stride=(1, stride))[:, :, 0]


def skip_between_rates(dice, keep):
    factor = dice.randint(2, 3)
    keep(down := nn.Conv1d(CHANNELS, CHANNELS, 2 * factor + 1, factor, factor))
    keep(up := nn.ConvTranspose1d(CHANNELS, CHANNELS, 2 * factor, factor))
    return lambda x: x + up(down(x).tanh())[:, :, : x.shape[2]]


def recurrence(dice, keep):
    keep(cell := dice.choice([nn.GRU, nn.LSTM])(CHANNELS, CHANNELS, batch_first=True))
    return dice.choice([lambda x: cell(x.mT)[0].mT, lambda x: x.cumsum(2) / 8])


def positions(dice, keep):
    return lambda x: x + torch.arange(x.shape[2]).mul(0.1).sin()


def attention(dice, keep):
    window, ahead, block = dice.choice([None, 2, 5]), *dice.choice([(0, 1), (0, 1), (2, 1), (0, 3)])
    keep(mix := nn.Linear(CHANNELS, 3 * CHANNELS))

    def attend(x):
        places = torch.arange(x.shape[2]) // block
        age = places[:, None] - places
        seen = (age >= -ahead) & (age < window) if window else age >= -ahead
        return x + F.scaled_dot_product_attention(*mix(x.mT)[:, None].chunk(3, -1), seen)[:, 0].mT

    return attend


WINDOWS = [convolution, transposed, framing, overlap_add]
KINDS = [*WINDOWS, pooling, padding, to_a_multiple, crop, repetition, skip_between_rates, recurrence, positions]
KINDS += [interpolation, attention]


def random_stack(seed, kinds=KINDS):
    torch.manual_seed(seed)
    dice = random.Random(seed)
    return Stack(dice, kinds, dice.randint(2, 4)).eval(), dice


def fed(stream, x, cuts, axis=2):
    """The results of each chunk, and then of the flush."""
    return [*(stream.feed(chunk) for chunk in np.split(np.asarray(x), cuts, axis)), stream.flush()]


def random_cuts(dice, length):
    return sorted(dice.sample(range(1, length), dice.randint(0, min(length - 1, 12))))
