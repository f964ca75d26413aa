"""Code with no loop: branches, slices, writes through aliases, masks, and operations that odd values trip."""

from generator.draft import lines, under


def _counted(draft, text):
    return text.replace("COUNT", draft.count()) if "COUNT" in text else text


def branch(draft):
    usual = ["x.dim() == 3", "x.shape[-1] == 4", "isinstance(x, torch.Tensor)", "not m.training", "torch.is_tensor(x)"]
    unusual = [
        *("len(x) == 1", "x.shape[0] > 1", "x.shape[0] == 5", "x.shape[0] % 2 == 1", "x.squeeze().dim() < 3"),
        *("x.shape[1] == 1", "x.size(1) > 1", "x.numel() == 4", "x.shape[0] * x.shape[1] == 1"),
        *("x.shape[1] > COUNT", "x.shape[1] == COUNT", "x.shape[1] % COUNT == 0", "x.numel() > 4 * COUNT"),
        *("x.shape[1] in {1, COUNT}", "x.shape[0] == x.shape[1]", "len(str(x.shape[1])) > 2"),
        *("f'{x.shape[1]}'.endswith('1')", "type(x.shape[1]) is int", "isinstance(x.shape[1], int)"),
        *("type(x) is torch.Tensor", "type(x).__name__ == 'Tensor'", "x.__class__ is not torch.Tensor"),
        *("torch.compiler.is_compiling()", "not torch.compiler.is_exporting()", "torch.jit.is_tracing()"),
        *("torch.overrides.has_torch_function((x,))", "x.abs().max() > 20"),
    ]
    test = _counted(draft, draft.either(usual, unusual, 0.85))
    draft.largest_count = max(draft.largest_count, 100 * ("str" in test))
    late = "torch.where(torch.arange(x.shape[1])[:, None] < COUNT, x, -x)"
    changed = _counted(draft, late) if draft.chance(0.2) else draft.changed("x")
    return lines(under(f"if {test}:", f"return {changed}"), "return x * 1")


def shift(draft):
    usual = [
        "x + F.pad(x, (0, 0, COUNT, 0))[:, : x.shape[1]]",
        "x - F.pad(x, (0, 0, 1, -1))",
        "x + torch.cat([x[:, :1], x[:, :-1]], 1)",
        "x + F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0))",
        "x + F.pad(x, (0, 0, 0, 2))[:, 2:]",
        "x - x[:, :1]",
        "x - x[:, -1:]",
        "x - x.mean(1, keepdim=True)",
        "x + x.flip(1)",
        "x + x.roll(1, 1)",
        "x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]",
        "torch.cat([x[..., 2:], x[..., :2] * 2], -1)",
        "x * (torch.arange(x.shape[1]) % COUNT != 1)[:, None]",
        "x.masked_fill((torch.arange(x.shape[1]) >= COUNT)[:, None], 0.5)",
        "F.max_pool1d(F.pad(x.mT, (2, 0), value=-1.0), 3, 1).mT",
    ]
    unusual = [
        "torch.cat([x[:, :COUNT] * 2, x[:, COUNT:]], 1)",
        "torch.cat([x[:, :-COUNT] * 2, x[:, -COUNT:]], 1)",
        "x + x[:, -COUNT:].mean(1, keepdim=True)",
        "x + x[:, min(COUNT, x.shape[1] - 1), None]",
        "x + x.roll(COUNT, 1)",
        "x + m.table[: x.shape[1]]",
        "x * m.table[x.shape[1] : x.shape[1] + 1]",
        "x + m.table[: len(x), None]",
        "torch.cat([piece.cumsum(1) for piece in x.split(COUNT, 1)], 1)",
    ]
    return "return " + _counted(draft, draft.either(usual, unusual))


def tensor_slice(draft):
    """An ending."""
    usual = ["x[:, -1]", "x[:, 0]", "x.mean(1)", "x.amax(1)", "x.amin(1)", "x.max(1).values", "x.logsumexp(1)"]
    unusual = [
        *("x[:, -COUNT:]", "x[:, :COUNT]", "x[:, COUNT:]", "x[:, ::COUNT]", "x[:, -COUNT:][:, 0]"),
        *("x[:, :COUNT][:, -1]", "x[:, x.shape[1] // 2]", "x.split(COUNT, 1)[-1].sum(1)", "x.unbind(1)[-COUNT:][0]"),
    ]
    return "return " + _counted(draft, draft.either(usual, unusual, 0.5))


