#define _POSIX_C_SOURCE 200809L
#include "stream.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hops.h"

#define API_VERSION 18 /* the oldest that seqx runs on, whichever header this is built with */
#define MAX_RANK 16
#define ORT seqx_api()
#define TRY(call)                     \
    do {                              \
        OrtStatus *failure = (call);  \
        if (failure) return failure;  \
    } while (0)
#define REQUIRE(condition, message) TRY((condition) ? NULL : ORT->CreateStatus(ORT_INVALID_ARGUMENT, message))

struct SeqxModel {
    const SeqxManifest *manifest;
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    const char **feeds, **fetches; /* the model's own names, then the states' */
};

struct SeqxStream {
    const SeqxModel *model;
    int64_t batch, capacity, steps, room, longest_chunk;
    OrtValue **feeds, **fetches; /* in the order of the names; a cache is the same value in both */
    Steps *held, *ready;         /* with a hop: each input from the step `held_from` on, and each output */
    int64_t held_from;
    int ended;
};

const OrtApi *seqx_api(void) { return OrtGetApiBase()->GetApi(API_VERSION); }

void seqx_require(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "Error: %s\n", ORT->GetErrorMessage(status));
    exit(2);
}

static size_t fill_shape(const SeqxTensor *tensor, int64_t batch, int64_t length, int64_t capacity, int64_t *shape) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank && axis < MAX_RANK; axis++) {
        int64_t size = tensor->shape[axis];
        shape[axis] = size == SEQX_BATCH ? batch : size == SEQX_TIME ? length : size == SEQX_CAPACITY ? capacity : size;
        count *= (size_t)shape[axis];
    }
    return count;
}

size_t seqx_count(const SeqxTensor *tensor, int64_t batch, int64_t length) {
    int64_t shape[MAX_RANK];
    return fill_shape(tensor, batch, length, 0, shape);
}

