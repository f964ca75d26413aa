"""Loops: how they iterate, what a step does, what Python keeps between steps, and what is collected."""

from generator.draft import lines, under

# A loop's head, with `t` and `now`.
FORWARD = [
    ("for t in range(x.shape[1]):", "now = x[:, t]"),
    ("for t in range(x.size(1)):", "now = x.select(1, t)"),
    ("for t in range(0, len(x[0])):", "now = x[:, t : t + 1].squeeze(1)"),
    ("for t, now in enumerate(x.unbind(1)):", ""),
    ("for t, now in enumerate(x.transpose(0, 1)):", ""),
    ("for t, piece in enumerate(x.split(1, 1)):", "now = piece[:, 0]"),
    ("for t, (a, b) in enumerate(zip(x.unbind(1), x.tanh().unbind(1))):", "now = a + b"),
    ("for t in range(x.shape[1]):", "now = x[:, t] - 0.5 * x[:, t - 1]"),
    ("for t in range(x.shape[1]):", "now = x[:, [t]][:, 0]"),
    ("for t in range(x.shape[1]):", "now = x[:, [t - 1, t]].sum(1)"),
    ("for t in range(x.shape[1]):", "now = x.index_select(1, torch.tensor([t])).squeeze(1)"),
    ("for t, now in enumerate([step.tanh() for step in x.unbind(1)]):", ""),
]
BACKWARD = [
    ("for t in reversed(range(x.shape[1])):", "now = x[:, t]"),
    ("for t in range(x.shape[1] - 1, -1, -1):", "now = x[:, t]"),
    ("for t in range(x.shape[1]):", "now = x[:, -1 - t]"),
]
# What comes before the loop, in it and after it.
LISTED = ("ys = []", "ys.append({})", "return torch.stack(ys, 1)")
COLLECTED = [
    LISTED,
    ("ys = []", "ys += [{}[:, None]]", "return torch.cat(ys, 1)"),
    ("ys = []", "ys.append({})", "return torch.stack(ys).transpose(0, 1)"),
    ("y = torch.zeros_like(x)", "y[:, t] = {}", "return y"),
    ("y = x.clone()", "y[:, t] += {}", "return y"),
]
STEPS = [
    "0.9 * h + now",
    "m.gate(now).sigmoid() * h + now",
    "h + 0.1 * (now - h)",
    "torch.lerp(h, now, m.w.sigmoid())",
    "(h + now) * now.sigmoid() * 0.9",
    "(h * t + now) / (t + 1)",
    "now - h / 2",
    "torch.tanh(m.mix(h) + now)",
    "m.cell(now, h)",
    "torch.maximum(0.9 * h, now)",
    "torch.where(now[:, 3:] > 1, 0.0, 0.9 * h) + now",
    "torch.where(now[:, 3:] < 1, 0.8 * h + now, now)",
    "0.9 * h.masked_fill(now[:, 3:] > 1, 0) + now",
    "0.9 * h * (now[:, 3:] <= 1) + now",
    "torch.where(now.isnan(), h, 0.9 * h + now)",
    "torch.where(now > 0, h, 0.5 * h + now)",
    "(0.9 * h + now).clamp(-{bound}, {bound})",
    "0.5 * h.flip(-1) + now",
    "0.5 * h.mean(-1, keepdim=True) + now",
    "torch.where(torch.zeros(1) + t < {count}, 0.9 * h, 0.5 * h) + now",
]
STARTS = ["torch.zeros_like(x[:, 0])", "x.new_ones(len(x), 4)", "x[:, 0]", "m.w.expand(x.shape[0], -1)"]


def _step(draft):
    step = draft.pick(*STEPS)
    return step.format(bound=draft.bound(), count=draft.count() if "{count}" in step else None)


def _place(draft):
    """Somewhere to keep a Python value: what sets the place up in the function, and the place."""
    kind = draft.pick("local", "global", "dict", "namespace", "class", "attribute", "nested", "array", "function")
    if kind == "global":
        name = draft.define("kept", "NAME = 0")
        return f"global {name}", name
    return {
        "local": lambda: ("", "kept"),
        "dict": lambda: ("", draft.define("KEPT", "NAME = {}") + "['value']"),
        "namespace": lambda: ("", draft.define("KEPT", "NAME = types.SimpleNamespace()") + ".value"),
        "class": lambda: ("", draft.define("Kept", "class NAME:\n    value = 0") + ".value"),
        "function": lambda: ("", draft.define("holder", "def NAME():\n    pass") + ".value"),
        "attribute": lambda: ("", "m.kept"),
        "nested": lambda: ("box = {'inner': [[0]]}", "box['inner'][0][0]"),
        "array": lambda: ("array = np.zeros(1, int)", "array[0]"),
    }[kind]()