def write_through_an_alias(draft):
    usual = [
        *("y", "y[..., :2]", "y[:, :, 1]", "y[:, 0]", "y.mT", "y.unflatten(2, (2, 2))", "y.detach()"),
        *("y.chunk(2, -1)[1]", "y.unbind(2)[0]", "y.clone()", "y.to(y.dtype)", "y[:, 1:]", "y[None]"),
    ]
    unusual = [
        *("y.data", "torch.as_tensor(y)", "torch.asarray(y)", "y[:, COUNT:]", "y[:, -COUNT:]", "y[:, ::2]", "y[0]"),
        *("y.mT.reshape(-1)", "y.mT.contiguous()", "y.transpose(0, 1).contiguous()", "y.squeeze()", "y.flatten()"),
        "y.contiguous()",
        *("torch.from_numpy(y.numpy())", "y.as_strided(y.shape, y.stride())", "copy.copy(y)", "torch.from_dlpack(y)"),
    ]
    alias, bound = _counted(draft, draft.either(usual, unusual, 0.5)), draft.bound()
    limited = f"alias.clamp(-{bound}, {bound})"
    write = draft.either(
        [
            *(f"alias.clamp_(-{bound}, {bound})", f"alias[...] = {limited}", f"alias.copy_({limited})", "alias *= 2"),
            *(f"alias.masked_fill_(alias > {bound}, 0)", "F.relu(alias, inplace=True)"),
        ],
        [
            *(f"alias.data = {limited}", f"alias.set_({limited})", f"alias[alias > {bound}] = 0"),
            *(f"torch.clamp(alias, -{bound}, {bound}, out=alias)", "alias.nan_to_num_(0.0, 1.0, -1.0)"),
        ],
    )
    earlier = draft.pick("", "", "early = y[..., 1:2]", "early = y[..., 1:2] + 0")
    return lines("y = x * 1", earlier, f"alias = {alias}", write, "return y + early" if earlier else "return y")


def operation(draft):
    return "return " + draft.pick(
        *("x.sign()", "x.relu()", "x.abs().sqrt()", "F.elu(x) + 1", "F.softplus(x)", "F.gelu(x)", "F.silu(x)"),
        *("x.tanh()", "x.sigmoid()", "F.logsigmoid(x)", "F.leaky_relu(x)", "F.hardtanh(x)", "x.abs().log1p()"),
        *("x.softmax(-1)", "x.log_softmax(-1)", "F.layer_norm(x, (4,))", "F.normalize(x, dim=-1)"),
        *("x - x.amax(-1, keepdim=True)", "x * x.argmax(-1, keepdim=True)", "x * x.argmin(-1, keepdim=True)"),
        *("torch.minimum(x, x.flip(-1))", "x.clamp(min=0)", "torch.nan_to_num(x, 1.0, 2.0, 3.0)", "(x > 0) * x"),
        *("torch.where(x.isfinite(), x, 0.0)", "torch.where(x >= 1, 1.0, x)", "x * 0 + 1", "x - x + m.w"),
        *(
            "x.cummax(1).values",
            "x.logcumsumexp(1)",
            "x.sigmoid().cumprod(1)",
            "x.cumsum(1)",
            "x.var(-1, True, True) * m.w",
        ),
        *("m.gru(x)[0]", "m.lstm(x)[0]", "m.mix(x)", "x * 1e20 * 1e-20", "x * 1e-9"),
    )


def softmax_attention(draft):
    hidden = draft.pick("j > i", "(j > i) | (i - j > COUNT)", "(i - j).abs() > COUNT", "j // COUNT != i // COUNT")
    mixed = draft.pick(
        "(q @ q.mT / 2).masked_fill(hidden, -math.inf).softmax(-1) @ x",
        "(q @ q.mT + torch.where(hidden, -1e9, 0.0)).softmax(-1) @ x",
        "F.scaled_dot_product_attention(q, q, x, attn_mask=~hidden)",
    )
    return lines(
        "q, j = m.mix(x).tanh(), torch.arange(x.shape[1])",
        "i = j[:, None]",
        f"hidden = {_counted(draft, hidden)}",
        f"return {mixed}",
    )


def integer_operation(draft):
    number = draft.pick(3, 7, 1000, 2**31 + 1, 2**53 + 1)
    usual = [
        *(f"x // {number}", f"x % {number}", f"x.fmod({number})", f"torch.div(x, -{number}, rounding_mode='trunc')"),
        *(f"x.clamp(max={number})", "x.clamp(min=0)", f"x + {number}", "x.abs()", "x.sign()", "-x", "x.cumsum(1)"),
        *(f"torch.where(x > {number}, x, 1 - x)", "torch.maximum(x, x.flip(-1))", "x.cummax(1).values"),
        *("x - x.amax(-1, keepdim=True)", "x + x.argmax(-1, keepdim=True)", "x - x.sum(-1, keepdim=True)"),
        *("x + (x == x.flip(-1) + 1)", "x - F.pad(x, (0, 0, 1, -1))", "x.int().long()"),
        "F.pad(x[:, 1:] % (x.abs() + 1)[:, :-1], (0, 0, 1, 0))",
    ]
    return "return " + draft.either(usual, ["x & 255", "x >> 3", "x * x", "x.float().long() // 4"], 0.1)
