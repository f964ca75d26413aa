/* Launches a kernel's PTX on ONNX Runtime's stream. Nothing here waits for the GPU, so a CUDA graph can record it. */
#include "backend.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "driver.h"

#ifndef PROVIDER
#define PROVIDER "CUDAExecutionProvider"
#endif

/* Kernels take the low half of an integer's slot, and add two or three of them. */
static const int64_t LARGEST_INTEGER = 1 << 29;

static struct {
#define MEMBER(name, ...) int (*name)(__VA_ARGS__);
    DRIVER_FUNCTIONS(MEMBER)
    const char *problem;
} driver;

static void *_Atomic pools[MAX_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char message[256];

/* Functions here give NULL, or what went wrong. */
#define REQUIRE(call)                 \
    do {                              \
        const char *problem = (call); \
        if (problem) return problem;  \
    } while (0)
#define CUDA(name, ...) describe(#name, driver.name(__VA_ARGS__))

static const char *describe(const char *function, int error) {
    if (!error) return NULL;
    const char *text = NULL;
    driver.cuGetErrorString(error, &text);
    snprintf(message, sizeof message, "%s failed with CUDA error %d: %s", function, error, text ? text : "unknown");
    return message;
}

static void open_driver(void) {
    void *library = dlopen(DRIVER_LIBRARY, RTLD_NOW);
    if (!library) {
        driver.problem = "no NVIDIA driver is installed: " DRIVER_LIBRARY " does not load";
        return;
    }
#define FIND(name, ...) \
    if (!(driver.name = dlsym(library, #name))) driver.problem = "the NVIDIA driver is too old: it has no " #name;
    DRIVER_FUNCTIONS(FIND)
}

static const char *load_function(Launch *launch, int device) {
    void *module, *function;
    if (launch->functions[device]) return NULL;
    REQUIRE(CUDA(cuModuleLoadData, &module, launch->ptx));
    REQUIRE(CUDA(cuModuleGetFunction, &function, module, launch->entry));
    REQUIRE(CUDA(cuFuncSetAttribute, function, FUNCTION_SHARED_BYTES, launch->shared_bytes));
    launch->functions[device] = function;
    return NULL;
}

/* The driver's own pool would give its memory back at the end of every run. */
static const char *create_pool(int device) {
    void *pool;
    uint64_t keep_all = UINT64_MAX;
    PoolProperties properties = {.allocation_type = ALLOCATION_PINNED, .location_type = LOCATION_DEVICE, .device = device};
    if (pools[device]) return NULL;
    REQUIRE(CUDA(cuMemPoolCreate, &pool, &properties));
    REQUIRE(CUDA(cuMemPoolSetAttribute, pool, POOL_RELEASE_THRESHOLD, &keep_all));
    pools[device] = pool;
    return NULL;
}

static const char *make_ready(const CudaKernel *kernel, const CudaPlan *plan, int device) {
    for (int i = 0; i < kernel->count; i++) {
        if (plan->programs[i] > INT32_MAX) return "the input is too large for one launch";
        if (plan->programs[i]) REQUIRE(load_function(&kernel->launches[i], device));
    }
    return plan->scratch_bytes ? create_pool(device) : NULL;
}

static const char *launch_all(const CudaKernel *kernel, const CudaPlan *plan, Slot *slots, int device, void *stream) {
    for (int i = 0; i < kernel->count; i++) {
        const Launch *launch = &kernel->launches[i];
        void *none = NULL, *parameters[MAX_SLOTS + 2];
        if (!plan->programs[i]) continue;
        for (int p = 0; p < launch->count; p++) parameters[p] = &slots[launch->parameters[p]];
        parameters[launch->count] = parameters[launch->count + 1] = &none; /* Triton's own, which go unused */
        REQUIRE(CUDA(cuLaunchKernel, launch->functions[device], plan->programs[i], 1, 1, launch->threads, 1, 1,
                     launch->shared_bytes, stream, parameters, NULL));
    }
    return NULL;
}

static const char *run(const Op *op, const Slot *given, void *stream) {
    static pthread_once_t opened = PTHREAD_ONCE_INIT;
    const Signature *signature = op->signature;
    const CudaKernel *kernel = op->kernel;
    const int tensors = signature->inputs + signature->outputs, integers = signature->sizes + signature->integers;
    Slot slots[MAX_SLOTS] = {{0}};
    CudaPlan plan;
    int device;

    memcpy(slots, given, (tensors + integers + signature->floats) * sizeof(Slot));
    for (int i = tensors; i < tensors + integers; i++)
        if (slots[i].integer < 0 || slots[i].integer > LARGEST_INTEGER)
            return "on CUDA it requires that every size and attribute is from 0 to 2^29";
    const char *broken = kernel->plan(slots, &plan);
    if (broken) {
        snprintf(message, sizeof message, "on CUDA it requires that %s", broken);
        return message;
    }

    pthread_once(&opened, open_driver);
    REQUIRE(driver.problem);
    REQUIRE(CUDA(cuCtxGetDevice, &device)); /* the caller has made its GPU current */
    if (device >= MAX_DEVICES) return "this GPU's number is too high; hide others with CUDA_VISIBLE_DEVICES";
    pthread_mutex_lock(&loading);
    const char *failure = make_ready(kernel, &plan, device);
    pthread_mutex_unlock(&loading);
    REQUIRE(failure);

    void **scratch = &slots[kernel->scratch_slot].data;
    if (plan.scratch_bytes) REQUIRE(CUDA(cuMemAllocFromPoolAsync, scratch, plan.scratch_bytes, pools[device], stream));
    failure = launch_all(kernel, &plan, slots, device, stream);
    int freed = plan.scratch_bytes ? driver.cuMemFreeAsync(*scratch, stream) : 0;
    return failure ? failure : describe("cuMemFreeAsync", freed);
}

/* Runs a kernel with no ONNX Runtime, for tests. The caller vouches for the shapes, and that no output is empty. */
EXPORT const char *seqx_cuda_launch(const char *name, const Slot *slots, void *stream) {
    for (int i = 0; i < seqx_op_count; i++)
        if (!strcmp(name, ((const CudaKernel *)seqx_ops[i].kernel)->name)) return run(&seqx_ops[i], slots, stream);
    return "there is no such kernel";
}

/* Weights are in the GPU's memory, whose pages are the driver's affair. */
void seqx_gather_pages(const Node *node) {}

static OrtStatus *prepare(Node *node) { return NULL; }

static OrtStatus *execute(const Node *node, const Slot *slots, OrtKernelContext *context) {
    void *stream = NULL;
    TRY(ORT(node->api, KernelContext_GetGPUComputeStream)(context, &stream));
    const char *problem = run(node->op, slots, stream);
    return problem ? seqx_fail(node, STATUS_FAIL, "%s", problem) : NULL;
}

const Backend seqx_cuda = {PROVIDER, prepare, execute};
