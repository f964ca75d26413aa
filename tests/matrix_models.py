"""Steps of matrix states as people spell them. Each takes the state and one step's parts, and gives the next and y."""

import random

import torch
from torch import einsum

HEADS, KEYS, VALUES = 2, 4, 4  # square, so that no axis can be told by its size
NAMES = ("q", "k", "v", "a", "b", "w", "g", "beta")


class Parts:
    """One step's vectors. The decays w and g, and the rate beta, lie between 0 and 1."""

    def __init__(self, values, bonus):
        self.values, self.u = values, bonus

    def __getattr__(self, name):
        if name not in NAMES:
            raise AttributeError(name)
        part = self.values[:, NAMES.index(name), :, : 1 if name in ("g", "beta") else KEYS]
        return part + 0.5 if name in ("w", "g", "beta") else part


class Mixer(torch.nn.Module):
    def __init__(self, step, first=lambda batch: torch.zeros(batch, HEADS, KEYS, VALUES)):
        super().__init__()
        self.step, self.first = step, first
        self.parts, self.bonus = torch.nn.Linear(6, HEADS * 8 * KEYS), torch.nn.Parameter(torch.randn(HEADS, KEYS))

    def forward(self, x):
        parts = self.parts(x).unflatten(-1, (8, HEADS, KEYS)).sin() / 2
        state, outputs = self.first(x.shape[0]), []
        for t in range(x.shape[1]):
            state, y = self.step(state, Parts(parts[:, t], self.bonus))
            outputs.append(y)
        return torch.stack(outputs, 1)


def outer(x, y):
    return x[..., :, None] * y[..., None, :]


def read(S, x):
    return (S * x[..., None]).sum(-2)


def then_read(update):
    def step(S, p):
        S = update(S, p)
        return S, read(S, p.q)

    return step


def transposed_retention(S, p):
    S = torch.tensor([0.9, 0.5]).view(2, 1, 1) * S + einsum("bhv,bhk->bhvk", p.v, p.k) / 2
    return S, (S @ p.q[..., None]).squeeze(-1)


def rwkv6(S, p):
    kv = p.k[..., None] @ p.v[..., None, :]
    return kv + p.w[..., None] * S, (p.q[..., None, :] @ (p.u[..., None] * kv + S)).flatten(1)


def rwkv7(S, p):
    S = S * p.w[..., None, :] + S @ (p.a[..., None] @ p.b[..., None, :]) + p.v[..., None] @ p.k[..., None, :]
    return S, S @ p.q[..., None]


def gated_delta(S, p):
    S = S * p.g[..., None]
    S = S + outer(p.k, (p.v - einsum("bhkv,bhk->bhv", S, p.k)) * p.beta)
    return S, einsum("bhk,bhkv->bhv", p.q / 2, S).tanh()


def kda(S, p):
    S = S * p.w[..., None]
    return S + outer(p.beta * p.k, p.v - read(S, p.k))


def householder(S, p):
    return (torch.eye(KEYS) - p.beta[..., None] * outer(p.k, p.k)) @ S + p.beta[..., None] * outer(p.k, p.v)


def heads_in_the_batch(S, p):
    q, k, v = (x.reshape(-1, 1, KEYS) for x in (p.q, p.k, p.v))
    flat = S.view(-1, KEYS, VALUES)
    flat = torch.baddbmm(flat, k.mT, (v - torch.bmm(k, flat)) * p.beta.reshape(-1, 1, 1))
    return flat.view(S.shape), torch.bmm(q, flat).view(p.v.shape)


def shared_keys(S, p):
    S = p.g[..., None] * S + outer(p.k[:, :1], p.v)
    return S, read(S, p.q[:, :1])


def mlstm(state, p):
    C, n, m = state
    peak = torch.maximum(p.g.log() + m, p.beta)
    forget, write = (p.g.log() + m - peak).exp(), (p.beta - peak).exp()
    C, n = forget[..., None] * C + write[..., None] * outer(p.k, p.v), forget * n + write * p.k
    return (C, n, peak), read(C, p.q) / torch.maximum((n * p.q).sum(-1, keepdim=True).abs(), (-peak).exp())


def two_layers(states, p):
    first, y = gated_delta(states[0], p)
    second = p.w[..., None] * states[1] + outer(p.k, y)
    return (first, second), read(second, y)


def zeros(*shapes):
    return lambda batch: tuple(torch.zeros(batch, HEADS, *shape) for shape in shapes)


