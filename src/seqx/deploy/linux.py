"""The linux-x86_64 and linux-aarch64 targets: the file as it is, the kernels, the runtime's wheel and a C example."""

import shutil
from pathlib import Path

import onnxruntime

from seqx.deploy.c_example import write_c_example
from seqx.deploy.folder import write_readme
from seqx.deploy.model import MODEL_NAME, Model
from seqx.deploy.runtime_wheel import write_runtime_wheel
from seqx.errors import InputError
from seqx.kernels.targets import PLATFORMS, host_platform
from seqx.runtime.compiling import Compiler
from seqx.runtime.engine import LIBRARIES
from seqx.runtime.model_file import read_model_file

PROGRAMS_NAME = "programs.onnx"


def write(platform: str, model: Model, folder: Path) -> list[str]:
    library = LIBRARIES / ("" if platform == host_platform() else platform) / PLATFORMS[platform].library
    if not library.is_file():
        raise InputError(
            f"This installation of seqx has no kernels for {platform}. Install it again on Linux, "
            "without SEQX_NATIVE_ONLY, and package the model there."
        )
    model.copy_to(folder)
    shutil.copyfile(library, folder / library.name)
    write_runtime_wheel(platform, library, folder)
    if compiled := Compiler(read_model_file(folder / MODEL_NAME), None, onnxruntime.InferenceSession).general():
        (folder / PROGRAMS_NAME).write_bytes(compiled.model)
    uses_kernels = model.file.fused or compiled is not None
    graph, kernels = PROGRAMS_NAME if compiled else MODEL_NAME, library.name if uses_kernels else None
    sections = [*write_c_example(model, folder, graph, kernels), *(["programs"] if compiled else [])]
    write_readme(
        folder, "linux", f"linux-{model.usage}", *(["linux-generate"] if model.logits is not None else []), *sections
    )
    return [] if uses_kernels else ["The model has standard ops only, so the C example makes no use of the kernels."]
