"""QuantizedLSTM."""

from seqx.kernels.cpu.fused_lstm import lstm_of
from seqx.kernels.cpu.gated_products import CODES

plan, run = lstm_of(CODES)
