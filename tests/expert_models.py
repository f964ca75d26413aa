"""One mixture of experts, in the ways that people write it. x is [batch, time, width]."""

import torch
from torch import nn
from torch.nn import functional as F


class Mixture(nn.Module):
    """A running sum comes first, so that a stream has a state to keep."""

    def __init__(self, form, count=4, top=2, width=8, hidden=12):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.count, self.top = form, count, top
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width)) for _ in range(count)
        )
        self.up = nn.Parameter(torch.randn(count, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)

    def forward(self, x):
        x = x + 0.1 * x.cumsum(1).tanh()
        return x + self.form(self, x).view_as(x)

    def route(self, x):
        scores, ids = self.router(x).topk(self.top)
        return scores.softmax(-1), ids

    def gates(self, x):
        weights, ids = self.route(x)
        return x.new_zeros(*x.shape[:-1], self.count).scatter(-1, ids, weights)


def where_and_index_add(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        rows, slots = torch.where(ids == e)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return out


def where_and_plus(m, x):
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        rows, steps, slots = (ids == e).nonzero(as_tuple=True)
        if rows.numel() == 0:
            continue
        out[rows, steps] += weights[rows, steps, slots, None] * expert(x[rows, steps])
    return out


def masks(m, x):
    gates, ids, out = m.gates(x), m.route(x)[1], torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        mask = (ids == e).any(-1)
        if not mask.any():
            continue
        out[mask] += expert(x[mask]) * gates[..., e][mask].unsqueeze(-1)
    return out


def slot_by_slot(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    for slot in range(m.top):
        for e in range(m.count):
            mask = ids[:, slot] == e
            if mask.sum() > 0:
                out[mask] += weights[mask, slot : slot + 1] * m.experts[e](x[mask])
    return out


def overwriting(m, x):
    weights, ids = m.route(x.flatten(0, 1))
    copies = x.flatten(0, 1).repeat_interleave(m.top, 0)
    out = torch.empty_like(copies)
    for e, expert in enumerate(m.experts):
        out[ids.flatten() == e] = expert(copies[ids.flatten() == e])
    return (out.view(*weights.shape, -1) * weights[..., None]).sum(1)


def over_the_hit(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    chosen = F.one_hot(ids, m.count).permute(2, 1, 0)
    for e in (chosen.sum((1, 2)) > 0).nonzero():
        slots, rows = torch.where(chosen[e[0]])
        out.index_add_(0, rows, F.silu(x[rows] @ m.up[e[0]]) @ m.down[e[0]] * weights[rows, slots, None])
    return out


def over_the_unique(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    for e in ids.unique().tolist():
        rows, slots = torch.where(ids == e)
        out.index_add_(0, rows, m.experts[e](x[rows]) * weights[rows, slots, None])
    return out


def gathered_weights(m, x):
    weights, ids = m.route(x)
    hidden = F.silu(torch.einsum("btd,btkdh->btkh", x, m.up[ids]))
    return torch.einsum("btkd,btk->btd", torch.einsum("btkh,btkhd->btkd", hidden, m.down[ids]), weights)


def sorted_and_split(m, x):
    x = x.flatten(0, 1)
    weights, ids = m.route(x)
    order = ids.flatten().argsort()
    parts = x[order // m.top].split(ids.flatten().bincount(minlength=m.count).tolist())
    results = torch.cat([expert(part) for expert, part in zip(m.experts, parts, strict=True)])
    return (results[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


def sorted_and_sliced(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out, start = m.route(x), torch.zeros_like(x), 0
    order = ids.flatten().argsort()
    for expert, end in zip(m.experts, F.one_hot(ids, m.count).sum((0, 1)).cumsum(0).tolist(), strict=True):
        own, start = order[start:end], end
        out.index_add_(0, own // m.top, expert(x[own // m.top]) * weights.view(-1, 1)[own])
    return out


def dense_sum(m, x):
    gates = m.gates(x)
    return sum(gates[..., e, None] * expert(x) for e, expert in enumerate(m.experts))


def dense_stack(m, x):
    return (torch.stack([expert(x) for expert in m.experts], -1) * m.gates(x)[..., None, :]).sum(-1)


def dense_einsum(m, x):
    scores, ids = m.router(x).topk(m.top)
    gates = x.new_full((*x.shape[:2], m.count), -torch.inf).scatter(-1, ids, scores).softmax(-1)
    results = torch.einsum("bteh,ehd->bted", F.silu(torch.einsum("btd,edh->bteh", x, m.up)), m.down)
    return torch.einsum("bte,bted->btd", gates, results)


def dense_by_index(m, x):
    gates, out = m.gates(x), 0
    for e in range(m.count):
        out = out + gates[..., e : e + 1] * (F.silu(x @ m.up[e]) @ m.down[e])
    return out


def dense_then_gathered(m, x):
    weights, ids = m.route(x)
    results = torch.stack([expert(x) for expert in m.experts], 2)
    return (results.gather(2, ids[..., None].expand(-1, -1, -1, x.shape[-1])) * weights[..., None]).sum(2)


def over_a_threshold(m, x):
    """A token may have any number of experts, or none."""
    scores, out = m.router(x).sigmoid(), torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        mask = scores[..., e] > 0.55
        out[mask] += expert(x[mask]) * (scores[..., e : e + 1][mask] - 0.55)
    return out


def with_a_capacity(m, x):
    x = x.flatten(0, 1)
    (weights, ids), out = m.route(x), torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        rows, slots = (part[:5] for part in torch.where(ids == e))
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return out


FORMS = [
    where_and_index_add,
    where_and_plus,
    masks,
    slot_by_slot,
    overwriting,
    over_the_hit,
    over_the_unique,
    gathered_weights,
    sorted_and_split,
    sorted_and_sliced,
    dense_sum,
    dense_stack,
    dense_einsum,
    dense_by_index,
    dense_then_gathered,
    over_a_threshold,
]
