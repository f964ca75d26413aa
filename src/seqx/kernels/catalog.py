"""Which ops have a CPU kernel, and where its source is."""

from dataclasses import dataclass

from seqx.kernels.targets import InstructionSet
from seqx.ops import signatures
from seqx.ops.program import PROGRAM


@dataclass(frozen=True)
class Kernel:
    signature: signatures.Signature
    module: str  # within seqx.kernels.cpu; it defines `plan(op, phase)` and `run(op, phase, tile)`
    phases: int = 1  # every tile of a phase ends before the next phase begins
    extensions: tuple[str, ...] = ()  # the optional instruction sets that it gains from

    def built_for(self, level: InstructionSet) -> bool:
        return not level.optional or level.name in self.extensions

    def symbol(self, entry: str, level: InstructionSet) -> str:
        return f"seqx_{self.module}_{entry}_{level.name}"


_INTEGER_PRODUCTS = ("avx2_vnni", "avx512_vnni", "dotprod")
_PAIR_PRODUCTS = ("avx2_vnni", "avx512_vnni")

KERNELS = (
    Kernel(signatures.SELECTIVE_SCAN, "selective_scan"),
    Kernel(signatures.MULTI_HEAD_SCAN, "multi_head_scan"),
    Kernel(signatures.MATRIX_SCAN, "matrix_scan"),
    Kernel(signatures.LINEAR_RECURRENCE, "linear_recurrence"),
    Kernel(signatures.COMPLEX_RECURRENCE, "complex_recurrence"),
    Kernel(signatures.MODAL_SCAN, "modal_scan"),
    Kernel(signatures.REAL_FFT, "real_fft", phases=2),
    Kernel(signatures.INVERSE_REAL_FFT, "inverse_real_fft", phases=2),
    Kernel(signatures.COMPLEX_FFT, "complex_fft", phases=2),
    Kernel(signatures.FUSED_LSTM, "fused_lstm", phases=2),
    Kernel(signatures.FUSED_GRU, "fused_gru", phases=2),
    Kernel(signatures.QUANTIZED_LSTM, "quantized_lstm", 2, extensions=_PAIR_PRODUCTS),
    Kernel(signatures.QUANTIZED_GRU, "quantized_gru", 2, extensions=_PAIR_PRODUCTS),
    Kernel(signatures.DENSE_CONV, "dense_conv"),
    Kernel(signatures.DEPTHWISE_CONV, "depthwise_conv"),
    Kernel(signatures.QUANTIZED_CONV, "quantized_conv", 2, extensions=_PAIR_PRODUCTS),
    Kernel(PROGRAM, "program"),
    Kernel(signatures.CAUSAL_CONV, "causal_conv"),
    Kernel(signatures.SPLIT_CONV, "split_conv"),
    Kernel(signatures.RMS_NORM, "rms_norm"),
    Kernel(signatures.ELU, "elu"),
    Kernel(signatures.GATE, "gate"),
    Kernel(signatures.GEOMETRIC_ATTENTION, "geometric_attention", phases=2),
    Kernel(signatures.GEOMETRIC_WEIGHTS, "geometric_weights"),
    # Ops that take the same arguments can share one build.
    Kernel(signatures.SOFTMAX_ATTENTION, "softmax_attention", 5, extensions=("avx2_vnni", "avx512_vnni")),
    Kernel(signatures.HALF_CACHE_ATTENTION, "softmax_attention", 5, extensions=("avx2_vnni", "avx512_vnni")),
    Kernel(signatures.QUANTIZED_LINEAR, "quantized_linear", 2, extensions=_INTEGER_PRODUCTS),
    Kernel(signatures.QUANTIZED_GATED_LINEAR, "quantized_gated_linear", 2, extensions=_INTEGER_PRODUCTS),
    Kernel(signatures.QUANTIZED_EMBEDDING, "quantized_embedding"),
    Kernel(signatures.QUANTIZED_EXPERTS, "quantized_experts", extensions=_INTEGER_PRODUCTS),
    Kernel(signatures.QUANTIZED_MAMBA, "quantized_mamba", 11, extensions=_INTEGER_PRODUCTS),
)
