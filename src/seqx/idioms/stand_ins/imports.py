"""Answers `import mamba_ssm...` and `import causal_conv1d...` statements with the stand-ins.

The stand-ins never enter `sys.modules`. A library that probes for the packages with `importlib`, as transformers
does, therefore still learns the truth and keeps to its own PyTorch path.
"""

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from seqx.errors import ExportError
from seqx.idioms.stand_ins import functions, language_model, mixers, norms

PACKAGES = ("mamba_ssm", "causal_conv1d")


def _named(*members: Any, idle: str = "", **renamed: Any) -> dict[str, Any]:
    """A module's contents. Models import the `idle` names for training and decoding, but one pass calls none."""
    return {member.__name__: member for member in members} | {name: _refusal(name) for name in idle.split()} | renamed


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ExportError(f"The model calls {name}, which has no stand-in. Export a path that does not use it.")

    return refuse


def _contents() -> dict[str, dict[str, Any]]:
    lm = language_model
    convolution = _named(
        functions.causal_conv1d_fn, idle="causal_conv1d_update", causal_conv1d_ref=functions.causal_conv1d_fn
    )
    fused_norms = _named(norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn)
    scans = _named(functions.selective_scan_fn, functions.mamba_inner_fn)
    return {
        "causal_conv1d": convolution,
        "causal_conv1d.causal_conv1d_interface": convolution,
        "causal_conv1d.causal_conv1d_varlen": _named(idle="causal_conv1d_varlen_states"),
        "mamba_ssm": _named(mixers.Mamba, mixers.Mamba2, lm.MambaLMHeadModel, **scans),
        "mamba_ssm.distributed.distributed_utils": _named(idle="all_reduce reduce_scatter"),
        "mamba_ssm.distributed.tensor_parallel": _named(idle="ColumnParallelLinear RowParallelLinear"),
        "mamba_ssm.models.config_mamba": _named(lm.MambaConfig),
        "mamba_ssm.models.mixer_seq_simple": _named(
            lm.MambaConfig,
            lm.MambaLMHeadModel,
            lm.MixerModel,
            lm.create_block,
            # The checkpoint replaces whatever this would have set.
            _init_weights=lambda *args, **kwargs: None,
        ),
        "mamba_ssm.modules.block": _named(lm.Block),
        "mamba_ssm.modules.mamba2": _named(mixers.Mamba2),
        "mamba_ssm.modules.mamba_simple": _named(mixers.Mamba, Block=lm.BlockWithoutMLP),
        "mamba_ssm.modules.mha": _named(idle="MHA"),
        "mamba_ssm.modules.mlp": _named(lm.GatedMLP),
        "mamba_ssm.ops.selective_scan_interface": _named(
            selective_scan_ref=functions.selective_scan_fn, mamba_inner_ref=functions.mamba_inner_fn, **scans
        ),
        "mamba_ssm.ops.triton.layer_norm": fused_norms,
        "mamba_ssm.ops.triton.layernorm": fused_norms,
        "mamba_ssm.ops.triton.layernorm_gated": _named(norms.rmsnorm_fn, RMSNorm=norms.GatedRMSNorm),
        "mamba_ssm.ops.triton.selective_state_update": _named(idle="selective_state_update"),
        "mamba_ssm.ops.triton.ssd_combined": _named(
            functions.mamba_chunk_scan_combined, functions.mamba_split_conv1d_scan_combined
        ),
        "mamba_ssm.utils.generation": _named(lm.GenerationMixin, idle="InferenceParams"),
        "mamba_ssm.utils.hf": _named(idle="load_config_hf load_state_dict_hf"),
    }


@cache
def _modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}

    def module(name: str) -> ModuleType:
        if name not in modules:
            modules[name] = ModuleType(name)
            modules[name].__file__ = "seqx's stand-in"  # An ImportError for a missing name quotes this.
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(module(parent), child, modules[name])
        return modules[name]

    for name, members in _contents().items():
        vars(module(name)).update(members)
    return modules


def _is_own_copy(package: str) -> bool:
    """A copy outside site-packages may have been edited, so it is followed and never replaced."""
    spec = find_spec(package)
    return bool(spec and spec.origin and {"site-packages", "dist-packages"}.isdisjoint(Path(spec.origin).parts))


@contextmanager
def installed() -> Iterator[None]:
    """Within the block, import statements for the CUDA-only packages give the stand-ins."""
    ordinary_import = builtins.__import__

    def import_or_stand_in(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = name.partition(".")[0]
        if level or package not in PACKAGES:
            return ordinary_import(name, globals, locals, fromlist, level)
        importer = str((globals or {}).get("__name__")).partition(".")[0]
        if importer in ("transformers", *PACKAGES) or _is_own_copy(package):
            return ordinary_import(name, globals, locals, fromlist, level)
        if name not in _modules():
            raise ModuleNotFoundError(f"seqx has no stand-in for {name}", name=name)
        return _modules()[name if fromlist else package]

    builtins.__import__ = import_or_stand_in
    try:
        yield
    finally:
        builtins.__import__ = ordinary_import
