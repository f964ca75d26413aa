"""Finds the config.json that says which model a checkpoint belongs to."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seqx.errors import InputError
from seqx.sources.arguments import read_json
from seqx.sources.folders import file_in
from seqx.sources.options import SourceOptions

_BOOKKEEPING = re.compile(r"_.*|.*(version|dtype|token_id|dropout|pdrop)|use_cache|architectures")


@dataclass(frozen=True)
class Config:
    path: Path | None = None  # None where the fields are not those of one file
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def names_a_model(self) -> bool:
        """Unlike the settings of a training run, which are often saved under the same file name."""
        return "model_type" in self.fields or {"d_model", "n_layer", "ssm_cfg"} <= self.fields.keys()


def read_config(folder: Path, options: SourceOptions) -> tuple[Config, SourceOptions]:
    """The model's config, and the options with the arguments that overrule it."""
    config = _read(options.config)
    if not config.names_a_model:
        options = options.with_config_as_arguments()
        config = _read(file_in(folder, "config.json"))
        if options.weights:
            _require_agreement(config, options.weights, options)
    arguments = dict(options.arguments)
    if "model_type" in arguments:
        kind = arguments.pop("model_type")
        if kind != config.fields.get("model_type"):
            fields = {k: v for k, v in config.fields.items() if k != "architectures" or not config.names_a_model}
            config = Config(None, fields | {"model_type": kind})
    return config, replace(options, arguments=arguments)


def _read(path: Path | None) -> Config:
    return Config(path, read_json(path)) if path else Config()


def _require_agreement(config: Config, weights: Path, options: SourceOptions) -> None:
    """Weights from another folder may have the right shapes and still be of another model."""
    theirs = _read(file_in(weights if weights.is_dir() else weights.parent, "config.json"))
    if not (config.names_a_model and theirs.names_a_model):
        return
    compared = [key for key in config.fields if key not in options.arguments and not _BOOKKEEPING.fullmatch(key)]
    if differing := [key for key in compared if theirs.fields.get(key, config.fields[key]) != config.fields[key]]:
        raise InputError(
            f"{config.path} and the weights' own {theirs.path} differ in {', '.join(differing)}.\n"
            "Say which of the two holds with --config FILE."
        )
