"""Exports samples of every PyTorch operation with seqx and with torch.onnx.export, and counts the right files.

python benchmarks/opinfo.py [--samples 2] [--only seqx|stock] [--again] [OP ...]
"""

import argparse
import gc
import itertools
import json
import logging
import multiprocessing
import resource
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnxruntime
import torch
from opinfo_samples import OPS, Sample, samples

import seqx

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
CPU_SECONDS = 60


def with_stock(sample: Sample, path: Path) -> None:
    torch.onnx.export(sample.model, sample.inputs, path, dynamo=True, verbose=False, external_data=False)


def with_seqx(sample: Sample, path: Path) -> None:
    """Like the stock exporter's, its file takes the sample's sizes alone."""
    shapes = {f"tensors.{place}": tuple(tensor.shape) for place, tensor in enumerate(sample.inputs)}
    seqx.export(sample.model, sample.inputs, path, time_axis=shapes)


EXPORTERS = {"stock": with_stock, "seqx": with_seqx}


def judge(exporter: str, sample: Sample) -> tuple[str, str]:
    """A file that does not load or run is wrong, as is one with other shapes, types or values than eager's."""
    with tempfile.TemporaryDirectory() as folder:
        path, verdict = Path(folder, "op.onnx"), REFUSED
        try:
            EXPORTERS[exporter](sample, path)
            verdict = WRONG
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), sample.inputs, strict=False)}
            results = tuple(map(torch.from_numpy, session.run(None, feeds)))
            torch.testing.assert_close(results, sample.expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except Exception as error:
            return verdict, f"{type(error).__name__}: {error}"[:400]
    return RIGHT, ""


def judge_op(exporter: str, name: str, count: int, file: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    file.write_text(json.dumps([judge(exporter, sample) for sample in itertools.islice(samples(name), count)]))


def run(exporter: str, names: list[str], count: int, folder: Path, again: bool) -> None:
    """Each op has a process of its own, since a bad file can kill one."""
    for name in ("add", "erfc"):  # so that what is loaded on first use is loaded once
        judge(exporter, next(samples(name)))
    gc.freeze()
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if again or not (folder / name).exists():
            worker = multiprocessing.get_context("fork").Process(
                target=judge_op, args=(exporter, name, count, folder / name)
            )
            worker.start()
            worker.join()
            if worker.exitcode:
                (folder / name).write_text(json.dumps([(REFUSED, f"the process ended with {worker.exitcode}")]))


def verdicts(folder: Path) -> dict[str, str]:
    """An op is right if all of its samples are, and wrong if one is."""
    found = {file.name: {verdict for verdict, _ in json.loads(file.read_text())} for file in sorted(folder.glob("*"))}
    return {name: next(v for v in (WRONG, REFUSED, RIGHT) if v in seen) for name, seen in found.items() if seen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--only", choices=EXPORTERS)
    parser.add_argument("--again", action="store_true", help="do not reuse stored results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    folders = {name: Path("build/opinfo", f"{name}-{torch.__version__}-{options.samples}") for name in EXPORTERS}
    for exporter in [options.only] if options.only else EXPORTERS:
        run(exporter, options.ops, options.samples, folders[exporter], options.again)
    stock, ours = map(verdicts, folders.values())
    for exporter, found in zip(EXPORTERS, (stock, ours), strict=True):
        print(f"{exporter}: {len(found)} ops, {dict(Counter(found.values()))}")
    wanted = [name for name in stock if stock[name] == RIGHT]
    missed = [name for name in wanted if ours.get(name) != RIGHT]
    print(f"seqx gets right {len(wanted) - len(missed)} of the {len(wanted)} that the stock exporter does.")
    print("It misses:", *missed)
    print("It gets wrong:", *(name for name in ours if ours[name] == WRONG))


if __name__ == "__main__":
    main()
