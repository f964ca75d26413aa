"""Plain PyTorch versions of `mamba_ssm`, `causal_conv1d` and `fla`, whose own kernels run only on a GPU.

with stand_ins.installed():
    from my_model import Model
"""

from seqx.idioms.stand_ins.imports import installed
from seqx.idioms.stand_ins.usage import recording

__all__ = ["installed", "recording"]