def _counter(draft):
    """What starts a count, what advances it in each step, and its value."""
    kind = draft.pick("place", "place", "place", "closure", "iterator", "list", "text")
    if kind == "closure":
        body = "def tick():\n    nonlocal count\n    count += 1\n    return count"
        maker = draft.define("make_clock", under("def NAME():", "count = 0", body, "return tick"))
        return f"tick = {maker}()", "", "tick()"
    if kind == "place":
        setup, place = _place(draft)
        return lines(setup, f"{place} = 0"), f"{place} += 1", place
    return {
        "iterator": ("clock = itertools.count(1)", "", "next(clock)"),
        "list": ("seen = []", "seen.append(None)", "len(seen)"),
        "text": ("marks = ''", "marks += '.'", "len(marks)"),
    }[kind]


def _plain(draft):
    return "", ""


def _harmless_state(draft):
    start, advance, value = _counter(draft)
    return draft.unusual(
        (start, lines(advance, f"unused = {value}")),
        ("first = True", "if first:\n    h = h + 1\nfirst = False"),
        ("log = {}", "log['shape'] = h.shape[1:]"),
    )


def _harmful_state(draft):
    (start, advance, value), count = _counter(draft), draft.count()
    test = draft.unusual(f"{value} % {count} == 0", f"{value} > {count}", f"{value} == {count}")
    return start, lines(advance, under(f"if {test}:", f"h = {draft.pick('h * 0.5', 'torch.zeros_like(h)')}"))


def _branch_on_the_step(draft):
    late = ["t == {}", "t > {}", "t % {} == 1", "t == x.shape[1] - {}", "len(str(t)) > 2"]
    test = draft.either(["t == 0", "t > 0", "t == x.shape[1] - 1"], late, 0.4)
    if "{}" in test or "str" in test:
        test = test.format(draft.count())
        draft.largest_count = max(draft.largest_count, 100)
    return "", under(f"if {test}:", f"h = {draft.changed('h')}")


def _queue(draft):
    count = draft.count()
    return draft.unusual(
        (f"past = collections.deque(maxlen={count})", "past.append(now)\nh = h + past[0] / 4"),
        ("past = []", f"past.append(now)\ndel past[:-{count}]\nh = h + past[0] / 4"),
        ("past = []", f"past.append(now)\nh = h + past[-{count}:][0] / 4"),
        ("past = []", f"past.append(now)\nif len(past) > {count}:\n    h = h + past.pop(0) / 4"),
    )


def _loop(draft, twist, collected):
    backward = twist is not _branch_on_the_step and draft.chance(0.15)
    head, read = draft.pick(*(BACKWARD if backward else FORWARD))
    (before, inside), (empty, add, finish) = twist(draft), collected
    output = draft.pick("h", "h", "h", "(h * now.tanh())", "m.mix(h)")
    body = under(head, read, f"h = {_step(draft)}", inside, add.format(output))
    return lines(before, f"h = {draft.pick(*STARTS)}", empty, body, finish)


def plain_loop(draft):
    return _loop(draft, _plain, draft.pick(*COLLECTED))


def loop_with_python_state(draft):
    return _loop(draft, draft.pick(_harmless_state, _harmful_state, _harmful_state, _queue), draft.pick(*COLLECTED))


def loop_with_a_branch(draft):
    return _loop(draft, _branch_on_the_step, draft.pick(*COLLECTED))


def _any_loop(draft):
    return draft.pick(plain_loop, plain_loop, plain_loop, loop_with_python_state, loop_with_a_branch)(draft)


def loop_with_a_fixed_count(draft):
    """Any of the loops above, across some bands. Whatever Python does in it, it can be unrolled."""
    was_ordinary, bands = draft.ordinary, draft.pick(6, 9, 24, 70)
    draft.count_limit, limit = 20, draft.count_limit
    scan = draft.define("scan", under("def NAME(m, x):", _any_loop(draft)))
    draft.ordinary, draft.count_limit = was_ordinary, limit
    spread = f"bands = x.flatten(0, 1)[:, None] * torch.linspace(-1, 1, {bands})[:, None]"
    return lines(spread, f"return {scan}(m, bands).mean(1).view(x.shape)")


