"""Draws the README's chart of speed against the peers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _THEIRS = "#0b66c3", "#a4adb8"
_WORKS = ("prefill", "decode")


class Bar(NamedTuple):
    model: str
    work: str
    mode: str
    tool: str
    rate: float  # tokens a second


def draw_chart(bars: Sequence[Bar], threads: int, path: Path) -> None:
    """A row of panels for each model, and a column for each kind of work."""
    models = list(dict.fromkeys(bar.model for bar in bars))
    heights = [1.5 + len({(bar.mode, bar.tool) for bar in bars if bar.model == model}) for model in models]
    figure = Figure((8.5, 0.5 + 0.27 * sum(heights)), layout="constrained")
    figure.suptitle(f"Tokens a second, at batch 1 on {threads} CPU threads", fontweight="bold")
    panels = figure.subplots(len(models), len(_WORKS), sharey="row", squeeze=False, height_ratios=heights)
    for model, row in zip(models, panels, strict=True):
        for work, axes in zip(_WORKS, row, strict=True):
            _draw_panel(axes, [bar for bar in bars if (bar.model, bar.work) == (model, work)])
        row[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqx"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, bars: Sequence[Bar]) -> None:
    modes = list(dict.fromkeys(bar.mode for bar in bars))
    places = [index + 0.5 * modes.index(bar.mode) for index, bar in enumerate(bars)]
    colours = [_OURS if bar.tool == "seqx" else _THEIRS for bar in bars]
    axes.bar_label(axes.barh(places, [bar.rate for bar in bars], color=colours), fmt="{:,.0f}", padding=3)
    axes.set_title(f"{bars[0].model}: {bars[0].work}", loc="left", fontsize="medium", fontweight="bold")
    axes.set(xticks=[], xmargin=0.15)
    axes.set_yticks(places, [f"{bar.tool}, {bar.mode}" for bar in bars])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
