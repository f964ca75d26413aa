"""`seqx package`: check the model, write a target's folder, and only then put it in place."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from seqx.deploy import genai, linux, mobile, stock, web
from seqx.deploy.folder import new_folder
from seqx.deploy.integer_products import with_integer_products
from seqx.deploy.model import Model
from seqx.deploy.replay import write_cases
from seqx.errors import InputError
from seqx.runtime.files import PathLike

# Each writes its own files into a folder, and returns what the user must be told.
TARGETS: dict[str, Callable[[Model, Path], list[str]]] = {
    "linux-x86_64": partial(linux.write, "linux-x86_64"),
    "linux-aarch64": partial(linux.write, "linux-aarch64"),
    "onnxruntime": stock.write,
    "web": web.write,
    "mobile": mobile.write,
    "genai": genai.write,
}
# The targets that have no kernels, and how each keeps quantised weights as integers.
_REWRITES = {"onnxruntime": stock.in_stock_form, "web": with_integer_products, "mobile": with_integer_products}


def package(
    path: PathLike, target: str, folder: PathLike, *, progress: Callable[[str], None] = lambda stage: None
) -> list[str]:
    """Write a folder that runs the model on a target, and return notes on it. The folder must be new or empty."""
    if target not in TARGETS:
        raise InputError(f"There is no target {target!r}. The targets are {', '.join(TARGETS)}.")
    model = Model.read(path)
    with new_folder(Path(folder)) as draft:
        progress(f"Packaging for {target}")
        if target in _REWRITES:
            model = _REWRITES[target](model, draft.with_name("integers.onnx"))
        notes = TARGETS[target](model, draft)
        (draft / "manifest.json").write_text(model.manifest.to_json(), encoding="utf-8")
        progress("Replaying the recorded cases")
        write_cases(model, draft / "cases.bin")
    return notes