def loop_over_the_batch(draft):
    """Any of the loops above for each row, or a loop over the rows in each step."""
    if draft.chance(0.25):
        step = lines("h, now = states[b : b + 1], x[b : b + 1, t]", f"states[b] = y[b, t] = ({_step(draft)})[0]")
        loop = under("for t in range(x.shape[1]):", under("for b in range(len(x)):", step))
        return lines("states, y = x.new_zeros(len(x), 4), torch.zeros_like(x)", loop, "return y")
    scan = draft.define("scan", under("def NAME(m, x):", _any_loop(draft)))
    usual = [
        "return torch.cat([SCAN(m, x[b : b + 1]) for b in range(x.shape[0])])",
        "return torch.stack([SCAN(m, row[None])[0] for row in x])",
        "y = torch.zeros_like(x)\nfor b, row in enumerate(x.split(1)):\n    y[b] = SCAN(m, row)[0]\nreturn y",
        "y = x[:0]\nfor row in x.split(1):\n    y = torch.cat([y, SCAN(m, row)])\nreturn y",
    ]
    unusual = [
        "ys = [x[:1]]\nfor row in x:\n    ys.append(SCAN(m, row + ys[-1] / 4))\nreturn torch.cat(ys[1:])",
        "return torch.cat([SCAN(m, x[b : b + 1]) * (2 if b == 3 else 1) for b in range(len(x))])",
        "k, s = 0, []\nfor row in x.split(1):\n    k += 1\n    s.append(SCAN(m, row) * (k < 5))\nreturn torch.cat(s)",
    ]
    return draft.either(usual, unusual).replace("SCAN", scan)


def loop_of_another_shape(draft):
    step = _step(draft)
    zeros, every = "torch.zeros_like(x[:, 0])", "for t in range(x.shape[1]):"
    usual = [
        ("h = x[:, 0]\nys = [h]", "for t in range(1, x.shape[1]):", f"h = {step}"),
        ("h, ys = None, []", every, f"h = now if h is None else {step}"),
        (f"h, g, ys = {zeros}, {zeros}, []", every, f"h, g = {step} + g / 16, h.tanh()"),
        (f"m.h, ys = {zeros}, []", every, f"h = m.h\nm.h = h = {step}"),
        (f"state, ys = [{zeros}], []", every, f"h = state[0]\nstate[0] = h = {step}"),
        (f"g, ys = {zeros}, []", every, "g.mul_(0.8).add_(now)\nh = g.clone()"),
        (f"h, ys = {zeros}, []", every, f"for _ in range(2):\n    h = {step}"),
        (f"h, ys, t = {zeros}, [], 0", "while t < x.shape[1]:", f"h = {step}\nt += 1"),
        (f"h, ys = {zeros}, []", every, "h = x[:, : t + 1].mean(1)"),
        (
            "states, ys = [], []",
            every,
            f"if len(states) < 2:\n    states += [now, now]\nh = states[1]\nstates[1] = h = {step}",
        ),
    ]
    unusual = [
        (f"h, ys, t = {zeros}, [], 0", "while t != x.shape[1]:", f"h = {step}\nt += 1"),
        (f"h, ys = {zeros}, []", every, "h.mul_(0.8).add_(now)"),  # every item of the list is the one tensor
        (f"h, ys = {zeros}, []", every, "h = x[:, : t + 1].amax(1)"),
        (f"h, ys, rate = {zeros}, [], 1.0", every, "rate = max(rate * 0.99, 0.1)\nh = 0.5 * h + rate * now"),
    ]
    before, head, body = draft.either(usual, unusual, 0.2)
    return lines(before, under(head, "now = x[:, t]", body, "ys.append(h)"), "return torch.stack(ys, 1)")


def list_of_steps(draft):
    """An ending: it need not give one entry for each step."""
    usual = ["return ys[-1]", "return h", "return torch.stack(ys, 1).mean(1)", "return torch.stack(ys[::-1], 1)"]
    usual += ["return sum(ys)", "g = 0\nfor y in ys:\n    g = 0.5 * g + y\nreturn g"]
    unusual = [
        "return ys[-{0}:][0]",
        "return ys[:{0}][-1]",
        "return ys[min({0}, len(ys) - 1)]",
        "return ys[len(ys) // 2]",
        "return torch.stack(ys[-{0}:], 1)",
        "return torch.stack(ys[:{0}]).mean(0)",
        "return torch.stack(ys[::{0}], 1)",
        "return torch.stack(tuple(2 * y for y in ys)[-{0}:]).mean(0)",
        "return torch.stack([y + torch.ones(4) for y in ys][-{0}:]).mean(0)",
        "return torch.stack(list(itertools.islice(ys, {0})), 1)",
        "return torch.stack(list(collections.deque(ys, {0})), 1)",
        "return torch.stack([y for y, _ in zip(ys, range({0}))], 1)",
        "del ys[:-{0}]\nreturn ys[0]",
        "del ys[{0}:]\nreturn torch.stack(ys, 1)",
        "ys[{0}:] = [-y for y in ys[{0}:]]\nreturn torch.stack(ys, 1)",
        "return torch.stack(ys, 1) * (2 if len(ys[:]) > {0} else 1)",
        "return sum(ys[-{0}:])",
        "ys.reverse()\nreturn ys[:{0}][-1]",
    ]
    finish = draft.either(usual, unusual, 0.75)
    return _loop(draft, _plain, (*LISTED[:2], finish.format(draft.count()) if "{0}" in finish else finish))
