/* The arithmetic of a model with a hop: which calls a sequence takes, and which steps of their outputs count. */
#pragma once
#include <string.h>

#include "stream.h"

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Of a whole sequence. */
static int64_t output_length(const SeqxManifest *m, const SeqxTensor *output, int64_t steps) {
    return steps ? larger(steps / m->hop * output->per_hop + output->lengths[steps % m->hop], 0) : 0;
}

/* Where a call ends that starts at this hop, if it is one of the first calls. Otherwise 0. */
static int64_t end_of_first_call(const SeqxManifest *m, int64_t hop, int64_t *start) {
    *start = 0;
    for (size_t i = 0; i < m->first_call_count; *start += m->first_calls[i++])
        if (hop < *start + m->first_calls[i]) return *start + m->first_calls[i];
    return 0;
}

/* How many hops have gone through the graph once so many steps have come. */
static int64_t hops_run(const SeqxManifest *m, int64_t steps, int ended) {
    int64_t start, hops = (steps + m->lead + (ended && steps ? m->hop - 1 : 0)) / m->hop;
    for (const SeqxTensor *y = m->outputs; ended && steps && y < m->outputs + m->output_count; y++)
        hops = larger(hops, (output_length(m, y, steps) + y->delay + y->per_hop - 1) / y->per_hop);
    int64_t end = end_of_first_call(m, hops, &start);
    return !end ? hops : ended && hops > start ? end : start;
}

static int64_t steps_given(const SeqxManifest *m, const SeqxTensor *output, int64_t steps, int ended) {
    return ended ? output_length(m, output, steps) : larger(hops_run(m, steps, 0) * output->per_hop - output->delay, 0);
}

typedef struct {
    char *data;
    int64_t length;
} Steps;

/* Step i of `from` becomes step `i + offset` of `to`, if there is one. A tensor with no time axis is copied whole. */
static void copy_steps(const SeqxTensor *tensor, int64_t batch, Steps from, Steps to, int64_t offset) {
    size_t rows = 1, bytes = tensor->item_bytes;
    int timed = 0;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        int64_t size = tensor->shape[axis];
        if (size == SEQX_TIME) timed = 1;
        else *(timed ? &bytes : &rows) *= (size_t)(size == SEQX_BATCH ? batch : size);
    }
    if (!from.data) return;
    if (!timed) from.length = to.length = 1, offset = 0;
    int64_t start = larger(offset, 0), count = smaller(offset + from.length, to.length) - start;
    for (size_t row = 0; count > 0 && row < rows; row++)
        memcpy(to.data + (row * to.length + start) * bytes, from.data + (row * from.length + start - offset) * bytes,
               count * bytes);
}
