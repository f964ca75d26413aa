"""`seqx.quantize`: calibrate, round, measure, give sensitive layers more bits, and only then put the file in place."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from seqx.errors import CheckError, InputError, SeqxError
from seqx.parity.checker import replay
from seqx.parity.lean_session import LeanSession
from seqx.parity.runs import run_simply
from seqx.parity.schedule import CHECK_SEED, FULL, Probe, Schedule
from seqx.quantization.attention import caches_that_fit
from seqx.quantization.candidates import Candidates
from seqx.quantization.evaluation import Errors, errors_along, fails_the_check, perplexity
from seqx.quantization.modes import Mode, budget_for, choose_mode
from seqx.quantization.passes import Inputs, batch_and_length, pieces
from seqx.quantization.precision import MOST_GROWTH, Plan, first_plan, promoted
from seqx.quantization.report import Accuracy, Change, QuantizationReport
from seqx.quantization.samples import Samples, gather, language_model
from seqx.quantization.spectra import other_spectra
from seqx.runtime.files import PathLike, model_bytes, replacing, weights_beside
from seqx.runtime.inputs import select
from seqx.runtime.measurement import measure
from seqx.runtime.model_file import ModelFile, read_model_file
from seqx.runtime.session import Session
from seqx.runtime.text import tokenizer_path

_AIM = 0.8  # of the budget, since the plan's effect is only estimated
_LARGEST_UNPACKED = 64 << 20  # bytes of a file that is also tried without kernels, which takes 25 times that to load
_SENSITIVITY_STEPS = 128
_TIMING_SECONDS = 0.1


def quantize(
    path: PathLike,
    out: PathLike,
    mode: str = "int8",
    *,
    data: PathLike | None = None,
    budget: float | None = None,
    tokenizer: PathLike | None = None,
    inline: bool = False,
    threads: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> QuantizationReport:
    """Write a quantised copy of an exported ONNX file, and say what that did to its size, speed and outputs.

    `mode` is "int8", "int4" or "fp16". `data` is a file of UTF-8 text or a `.npz` of the model's inputs. `budget` is
    the largest mean KL in nats, or for a model without logits the largest relative error. `tokenizer` is by default the
    one beside the file. `inline` leaves only standard ops, as is done anyway for a file that was exported that way.
    If the budget cannot be met, this raises `CheckError` and leaves `out` as it was.
    """
    chosen, file, out = choose_mode(mode, budget), read_model_file(path), Path(out)
    data = None if data is None else Path(data)
    if tokenizer is not None and not Path(tokenizer).is_file():
        raise InputError(f"There is no tokenizer at {tokenizer}.")
    tokenizer = tokenizer_path(file.path) if tokenizer is None else Path(tokenizer)
    _validate(file, out, (file.path, weights_beside(file.path), data, tokenizer))
    with replacing(out) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        run = _Quantization(file, chosen, budget, draft, threads, progress or (lambda stage: None))
        report = run.run(data, tokenizer, inline, Path(scratch, "watched.onnx"), out)
        if tokenizer.is_file() and tokenizer.resolve() != tokenizer_path(out).resolve():
            shutil.copyfile(tokenizer, tokenizer_path(draft))
    return report


def quantize_draft(draft: Path, destination: Path, mode: str, **options: Any) -> QuantizationReport:
    """Replace an export's draft, which has a folder to itself, with its quantised form."""
    files = list(draft.parent.iterdir())
    with tempfile.TemporaryDirectory(dir=draft.parent) as aside:
        for file in files:
            file.rename(Path(aside, file.name))
        source = Path(aside, draft.name)
        try:
            return replace(quantize(source, draft, mode, **options), path=destination)
        except SeqxError as error:
            message = str(error).replace(aside, str(destination.parent)).replace(str(draft), str(destination))
            raise type(error)(message) from error


def _validate(file: ModelFile, out: Path, sources: tuple[Path | None, ...]) -> None:
    if file.torchscript:
        raise InputError(f"{file.path} is a TorchScript file, and only ONNX files can be quantised. Export to ONNX.")
    if file.manifest.quantization is not None:
        raise InputError(f"{file.path} is already quantised. Start from the float32 file.")
    for source in sources:
        if source is not None and source.exists() and out.exists() and out.samefile(source):
            raise InputError(f"The output {out} is the input {source}. Choose another name.")


