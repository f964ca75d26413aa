/* The Program op, which alone takes any number of tensors. Its kernel checks its code, and each call's shapes. */
#include <string.h>

#include "cpu.h"

enum { CODE, CONSTANTS, TABLE, WORDS, VALUES }; /* the slots */
enum { FIXED_INPUTS = 2, MOST_TENSORS = 512, CHECK_CODE = -1, CHECK_SHAPES = -2 };

typedef struct {
    int64_t inputs, outputs, sizes[6];
    struct {
        Slot data;
        Shape shape;
    } tensors[];
} Table;
_Static_assert(sizeof(Table) == 8 * 8 && sizeof((Table *)0)->tensors[0] == 18 * 8, "as cpu/program_checks.py has it");

/* Where the check found a fault, or a negative number. */
static long long fault(const Node *node, const Slot *slots, int check) {
    Plan plan;
    ((const CpuCode *)node->code)->plan(slots, check, &plan);
    return plan.tiles;
}

static OrtStatus *prepare(Node *node) {
    TRY(seqx_cpu.prepare(node));
    for (int i = 0; i < FIXED_INPUTS; i++) {
        if (!node->constant[i] || node->shapes[i].rank != 1)
            return seqx_fail(node, STATUS_INVALID_ARGUMENT, "its code and its constants must be constant vectors");
        node->slots[WORDS + i].integer = node->shapes[i].axes[0];
    }
    long long word = fault(node, node->slots, CHECK_CODE);
    return word < 0 ? NULL : seqx_fail(node, STATUS_INVALID_ARGUMENT, "the program is damaged at word %lld", word);
}

static OrtStatus *compute(void *created, OrtKernelContext *context) {
    const Node *node = created;
    const OrtApi *api = node->api;
    size_t inputs, outputs;
    TRY(ORT(api, KernelContext_GetInputCount)(context, &inputs));
    TRY(ORT(api, KernelContext_GetOutputCount)(context, &outputs));
    inputs -= FIXED_INPUTS;
    if (inputs + outputs > MOST_TENSORS)
        return seqx_fail(node, STATUS_INVALID_ARGUMENT, "it takes and gives at most %d tensors", MOST_TENSORS);
    Table *table = __builtin_alloca(sizeof *table + (inputs + outputs) * sizeof table->tensors[0]);
    Slot slots[VALUES + 1];
    memcpy(slots, node->slots, sizeof slots);
    slots[TABLE].data = table;
    table->inputs = inputs, table->outputs = outputs;
    for (size_t i = 0; i < inputs; i++) {
        const OrtValue *value = NULL;
        TRY(ORT(api, KernelContext_GetInput)(context, FIXED_INPUTS + i, &value));
        if (!value) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "tensor %zu is missing", i);
        TRY(seqx_read_tensor(api, value, &table->tensors[i].shape, &table->tensors[i].data.data));
    }
    long long misfit = fault(node, slots, CHECK_SHAPES);
    if (misfit >= 0)
        return seqx_fail(node, STATUS_INVALID_ARGUMENT, "tensor %lld does not have the shape that the program needs",
                         misfit);
    for (size_t i = inputs; i < inputs + outputs; i++) {
        OrtValue *value = NULL;
        const Shape *shape = &table->tensors[i].shape;
        TRY(ORT(api, KernelContext_GetOutput)(context, i - inputs, shape->axes, shape->rank, &value));
        if (!value) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "tensor %zu is missing", i);
        TRY(ORT(api, GetTensorMutableData)(value, &table->tensors[i].data.data));
    }
    return seqx_cpu.execute(node, slots, context);
}

static size_t input_count(const CustomOp *op) { return FIXED_INPUTS + 1; }
static int input_type(const CustomOp *op, size_t index) { return index == CODE ? TYPE_INT32 : TYPE_FLOAT32; }
static int output_type(const CustomOp *op, size_t index) { return TYPE_FLOAT32; }
static int input_kind(const CustomOp *op, size_t index) { return index < FIXED_INPUTS ? INPUT_REQUIRED : INPUT_VARIADIC; }
static int output_kind(const CustomOp *op, size_t index) { return INPUT_VARIADIC; }
static int one(const CustomOp *op) { return 1; }

void seqx_describe_program(Op *op) {
    static const Backend backend = {"CPUExecutionProvider", prepare, NULL};
    CustomOp *custom = &op->custom;
    op->backend = &backend;
    custom->KernelComputeV2 = compute;
    custom->GetInputTypeCount = input_count;
    custom->GetInputType = input_type;
    custom->GetOutputType = output_type;
    custom->GetInputCharacteristic = input_kind;
    custom->GetOutputCharacteristic = output_kind;
    custom->GetVariadicInputMinArity = custom->GetVariadicOutputMinArity = one;
    custom->GetVariadicInputHomogeneity = custom->GetVariadicOutputHomogeneity = one;
}

/* The kernel's code for this CPU, or NULL. Tests call it on memory of their own, which lies between guard pages. */
EXPORT const void *seqx_program_code(void) {
    Node node = {.op = seqx_ops};
    while (!node.op->describe) node.op++;
    return seqx_instruction_set() && !seqx_cpu.prepare(&node) ? node.code : NULL;
}
