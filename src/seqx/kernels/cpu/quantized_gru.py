"""QuantizedGRU."""

from seqx.kernels.cpu.fused_gru import gru_of
from seqx.kernels.cpu.gated_products import CODES

plan, run = gru_of(CODES)