class _Quantization:
    def __init__(
        self,
        file: ModelFile,
        mode: Mode,
        budget: float | None,
        draft: Path,
        threads: int | None,
        progress: Callable[[str], None],
    ) -> None:
        self.file, self.manifest, self.mode = file, file.manifest, mode
        self.budget = budget_for(file.manifest, mode, budget)
        self.draft, self.threads, self.progress = draft, threads, progress

    @cached_property
    def original(self) -> Session:
        return LeanSession(self.file.path, threads=self.threads)

    def run(self, data: Path | None, tokenizer: Path, inline: bool, scratch: Path, out: Path) -> QuantizationReport:
        original = self.original  # which refuses a damaged file
        candidates = Candidates(self.file.path, self.manifest, scratch, self.threads, self.progress)
        if not candidates.layers:
            raise InputError(f"{self.file.path} has no matrix or embedding large enough to quantise.")
        self.progress("Gathering sample inputs")
        compensated = self.mode.bits < 8  # whether rounding errors are made to cancel
        samples = gather(original, data, tokenizer, thorough=compensated)
        if self.mode.bits < 16:
            self.progress("Calibrating")
            candidates.half_caches = caches_that_fit(original, self._shortened(samples.held_out, 2, _SENSITIVITY_STEPS))
            del original, self.original  # one copy of the weights at a time
            candidates.calibrate(samples.calibration, full=compensated)
        first = first_plan(candidates.layers, self.mode, candidates.heads())
        inline = inline or self.manifest.step_batch is not None or (bool(self.manifest.fused) and not self.file.fused)
        plan, accuracy, session = self._meet_budget(candidates, first, samples, inline, out)
        del candidates, self._check_probes  # both can rival the file in size
        self.progress("Measuring speed")
        return QuantizationReport(
            out,
            self.mode.name,
            self.budget,
            samples.source,
            Change(self.file.size, model_bytes(self.draft)),
            *self._speeds(session, samples.long),
            accuracy,
            self._perplexity(session, samples),
            plan,
            tuple(name for name in plan if plan[name] != first[name]),
        )

    def _meet_budget(
        self, candidates: Candidates, first: Plan, samples: Samples, inline: bool, out: Path
    ) -> tuple[Plan, Accuracy, Session]:
        plan, harm = first, None
        while True:
            kept = {name: bits for name, bits in plan.items() if bits != first[name]}
            record = {**self.budget.for_manifest(), "promoted": kept}
            candidates.write(plan, record, inline, self.draft)
            self.progress("Measuring the error")
            session = Session(self.draft, threads=self.threads)
            accuracy = self._accuracy(session, samples)
            measured = accuracy.held_out, accuracy.other_text, accuracy.other_spectra, accuracy.random, *accuracy.drift
            worst = max(filter(None, measured), key=lambda errors: errors.share)
            share, reason = worst.share, f"The best that it reached is: {worst}."
            if share <= 1:
                if not (objection := self._objection(session, out)):
                    return plan, accuracy, session
                share, reason, worst = 1.5, objection, accuracy.random
            texts = samples.other if samples.other and worst is accuracy.other_text else samples.held_out
            probe = samples.random if worst is accuracy.random else texts
            if worst is accuracy.other_spectra:
                probe = self._worst_spectrum(session, samples)[1]
            del session  # it may hold the draft's weights open
            harm = harm or candidates.harm(first, self._shortened(probe, 2, _SENSITIVITY_STEPS), self.budget)
            better = promoted(candidates.layers, first, plan, harm, _AIM / share)
            if better == plan and candidates.half_caches:
                candidates.half_caches, better = None, first
            elif better == plan:
                raise CheckError(
                    f"{self.mode.name} cannot meet the budget, {self.budget.amount}, even with "
                    f"{MOST_GROWTH - 1:.0%} more bytes for the most sensitive layers, so {out} was not written.\n"
                    f"{reason}\n"
                    "Choose a mode with more bits or a larger budget, or give real inputs as data."
                )
            plan = better

    def _objection(self, session: Session, out: Path) -> str:
        """Why `seqx check` could fail the draft, against the model or against its recorded cases."""
        self.progress("Comparing on the check's probes")
        if reason := fails_the_check(session, self._check_probes, self.budget):
            return f"On the inputs that seqx check draws, {reason}."
        portable = model_bytes(self.draft) <= _LARGEST_UNPACKED
        if self.manifest.cases and not (report := replay(self.draft, portable, self.threads, self.progress)):
            return report.summary().replace(str(self.draft), str(out))
        return ""

    @cached_property
    def _check_probes(self) -> list[Probe]:
        """The float file stands for the model, against which it was checked."""
        return Schedule(partial(run_simply, self.original), self.manifest, CHECK_SEED).run(FULL).probes

    def _shortened(self, inputs: Inputs, rows: int, steps: int) -> Inputs:
        return select(
            self.manifest, inputs, slice(self.manifest.fitted_length(steps * (self.manifest.hop or 1))), slice(rows)
        )

    def _errors(self, session: Session, inputs: Inputs, parts: int = 1) -> list[Errors]:
        size = batch_and_length(self.manifest, inputs)
        got, expected = pieces(session, inputs), pieces(self.original, inputs)
        return errors_along(self.manifest, self.budget, got, expected, size, parts)

    def _worst_spectrum(self, session: Session, samples: Samples) -> tuple[Errors | None, Inputs]:
        found = ((self._errors(session, x)[0], x) for x in other_spectra(self.manifest, samples.held_out))
        return max(found, key=lambda pair: pair[0].share, default=(None, ()))

    def _accuracy(self, session: Session, samples: Samples) -> Accuracy:
        errors, steps = partial(self._errors, session), batch_and_length(self.manifest, samples.long)[1]
        held_out, random, drift = errors(samples.held_out)[0], errors(samples.random)[0], errors(samples.long, 4)
        other_text = errors(samples.other)[0] if samples.other else None
        return Accuracy(held_out, random, tuple(drift), steps, other_text, self._worst_spectrum(session, samples)[0])

    def _perplexity(self, session: Session, samples: Samples) -> Change | None:
        places = language_model(self.manifest)
        if samples.targets is None or places is None:
            return None
        runs = (pieces(model, samples.held_out) for model in (self.original, session))
        return Change(*(perplexity(run, places[1], samples.targets) for run in runs))

    def _speeds(self, session: Session, row: Inputs) -> tuple[Change, Change | None]:
        row = self._shortened(row, 1, 16 if self.manifest.step_batch else 256)
        inputs = select(self.manifest, row, slice(None), [0] * self.manifest.fitted_batch(1))
        before, after = (measure(model, inputs, _TIMING_SECONDS) for model in (self.original, session))
        prefill = Change(before.prefill_tokens_per_second, after.prefill_tokens_per_second)
        if before.step_seconds is None or after.step_seconds is None:
            return prefill, None
        return prefill, Change(before.batch / before.step_seconds, after.batch / after.step_seconds)
