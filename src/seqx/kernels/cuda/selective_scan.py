"""The selective scan, parallel along time as well as channels.

Time is cut into chunks of `span` steps, which three launches work through:

1. `scan` with SUMMARY runs each chunk from a zero state, and keeps its last state and the sum of its steps.
2. `carry` turns those into the true state at the start of each chunk.
3. `scan` runs each chunk again from that state, and writes the results.

A single chunk needs only the third. `scratch` is [batch, chunks, states + 1, channels]; the last row is the sum.
"""

import triton
import triton.language as tl

from seqx.kernels.cuda.elementary import LOG2_E, program, read, silu_of, softplus_of


@triton.jit
def scan(
    x, dt, A, B, C, dt_bias, skip, gate, past, y, present, scratch,
    time, channels, states, softplus, gated, span, chunks,
    SUMMARY: tl.constexpr, FULL: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    # No chunk starts from the last one's end, so it needs no summary.
    row, chunk, block = program(tl.cdiv(channels, CHANNELS), chunks - 1 if SUMMARY else chunks)
    # Both stay two-dimensional, so that a thread keeps its channel's states and the loop moves nothing between threads.
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    state = tl.arange(0, STATES)[:, None]
    live, held = channel < channels, state < (STATES if FULL else states)
    cell, real = state.to(tl.int64) * channels + channel, held & live
    kept = scratch + (row * chunks + chunk) * (states + 1) * channels

    rate = read(A + cell, real) * LOG2_E
    shift, passed = read(dt_bias + channel, live), read(skip + channel, live)
    h = tl.zeros((STATES, CHANNELS), tl.float32)
    if not SUMMARY:
        h = read(past + row * states * channels + cell, real) if chunks == 1 else read(kept + cell, real)

    steps = tl.minimum(span, time - chunk * span)
    first = row * time + chunk * span
    x, dt, gate, y = x + first * channels, dt + first * channels, gate + first * channels, y + first * channels
    B, C = B + first * states, C + first * states
    elapsed = tl.zeros((1, CHANNELS), tl.float32)
    x_next, dt_next = read(x + channel, live & (steps > 0)), read(dt + channel, live & (steps > 0))
    for t in range(steps):
        # The next step's inputs are on their way while this one is computed.
        x_now, step = x_next, dt_next + shift
        x, dt = x + channels, dt + channels
        x_next, dt_next = read(x + channel, live & (t + 1 < steps)), read(dt + channel, live & (t + 1 < steps))
        if not SUMMARY:
            opening = read(gate + channel, live & (gated != 0))
        inward = read(B + state, held)
        if softplus:
            step = softplus_of(step)
        h = tl.exp2(step * rate) * h + (step * x_now) * inward
        if SUMMARY:
            elapsed += step
        else:
            result = tl.sum(tl.where(held, h * read(C + state, held), 0.0), 0, keep_dims=True)
            result += tl.where(passed == 0, 0.0, passed * x_now)
            if gated:
                result *= silu_of(opening)
            tl.store(y + channel, result, live)
        B, C, gate, y = B + states, C + states, gate + channels, y + channels

    if SUMMARY:
        tl.store(kept + cell, h, real)
        tl.store(kept + states.to(tl.int64) * channels + channel, elapsed, live)
    elif chunk == chunks - 1:
        tl.debug_barrier()  # `present` may be `past`
        tl.store(present + row * states * channels + cell, h, real)


@triton.jit
def carry(A, past, scratch, channels, states, chunks, CHANNELS: tl.constexpr, AHEAD: tl.constexpr):
    row, state, block = program(tl.cdiv(channels, CHANNELS), states)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)
    live, cell = channel < channels, state.to(tl.int64) * channels + channel
    stride = (states + 1).to(tl.int64) * channels
    kept = scratch + row * chunks * stride
    rate = read(A + cell, live) * LOG2_E
    h = read(past + row * states * channels + cell, live)
    for first in range(0, chunks, AHEAD):
        # The loads come first: the compiler may not move one above a store to the same buffer.
        ends, sums = (), ()
        for i in tl.static_range(AHEAD):
            summarised = live & (first + i < chunks - 1)
            ends += (read(kept + i * stride + cell, summarised),)
            sums += (read(kept + (i + 1) * stride - channels + channel, summarised),)
        for i in tl.static_range(AHEAD):
            tl.store(kept + i * stride + cell, h, live & (first + i < chunks))
            # With a positive A, a whole chunk's growth can overflow while the state is still zero.
            h = tl.where(h == 0.0, 0.0, tl.exp2(sums[i] * rate) * h) + ends[i]
        kept += AHEAD * stride
