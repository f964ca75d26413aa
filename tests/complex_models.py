"""Models with complex numbers, as people write them."""

import math

import torch
from exporting import noise
from torch import nn


def complex_noise(*shape, seed=0):
    return torch.view_as_complex(noise(*shape, 2, seed=seed))


class Several(nn.Module):
    """Gives each function's result under its name, so that one export serves for all."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return {name: function(x) for name, function in self.functions.items()}


class Rotating(nn.Module):
    """A linear recurrent unit. `solve(poles, drives)` gives its states."""

    def __init__(self, solve, width=6, states=5):
        super().__init__()
        self.solve = solve
        self.rates = nn.Parameter(torch.complex(-noise(states).exp() / 20, noise(states, seed=1)))
        self.into, self.out = nn.Parameter(complex_noise(states, width)), nn.Parameter(complex_noise(states, width))

    def forward(self, x):
        drives = x.to(torch.complex64) @ self.into.T
        return (self.solve(self.rates.exp(), drives) @ self.out).real + x


def step_by_step(poles, drives):
    h, states = torch.zeros(len(drives), len(poles)), []
    for t in range(drives.shape[1]):
        h = poles * h + drives[:, t]
        states.append(h)
    return torch.stack(states, 1)


def by_fft(x, kernel, size=lambda length: 2 * length):
    length = x.shape[-1]
    spectrum = torch.fft.rfft(x, n=size(length)) * torch.fft.rfft(kernel, n=size(length))
    return torch.fft.irfft(spectrum, n=size(length))[..., :length]


def vandermonde(model, steps):
    return 2 * torch.einsum("hn,hnl->hl", model.weights, (model.rates[..., None] * steps).exp()).real


class LongConvolution(nn.Module):
    """A diagonal state-space layer, as a convolution with the kernel that `kernel(self, steps)` gives."""

    def __init__(self, kernel=vandermonde, convolve=by_fft, width=6, modes=4):
        super().__init__()
        self.kernel, self.convolve = kernel, convolve
        frequencies = math.pi * torch.arange(modes) * noise(width, 1).sigmoid() / 10
        self.rates = nn.Parameter(torch.complex(-noise(width, modes).exp() / 100, frequencies))
        self.weights = nn.Parameter(complex_noise(width, modes))

    def forward(self, x):
        return self.convolve(x.mT, self.kernel(self, torch.arange(x.shape[1]))).mT + x
