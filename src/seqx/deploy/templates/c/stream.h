/* Streams a seqx model through ONNX Runtime's C API, from the tables in model.h. */
#pragma once
#include <onnxruntime_c_api.h>
#include <stdint.h>

#define SEQX_TYPE(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name
enum { SEQX_BATCH = -1, SEQX_TIME = -2, SEQX_CAPACITY = -3, SEQX_OTHER = -4 };

typedef struct {
    const char *name;
    ONNXTensorElementDataType type;
    size_t item_bytes, rank;
    const int64_t *shape; /* sizes, and the named axes above */
    int64_t vocabulary;   /* of an input: if not 0, its values index a table of this size */
    double least_id, greatest_id; /* which then bound its values */
    int64_t per_hop, delay; /* of an output of a model with a hop */
    const int64_t *lengths; /* for each remainder of the sequence's length: its own, less that of the whole hops */
    const char *present;  /* of a state, as are the rest: the output that holds its next value */
    const void *initial;  /* repeated until the state is full */
    size_t initial_bytes;
    int in_place;         /* it is a cache */
    size_t cache_axis;
    int64_t window; /* if not 0, the cache is a ring for so many steps */
} SeqxTensor;

typedef struct {
    size_t input_count, output_count, state_count;
    const SeqxTensor *inputs, *outputs, *states;
    int streamable;
    int64_t step_batch, max_batch, min_length, max_length; /* 0 is no limit */
    int64_t min_batch, length_period;
    const unsigned char *takes_remainder; /* for each length modulo the period: whether a sequence may have it */
    int64_t hop, lead, hop_slots; /* the hop is 0 unless the model changes its rate or looks ahead */
    size_t first_call_count, length_state;
    const int64_t *first_calls;
    size_t end_token_count;
    const int64_t *end_tokens; /* the ids at which generation stops */
} SeqxManifest;

typedef struct SeqxModel SeqxModel; /* any number of threads and streams may share one */
typedef struct SeqxStream SeqxStream;

/* Every OrtStatus is NULL on success. Release any other, or pass it to seqx_require, which prints it and exits. */
const OrtApi *seqx_api(void);
void seqx_require(OrtStatus *status);

/* With NULL for the kernels' library, fused ops run on their portable definitions. */
OrtStatus *seqx_load(const SeqxManifest *manifest, const char *path, const char *kernels, SeqxModel **model);
void seqx_unload(SeqxModel *model);

/* A stream at the initial state. If the model has a cache, `capacity` is the most steps that the stream will take.
   If all its caches are rings, the capacity need only hold the window and one chunk, and the stream never ends.
   With a hop, it counts the steps at the cache's own rate, and must also cover the delay. */
OrtStatus *seqx_start(const SeqxModel *model, int64_t batch, int64_t capacity, SeqxStream **stream);
void seqx_stop(SeqxStream *stream);

/* Run the next `length` steps. Each input is a C-order array. The outputs last until the stream's next call. */
OrtStatus *seqx_feed(SeqxStream *stream, int64_t length, const void *const *inputs);
/* End the sequence. A model with a hop gives only the outputs that are ready from a feed, and the rest from this. */
OrtStatus *seqx_flush(SeqxStream *stream);
OrtStatus *seqx_output(const SeqxStream *stream, size_t index, const void **data, size_t *count);

/* The number of elements in an input, and the value of one element of any type. */
size_t seqx_count(const SeqxTensor *tensor, int64_t batch, int64_t length);
double seqx_element(const SeqxTensor *tensor, const void *data, size_t index);
