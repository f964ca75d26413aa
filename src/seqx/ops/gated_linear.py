"""A quantised product of a gated input, in the other fused ops. The quantiser finds it by this same definition."""

from onnxscript import script
from onnxscript.values import Opset

from seqx.ops.signatures import DOMAIN, VERSION

fused = Opset(DOMAIN, VERSION)


@script()
def quantized_gated_linear(
    x, gate, weight, gain, codes, scales, bias, residual,
    activation: int, gating: int, group: int, bits: int, block: int, columns: int, biased: int, added: int,
    epsilon: float,
):  # fmt: skip
    gated = fused.Gate(x, gate, weight, activation=activation, gating=gating, group=group, epsilon=epsilon)
    y, _, _ = fused.QuantizedLinear(
        gated, gain, codes, scales, bias, residual, bits=bits, block=block,
        first=columns, second=0, third=0, normalize=0, biased=biased, added=added, epsilon=0.0,
    )  # fmt: skip
    return y
