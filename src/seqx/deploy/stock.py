"""The onnxruntime target: a file for any program that has ONNX Runtime and no library of ours, and a C example."""

from dataclasses import replace
from pathlib import Path

from seqx.deploy.c_example import write_c_example
from seqx.deploy.folder import write_readme
from seqx.deploy.integer_products import with_integer_products
from seqx.deploy.model import MODEL_NAME, Model
from seqx.errors import InputError
from seqx.runtime.device import CPU
from seqx.runtime.model_file import read_model_file
from seqx.runtime.stock.draft import ANYWHERE
from seqx.runtime.stock.rewriting import has_stock_form, rewritten

_LARGEST_MODEL = 2**31 - 1  # bytes that protobuf reads


def in_stock_form(model: Model, path: Path) -> Model:
    """The same model, with any quantised products rewritten into `path`."""
    if not has_stock_form(model.file, CPU):
        return with_integer_products(model, path)
    form = None if model.weight_files else rewritten(model.file.path.read_bytes(), model.file.path.parent, ANYWHERE)
    if form is None or len(whole := form.whole()) > _LARGEST_MODEL:
        raise InputError(f"{model.file.path} cannot be rewritten as one file of under 2 GB. Use a Linux target.")
    path.write_bytes(whole)
    return replace(model, file=read_model_file(path))


def write(model: Model, folder: Path) -> list[str]:
    model.copy_to(folder)
    write_readme(folder, "onnxruntime", f"mobile-{model.usage}", *write_c_example(model, folder, MODEL_NAME, None))
    return []
