/* Picks a kernel's code for this CPU, and hands its tiles to ONNX Runtime's threads. */
#include "cpu.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define LIMIT_VARIABLE "SEQX_INSTRUCTION_SET"

enum {
    ALIGNMENT = 64,
    STACK_BYTES = 64 * 1024,       /* scratch and shared memory are each on the stack up to this size */
    WORTH_THREADS_NANOSECONDS = 4000, /* below this, waking the pool costs more than it saves */
};

/* Denormals take a slow path on many CPUs, so they count as zero while a tile runs. */
#if defined(__x86_64__)
static const uint64_t FLUSH_DENORMALS = 0x8040;
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#else
static const uint64_t FLUSH_DENORMALS = 1 << 24;
static uint64_t float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static void set_float_mode(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }
#endif

static bool supported(int level) {
    static atomic_int features = -1;
    if (features < 0) features = seqx_detect_features();
    return (seqx_instruction_sets[level].needs & ~features) == 0;
}

/* The best instruction set that the CPU and the environment allow, or -1 if the environment names none of ours. */
static int best_level(void) {
    const char *limit = getenv(LIMIT_VARIABLE);
    int level = seqx_instruction_set_count - 1;
    while (limit && *limit && level >= 0 && strcmp(limit, seqx_instruction_sets[level].name)) level--;
    while (level > 0 && !supported(level)) level--;
    return level;
}

/* The name of the best instruction set that a new session would use, or NULL. */
EXPORT const char *seqx_instruction_set(void) {
    int level = best_level();
    return level < 0 ? NULL : seqx_instruction_sets[level].name;
}

static OrtStatus *prepare(Node *node) {
    const CpuKernel *kernel = node->op->kernel;
    int level = best_level();
    if (level < 0)
        return seqx_fail(node, STATUS_INVALID_ARGUMENT, LIMIT_VARIABLE " is '%s'; unset it, or name one from %s to %s",
                         getenv(LIMIT_VARIABLE), seqx_instruction_sets[0].name,
                         seqx_instruction_sets[seqx_instruction_set_count - 1].name);
    while (!kernel->code[level].run || !supported(level)) level--;
    node->code = &kernel->code[level];
    return NULL;
}

typedef struct {
    const CpuCode *code;
    const Slot *slots;
    void *shared;
    int64_t phase;
    Plan plan;
    atomic_bool out_of_memory;
} Job;

static void *aligned(void *memory) { return (void *)(((uintptr_t)memory + ALIGNMENT - 1) & -(uintptr_t)ALIGNMENT); }

static void run_tiles(Job *job, int64_t first, int64_t end) {
    size_t bytes = job->plan.scratch_bytes + ALIGNMENT - 1;
    bool small = bytes <= STACK_BYTES;
    void *scratch = small ? __builtin_alloca(bytes) : malloc(bytes);
    if (!scratch) {
        job->out_of_memory = true;
        return;
    }
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    for (int64_t tile = first; tile < end; tile++)
        job->code->run(job->slots, job->phase, tile, aligned(scratch), aligned(job->shared));
    set_float_mode(mode);
    if (!small) free(scratch);
}

static void run_tile(void *job, size_t tile) { run_tiles(job, tile, tile + 1); }

static OrtStatus *run_phases(const Node *node, Job *job, OrtKernelContext *context) {
    const CpuKernel *kernel = node->op->kernel;
    for (; job->phase < kernel->phases; job->phase++) {
        if (job->phase) job->code->plan(job->slots, job->phase, &job->plan);
        if (job->plan.tiles > 1 && job->plan.nanoseconds >= WORTH_THREADS_NANOSECONDS)
            TRY(ORT(node->api, KernelContext_ParallelFor)(context, run_tile, job->plan.tiles, 0, job));
        else
            run_tiles(job, 0, job->plan.tiles);
        if (job->out_of_memory) return seqx_fail(node, STATUS_FAIL, "out of memory");
    }
    return NULL;
}

static OrtStatus *execute(const Node *node, const Slot *slots, OrtKernelContext *context) {
    Job job = {.code = node->code, .slots = slots};
    job.code->plan(slots, 0, &job.plan);
    if (job.plan.tiles < 0) return seqx_fail(node, STATUS_INVALID_ARGUMENT, "its positions do not fit its cache");
    size_t bytes = job.plan.shared_bytes + ALIGNMENT - 1;
    if (bytes <= STACK_BYTES) {
        job.shared = __builtin_alloca(bytes);
        return run_phases(node, &job, context);
    }
    /* The session's arena keeps its pages, where malloc would fault a large block in afresh on every call. */
    TRY(ORT(node->api, AllocatorAlloc)(node->allocator, bytes, &job.shared));
    if (!job.shared) return seqx_fail(node, STATUS_FAIL, "out of memory");
    OrtStatus *status = run_phases(node, &job, context);
    ORT(node->api, ReleaseStatus)(ORT(node->api, AllocatorFree)(node->allocator, job.shared));
    return status;
}

const Backend seqx_cpu = {"CPUExecutionProvider", prepare, execute};
