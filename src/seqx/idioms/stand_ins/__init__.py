"""Plain PyTorch versions of `mamba_ssm` and `causal_conv1d`, whose own kernels run only on CUDA.

with stand_ins.installed():
    from my_model import Model
"""

from seqx.idioms.stand_ins.imports import installed
from seqx.idioms.stand_ins.usage import recording

__all__ = ["installed", "recording"]
