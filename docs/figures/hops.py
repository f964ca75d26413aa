"""Draws hops.svg, with the hop, lead and delay that seqx finds for two layers: python docs/figures/hops.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from orders import BLUE, GREY, ORANGE, box, text

import seqx
from seqx.runtime.hops import hops_run, output_length
from seqx.runtime.manifest import Manifest

LENGTH, WIDTH, STRIDE, PADDING, MARKED = 16, 8, 4, 2, 1
CELL, LEFT, ROWS = 30, 150, (70, 160, 250)


def manifest_of(*layers: torch.nn.Module) -> Manifest:
    with TemporaryDirectory() as folder:
        model, example = torch.nn.Sequential(*layers), (torch.randn(1, 1, LENGTH),)
        return seqx.export(model, example, Path(folder, "model.onnx"), time_axis=2).manifest


def row(top: int, name: str, note: str, first: int, count: int, length: int, width: float) -> list[str]:
    parts = [text(LEFT / 2, top + 12, name, 14, "#1f2328", 'font-weight="bold"'), text(LEFT / 2, top + 28, note)]
    for place, step in enumerate(range(first, first + count)):
        counts, x = 0 <= step < length, LEFT + place * width
        parts.append(box(x + 1, top, width - 2, CELL, f'fill="{BLUE if counts else "#e3e7eb"}"'))
        parts += [text(x + width / 2, top + 20, step, colour="white")] * counts
    return parts


def main() -> None:
    down, up = torch.nn.Conv1d(1, 1, WIDTH, STRIDE, PADDING), torch.nn.ConvTranspose1d(1, 1, WIDTH, STRIDE, PADDING)
    middle, whole = manifest_of(down), manifest_of(down, up)
    hop, lead, fed, calls = whole.hop or 1, whole.lead, hops_run(whole, LENGTH), hops_run(whole, LENGTH, ended=True)
    parts = row(ROWS[0], "samples in", f"hop {hop}, lead {lead}", -lead, calls * hop, LENGTH, CELL)
    for top, name, manifest in (ROWS[1], "frames", middle), (ROWS[2], "samples out", whole):
        spec = manifest.outputs[0]
        per_hop, note = manifest.per_hop(spec), f"rate {spec.rate[0]}/{spec.rate[1]}, delay {spec.delay}"
        length = output_length(manifest, spec, LENGTH)
        parts += row(top, name, note, -spec.delay, calls * per_hop, length, CELL * hop / per_hop)
    for call in range(calls + 1):
        x = LEFT + call * hop * CELL
        parts.append(f'<path d="M{x} 44V{ROWS[2] + CELL + 10}" stroke="{GREY}" stroke-dasharray="3 4"/>')
        parts += [text(x + hop * CELL / 2, 58, f"hop {call}")] * (call < calls)
    for start, stop, name in (0, fed, "feed"), (fed, calls, "flush"):
        parts.append(box(LEFT + start * hop * CELL + 3, 32, (stop - start) * hop * CELL - 6, 2, f'fill="{GREY}"'))
        parts.append(text(LEFT + (start + stop) * hop * CELL / 2, 24, name, 14, "#1f2328"))
    frame, first = LEFT + (MARKED + middle.outputs[0].delay) * hop * CELL, MARKED * STRIDE - PADDING
    for offset, wide, narrow in (lead, ROWS[0] + CELL, ROWS[1]), (whole.outputs[0].delay, ROWS[2], ROWS[1] + CELL):
        x = LEFT + (first + offset) * CELL
        points = f"{x},{wide} {x + WIDTH * CELL},{wide} {frame + hop * CELL},{narrow} {frame},{narrow}"
        parts.append(f'<polygon points="{points}" fill="{ORANGE}" fill-opacity="0.3" stroke="{ORANGE}"/>')
    width, height = LEFT + calls * hop * CELL + 20, ROWS[2] + CELL + 44
    caption = f"Frame {MARKED} reads {WIDTH} samples and adds to {WIDTH}. Grey steps lie outside the sequence."
    parts.append(text((LEFT + width) / 2, height - 12, caption, 13))
    style = 'font-family="sans-serif" text-anchor="middle"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    lines = [head, box(0, 0, width, height, 'fill="white"'), *parts, "</svg>\n"]
    Path(__file__).with_suffix(".svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
