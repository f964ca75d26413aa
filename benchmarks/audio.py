"""Speech and audio models on one thread, against their authors' own files and against eager PyTorch.

The zoo is a folder that holds, at any depth, the authors' files: `gtcrn/` with gtcrn.py, model_trained_on_dns3.tar,
gtcrn_simple.onnx and mix.wav, and `dtln/` with DTLN_model.py, model.pth and speech.wav. It also needs
`pip install tract silero-vad einops`.
"""

import argparse
import importlib.util
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import soundfile
import torch
from stream import resident_bytes
from timing import Row, print_table, race, report

import seqx

RATE, SECONDS = 16_000, 4  # of a whole signal
SETTLED_TURNS = 16  # of a recording of ten seconds; GTCRN itself remembers for about two minutes
MOST_SIZE, MOST_ERROR, MOST_GROWTH, MOST_DRIFT = 0.3, 0.02, 2**20, 1e-4

Limit = tuple[str, float, float]  # what was measured, the figure, and the most that it may be


def load_module(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(np.asarray(got) - np.asarray(want)) / np.linalg.norm(want))


def stock_session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options)


def carrying(run: Callable[[list[Any]], list[Any]], frame: Any, states: list[Any]) -> Callable[[], None]:
    """A call that feeds a frame to a hand-made streaming file, and keeps its states for the next."""

    def call() -> None:
        states[:] = run([frame, *states])[1:]

    return call


