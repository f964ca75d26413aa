"""A model while it is being written: the random choices, and what they imply for the judge."""

import random
from textwrap import dedent, indent


def lines(*parts):
    return "\n".join(dedent(part).strip("\n") for part in parts if part)


def under(head, *body):
    return f"{head}\n{indent(lines(*body), '    ')}"


class Draft:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.definitions = []  # at the top of the module
        self.ordinary = True  # so it must export, with no limit
        self.largest_count = 0
        self.count_limit = 5000

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def unusual(self, *choices):
        """One of some spellings that may be refused or limited."""
        self.ordinary = False
        return self.pick(*choices)

    def either(self, usual, unusual, share=0.3):
        return self.unusual(*unusual) if self.chance(share) else self.pick(*usual)

    def define(self, stem, text):
        """Add a definition of `NAME` to the module. Gives the name."""
        name = f"{stem}{len(self.definitions)}"
        self.definitions.append(lines(text).replace("NAME", name))
        return name

    def count(self):
        """A number of steps, written so that it may be nowhere to see in the code that uses it."""
        counts = [2, 3, 5, 20, 64, 100, 300, 300, 720, 720, 1200] + [5000] * self.chance(0.3)
        count = self.pick(*(count for count in counts if count <= self.count_limit))
        self.largest_count = max(self.largest_count, count)
        spelling = self.pick("number", "global", "config", "product")
        if spelling == "global":
            return self.define("STEPS", f"NAME = {count}")
        if spelling == "config":
            return self.define("CONFIG", f"NAME = {{'steps': {count}}}") + "['steps']"
        if spelling == "product" and count % 4 == 0:
            return f"(4 * {self.define('QUARTER', f'NAME = {count // 4}')})"
        return str(count)

    def bound(self):
        """A magnitude that the example does not reach."""
        return self.pick(10, 50, 1000, 100_000)

    def changed(self, value):
        """Something done to a tensor, which mild inputs may not show."""
        bound = self.bound()
        return self.pick(
            f"{value} / 2",
            f"{value}.clamp(-{bound}, {bound})",
            f"{value}.clamp(max={bound})",
            f"torch.nan_to_num({value}, 0.0, 1.0, -1.0)",
        )
