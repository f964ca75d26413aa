"""What each fused op computes, as it is and with one thing changed."""

from generator.draft import lines, under


def _near(draft, exact, *misses):
    return draft.pick(*misses).replace("BOUND", str(draft.bound())) if draft.chance(0.35) else exact


def selective_scan(draft):
    by_head = draft.chance(0.4)
    decay = _near(draft, "(step * A).exp()", "(step * A).clamp(min=-BOUND).exp()", "A.exp()", "(step * A - 0.1).exp()")
    drive = _near(draft, "step * u[:, t] * B[:, t]", "u[:, t] * B[:, t]", "step * step * u[:, t] * B[:, t]")
    state = _near(draft, "h", "h.clamp(-BOUND, BOUND)", "h.masked_fill(u[:, t] > 2, 0)")
    read = _near(draft, "(h * C[:, t]).sum(-1)", "(h * C[:, t]).mean(-1)", "(h * C[:, t]).amax(-1)", "h.sum(-1)")
    after = draft.pick(
        *("y + m.w * x", "(y + m.w * x) * F.silu(z)", "y + m.w * x + x * 0.5", "(y + x * 2) * F.silu(z) * F.silu(x)"),
        *("y * F.silu(z) + m.w * x", "y + z * x", "(y + m.w * x) * F.silu(z[..., :1])", "y + m.w * z", "y"),
    )
    return lines(
        "dt, z = F.softplus(m.gate(x).tanh() + m.w), m.mix(x)",
        "B, C = m.states(x).tanh().chunk(2, -1)",
        *(
            ["u, dt, A = x.unflatten(2, (2, 2, 1)), dt[..., :2, None, None], -m.w[:2, None, None].exp()"]
            if by_head
            else ["u, dt, A = x[..., None], dt[..., None], -m.table[:3].T.exp()"]
        ),
        "B, C = B[:, :, None, None], C[:, :, None, None]" if by_head else "B, C = B[:, :, None], C[:, :, None]",
        "h, ys = x.new_zeros(len(x), *u.shape[2:-1], 3), []",
        under(
            "for t in range(x.shape[1]):", "step = dt[:, t]", f"h = {decay} * {state} + {drive}", f"ys.append({read})"
        ),
        "y = torch.stack(ys, 1).flatten(2)",
        f"return {after}",
    )


def parallel_scan(draft):
    """A function with the name of one that export replaces."""
    if not any(text.startswith("def pscan") for text in draft.definitions):
        bound, count = draft.bound(), draft.count()
        edits = [
            f"h = h.clamp(-{bound}, {bound})",
            f"h = h * 0 if t == {count} else h",
            "h = h.nan_to_num(0.0, 1.0, -1.0)",
        ]
        edit = draft.either([""], edits, 0.7)
        loop = under("for t in range(b.shape[1]):", "h = a[:, t] * h + b[:, t]", edit, "ys.append(h)")
        draft.define("", under("def pscan(a, b):", "h, ys = 0, []", loop, "return torch.stack(ys, 1)"))
    return "return pscan(m.gate(x).sigmoid()[..., None], x[..., None])[..., 0]"


def convolution(draft):
    conv = draft.pick(
        "m.depthwise(F.pad(x.mT, (2, 0)))",
        "m.depthwise(F.pad(x.mT, (2, 0), value=1.0))",
        "m.depthwise(F.pad(x.mT, (2, 0), mode='replicate'))",
        "m.depthwise(F.pad(x.mT, (1, 1)))",
        "m.depthwise(F.pad(x.mT, (0, 2)))",
        "m.depthwise(F.pad(x.mT, (5, 0)))[..., : x.shape[1]]",
        "F.conv1d(x.mT, m.depthwise.weight, padding=2, groups=4)[..., :-2]",
        "F.conv1d(x.mT, m.depthwise.weight, padding=5, groups=4)[..., : x.shape[1]]",
        "F.conv1d(x.mT, m.depthwise.weight, padding=2, groups=4)[..., 1:-1]",
        "F.conv1d(F.pad(x.mT, (4, 0)), m.depthwise.weight, dilation=2, groups=4)",
        "m.dense(F.pad(x.mT, (2, 0)))",
    )
    after = draft.pick("y", "F.silu(y)", "F.silu(F.silu(y))", "F.silu(y) + y", "y * x.sigmoid()")
    return lines(f"y = {conv}.mT", f"return {after}")


