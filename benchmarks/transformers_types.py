"""Exports every causal language model of the installed transformers at a tiny size, and compares it with PyTorch.

It prints what docs/transformers.md lists. With --results, it keeps each outcome there and skips those that it has.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from tiny_configs import VOCABULARY, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import seqx

STREAMS, EXPORTS, REFUSED, WRONG, NOT_BUILT = "streams", "exports", "refused", "wrong", "not built"
_BATCH, _LENGTH, _CUTS = 3, 150, [1, 2, 5, 40, 41]
_MOST_WEIGHTS = 20_000_000


def built(kind: str) -> torch.nn.Module:
    """As `seqx export` builds it, and with no weight left at zero to hide a branch."""
    config = tiny_config(kind)

    def build() -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)

    with torch.device("meta"):
        if sum(weight.numel() for weight in build().parameters()) > _MOST_WEIGHTS:
            raise ValueError("its config could not be made small")
    torch.manual_seed(0)
    model = build().eval()
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    return model


@torch.no_grad()
def outcome(kind: str, path: Path) -> tuple[str, str]:
    try:
        model = built(kind)
        ids = torch.randint(VOCABULARY, (_BATCH, _LENGTH))
        model(ids[:1, :16], use_cache=False).logits  # noqa: B018
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    try:
        manifest = seqx.export(model, {"input_ids": ids[:1, :16]}, path, outputs=["logits"]).manifest
    except seqx.SeqxError as error:
        return REFUSED, " ".join(str(error).splitlines()[:3])
    ids = ids[: manifest.fitted_batch(_BATCH), : manifest.fitted_length(_LENGTH)]
    want, session = model(ids, use_cache=False).logits.numpy(), seqx.Session(path)
    results = [session.run(ids)]
    if session.streamable:
        stream = session.stream(len(ids))
        results.append(np.concatenate([stream.feed(part) for part in np.split(ids.numpy(), _CUTS, 1) if part.size], 1))
    error = max(np.abs(got - want).max() for got in results) / np.abs(want).max()
    if not error < 1e-4:
        return WRONG, f"off by {error:.2g}"
    limit = f"up to {manifest.max_length} tokens" if manifest.max_length else ""
    return (STREAMS, limit) if session.streamable else (EXPORTS, manifest.no_stream_reason)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    by_outcome = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (results := options.results or Path(scratch)).mkdir(exist_ok=True)
        for kind in options.types:
            if not (kept := results / f"{kind}.json").exists():
                start = time.process_time()
                kept.write_text(json.dumps(outcome(kind, Path(scratch, "model.onnx"))), encoding="utf-8")
                print(kind, kept.read_text(encoding="utf-8"), f"{time.process_time() - start:.0f} s", flush=True)
            verdict, detail = json.loads(kept.read_text(encoding="utf-8"))
            by_outcome[verdict].append((kind, detail))
    print("\n" + ", ".join(f"{len(found)} {verdict}" for verdict, found in by_outcome.items()), end="\n\n")
    print(", ".join(f"`{kind}`" + f" ({limit})" * bool(limit) for kind, limit in by_outcome.pop(STREAMS, [])))
    print("\n| type | outcome | reason |\n| --- | --- | --- |")
    for verdict, found in by_outcome.items():
        print("\n".join(f"| `{kind}` | {verdict} | {detail} |" for kind, detail in found))


if __name__ == "__main__":
    main()
