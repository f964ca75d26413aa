"""Loops that have no kernel of their own, and so run as programs: against an LSTM of as many weights, and eager."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from cells import SLSTM, First, NormedGRU, Spiking, TestTimeTraining
from ncps.torch import LTC, CfC
from ncps.wirings import AutoNCP
from timing import Row, race, report
from torch import nn

import seqx

STEPS = 256
CELLS: dict[str, Callable[[int], nn.Module]] = {
    "sLSTM": SLSTM,
    "CfC": lambda width: First(CfC(width, width, backbone_units=width)),
    "GRU with a norm": NormedGRU,
    "spiking": Spiking,
}
SIZES = ((32, 1), (64, 1), (100, 1), (128, 1), (256, 1), (48, 8), (200, 8))  # width and batch
AGAINST_EAGER: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "sLSTM": (lambda: SLSTM(128), 128),
    "CfC": (lambda: First(CfC(64, 64)), 64),
    "CfC, sparsely wired": (lambda: First(CfC(64, AutoNCP(64, 8))), 64),
    "LTC": (lambda: First(LTC(64, 64)), 64),
    "LTC, sparsely wired": (lambda: First(LTC(32, AutoNCP(48, 8))), 32),
    "test-time training": (lambda: TestTimeTraining(128, heads=4), 128),
}


def exported(model: nn.Module, width: int, batch: int, folder: Path) -> Callable[[], object]:
    seqx.export(model.eval(), (torch.randn(2, 8, width),), folder / "model.onnx")
    session, x = seqx.Session(folder / "model.onnx", threads=1), torch.randn(batch, STEPS, width).numpy()
    return lambda: session.run(x)


def against_lstm(name: str, width: int, batch: int, folder: Path) -> Row:
    cell = CELLS[name](width)
    units = round((sum(weight.numel() for weight in cell.parameters() if weight.ndim == 2) / 8) ** 0.5)
    lstm = First(nn.LSTM(units, units, batch_first=True))
    rivals = {"cell": exported(cell, width, batch, folder), "lstm": exported(lstm, units, batch, folder)}
    times = race(rivals, rounds=3, turn=0.02)
    work = f"a step of {name}, width {width}, batch {batch}"
    return Row(work, times["cell"] / STEPS, f"seqx's LSTM of {units}", times["lstm"] / STEPS, 1 / 2.5)


def against_eager(name: str, folder: Path) -> Row:
    build, width = AGAINST_EAGER[name]
    model, x = build(), torch.randn(1, STEPS, width)
    rivals = {"seqx": exported(model, width, 1, folder), "eager": torch.inference_mode()(lambda: model(x))}
    times = race(rivals, rounds=3, turn=0.02)
    return Row(f"a step of {name}, width {width}", times["seqx"] / STEPS, "eager PyTorch", times["eager"] / STEPS, 10)


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [against_lstm(name, width, batch, Path(folder)) for name in CELLS for width, batch in SIZES]
        rows += [against_eager(name, Path(folder)) for name in AGAINST_EAGER]
    return not report(f"Loops of {STEPS} steps, on one thread", rows)


if __name__ == "__main__":
    sys.exit(main())