class Benchmark:
    def __init__(self, zoo: Path, files: Path, rounds: int) -> None:
        self.zoo, self.files, self.rounds = zoo, files, rounds
        self.limits: list[Limit] = []

    def find(self, name: str) -> Path:
        return next(self.zoo.rglob(name), None) or sys.exit(f"{self.zoo} holds no {name}.")

    def recording(self, name: str) -> torch.Tensor:
        return torch.from_numpy(soundfile.read(self.find(name), dtype="float32")[0])

    def exported(self, name: str, model: torch.nn.Module, example: tuple[Any, ...], axis: int) -> seqx.Session:
        if not (path := self.files / f"{name}.onnx").exists():
            seqx.export(model, example, path, time_axis=axis)
        return seqx.Session(path, threads=1)

    def rows(self, work: str, ours: Callable[[], Any], peers: dict[str, Any], target: float) -> list[Row]:
        seconds = race({"seqx": ours, **peers}, self.rounds)
        return [Row(work, seconds["seqx"], peer, seconds[peer], target) for peer in peers]

    def whole(self, name: str, session: seqx.Session, model: torch.nn.Module, x: torch.Tensor) -> list[Row]:
        array, eager = x.contiguous().numpy(), torch.inference_mode()(lambda: model(x))
        assert error(session.run(array), eager()) < 1e-4
        return self.rows(f"{name}, {SECONDS} s", lambda: session.run(array), {"eager": eager}, 2)

    @cached_property
    def enhancer(self) -> tuple[torch.nn.Module, seqx.Session, torch.Tensor]:
        model = load_module(self.find("gtcrn.py")).GTCRN().eval()
        model.load_state_dict(torch.load(self.find("model_trained_on_dns3.tar"), map_location="cpu")["model"])
        window = torch.hann_window(512).sqrt()
        frames = torch.view_as_real(torch.stft(self.recording("mix.wav"), 512, 256, window=window, return_complex=True))
        return model, self.exported("gtcrn", model, (torch.stack(frames[:, :32].split(16, 1)),), 2), frames[None]

    def gtcrn(self) -> Iterator[Row]:
        import tract

        (model, session, frames), path = self.enhancer, self.find("gtcrn_simple.onnx")
        stream, frame, stock = session.stream(), frames[:, :, 100:101].contiguous().numpy(), stock_session(path)
        names, states = zip(
            *((spec.name, np.zeros(spec.shape, np.float32)) for spec in stock.get_inputs()), strict=True
        )
        runnable = tract.onnx().load(str(path)).into_model().into_runnable().spawn_state()
        peers = {
            "its own file in ONNX Runtime": lambda given: stock.run(None, dict(zip(names, given, strict=True))),
            "its own file in tract": runnable.run,
        }
        calls = {peer: carrying(run, frame, list(states[1:])) for peer, run in peers.items()}
        yield from self.rows("GTCRN, a frame", lambda: stream.feed(frame), calls, 3)
        yield from self.whole("GTCRN", session, model, frames[:, :, : SECONDS * RATE // 256])

    def silero(self) -> Iterator[Row]:
        package = importlib.util.find_spec("silero_vad") or sys.exit("Install silero-vad.")
        folder, sound = Path(str(package.origin)).with_name("data"), self.recording("speech.wav")[None, RATE:]
        stream = self.exported("silero", torch.jit.load(folder / "silero_vad.jit"), (sound[:, :512], RATE), 1).stream()
        stock, rate, chunk = stock_session(folder / "silero_vad.onnx"), np.array(RATE), sound[:, :512].numpy()
        # Its own file takes the last 64 samples of the chunk before. Joining them on is left out of its time.
        own = carrying(
            lambda given: stock.run(None, {"input": given[0], "state": given[1], "sr": rate}),
            sound[:, :576].numpy(),
            [np.zeros((2, 1, 128), np.float32)],
        )
        yield from self.rows("Silero VAD, a chunk", lambda: stream.feed(chunk), {"its own file": own}, 1.5)

    def dtln(self) -> Iterator[Row]:
        sys.modules["audio_io"] = types.SimpleNamespace(wav_read=None, wav_write=None)  # type: ignore[assignment]
        model = load_module(self.find("DTLN_model.py")).Pytorch_DTLN().eval()
        model.load_state_dict(torch.load(self.find("model.pth"), map_location="cpu"))
        data, other = self.recording("speech.wav")[RATE:], self.recording("mix.wav")[None, : SECONDS * RATE]
        full, path = self.exported("dtln", model, (data[:4096].reshape(2, -1),), 1), self.files / "dtln8.onnx"
        yield from self.whole("DTLN", full, model, other)
        if not path.exists():
            seqx.quantize(full.path, path, data=self.find("speech.wav"), threads=1)
        small, signal, hop = seqx.Session(path, threads=1), other.numpy(), other[:, RATE : RATE + 128].numpy()
        yield from self.rows(
            f"DTLN in int8, {SECONDS} s", lambda: small.run(signal), {"float32": lambda: full.run(signal)}, 1.5
        )
        ours, theirs = small.stream(), full.stream()
        yield from self.rows("DTLN in int8, a hop", lambda: ours.feed(hop), {"float32": lambda: theirs.feed(hop)}, 1.5)
        self.limits += [
            ("DTLN in int8: size over float32's", path.stat().st_size / full.path.stat().st_size, MOST_SIZE),
            ("DTLN in int8: error on another recording", error(small.run(signal), full.run(signal)), MOST_ERROR),
        ]

    def encodec(self) -> Iterator[Row]:
        from transformers import EncodecConfig, EncodecModel

        torch.manual_seed(0)
        config = EncodecConfig()
        model, x = EncodecModel(config).decoder.eval(), torch.randn(1, config.hidden_size, SECONDS * config.frame_rate)
        session = self.exported("encodec", model, (torch.randn(2, config.hidden_size, 16),), 2)
        yield from self.whole("EnCodec's decoder at 24 kHz", session, model, x)

    def hour(self) -> Iterator[Row]:
        """The recording is repeated, a frame at a time. Its last turn is held to a settled one of PyTorch's."""
        model, session, frames = self.enhancer
        stream, steps = session.stream(), [np.ascontiguousarray(frame) for frame in frames.split(1, 2)]
        for turn in range(-(-3600 * RATE // 256 // len(steps))):
            last = np.concatenate([stream.feed(step) for step in steps], 2)
            if turn == 5:
                resident = resident_bytes()
        self.limits.append(("GTCRN over an hour: growth in bytes", resident_bytes() - resident, MOST_GROWTH))
        with torch.inference_mode():
            want = model(frames.repeat(1, 1, SETTLED_TURNS, 1))[:, :, -len(steps) :]
        self.limits.append(("GTCRN over an hour: error at the end", error(last, want), MOST_DRIFT))
        yield from ()


def main() -> None:
    parts = ["gtcrn", "silero", "dtln", "encodec", "hour"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--files", type=Path, help="a folder in which exports are kept for the next run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options.zoo, options.files or Path(scratch), options.rounds)
        benchmark.files.mkdir(exist_ok=True)
        met = report("Audio, one thread", [row for part in options.only for row in getattr(benchmark, part)()])
    cells = [
        (name, f"{value:.3g}", f"{most:g} {'met' if value <= most else 'MISSED'}")
        for name, value, most in benchmark.limits
    ]
    print_table("Limits", ("measure", "seqx", "at most"), cells)
    sys.exit(not met or any(value > most for _, value, most in benchmark.limits))


if __name__ == "__main__":
    main()
