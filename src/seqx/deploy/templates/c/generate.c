/* Continues token ids with the likeliest token, COUNT times or until an end token: ./generate COUNT ID...
   Run it in the package's folder. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static int64_t number(const char *text) {
    char *end;
    long long value = strtoll(text, &end, 10);
    if (end != text && !*end && value >= 0 && value <= INT32_MAX) return value;
    fprintf(stderr, "Error: %s is not a count or a token id.\n", text);
    exit(2);
}

/* Feed some ids, and return the likeliest next one. A step file has a fixed batch, which copies of the row fill. */
static int64_t advance(SeqxStream *stream, int64_t batch, const int64_t *ids, int64_t length) {
    const SeqxTensor *input = &model_manifest.inputs[0], *logits = &model_manifest.outputs[MODEL_LOGITS];
    char *chunk = calloc((size_t)(batch * length), input->item_bytes);
    if (!chunk) exit(2);
    for (int64_t i = 0; i < batch * length; i++) /* an id's low bytes come first */
        memcpy(chunk + i * input->item_bytes, &ids[i % length], input->item_bytes);
    seqx_require(seqx_feed(stream, length, (const void *[]){chunk}));
    free(chunk);

    const void *scores;
    size_t count;
    seqx_require(seqx_output(stream, MODEL_LOGITS, &scores, &count));
    int64_t width = logits->shape[logits->rank - 1], last = (int64_t)count - width, best = 0;
    for (int64_t id = 1; id < width && (!input->vocabulary || id < input->vocabulary); id++)
        if (seqx_element(logits, scores, last + id) > seqx_element(logits, scores, last + best)) best = id;
    return best;
}

static int is_end(int64_t token) {
    for (size_t i = 0; i < model_manifest.end_token_count; i++)
        if (model_manifest.end_tokens[i] == token) return 1;
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 3) return fprintf(stderr, "Usage: %s COUNT ID...\n", argv[0]), 2;
    int64_t count = number(argv[1]), length = argc - 2, prompt[argc], token = 0;
    for (int64_t i = 0; i < length; i++) prompt[i] = number(argv[i + 2]);
    int64_t batch = model_manifest.step_batch ? model_manifest.step_batch : 1;
    int64_t piece = model_manifest.step_batch ? 1 : 64; /* every step of a piece gets a whole row of logits */

    SeqxModel *model;
    SeqxStream *stream;
    seqx_require(seqx_load(&model_manifest, MODEL_FILE, MODEL_KERNELS, &model));
    seqx_require(seqx_start(model, batch, length + count, &stream));
    for (int64_t at = 0; at < length; at += piece)
        token = advance(stream, batch, prompt + at, length - at < piece ? length - at : piece);
    for (int64_t made = 1; made <= count && !is_end(token); made++) {
        printf("%lld ", (long long)token);
        fflush(stdout);
        if (made < count) token = advance(stream, batch, &token, 1);
    }
    printf("\n");
    seqx_stop(stream);
    seqx_unload(model);
    return 0;
}
