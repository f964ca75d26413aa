"""Random programs of nested branches, with early returns, writes in place and loops, against PyTorch."""

import importlib.util
import random

import pytest
from exporting import Lambda, assert_close, noise

import seqx

NAMES = ("a", "b", "c")


def block(dice, depth, ends_with):
    """Lines that change a, b and c. They keep whole numbers whole, so no test is decided by rounding."""

    def test():
        name, limit = dice.choice(NAMES), dice.randint(-3, 3)
        forms = [f"{name}.sum() > {limit}", f"not ({name} > {limit}).any()", f"{name}.max().item() % 2 == 0"]
        return dice.choice(forms) + dice.choice(["", "", f" {dice.choice(['and', 'or'])} b.min() < c.min()"])

    lines = []
    for _ in range(dice.randint(1, 2) + (depth == 2)):
        one, other = dice.sample(NAMES, 2)
        if depth and dice.random() < 0.6:
            lines += [f"if {test()}:", *(f"    {line}" for line in block(dice, depth - 1, ends_with))]
            if dice.random() < 0.25:
                lines += [f"    {line}" for line in ends_with]
            if dice.random() < 0.5:
                lines += ["else:", *(f"    {line}" for line in block(dice, depth - 1, ends_with))]
        else:
            forms = [
                f"{one} = ({other} - {one}).clamp(-9, 9)",
                f"{one} = -{one} if {test()} else {other} % 5",
                f"kept[..., {dice.randrange(3)}] = {one}.amax(-1)",
                f"gain = {dice.randint(1, 3)}.0",
            ]
            lines.append(dice.choice(forms))
    return lines


def program(dice, loops):
    start = ["a, b, c, gain = now * 1, now.flip(-1), 1 - now, 1.0", "kept = now * 2"]
    result = "(a + 2 * b + 3 * c) * gain + kept"
    if not loops:
        return ["now = x.round()", *start, *block(dice, 2, ["return a - b"]), f"return {result}"]
    step = ["a = (a + x[:, t].round()).clamp(-9, 9)", *block(dice, 2, ["ys.append(a - b)", "continue"])]
    step = [f"    {line}" for line in (*step, f"ys.append({result})")]
    return ["now, ys = x[:, 0].round(), []", *start, "for t in range(x.shape[1]):", *step, "return torch.stack(ys, 1)"]


def check(seed, folder):
    source = "\n    ".join(["import torch\ndef forward(m, x):", *program(random.Random(seed), loops=seed % 2)])
    (file := folder / f"branches_{seed}.py").write_text(source + "\n")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    manifest = seqx.export(Lambda(module.forward), (noise(2, 9, 3) * 2,), folder / "m.onnx").manifest
    assert not manifest.notes, source
    session = seqx.Session(folder / "m.onnx")
    for case in range(40):
        x = noise(1 + case % 2, 1 + case % 7, 3, seed=case) * 2 + case % 5 - 2
        assert_close(session.run(x), module.forward(None, x))


@pytest.mark.parametrize("seed", range(4, 8))
def test_a_random_program_takes_the_same_sides(seed, tmp_path):
    check(seed, tmp_path)
