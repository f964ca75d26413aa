"""A quantised Mamba layer, in the other fused ops. The quantiser finds layers by this same definition."""

from onnxscript import opset17 as op
from onnxscript import script
from onnxscript.values import Opset

from seqx.ops.signatures import DOMAIN, VERSION

fused = Opset(DOMAIN, VERSION)


@script()
def _project(x, gain, codes, scales, bits: int, block: int, first: int, second: int, third: int):
    y1, y2, y3 = fused.QuantizedLinear(
        x, gain, codes, scales, op.Constant(value_floats=[0.0]), x,
        bits=bits, block=block, first=first, second=second, third=third, normalize=0, biased=0, added=0, epsilon=0.0,
    )  # fmt: skip
    return y1, y2, y3


@script()
def quantized_mamba(
    x,
    in_gain, in_codes, in_scales,
    x_gain, x_codes, x_scales,
    dt_gain, dt_codes, dt_scales,
    out_gain, out_codes, out_scales,
    conv_weight, conv_bias, A, dt_bias, skip, conv_past, scan_past,
    depth: int, channels: int, rank: int, states: int,
    in_bits: int, in_block: int, x_bits: int, x_block: int, dt_bits: int, dt_block: int, out_bits: int, out_block: int,
    epsilon: float,
):  # fmt: skip
    no_bias = op.Constant(value_floats=[0.0])
    inner, gate, _ = fused.QuantizedLinear(
        x, in_gain, in_codes, in_scales, no_bias, x, bits=in_bits, block=in_block,
        first=channels, second=channels, third=0, normalize=1, biased=0, added=0, epsilon=epsilon,
    )  # fmt: skip
    mixed, conv_present = fused.CausalConv(inner, conv_weight, conv_bias, conv_past, silu=1)
    low, B, C = _project(mixed, x_gain, x_codes, x_scales, x_bits, x_block, rank, states, states)
    dt, _, _ = _project(low, dt_gain, dt_codes, dt_scales, dt_bits, dt_block, channels, 0, 0)
    scanned, scan_present = fused.SelectiveScan(mixed, dt, A, B, C, dt_bias, skip, gate, scan_past, softplus=1, gated=1)
    y, _, _ = fused.QuantizedLinear(
        scanned, out_gain, out_codes, out_scales, no_bias, x, bits=out_bits, block=out_block,
        first=depth, second=0, third=0, normalize=0, biased=0, added=1, epsilon=0.0,
    )  # fmt: skip
    return y, conv_present, scan_present
