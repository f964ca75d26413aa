"""Makes every tool's files from one set of random weights. A file that exists is kept, so the work can be resumed."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

import seqx
from seqx.runtime.files import replacing
from seqx.sources import SourceOptions, load_source

_COMMON = {"hidden_size": 768, "num_hidden_layers": 24, "tie_word_embeddings": True}
# As the published models began. With transformers' larger defaults, 24 random layers amplify any rounding a lot.
_COMMON |= {"initializer_range": 0.02, "rescale_prenorm_residual": True}
CONFIGS = {
    "mamba": transformers.MambaConfig(vocab_size=50280, **_COMMON),
    "mamba2": transformers.Mamba2Config(vocab_size=50288, num_heads=24, head_dim=64, n_groups=1, **_COMMON),
}
STOCK_LENGTH = 32  # the stock export unrolls the loop, so its length is fixed, and its size and load time grow with it


class _LastLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.lm_head(self.model.backbone(input_ids)[:, -1:])


def _plain_rms_norm(x: torch.Tensor, shape: object, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


class PeerFiles:
    def __init__(self, folder: Path, name: str, threads: int) -> None:
        self.folder, self.name, self.threads = folder / name, name, threads

    @functools.cached_property
    def checkpoint(self) -> Path:
        if not (self.folder / "checkpoint").exists():
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(CONFIGS[self.name])
            model.config.rescale_prenorm_residual = False  # else loading would rescale the weights again
            model.save_pretrained(self.folder / "partial")
            (self.folder / "partial").rename(self.folder / "checkpoint")
        return self.folder / "checkpoint"

    @functools.cached_property
    def model(self) -> torch.nn.Module:
        return load_source(str(self.checkpoint), SourceOptions()).model

    def onnx(self, mode: str) -> Path:
        def make(path: Path) -> None:
            if mode == "fp32":
                seqx.export(self.model, (torch.zeros(2, 8, dtype=torch.long),), path, last_only=True)
            else:
                seqx.quantize(self.onnx("fp32"), path, mode, threads=self.threads)

        return self._made(f"{mode}.onnx", make)

    def gguf(self, mode: str) -> Path:
        from llama_peer import quantize_gguf, write_gguf  # it needs the `bench` extra

        if mode == "fp32":
            return self._made("fp32.gguf", lambda path: write_gguf(self.model, path))
        return self._made(f"{mode}.gguf", lambda path: quantize_gguf(self.gguf("fp32"), path, mode))

    def stock(self) -> Path:
        """By the TorchScript-based exporter."""

        def make(path: Path) -> None:
            example = (torch.zeros(1, STOCK_LENGTH, dtype=torch.long),)
            # It cannot translate rms_norm, and what it makes of transformers' own Mamba does not load.
            with mock.patch("torch.nn.functional.rms_norm", _plain_rms_norm):
                torch.onnx.export(
                    _LastLogits(self.model).eval(), example, path, input_names=["input_ids"], dynamo=False
                )

        return self._made("stock.onnx", make)

    def mobius(self) -> Path:
        import mobius

        def make(path: Path) -> None:
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                weights = load_file(self.checkpoint / "model.safetensors")
                if self.name == "mamba":  # mobius 0.1 does not know this checkpoint's own prefix
                    weights = {key.replace("backbone.", "model."): value for key, value in weights.items()}
                save_file(weights, Path(folder, "model.safetensors"))
                shutil.copy(self.checkpoint / "config.json", folder)
                mobius.build(folder, execution_provider="cpu").save(str(path.parent), progress_bar=False)

        return self._made("mobius/model.onnx", make)

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not path.exists():
            print(f"Making {path}", flush=True)
            with replacing(path) as draft:
                make(draft)
        return path
