"""Makes every tool's files from one checkpoint. A file that exists is kept, so the work can be resumed."""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from peer_models import MODELS, SMOLLM2
from safetensors.torch import load_file, save_file

import seqx
from seqx.cli import execute
from seqx.parity.lean_session import LeanSession
from seqx.quantization.attention import caches_that_fit
from seqx.quantization.candidates import Candidates
from seqx.quantization.modes import MODES, budget_for
from seqx.quantization.precision import first_plan
from seqx.runtime.files import replacing
from seqx.sources import SourceOptions, load_source

STOCK_LENGTH = 32  # the stock export unrolls the loop, so its length is fixed, and its size and load time grow with it
PROBE = np.random.default_rng(0).integers(0, 49000, (1, STOCK_LENGTH))  # ids on which every tool must agree
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]


def published(source: str) -> Path:
    """A folder, or the one that holds a model from the Hugging Face Hub."""
    return Path(
        source if Path(source).is_dir() else snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    )


class _LastLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.lm_head(self.model.backbone(input_ids)[:, -1:])


def _plain_rms_norm(x: torch.Tensor, shape: object, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def _round_at_once(source: Path, path: Path, mode: str, threads: int) -> None:
    """For random weights: `seqx.quantize` less its calibration and measurements, which take most of its time.

    Those would tell nothing here. The file has the size, the nodes and the speed of one that meets its budget at once.
    """
    session = LeanSession(source, threads=threads)
    candidates = Candidates(source, session.manifest, path, threads, lambda stage: None)
    candidates.half_caches = caches_that_fit(session, [PROBE])
    plan = first_plan(candidates.layers, MODES[mode], candidates.heads())
    candidates.write(plan, budget_for(session.manifest, MODES[mode], None).for_manifest(), False, path)


class PeerFiles:
    def __init__(self, folder: Path, name: str, threads: int) -> None:
        self.folder, self.name, self.threads = folder / name, name, threads

    @functools.cached_property
    def checkpoint(self) -> Path:
        if (config := MODELS[self.name].config) is None:
            return published(SMOLLM2)
        if not (self.folder / "checkpoint").exists():
            torch.manual_seed(0)
            made = transformers.AutoConfig.for_model(MODELS[self.name].kind, tie_word_embeddings=True, **config)
            model, partial = transformers.AutoModelForCausalLM.from_config(made), self.folder / "partial"
            model.config.rescale_prenorm_residual = False  # else loading a Mamba would rescale its weights again
            model.save_pretrained(partial)
            for name in () if self.is_mamba else _TOKENIZER:
                shutil.copyfile(published(SMOLLM2) / name, partial / name)
            if self.name == "granite":  # the peers know its layers by their older names
                saved = json.loads((partial / "config.json").read_text())
                saved["layer_types"] = ["attention" if "full" in kind else "mamba" for kind in config["layer_types"]]
                (partial / "config.json").write_text(json.dumps(saved))
            partial.rename(self.folder / "checkpoint")
        return self.folder / "checkpoint"

    @property
    def is_mamba(self) -> bool:
        return self.name.startswith("mamba")

    def reference(self) -> dict[str, np.ndarray]:
        """By transformers: the logits after PROBE, and the count of the weights that each token of a prompt meets."""

        def make(path: Path) -> None:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32).eval()
            with torch.inference_mode():
                logits = model(torch.from_numpy(PROBE), use_cache=False).logits[0, -1].numpy()
            layers = (module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
            np.savez(path, logits=logits, weights=sum(layer.weight.numel() for layer in layers))

        return dict(np.load(self._made("reference.npz", make)))

    @functools.cached_property
    def model(self) -> torch.nn.Module:
        return load_source(str(self.checkpoint), SourceOptions()).model

    def onnx(self, mode: str) -> Path:
        def make(path: Path) -> None:
            if mode != "fp32" and MODELS[self.name].config:
                _round_at_once(self.onnx("fp32"), path, mode, self.threads)
            elif mode != "fp32":
                seqx.quantize(self.onnx("fp32"), path, mode, threads=self.threads)
            elif execute(["export", str(self.checkpoint), "-o", str(path), "--last-only"]):
                raise SystemExit(2)

        return self._made(f"seqx/{mode}.onnx", make)

    def forget_onnx(self) -> None:
        shutil.rmtree(self.folder / "seqx", ignore_errors=True)

    def gguf(self, mode: str) -> Path:
        from llama_peer import convert_to_gguf, quantize_gguf, write_gguf  # it needs the `bench` extra

        def make(path: Path) -> None:
            if mode != "fp32":
                quantize_gguf(self.gguf("fp32"), path, mode)
            elif self.is_mamba:  # these checkpoints have no tokenizer
                write_gguf(self.model, path)
            else:
                convert_to_gguf(self.checkpoint, path, self.folder.parent)

        return self._made(f"{mode}.gguf", make)

    def genai(self, mode: str) -> Path:
        """The folder that onnxruntime-genai's own model builder makes."""

        def make(path: Path) -> None:
            with tempfile.TemporaryDirectory() as cache:
                places = ["-i", self.checkpoint, "-o", path.parent, "-c", cache]
                options = ["-p", mode, "-e", "cpu", "--extra_options", "prune_lm_head=true", "hf_token=false"]
                command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *places, *options]
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    raise SystemExit(f"onnxruntime-genai could not build {self.name}:\n{done.stderr[-2000:]}")

        return self._made(f"genai-{mode}/genai_config.json", make).parent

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
            began = time.perf_counter()
            with replacing(path) as draft:
                make(draft)
            print(f"Made {path} in {time.perf_counter() - began:.0f} s", flush=True)
        return path