static double from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? ldexp(fraction + 1024, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

double seqx_element(const SeqxTensor *tensor, const void *data, size_t index) {
    switch (tensor->type) {
    case SEQX_TYPE(FLOAT): return ((const float *)data)[index];
    case SEQX_TYPE(DOUBLE): return ((const double *)data)[index];
    case SEQX_TYPE(FLOAT16): return from_half(((const uint16_t *)data)[index]);
    case SEQX_TYPE(INT64): return (double)((const int64_t *)data)[index];
    case SEQX_TYPE(INT32): return ((const int32_t *)data)[index];
    case SEQX_TYPE(INT16): return ((const int16_t *)data)[index];
    case SEQX_TYPE(INT8): return ((const int8_t *)data)[index];
    case SEQX_TYPE(UINT64): return (double)((const uint64_t *)data)[index];
    case SEQX_TYPE(UINT32): return ((const uint32_t *)data)[index];
    case SEQX_TYPE(UINT16): return ((const uint16_t *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

static OrtStatus *open_model(SeqxModel *model, const char *path, const char *kernels) {
    const SeqxManifest *m = model->manifest;
    model->feeds = calloc(m->input_count + m->state_count, sizeof(char *));
    model->fetches = calloc(m->output_count + m->state_count, sizeof(char *));
    REQUIRE(model->feeds && model->fetches, "out of memory");
    for (size_t i = 0; i < m->input_count; i++) model->feeds[i] = m->inputs[i].name;
    for (size_t i = 0; i < m->output_count; i++) model->fetches[i] = m->outputs[i].name;
    for (size_t i = 0; i < m->state_count; i++) {
        model->feeds[m->input_count + i] = m->states[i].name;
        model->fetches[m->output_count + i] = m->states[i].present;
    }
    setenv("ORT_DISABLE_TELEMETRY", "1", 0); /* or else the official builds report their use to Microsoft */
    TRY(ORT->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "seqx", &model->env));
    TRY(ORT->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &model->memory));
    TRY(ORT->CreateSessionOptions(&model->options));
    if (kernels) TRY(ORT->RegisterCustomOpsLibrary_V2(model->options, kernels));
    return ORT->CreateSession(model->env, path, model->options, &model->session);
}

OrtStatus *seqx_load(const SeqxManifest *manifest, const char *path, const char *kernels, SeqxModel **model) {
    REQUIRE(*model = calloc(1, sizeof **model), "out of memory");
    (*model)->manifest = manifest;
    OrtStatus *status = open_model(*model, path, kernels);
    if (status) {
        seqx_unload(*model);
        *model = NULL;
    }
    return status;
}

void seqx_unload(SeqxModel *model) {
    if (!model) return;
    ORT->ReleaseSession(model->session);
    ORT->ReleaseSessionOptions(model->options);
    ORT->ReleaseMemoryInfo(model->memory);
    ORT->ReleaseEnv(model->env);
    free(model->feeds);
    free(model->fetches);
    free(model);
}

static OrtStatus *new_state(const SeqxStream *stream, const SeqxTensor *state, OrtValue **value) {
    int64_t shape[MAX_RANK];
    OrtAllocator *allocator;
    void *data;
    REQUIRE(state->rank <= MAX_RANK, "a state has too many axes");
    size_t bytes = fill_shape(state, stream->batch, 0, stream->capacity, shape) * state->item_bytes;
    TRY(ORT->GetAllocatorWithDefaultOptions(&allocator));
    TRY(ORT->CreateTensorAsOrtValue(allocator, shape, state->rank, state->type, value));
    TRY(ORT->GetTensorMutableData(*value, &data));
    for (size_t at = 0; at < bytes; at += state->initial_bytes)
        memcpy((char *)data + at, state->initial, state->initial_bytes);
    return NULL;
}

static OrtStatus *open_stream(SeqxStream *stream) {
    const SeqxManifest *m = stream->model->manifest;
    stream->feeds = calloc(m->input_count + m->state_count, sizeof(OrtValue *));
    stream->fetches = calloc(m->output_count + m->state_count, sizeof(OrtValue *));
    stream->held = calloc(m->input_count, sizeof(Steps));
    stream->ready = calloc(m->output_count, sizeof(Steps));
    REQUIRE(stream->feeds && stream->fetches && stream->held && stream->ready, "out of memory");
    for (size_t i = 0; i < m->state_count; i++) {
        const SeqxTensor *state = &m->states[i];
        OrtValue **past = &stream->feeds[m->input_count + i], **present = &stream->fetches[m->output_count + i];
        if (state->in_place && state->shape[state->cache_axis] == SEQX_CAPACITY) {
            REQUIRE(stream->capacity > 0, "this model has a cache, so the stream needs a capacity");
            /* A ring takes any number of steps, in chunks that leave room for its window. */
            int64_t *limit = state->window && state->window <= stream->capacity ? &stream->longest_chunk : &stream->room;
            int64_t most = stream->capacity - (limit == &stream->room ? 0 : state->window - 1);
            if (most < *limit) *limit = most;
        }
        TRY(new_state(stream, state, past));
        /* Any state but a cache needs two buffers: one for both would give wrong numbers, with no error. */
        if (state->in_place) *present = *past;
        else TRY(new_state(stream, state, present));
    }
    return NULL;
}

OrtStatus *seqx_start(const SeqxModel *model, int64_t batch, int64_t capacity, SeqxStream **stream) {
    const SeqxManifest *m = model->manifest;
    *stream = NULL;
    REQUIRE(batch >= m->min_batch && (!m->max_batch || batch <= m->max_batch), "the model does not take this batch");
    REQUIRE(!m->step_batch || batch == m->step_batch, "a step file takes only the batch that it was exported for");
    REQUIRE(*stream = malloc(sizeof **stream), "out of memory");
    **stream = (SeqxStream){.model = model, .batch = batch, .capacity = capacity, .room = INT64_MAX, .longest_chunk = INT64_MAX};
    OrtStatus *status = open_stream(*stream);
    if (status) {
        seqx_stop(*stream);
        *stream = NULL;
    }
    return status;
}

static void release(OrtValue **values, size_t count) {
    for (size_t i = 0; values && i < count; i++) {
        ORT->ReleaseValue(values[i]);
        values[i] = NULL;
    }
}

void seqx_stop(SeqxStream *stream) {
    if (!stream) return;
    const SeqxManifest *m = stream->model->manifest;
    for (size_t i = 0; stream->fetches && i < m->state_count; i++)
        if (m->states[i].in_place) stream->fetches[m->output_count + i] = NULL;
    release(stream->feeds, m->input_count + m->state_count);
    release(stream->fetches, m->output_count + m->state_count);
    for (size_t i = 0; stream->held && i < m->input_count; i++) free(stream->held[i].data);
    for (size_t i = 0; stream->ready && i < m->output_count; i++) free(stream->ready[i].data);
    free(stream->held);
    free(stream->ready);
    free(stream->feeds);
    free(stream->fetches);
    free(stream);
}

static OrtStatus *wrap_input(SeqxStream *stream, size_t index, int64_t length, const void *data) {
    const SeqxTensor *input = &stream->model->manifest->inputs[index];
    int64_t shape[MAX_RANK];
    REQUIRE(input->rank <= MAX_RANK, "an input has too many axes");
    size_t count = fill_shape(input, stream->batch, length, 0, shape);
    return ORT->CreateTensorWithDataAsOrtValue(stream->model->memory, (void *)data, count * input->item_bytes, shape,
                                               input->rank, input->type, &stream->feeds[index]);
}

static OrtStatus *call(SeqxStream *stream, int64_t length, const void *const *inputs) {
    const SeqxModel *model = stream->model;
    const SeqxManifest *m = model->manifest;
    release(stream->feeds, m->input_count);
    for (size_t i = 0; i < m->input_count; i++) TRY(wrap_input(stream, i, length, inputs[i]));
    release(stream->fetches, m->output_count);
    TRY(ORT->Run(model->session, NULL, model->feeds, (const OrtValue *const *)stream->feeds,
                 m->input_count + m->state_count, model->fetches, m->output_count + m->state_count, stream->fetches));
    for (size_t i = 0; i < m->state_count; i++) {
        OrtValue *past = stream->feeds[m->input_count + i];
        stream->feeds[m->input_count + i] = stream->fetches[m->output_count + i];
        stream->fetches[m->output_count + i] = past;
    }
    return NULL;
}

/* Zeros. */
static OrtStatus *new_steps(const SeqxTensor *tensor, int64_t batch, int64_t length, Steps *steps) {
    *steps = (Steps){calloc(seqx_count(tensor, batch, length) + 1, tensor->item_bytes), length};
    REQUIRE(steps->data, "out of memory");
    return NULL;
}

/* One call for these hops. `given` has the number of the first step in each ready output. */
static OrtStatus *call_hops(SeqxStream *stream, int64_t start, int64_t stop, const int64_t *given) {
    const SeqxManifest *m = stream->model->manifest;
    int64_t length = (stop - start) * m->hop;
    void *inputs[m->input_count];
    OrtStatus *status = NULL;
    for (size_t i = 0; i < m->input_count; i++) {
        Steps piece = {NULL, 0};
        if (!status && !(status = new_steps(&m->inputs[i], stream->batch, length, &piece)))
            copy_steps(&m->inputs[i], stream->batch, stream->held[i], piece, stream->held_from + m->lead - start * m->hop);
        inputs[i] = piece.data;
    }
    if (!status) status = call(stream, length, (const void *const *)inputs);
    for (size_t i = 0; i < m->input_count; i++) free(inputs[i]);
    TRY(status);
    for (size_t i = 0; i < m->output_count; i++) {
        const SeqxTensor *y = &m->outputs[i];
        void *data;
        TRY(ORT->GetTensorMutableData(stream->fetches[i], &data));
        Steps result = {data, (stop - start) * y->per_hop};
        copy_steps(y, stream->batch, result, stream->ready[i], start * y->per_hop - y->delay - given[i]);
    }
    return NULL;
}

/* Holds the new steps behind those that wait, and runs every hop that is full, or at the end all that are left. */
static OrtStatus *advance_hops(SeqxStream *stream, int64_t length, const void *const *inputs) {
    const SeqxManifest *m = stream->model->manifest;
    int64_t total = stream->steps + length, given[m->output_count];
    int64_t start = hops_run(m, stream->steps, 0), last = hops_run(m, total, !inputs), from = start * m->hop - m->lead;
    int64_t most = m->step_batch ? 1 : stream->longest_chunk / m->hop_slots, edge;
    REQUIRE(last <= stream->room / m->hop_slots && most > 0, "the sequence is longer than the cache takes");
    for (size_t i = 0; inputs && i < m->input_count; i++) {
        Steps joined, chunk = {(char *)inputs[i], length};
        TRY(new_steps(&m->inputs[i], stream->batch, total - from, &joined));
        copy_steps(&m->inputs[i], stream->batch, stream->held[i], joined, stream->held_from - from);
        copy_steps(&m->inputs[i], stream->batch, chunk, joined, stream->steps - from);
        free(stream->held[i].data);
        stream->held[i] = joined;
    }
    if (inputs) stream->held_from = from;
    for (size_t i = 0; i < m->output_count; i++) {
        const SeqxTensor *y = &m->outputs[i];
        given[i] = steps_given(m, y, stream->steps, 0);
        free(stream->ready[i].data);
        TRY(new_steps(y, stream->batch, steps_given(m, y, total, !inputs) - given[i], &stream->ready[i]));
    }
    for (int64_t stop; start < last; start = stop) {
        if (!(stop = end_of_first_call(m, start, &edge))) stop = start + smaller(last - start, most);
        stream->ended = 1; /* if a call fails, the state is somewhere within the chunk */
        TRY(call_hops(stream, start, stop, given));
        stream->ended = 0;
    }
    return NULL;
}

static OrtStatus *require_ids(const SeqxTensor *input, size_t count, const void *data) {
    for (size_t i = 0; input->vocabulary && i < count; i++) {
        double id = seqx_element(input, data, i);
        REQUIRE(id >= input->least_id && id <= input->greatest_id, "a token id is outside the vocabulary");
    }
    return NULL;
}

OrtStatus *seqx_feed(SeqxStream *stream, int64_t length, const void *const *inputs) {
    const SeqxManifest *m = stream->model->manifest;
    REQUIRE(!stream->ended, "this sequence has ended, so the next one needs a new stream");
    REQUIRE(length >= (m->streamable ? 1 : m->min_length), "the chunk is too short");
    REQUIRE(m->streamable || m->takes_remainder[length % m->length_period], "the model needs another length");
    REQUIRE(m->streamable || !stream->steps, "this model does not stream, so each sequence needs a new stream");
    REQUIRE(!m->max_length || length <= m->max_length - stream->steps, "the sequence is longer than the model takes");
    for (size_t i = 0; i < m->input_count; i++)
        TRY(require_ids(&m->inputs[i], seqx_count(&m->inputs[i], stream->batch, length), inputs[i]));
    if (!m->hop) {
        REQUIRE(!m->step_batch || length == 1, "a step file takes one step at a time");
        REQUIRE(length <= stream->room - stream->steps, "the sequence is longer than the cache takes");
        REQUIRE(length <= stream->longest_chunk || length <= stream->capacity - stream->steps,
                "the chunk and the attention window do not fit in the capacity");
    }
    TRY(m->hop ? advance_hops(stream, length, inputs) : call(stream, length, inputs));
    stream->steps += length;
    return NULL;
}

OrtStatus *seqx_flush(SeqxStream *stream) {
    const SeqxManifest *m = stream->model->manifest;
    REQUIRE(!stream->ended, "this sequence has ended, so the next one needs a new stream");
    if (m->hop) {
        int64_t steps = stream->steps;
        void *lengths;
        REQUIRE(!steps || steps >= m->min_length, "the sequence is too short");
        REQUIRE(!steps || m->takes_remainder[steps % m->length_period], "the model needs another length");
        TRY(ORT->GetTensorMutableData(stream->feeds[m->input_count + m->length_state], &lengths));
        for (int64_t row = 0; row < stream->batch; row++) ((int64_t *)lengths)[row] = steps;
        TRY(advance_hops(stream, 0, NULL));
    }
    stream->ended = 1;
    return NULL;
}

OrtStatus *seqx_output(const SeqxStream *stream, size_t index, const void **data, size_t *count) {
    const SeqxManifest *m = stream->model->manifest;
    OrtTensorTypeAndShapeInfo *info;
    REQUIRE(index < m->output_count, "there is no such output");
    if (m->hop || stream->ended) {
        *data = stream->ready[index].data;
        *count = *data ? seqx_count(&m->outputs[index], stream->batch, stream->ready[index].length) : 0;
        return NULL;
    }
    REQUIRE(stream->fetches[index], "nothing has been fed yet");
    TRY(ORT->GetTensorTypeAndShape(stream->fetches[index], &info));
    OrtStatus *status = ORT->GetTensorShapeElementCount(info, count);
    ORT->ReleaseTensorTypeAndShapeInfo(info);
    return status ? status : ORT->GetTensorMutableData(stream->fetches[index], (void **)data);
}
