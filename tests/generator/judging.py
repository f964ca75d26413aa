"""Exports a written model from a mild example, and compares the file with PyTorch on what the export never saw."""

import functools
import importlib.util
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import seqx
from generator.comparing import difference
from generator.writing import write
from seqx.errors import InternalError

RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
_NUDGES = 6


@dataclass(frozen=True)
class Verdict:
    seed: int
    outcome: str
    reason: str = ""

    @property
    def fails(self):
        return self.outcome in (WRONG, CRASHED) or (self.outcome == REFUSED and write(self.seed).ordinary)

    def __str__(self):
        written = write(self.seed)
        model = f"{'ordinary ' * written.ordinary}{' + '.join(written.kinds)} {written.options or ''}".strip()
        return f"seed {self.seed} ({model}): {self.outcome}. {self.reason}"

    def with_source(self):
        return f"{self}\n\n{write(self.seed).source}"


def judge(seed):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return Verdict(seed, *_Trial(write(seed), Path(folder)).run())
        except Exception:
            return Verdict(seed, CRASHED, traceback.format_exc())
        finally:
            sys.modules.pop(f"model_{seed}", None)


def _probes(written, random):
    """Inputs by name, of which the first is the example."""
    count = written.largest_count

    def draw(batch, length):
        if written.takes_integers:
            return random.integers(-20, 50, (batch, length, 4))
        return random.standard_normal((batch, length, 4), np.float32)

    yield "the example", draw(random.integers(1, 4), random.integers(8, 17))
    sizes = [(1, 1), (3, 1), (1, 2), (5, 5), (2, 31), (1, count + count // 4 + 40)]
    for batch, length in [*sizes, *([(2, count), (2, count + 1)] if count else [])]:
        yield f"batch {batch}, length {length}", draw(batch, length)
    for batch, length in ((1, 1), (2, 1), (1, 14), (2, 23)):
        if written.takes_integers:
            bits = random.choice([31, 33, 54, 56])
            x, name = draw(batch, length) + random.integers(-1, 2, (batch, length, 4)) * 2**bits, f"around 2**{bits}"
        else:
            scale = float(random.choice([30, 3e3, 1e6, 1e6]))
            x, name = draw(batch, length) * scale, f"times {scale}"
        yield f"batch {batch}, length {length}, {name}", x
    if not written.takes_integers:
        yield "tiny values", draw(2, 12) * float(random.choice([1e-4, 1e-12]))
        yield "zeros and ties", draw(2, 12).round()
        for value in (np.nan, np.inf, -np.inf):
            x = draw(2, 12)
            x[0, random.integers(5), random.integers(3)], x[0, 7, 3] = value, 2  # the 2 sets off any reset
            yield f"one {value}", x


class _Trial:
    def __init__(self, written, folder):
        self.written, self.random = written, np.random.default_rng(written.seed)
        self.source, self.path = folder / f"model_{written.seed}.py", folder / "model.onnx"
        self.source.write_text(written.source)
        self.code = compile(written.source, self.source, "exec")

    def model(self):
        """A new one in a new module, so that no run sees what another left."""
        spec = importlib.util.spec_from_file_location(self.source.stem, self.source)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(self.code, vars(module))
        with torch.random.fork_rng(devices=[]):
            return module.Model().eval()

    def expected(self, x, dtype=torch.float32):
        model, x = self.model().to(dtype), torch.tensor(x)
        torch.set_default_dtype(dtype)
        try:
            with torch.no_grad():
                y = model(x.to(dtype) if x.is_floating_point() else x).numpy()
        finally:
            torch.set_default_dtype(torch.float32)
        return y[:, -1:] if self.written.options.get("last_only") else y

    def variants(self, x):
        if self.written.takes_integers:
            return []
        is_exact = np.isin(x, range(-9, 10))  # a tie stays one
        nudges = [np.where(is_exact, 0, 1e-6 * self.random.standard_normal(x.shape)) for _ in range(_NUDGES)]
        return [self.expected(x, torch.float64), *(self.expected(x * (1 + nudge)) for nudge in nudges)]

    def as_streamed(self, x, got, want):
        """In PyTorch a hidden NaN reaches earlier steps, which a stream may have given already without it."""
        if np.isfinite(x).all() or got.shape != want.shape or want.shape[1] != x.shape[1]:
            return want
        want, is_early = want.copy(), np.isnan(want) & ~np.isnan(got)
        for step in np.flatnonzero(is_early.any((0, 2))):
            want[:, step] = np.where(is_early[:, step], self.expected(x[:, : step + 1])[:, step], want[:, step])
        return want

    def run(self):
        (_, example), *probes = _probes(self.written, self.random)
        self.expected(example)  # a model that fails here is a fault of the generator
        try:
            seqx.export(self.model(), (torch.tensor(example),), self.path, **self.written.options)
        except InternalError:
            raise
        except seqx.SeqxError as error:
            return REFUSED, f"At export: {' '.join(str(error).split())}"
        sessions = {f"kernels={on}": seqx.Session(self.path, threads=1, kernels=on) for on in (True, False)}
        verdict = RIGHT, ""
        for name, x in probes:
            try:
                want = self.expected(x)
            except (IndexError, RuntimeError):  # the model itself has no result for this size
                continue
            variants = functools.cache(functools.partial(self.variants, x))
            for label, session in sessions.items():
                for way in (_in_one_pass, _in_chunks)[: 1 + session.streamable]:
                    where = f"{name}, {label}, {way.__name__.strip('_').replace('_', ' ')}"
                    try:
                        got = way(session, x)
                    except seqx.InputError as error:  # a limit; a graph that fails is a crash
                        verdict = REFUSED, f"At {where}: {error}"
                        break
                    due = self.as_streamed(x, got, want) if way is _in_chunks else want
                    if difference(got, due) and (fault := difference(got, due, variants())):
                        return WRONG, f"At {where}: {fault}"
        return verdict


def _in_one_pass(session, x):
    return session.run(x)


def _in_chunks(session, x):
    stream, length = session.stream(len(x)), x.shape[1]
    cuts = sorted({cut for cut in (1, 2, 4, length // 2, length - 1) if 0 < cut < length})
    results = [stream.feed(chunk) for chunk in np.split(x, cuts, 1)]
    results += [stream.flush()] if session.manifest.hop else []
    return np.concatenate(results, 1) if "time" in session.manifest.outputs[0].shape else results[-1]
