"""QuantizedMamba. Each phase is a phase of one of the kernels that make up the layer, so the bits are the same.

With few rows, the convolution and the two small products are too short to share out, and would leave memory idle.
They then run as one tile, while other threads stream the gate's weights.
"""

import numpy as np

from seqx.kernels.cpu.arguments import arguments_of
from seqx.kernels.cpu.causal_conv import plan as plan_conv
from seqx.kernels.cpu.causal_conv import run as run_conv
from seqx.kernels.cpu.codes import PLANE_BYTES
from seqx.kernels.cpu.quantized_linear import FEW_ROWS, HEADER
from seqx.kernels.cpu.quantized_linear import plan as plan_linear
from seqx.kernels.cpu.quantized_linear import run as run_linear
from seqx.kernels.cpu.selective_scan import plan as plan_scan
from seqx.kernels.cpu.selective_scan import run as run_scan
from seqx.kernels.cpu.target import inline, routine
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, pieces
from seqx.ops.signatures import CAUSAL_CONV, CHUNK, PANEL, QUANTIZED_LINEAR, SELECTIVE_SCAN

Linear, Conv, Scan = map(arguments_of, (QUANTIZED_LINEAR, CAUSAL_CONV, SELECTIVE_SCAN))

ROUND_IN, IN, GATE, CONV, ROUND_X, X, ROUND_DT, DT, SCAN, ROUND_OUT, OUT = range(11)
# The parts of shared memory. INNER holds the convolution's input, then dt, and then the scan's result.
INNER, GATES, MIXED, LOW, B, C, ROUNDED_IN, ROUNDED, END = range(9)


@inline
def _rows(op):
    return op.batch * op.time


@inline
def _width(op, part):
    """Floats for each row."""
    if part >= ROUNDED_IN:
        chunks = op.in_chunks if part == ROUNDED_IN else max(op.x_chunks, op.dt_chunks, op.out_chunks)
        return (HEADER + chunks * CHUNK) // FLOAT_BYTES
    return op.channels if part < LOW else op.rank if part == LOW else op.states


@inline
def _start(op, part):
    start = 0
    for before in range(part):
        start += pieces(_rows(op) * _width(op, before), LINE) * LINE
    return start


@inline
def _part(op, part):
    return op.shared + _start(op, part)


@inline
def _projection(op, x, depth, weights, widths, y, rounded, normalize, added):
    gain, codes, scales, panels, chunks, bits, block = weights
    return Linear(
        x=x, gain=gain, codes=codes, scales=scales, bias=x, residual=op.x, y1=y, y2=_part(op, B), y3=_part(op, C),
        rows=_rows(op), depth=depth, panels=panels, chunks=chunks, bits=bits, block=block,
        first=widths[0], second=widths[1], third=widths[1], normalize=normalize, biased=0, added=added,
        epsilon=op.epsilon, scratch=op.scratch, shared=_part(op, rounded),
    )  # fmt: skip


@inline
def _linear(op, phase):
    if phase <= GATE:
        panels = op.in_panels // 2
        skipped = panels if phase == GATE else 0
        codes = op.in_codes + skipped * op.in_chunks * (op.in_bits // 2) * PLANE_BYTES
        weights = op.in_gain, codes, op.in_scales + skipped * PANEL, panels, op.in_chunks, op.in_bits, op.in_block
        y = _part(op, GATES) if phase == GATE else _part(op, INNER)
        return _projection(op, op.x, op.depth, weights, (op.channels, 0), y, ROUNDED_IN, 1, 0)
    if phase <= X:
        weights = op.x_gain, op.x_codes, op.x_scales, op.x_panels, op.x_chunks, op.x_bits, op.x_block
        widths = op.rank, op.states
        return _projection(op, _part(op, MIXED), op.channels, weights, widths, _part(op, LOW), ROUNDED, 0, 0)
    if phase <= DT:
        weights = op.dt_gain, op.dt_codes, op.dt_scales, op.dt_panels, op.dt_chunks, op.dt_bits, op.dt_block
        return _projection(op, _part(op, LOW), op.rank, weights, (op.channels, 0), _part(op, INNER), ROUNDED, 0, 0)
    weights = op.out_gain, op.out_codes, op.out_scales, op.out_panels, op.out_chunks, op.out_bits, op.out_block
    return _projection(op, _part(op, INNER), op.channels, weights, (op.depth, 0), op.y, ROUNDED, 0, 1)


@inline
def _linear_phase(phase):
    return np.int64(phase == IN or phase == GATE or phase == X or phase == DT or phase == OUT)  # noqa: SIM109


@inline
def _conv(op):
    return Conv(
        x=_part(op, INNER), weight=op.conv_weight, bias=op.conv_bias, past=op.conv_past,
        y=_part(op, MIXED), present=op.conv_present,
        batch=op.batch, time=op.time, channels=op.channels, taps=op.taps, silu=1, scratch=op.scratch, shared=op.shared,
    )  # fmt: skip


@inline
def _scan(op):
    return Scan(
        x=_part(op, MIXED), dt=_part(op, INNER), A=op.A, B=_part(op, B), C=_part(op, C), dt_bias=op.dt_bias,
        skip=op.skip, gate=_part(op, GATES), past=op.scan_past, y=_part(op, INNER), present=op.scan_present,
        batch=op.batch, time=op.time, channels=op.channels, states=op.states,
        softplus=1, gated=1, scratch=op.scratch, shared=op.shared,
    )  # fmt: skip


@inline
def _overlaps(op):
    return 0 < _rows(op) <= FEW_ROWS


@routine
def _plan_part(op, phase):
    if phase == CONV:
        return plan_conv(_conv(op), 0)
    if phase == SCAN:
        return plan_scan(_scan(op), 0)
    return plan_linear(_linear(op, phase), _linear_phase(phase)) if _rows(op) else Plan(0, 0, 0, 0)


@routine
def _run_part(op, phase, tile):
    if phase == CONV:
        run_conv(_conv(op), 0, tile)
    elif phase == SCAN:
        run_scan(_scan(op), 0, tile)
    else:
        run_linear(_linear(op, phase), _linear_phase(phase), tile)


@inline
def plan(op, phase):
    if _overlaps(op) and CONV <= phase < SCAN:
        return Plan(0, 0, 0, 0)
    tiles, nanoseconds, scratch, _ = _plan_part(op, phase)
    if _overlaps(op) and phase == GATE:
        tiles += 1
        for later in range(CONV, SCAN):
            part = _plan_part(op, later)
            nanoseconds, scratch = nanoseconds + part.nanoseconds, max(scratch, part.scratch_bytes)
    return Plan(tiles, nanoseconds, scratch, _start(op, END) * FLOAT_BYTES)


@inline
def run(op, phase, tile):
    if _overlaps(op) and phase == GATE:
        if tile == 0:
            for later in range(CONV, SCAN):
                for piece in range(_plan_part(op, later).tiles):
                    _run_part(op, later, piece)
            return
        tile -= 1
    _run_part(op, phase, tile)