# Each with the op's feedback, per_key, per_value and reads_past.
FITS = {
    "linear attention": (then_read(lambda S, p: S + outer(p.k, p.v)), (0, 0, 0, 0)),
    "gated linear attention": (then_read(lambda S, p: p.w[..., None] * S + outer(p.k, p.v)), (0, 1, 0, 0)),
    "a diagonal matrix": (then_read(lambda S, p: torch.diag_embed(p.w) @ S - outer(p.k, p.v)), (0, 1, 0, 0)),
    "transposed retention": (transposed_retention, (0, 0, 0, 0)),
    "shared keys": (shared_keys, (0, 0, 0, 0)),
    "RWKV-6": (rwkv6, (0, 1, 0, 1)),
    "RWKV-7": (rwkv7, (2, 1, 0, 0)),
    "gated delta rule": (gated_delta, (1, 0, 0, 0)),
    "KDA": (then_read(kda), (1, 1, 0, 0)),
    "Householder": (then_read(householder), (1, 0, 0, 0)),
    "a rate for each value": (then_read(lambda S, p: S + outer(p.k, p.w * (p.v - read(S, p.k)))), (1, 0, 1, 0)),
    "heads in the batch": (heads_in_the_batch, (1, 0, 0, 0)),
}


def two_queries(S, p):
    S = S + outer(p.k, p.v)
    return S, read(S, p.q) + read(S, p.a)


def returned(S, p):
    S = S + outer(p.k, p.v - read(S, p.k))
    return S, read(S, p.q) + S[:, :, 0]


NEAR_MISSES = {
    "a decay along the values": then_read(lambda S, p: p.w[..., None, :] * S + outer(p.k, p.v)),
    "a read along the values": then_read(lambda S, p: S + outer(p.k, p.v - read(S.mT, p.k))),
    "a transpose in each step": then_read(lambda S, p: S.mT / 2 + outer(p.k, p.v)),
    "a bent error": then_read(lambda S, p: S + outer(p.k, (p.v - read(S, p.k)).tanh())),
    "a clamp": then_read(lambda S, p: (S + outer(p.k, p.v)).clamp(-99, 99)),
    "two keys": then_read(lambda S, p: S + outer(p.k, p.v) + outer(p.a, p.w)),
    "a square of the state": then_read(lambda S, p: S / 2 + outer(p.k, p.v - read(S, p.k) * read(S, p.b) / 9)),
    "a sum over heads": then_read(lambda S, p: S / 2 + outer(p.k, p.v - read(S, p.b).sum(1, keepdim=True))),
    "a triangle for the identity": then_read(lambda S, p: torch.ones(KEYS, KEYS).tril() / 5 @ S + outer(p.k, p.v)),
    "two queries": two_queries,
    "a row of the state": returned,
}


def generated(seed):
    """A step of a random kind, spelt at random, on a state whose axes lie in any order."""
    dice = random.Random(seed)
    order = "b" + "".join(dice.sample("hkv", 3))
    decay, feedback = dice.choice([None, "g", "w", "constant"]), dice.choice([None, "k", "b"])
    reads_decayed, reads_past, rate = dice.random() < 0.5, dice.random() < 0.3, dice.choice(["beta", "w"])
    spellings = [dice.randrange(3) for _ in range(4)]

    def spread(x, axes):
        return einsum(f"{axes}->{''.join(axis for axis in order if axis in axes)}", x)[
            tuple(slice(None) if axis in axes else None for axis in order)
        ]

    def product(key, value, spelling):
        if spelling == 0:
            return einsum(f"bhkv->{order}", key[..., None] @ value[..., None, :])
        return einsum(f"bhk,bhv->{order}", key, value) if spelling == 1 else spread(value, "bhv") * spread(key, "bhk")

    def contracted(S, key, spelling):
        if spelling == 0:
            return (einsum(f"{order}->bhvk", S) @ key[..., None])[..., 0]
        return einsum(f"{order},bhk->bhv", S, key) if spelling == 1 else read(einsum(f"{order}->bhkv", S), key)

    def step(past, p):
        S = past if decay is None else past * 0.75 if decay == "constant" else spread(getattr(p, decay), "bhk") * past
        erased = getattr(p, rate) * contracted(S if reads_decayed else past, p.k, spellings[0]) / 2
        S = product(p.k, p.v - erased if feedback == "k" else p.v, spellings[1]) + S
        S = S - product(p.b, erased, spellings[2]) if feedback == "b" else S
        return S, contracted(past if reads_past else S, p.q, spellings[3])

    sizes = {"h": HEADS, "k": KEYS, "v": VALUES}
    return Mixer(step, lambda batch: torch.zeros(batch, *(sizes[axis] for axis in order[1:])))
