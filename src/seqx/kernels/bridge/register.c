/* Describes the table's ops to ONNX Runtime, and reads a node's attributes. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "bridge.h"

bool seqx_lends_shapes;

OrtStatus *seqx_fail(const Node *node, int code, const char *format, ...) {
    char message[1024];
    int used = snprintf(message, sizeof message, "%s.%s: ", seqx_domain, node->op->signature->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
    return ORT(node->api, CreateStatus)(code, message);
}

static const Signature *signature_of(const CustomOp *op) { return ((const Op *)op)->signature; }
static const char *name(const CustomOp *op) { return signature_of(op)->name; }
static const char *provider(const CustomOp *op) { return ((const Op *)op)->backend->provider; }
static size_t input_count(const CustomOp *op) { return signature_of(op)->inputs; }
static size_t output_count(const CustomOp *op) { return signature_of(op)->outputs; }
static int input_type(const CustomOp *op, size_t index) { return signature_of(op)->tensors[index].type; }
static int output_type(const CustomOp *op, size_t index) { return input_type(op, input_count(op) + index); }
static int required(const CustomOp *op, size_t index) { return INPUT_REQUIRED; }
static int memory_type(const CustomOp *op, size_t index) { return MEMORY_DEFAULT; }
static int version(const CustomOp *op) { return seqx_version; }

static OrtStatus *read_attributes(Node *node, const OrtKernelInfo *info) {
    const Signature *signature = node->op->signature;
    Slot *slot = node->slots + signature->inputs + signature->outputs + signature->sizes;
    for (int i = 0; i < signature->integers + signature->floats; i++) {
        const char *key = signature->attributes[i];
        bool integer = i < signature->integers;
        OrtStatus *status = integer ? ORT(node->api, KernelInfoGetAttribute_int64)(info, key, &slot[i].integer)
                                    : ORT(node->api, KernelInfoGetAttribute_float)(info, key, &slot[i].real);
        if (status) {
            ORT(node->api, ReleaseStatus)(status);
            return seqx_fail(node, STATUS_INVALID_ARGUMENT, "the node needs the %s attribute '%s'",
                             integer ? "integer" : "float", key);
        }
    }
    return NULL;
}

static OrtStatus *read_constants(Node *node, const OrtKernelInfo *info) {
    for (int i = 0; i < node->op->signature->inputs; i++) {
        int constant = 0;
        const OrtValue *value;
        TRY(ORT(node->api, KernelInfoGetConstantInput_tensor)(info, i, &constant, &value));
        if ((node->constant[i] = constant))
            TRY(seqx_read_tensor(node->api, value, &node->shapes[i], &node->slots[i].data));
    }
    return NULL;
}

static void destroy_node(void *created) {
    Node *node = created;
    if (node) ORT(node->api, ReleaseAllocator)(node->allocator);
    free(node);
}

static OrtStatus *create_node(const CustomOp *op, const OrtApi *api, const OrtKernelInfo *info, void **created) {
    Node node = {.api = api, .op = (const Op *)op};
    *created = NULL;
    TRY(read_attributes(&node, info));
    TRY(read_constants(&node, info));
    seqx_gather_pages(&node);
    TRY(node.op->backend->prepare(&node));
    TRY(ORT(api, KernelInfoGetAllocator)(info, MEMORY_DEFAULT, &node.allocator));
    if (!(*created = malloc(sizeof node))) {
        ORT(api, ReleaseAllocator)(node.allocator);
        return seqx_fail(&node, STATUS_FAIL, "out of memory");
    }
    *(Node *)*created = node;
    return NULL;
}

static OrtStatus *create_domain(const OrtApi *api, OrtCustomOpDomain **created) {
    OrtCustomOpDomain *domain;
    TRY(ORT(api, CreateCustomOpDomain)(seqx_domain, &domain));
    for (int i = 0; i < seqx_op_count; i++) {
        seqx_ops[i].custom = (CustomOp){
            .version = ABI_VERSION,
            .GetName = name,
            .GetExecutionProviderType = provider,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .KernelDestroy = destroy_node,
            .GetInputCharacteristic = required,
            .GetOutputCharacteristic = required,
            .GetInputMemoryType = memory_type,
            .CreateKernelV2 = create_node,
            .KernelComputeV2 = seqx_compute,
            .GetStartVersion = version,
            .GetEndVersion = version,
        };
        if (seqx_ops[i].describe) seqx_ops[i].describe(&seqx_ops[i]);
        TRY(ORT(api, CustomOpDomain_Add)(domain, &seqx_ops[i].custom));
    }
    *created = domain;
    return NULL;
}

/* The domain has to outlive every session, so there is one, and it is never released. */
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const ApiBase *base) {
    static OrtCustomOpDomain *domain;
    static atomic_flag busy = ATOMIC_FLAG_INIT;
    const OrtApi *api = base->GetApi(ABI_VERSION);
    if (!api) return ORT(base->GetApi(1), CreateStatus)(STATUS_FAIL, "The seqx kernels need ONNX Runtime 1.18 or later");
    while (atomic_flag_test_and_set(&busy)) continue;
    int major, minor; /* asking GetApi for a later version would print a complaint */
    if (!domain && sscanf(base->GetVersionString(), "%d.%d", &major, &minor) == 2)
        seqx_lends_shapes = major > 1 || minor >= LENDS_SHAPES_FROM;
    OrtStatus *status = domain ? NULL : create_domain(api, &domain);
    atomic_flag_clear(&busy);
    return status ? status : ORT(api, AddCustomOpDomain)(options, domain);
}
