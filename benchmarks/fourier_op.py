"""The transforms beside PyTorch's, and two layers with a complex state beside eager, on one thread."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import Row, race, report

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from complex_models import LongConvolution, Rotating, step_by_step
from op_graphs import bound_call, op_model, open_session

import seqx

TRANSFORMS = [(1, 512), (1, 400), (500, 512), (500, 400), (32, 8000), (32, 8198), (4, 131072)]  # rows and size
WIDTH, LENGTH = 256, 2048


def transforms():
    session = open_session(op_model("RealFFT", direct=0), kernels=True, threads=1)
    for rows, size in TRANSFORMS:
        x = torch.randn(rows, size)
        kernel = bound_call(session, {"x": x.numpy(), "window": np.ones(size, np.float32)})
        seconds = race({"kernel": kernel, "torch": partial(torch.fft.rfft, x)}, rounds=2)
        yield Row(f"RealFFT, {rows} of {size}", seconds["kernel"], "torch.fft.rfft", seconds["torch"], 0.8)


def layers(folder):
    x = torch.randn(1, LENGTH, WIDTH)
    models = {"S4D, 32 modes": LongConvolution(width=WIDTH, modes=32), "LRU": Rotating(step_by_step, WIDTH, WIDTH)}
    for name, model in models.items():
        session = seqx.Session(seqx.export(model, (x[:, :16],), folder / "model.onnx").path, threads=1)
        with torch.no_grad():
            seconds = race({"seqx": partial(session.run, x.numpy()), "eager": partial(model, x)}, rounds=2)
        yield Row(f"{name}, {LENGTH} steps of {WIDTH}", seconds["seqx"], "eager", seconds["eager"], 2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not report("Complex numbers", [*transforms(), *layers(Path(folder))]))