def norm(draft):
    square = _near(draft, "x.pow(2)", "x.abs()", "x * x.flip(-1).abs() * x.sign()", "x.clamp(max=BOUND).pow(2)")
    mean = _near(draft, "mean(-1, keepdim=True)", "sum(-1, keepdim=True)", "mean(1, keepdim=True)")
    epsilon = _near(draft, "1e-5", "1e-12", "m.w.abs()", "1.0")
    scaled = draft.pick("x * torch.rsqrt(s + {})", "x / (s + {}).sqrt()", "x / (s.sqrt() + {})").format(epsilon)
    weight = draft.pick("", " * m.w", " * m.w * m.w[:1]", " * (1 + m.w)", " * m.w[:1, None]", " / m.w.exp()")
    return lines(f"s = ({square}).{mean}", f"return {scaled}{weight}")


def log_space_scan(draft):
    decay = _near(draft, "-F.softplus(k)", "k.sigmoid().log()", "-k.abs()", "k.tanh() / 4 - 0.2")
    value = _near(draft, "F.logsigmoid(k) + (x.relu() + 0.5).log()", "x.clamp(max=BOUND)", "(x + 8).log()", "x.tanh()")
    return lines(
        "k = m.gate(x)",
        f"total = ({decay}).cumsum(1)",
        f"return (total + ({value} - total).logcumsumexp(1)).exp()",
    )


def _weighting(draft):
    """A function that export may take for geometric weights, perhaps with a window in a helper."""
    if draft.chance(0.6):
        return f"geometric_weights(logits, order={draft.pick('prefix', 'outward', 'nearest')!r}, normalize=False)"
    edits = [f"z.masked_fill(torch.arange(z.shape[-1]) >= {draft.count()}, -math.inf)", "z.clamp(min=-12)"]
    helper = draft.define("prepared", f"def NAME(z):\n    return {draft.either(['z'], edits, 0.7)}")
    body = f"""
        passed = F.logsigmoid(-{helper}(logits))
        weights = ({helper}(logits).sigmoid() * F.pad(passed, (1, -1)).cumsum(-1).exp())
        return F.normalize(weights, p=1, dim=-1) if normalize else weights
    """
    return draft.define("weigh", under("def NAME(logits, normalize=False):", body.rstrip())) + "(logits)"


def geometric_attention(draft):
    hidden = draft.pick(
        *("j >= i", "j == i", "j > i", "torch.ones(len(i), len(i)).tril(-1) == 0", "(j >= i) | (j < start)"),
        *("(j >= i) | (i - j > {})", "torch.where(j < i, i - j, 9999) > {}", "(j >= i) * 9999 + i - j > {}"),
        *("torch.where(i < {}, j, j + 1) >= i", "j.to(torch.uint8) >= i.to(torch.uint8)", "(j == i) | (j >= {})"),
    )
    draft.largest_count = max(draft.largest_count, 256 * ("uint8" in hidden))
    return lines(
        "q, k, j = m.gate(x).tanh()[:, None] + 2, m.mix(x).tanh()[:, None] / 4 - 0.6, torch.arange(x.shape[1])",
        "i, start = j[:, None], (x[:, :1, :1, None] > 0).long() * 2",
        f"logits = (q @ k.mT).masked_fill({hidden.format(draft.count()) if '{}' in hidden else hidden}, -math.inf)",
        # In PyTorch a NaN value reaches even earlier steps, through their weight of 0. No stream could follow that.
        f"return ({_weighting(draft)} @ torch.where(x.isfinite(), x, 0.0)[:, None])[:, 0]",
    )
