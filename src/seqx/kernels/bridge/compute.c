/* One call of a node: checks every shape against the signature, allocates the outputs, and runs the backend. */
#include <stdio.h>
#include <string.h>

#include "bridge.h"

typedef struct {
    char text[MAX_RANK * 22 + 1];
} ShapeText;

static ShapeText spell(const int64_t *axes, size_t rank) {
    ShapeText spelled = {""};
    for (size_t i = 0, used = 0; i < rank; i++)
        used += snprintf(spelled.text + used, sizeof spelled.text - used, i ? ", %lld" : "%lld", (long long)axes[i]);
    return spelled;
}

OrtStatus *seqx_read_tensor(const OrtApi *api, const OrtValue *value, Shape *shape, void **data) {
    TRY(ORT(api, GetTensorMutableData)((OrtValue *)value, data));
    if (seqx_lends_shapes) { /* the older way allocates several times, which shows in a single step */
        int type;
        const int64_t *axes;
        TRY(ORT(api, GetTensorElementTypeAndShapeDataReference)(value, &type, &axes, &shape->rank));
        for (size_t i = 0; i < shape->rank && i < MAX_RANK; i++) shape->axes[i] = axes[i];
        return NULL;
    }
    OrtTensorTypeAndShapeInfo *info;
    TRY(ORT(api, GetTensorTypeAndShape)(value, &info));
    OrtStatus *status = ORT(api, GetDimensionsCount)(info, &shape->rank);
    if (!status && shape->rank <= MAX_RANK) status = ORT(api, GetDimensions)(info, shape->axes, shape->rank);
    ORT(api, ReleaseTensorTypeAndShapeInfo)(info);
    return status;
}

static OrtStatus *read_input(const Node *node, OrtKernelContext *context, int index, Shape *shape, void **data) {
    const OrtApi *api = node->api;
    const Tensor *tensor = &node->op->signature->tensors[index];
    if (node->constant[index]) {
        *shape = node->shapes[index];
    } else {
        const OrtValue *value = NULL;
        TRY(ORT(api, KernelContext_GetInput)(context, index, &value));
        if (!value) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "the input '%s' is missing", tensor->name);
        TRY(seqx_read_tensor(api, value, shape, data));
    }
    int rank = (int)shape->rank;
    if (tensor->folded ? rank < tensor->rank - 1 || rank > MAX_RANK : rank != tensor->rank)
        return seqx_fail(node, STATUS_INVALID_ARGUMENT, "'%s' has %d axes, but its shape must be [%s]", tensor->name,
                         rank, tensor->shape);
    return NULL;
}

/* Moves a shape's first axes to `leading`, and leaves their product in their place. */
static void fold(Shape *shape, int rank, Shape *leading) {
    uint64_t product = 1;
    leading->rank = shape->rank - (rank - 1);
    for (size_t i = 0; i < leading->rank; i++) product *= leading->axes[i] = shape->axes[i];
    memmove(shape->axes + 1, shape->axes + leading->rank, (rank - 1) * sizeof(int64_t));
    shape->axes[0] = (int64_t)product;
    shape->rank = rank;
}

OrtStatus *seqx_compute(void *created, OrtKernelContext *context) {
    const Node *node = created;
    const Signature *signature = node->op->signature;
    const int tensors = signature->inputs + signature->outputs;
    Slot slots[MAX_SLOTS];
    Shape given[MAX_TENSORS], leading = {0};
    int64_t expected[MAX_TENSORS][MAX_RANK];

    memcpy(slots, node->slots, sizeof slots);
    for (int i = 0; i < signature->inputs; i++) {
        TRY(read_input(node, context, i, &given[i], &slots[i].data));
        if (signature->tensors[i].folded) fold(&given[i], signature->tensors[i].rank, &leading);
    }
    for (int i = 0; i < signature->sizes; i++) {
        SizeSource source = signature->size_sources[i];
        slots[tensors + i].integer = given[source.input].axes[source.axis];
    }
    const char *broken = signature->shapes(slots, expected);
    if (broken) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "it requires that %s", broken);
    for (int i = 0; i < signature->inputs; i++) {
        const Tensor *tensor = &signature->tensors[i];
        if (memcmp(given[i].axes, expected[i], tensor->rank * sizeof(int64_t)))
            return seqx_fail(node, STATUS_INVALID_ARGUMENT, "'%s' has the shape [%s], but [%s] is [%s] here",
                             tensor->name, spell(given[i].axes, tensor->rank).text, tensor->shape,
                             spell(expected[i], tensor->rank).text);
    }

    bool any_result = false;
    for (int i = signature->inputs; i < tensors; i++) {
        const Tensor *tensor = &signature->tensors[i];
        int64_t axes[2 * MAX_RANK];
        size_t rank = tensor->folded ? leading.rank : 0;
        memcpy(axes, leading.axes, rank * sizeof(int64_t));
        for (int axis = tensor->folded; axis < tensor->rank; axis++) axes[rank++] = expected[i][axis];
        OrtValue *value = NULL;
        TRY(ORT(node->api, KernelContext_GetOutput)(context, i - signature->inputs, axes, rank, &value));
        if (!value) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "the output '%s' is missing", tensor->name);
        TRY(ORT(node->api, GetTensorMutableData)(value, &slots[i].data));
        bool filled = true;
        for (size_t axis = 0; axis < rank; axis++) filled &= axes[axis] > 0;
        any_result |= filled;
    }
    return any_result ? node->op->backend->execute(node, slots, context) : NULL;
}
