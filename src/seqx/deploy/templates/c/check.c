/* Replays cases.bin chunk by chunk, and compares the outputs with PyTorch's. Run it in the package's folder. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define CAPACITY (1024 * model_manifest.hop_slots) /* more than any recorded case */

static FILE *cases;
static size_t compared, wrong;

static void *take(void *place, size_t bytes) {
    if (cases && place && fread(place, 1, bytes, cases) == bytes) return place;
    fprintf(stderr, "Error: cases.bin is missing or cut short.\n");
    exit(2);
}

static uint32_t take_number(void) {
    uint32_t number;
    return *(uint32_t *)take(&number, sizeof number);
}

static void compare(const SeqxStream *stream, size_t output) {
    const void *data;
    size_t count;
    seqx_require(seqx_output(stream, output, &data, &count));
    for (uint32_t samples = take_number(); samples > 0; samples--, compared++) {
        struct { uint32_t index; float value, allowed; } want;
        take(&want, sizeof want);
        float got = want.index < count ? (float)seqx_element(&model_manifest.outputs[output], data, want.index) : NAN;
        wrong += !(got == want.value || fabsf(got - want.value) <= want.allowed);
    }
}

static void replay_chunk(SeqxStream *stream, int64_t batch) {
    int64_t length = take_number();
    void *inputs[model_manifest.input_count];
    size_t input_count = length ? model_manifest.input_count : 0;
    for (size_t i = 0; i < input_count; i++) {
        size_t bytes = seqx_count(&model_manifest.inputs[i], batch, length) * model_manifest.inputs[i].item_bytes;
        inputs[i] = take(malloc(bytes + 1), bytes);
    }
    seqx_require(length ? seqx_feed(stream, length, (const void *const *)inputs) : seqx_flush(stream));
    for (size_t i = 0; i < model_manifest.output_count; i++) compare(stream, i);
    for (size_t i = 0; i < input_count; i++) free(inputs[i]);
}

int main(void) {
    const char *kernels = MODEL_KERNELS;
    SeqxModel *model;
    cases = fopen("cases.bin", "rb");
    if (take_number() != 1) return fprintf(stderr, "Error: cases.bin has an unknown format.\n"), 2;
    seqx_require(seqx_load(&model_manifest, MODEL_FILE, kernels, &model));
    for (uint32_t count = take_number(); count > 0; count--) {
        SeqxStream *stream;
        int64_t batch = take_number();
        seqx_require(seqx_start(model, batch, CAPACITY, &stream));
        for (uint32_t chunks = take_number(); chunks > 0; chunks--) replay_chunk(stream, batch);
        seqx_stop(stream);
    }
    seqx_unload(model);
    fclose(cases);
    int passed = compared && !wrong;
    printf("%s: %zu of %zu values agree with PyTorch, on ONNX Runtime %s %s kernels.\n", passed ? "PASS" : "FAIL",
           compared - wrong, compared, OrtGetApiBase()->GetVersionString(), kernels ? "with" : "without");
    return !passed;
}
