"""Steps of loops that use less common operations. Each takes the module, an input and a state, all of width 8."""

import torch
from torch import nn
from torch.nn import functional as F

STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


class Looped(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.step, self.mix, self.table = STEPS[name], nn.Linear(8, 8), nn.Parameter(torch.randn(12, 8))

    def forward(self, x):
        h, outputs = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = self.step(self, x[:, t], h)
            outputs.append(h)
        return torch.stack(outputs, 1)


@step
def codebook(m, x, h):
    return F.embedding(((x + 0.3 * h) @ m.table.T).argmin(-1), m.table)


@step
def best_path(m, x, h):
    best, source = (h[:, :, None] + m.mix.weight).max(1)
    return 0.5 * best + x.gather(1, source) + 0.1 * source


@step
def winner(m, x, h):
    return F.one_hot((m.mix(h) + x).argmax(-1), 8).float() + 0.5 * h


@step
def straight_through(m, x, h):
    soft = (m.mix(h) + x).softmax(-1)
    return torch.zeros_like(soft).scatter(-1, soft.argmax(-1, keepdim=True), 1.0) + 0.5 * soft


@step
def sparse(m, x, h):
    scores = m.mix(h) + x
    return torch.tanh(scores) * (scores >= scores.topk(3).values[:, -1:])


@step
def addressing(m, x, h):
    weights = F.cosine_similarity(m.table[None, :8], (x + h)[:, None], dim=-1).softmax(-1)
    shifted = (0.7 * weights + 0.3 * weights.roll(1, -1)) ** (1 + F.softplus(x[:, :1]))
    return shifted / shifted.sum(-1, keepdim=True)


@step
def forward_algorithm(m, x, h):
    return F.log_softmax((h[:, :, None] + m.mix.weight).logsumexp(1) + x, -1)


@step
def activations(m, x, h):
    y = F.gelu(m.mix(h) + x) + F.elu(h) - F.mish(h) + F.hardswish(h) * 0.1 + F.leaky_relu(h, 0.2).sign() * 0.1
    return torch.log1p(y.abs()) - torch.expm1(-h * h) + F.gelu(h, approximate="tanh").clamp(-0.1, 0.1)


@step
def norms(m, x, h):
    y = F.group_norm(m.mix(h) + x, 2) + F.normalize(h + x, dim=-1)
    return F.rms_norm(y, (8,)) / (1 + y.std(-1, keepdim=True))


@step
def products(m, x, h):
    gates = torch.sigmoid(m.mix(h) + x)
    return gates.cumsum(-1) * 0.1 + gates[:, :7].prod(-1, True)


@step
def oscillator(m, x, h):
    return torch.atan2(torch.sin(h + x), 2 + torch.cos(m.mix(h))) + 0.1 * torch.remainder(h.abs() + 1, 0.77)


@step
def convolution(m, x, h):
    return torch.tanh(F.conv1d(h.view(-1, 2, 4), 0.2 * m.table[:2, :6].reshape(2, 2, 3), padding=1).flatten(1) + x)


@step
def attention(m, x, h):
    slots = (h + x).view(-1, 1, 4, 2)
    return F.scaled_dot_product_attention(slots, slots.flip(2), slots, is_causal=True).flatten(1) * 0.5


@step
def rotation(m, x, h):
    state = torch.view_as_complex((h + x).view(-1, 4, 2)) * torch.polar(torch.ones(4), m.table[0, :4])
    return torch.view_as_real(state / (1 + state.abs())).flatten(1)


@step
def written(m, x, h):
    h = h.clone()
    h[:, ::3] = torch.tanh(m.mix(h) + x)[:, :3]
    return h[:, [7, 0, 3, 1, 2, 6, 5, 4]]


@step
def inner_cell(m, x, h):
    weight = m.table[:8].repeat(3, 1) * 0.3
    return torch.gru_cell(x, torch.tanh(m.mix(h)), weight, weight.flip(0), weight[:, 0], weight[:, 1])


@step
def wide(m, x, h):
    return torch.sin(m.mix(h).double() * 0.5).float() + x
