"""The web target: the file, whose fused ops carry their own definitions, an ES module and a page."""

import json
from pathlib import Path

from seqx.deploy.folder import copy_templates, write_readme
from seqx.deploy.model import Model
from seqx.errors import InputError

NPM_PACKAGES = {"@huggingface/jinja": "0.5.11", "@huggingface/tokenizers": "0.2.0", "onnxruntime-web": "1.31.1"}
_MODULES = ("seqx", "hops", "check", "sampling", "generate", "text", "chat", "page")


def write(model: Model, folder: Path) -> list[str]:
    model.require_one_file("web")
    manifest = model.manifest
    groups = manifest.inputs, manifest.outputs, [state for state in manifest.states if not state.in_place]
    if halves := [spec.name for group in groups for spec in group if spec.dtype == "float16"]:
        raise InputError(f"{halves[0]} is float16, which the web module does not drive. Export it as float32.")
    model.copy_to(folder)
    copy_templates(folder, *(f"web/{name}.js" for name in _MODULES), "web/index.html")
    project = {"private": True, "type": "module", "dependencies": NPM_PACKAGES}
    (folder / "package.json").write_text(json.dumps(project, indent=2) + "\n", encoding="utf-8")
    write_readme(folder, "web", f"web-{model.usage}")
    if model.logits is not None and not model.tokenizer:
        return ["The model has no tokenizer beside it, so the page takes token ids."]
    return []
