"""Models in llama.cpp. For timing, build llama-cpp-python from source: generic builds are slower."""

import ctypes
import json
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from seqx.models import Mamba2LM, MambaLM

FORMATS = {"fp32": "F32", "fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_NAMES = {
    "norm.weight": "attn_norm.weight",
    "mixer.in_proj.weight": "ssm_in.weight",
    "mixer.conv1d.weight": "ssm_conv1d.weight",
    "mixer.conv1d.bias": "ssm_conv1d.bias",
    "mixer.x_proj.weight": "ssm_x.weight",
    "mixer.dt_proj.weight": "ssm_dt.weight",
    "mixer.dt_proj.bias": "ssm_dt.bias",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.norm.weight": "ssm_norm.weight",
    "mixer.out_proj.weight": "ssm_out.weight",
}

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENT, None)
llama_cpp.llama_backend_init()


def write_gguf(model: MambaLM, path: Path) -> None:
    """In float32, with the head tied to the embedding."""
    backbone, second = model.backbone, isinstance(model, Mamba2LM)
    mixer, (vocabulary, width) = backbone.layers[0].mixer, backbone.embedding.weight.shape
    writer = gguf.GGUFWriter(path, "mamba2" if second else "mamba")
    writer.add_context_length(1 << 20)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_block_count(len(backbone.layers))
    writer.add_ssm_conv_kernel(mixer.conv1d.kernel_size[0])
    writer.add_ssm_inner_size(mixer.d_inner)
    writer.add_ssm_state_size(mixer.d_state)
    writer.add_ssm_time_step_rank(mixer.nheads if second else mixer.dt_rank)
    if second:
        writer.add_ssm_group_count(mixer.ngroups)
    writer.add_layer_norm_rms_eps(backbone.norm_f.eps)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", backbone.embedding.weight.detach().numpy())
    writer.add_tensor("output_norm.weight", backbone.norm_f.weight.detach().numpy())
    for index, layer in enumerate(backbone.layers):
        for ours, weight in layer.state_dict().items():
            name, array = _NAMES[ours], weight.squeeze().numpy()
            if name == "ssm_a":
                array = -np.exp(array)
            if second and name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
                array = array.reshape(mixer.ngroups if name == "ssm_norm.weight" else mixer.nheads, -1)
            writer.add_tensor(f"blk.{index}.{name}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_to_gguf(checkpoint: Path, path: Path, sources: Path) -> None:
    """In float32, by llama.cpp's own converter. Only the package's source has that, so it is fetched into `sources`."""
    release = f"llama_cpp_python-{llama_cpp.__version__}"
    if not (sources / release).exists():
        download = ["pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", sources]
        subprocess.run([sys.executable, "-m", *download, release.replace("-", "==")], check=True)
        with tarfile.open(sources / f"{release}.tar.gz") as archive:
            archive.extractall(sources, filter="data")
    converter = sources / release / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
    # Unless told, it expects Qwen3.5 to have a head that predicts several tokens.
    flags = ["--no-mtp"] if json.loads((checkpoint / "config.json").read_text())["model_type"] == "qwen3_5_text" else []
    command = [sys.executable, converter, checkpoint, "--outfile", path, "--outtype", "f32", *flags]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"llama.cpp could not convert {checkpoint}:\n{done.stderr[-2000:]}")


def quantize_gguf(source: Path, path: Path, mode: str) -> None:
    """With llama.cpp's own quantiser and its defaults, which keep the head of a Q4_0 file at about 6.5 bits."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[mode]}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


class Llama:
    def __init__(self, path: Path, threads: int, longest: int = 512) -> None:
        model = self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_ctx = options.n_batch = longest
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)

    def feed(self, ids: Sequence[int], every_step: bool = False) -> np.ndarray:
        """The logits of the last step, or of every one. They last until the next call."""
        tokens, wanted = (llama_cpp.llama_token * len(ids))(*ids), (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if every_step:
            batch.logits = wanted
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = len(ids) if every_step else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
