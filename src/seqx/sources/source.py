"""A loaded SOURCE: the model, and what came with it."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from seqx.parity.report import Report
from seqx.runtime.chat_settings import ChatSettings


@dataclass(frozen=True)
class Source:
    model: nn.Module  # in eval mode, in float32
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # what was read, so that no output replaces it
    tokenizer: Path | None = None
    end_tokens: tuple[int, ...] = ()
    chat: ChatSettings | None = None
    folders: tuple[Path, ...] = ()  # where its tokenizer and its end tokens are looked for, in order
    adapters: tuple[Path, ...] = ()  # their folders, in the order of merging

    def credited(self, report: Report) -> Report:
        """A check's report, which says so where the code that the file was compared with is seqx's own."""
        kind = type(self.model)
        if kind.__module__.startswith("seqx.models."):
            return replace(report, against=f"seqx's own class {kind.__name__} (not your model's code)")
        if any(type(module).__module__.startswith("seqx.idioms.stand_ins") for module in self.model.modules()):
            return replace(report, against=f"{report.against} (with seqx's own stand-ins for its CUDA layers)")
        return report
