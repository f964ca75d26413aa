/* What the generated table, the registration and a device's backend share. */
#pragma once

#include <stdbool.h>

#include "ort_abi.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define TRY(call)                   \
    do {                            \
        OrtStatus *failed = (call); \
        if (failed) return failed;  \
    } while (0)

/* The table asserts that each op fits. */
enum { MAX_TENSORS = 24, MAX_SLOTS = 56, MAX_RANK = 16 };

/* A call's arguments are slots: inputs, outputs, sizes, integer attributes, float attributes. */
typedef union {
    void *data;
    int64_t integer;
    float real;
} Slot;

typedef struct {
    const char *name, *shape;
    int type, rank;
    bool folded; /* its first axis stands for any number of axes */
} Tensor;

typedef struct {
    int input, axis;
} SizeSource;

typedef struct {
    const char *name;
    int inputs, outputs, sizes, integers, floats;
    const Tensor *tensors;
    const SizeSource *size_sources;
    const char *const *attributes;
    /* Gives the condition that the slots break, or else NULL and the shape of every tensor. */
    const char *(*shapes)(const Slot *slots, int64_t (*expected)[MAX_RANK]);
} Signature;

typedef struct {
    size_t rank;
    int64_t axes[MAX_RANK];
} Shape;

typedef struct Node Node;

/* How one kind of device runs kernels. The shapes are checked and the outputs allocated before `execute`. */
typedef struct {
    const char *provider;
    OrtStatus *(*prepare)(Node *node); /* sets node->code, once */
    OrtStatus *(*execute)(const Node *node, const Slot *slots, OrtKernelContext *context);
} Backend;

typedef struct Op {
    CustomOp custom; /* first, so that ONNX Runtime's pointer to it is a pointer to the whole */
    const Signature *signature;
    const Backend *backend;
    const void *kernel; /* in the backend's own form */
    void (*describe)(struct Op *op); /* for an op whose tensors its signature cannot list */
} Op;

struct Node {
    const OrtApi *api;
    const Op *op;
    const void *code;
    OrtAllocator *allocator;
    /* Weights are looked up once. By their next step the caches have lost them, and each lookup would miss often. */
    bool constant[MAX_TENSORS];
    Slot slots[MAX_SLOTS]; /* only the attributes and the constant inputs are set */
    Shape shapes[MAX_TENSORS]; /* of the constant inputs */
};

extern const char seqx_domain[];
extern const int seqx_version, seqx_op_count;
extern Op seqx_ops[];
extern bool seqx_lends_shapes;

OrtStatus *seqx_fail(const Node *node, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));
OrtStatus *seqx_read_tensor(const OrtApi *api, const OrtValue *value, Shape *shape, void **data);
void seqx_gather_pages(const Node *node);
void seqx_describe_program(Op *op);
OrtStatus *seqx_compute(void *node, OrtKernelContext *context);
