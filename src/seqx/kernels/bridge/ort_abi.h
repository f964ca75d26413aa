/* The few parts of ONNX Runtime's C interface that the bridge uses.
 *
 * No wheel ships the real header. The interface only ever grows, so a function keeps its index in the table.
 * tests/kernels/test_abi.py compares all of this with the real header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ABI_VERSION = 18, STATUS_FAIL = 1, STATUS_INVALID_ARGUMENT = 2 };
enum { TYPE_FLOAT32 = 1, TYPE_UINT8 = 2, TYPE_INT8 = 3, TYPE_INT32 = 6, TYPE_INT64 = 7, TYPE_FLOAT16 = 10 };
enum { LENDS_SHAPES_FROM = 24 }; /* the release that added GetTensorElementTypeAndShapeDataReference */
enum { INPUT_REQUIRED = 0, INPUT_VARIADIC = 2, MEMORY_DEFAULT = 0 };

typedef struct OrtAllocator OrtAllocator;
typedef struct OrtApi OrtApi;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ApiBase;

typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    OrtStatus *(*CreateKernelV2)(const CustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
    void *InferOutputShapeFn;
    int (*GetStartVersion)(const CustomOp *);
    int (*GetEndVersion)(const CustomOp *);
    void *GetMayInplace;
    void *ReleaseMayInplace;
    void *GetAliasMap;
    void *ReleaseAliasMap;
};

/* X(index, name, result, parameters...) */
#define ORT_FUNCTIONS(X)                                                                                     \
    X(0, CreateStatus, OrtStatus *, int, const char *)                                                       \
    X(26, CreateCustomOpDomain, OrtStatus *, const char *, OrtCustomOpDomain **)                             \
    X(27, CustomOpDomain_Add, OrtStatus *, OrtCustomOpDomain *, const CustomOp *)                            \
    X(28, AddCustomOpDomain, OrtStatus *, OrtSessionOptions *, OrtCustomOpDomain *)                          \
    X(51, GetTensorMutableData, OrtStatus *, OrtValue *, void **)                                            \
    X(61, GetDimensionsCount, OrtStatus *, const OrtTensorTypeAndShapeInfo *, size_t *)                      \
    X(62, GetDimensions, OrtStatus *, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t)                  \
    X(65, GetTensorTypeAndShape, OrtStatus *, const OrtValue *, OrtTensorTypeAndShapeInfo **)                \
    X(75, AllocatorAlloc, OrtStatus *, OrtAllocator *, size_t, void **)                                      \
    X(76, AllocatorFree, OrtStatus *, OrtAllocator *, void *)                                                \
    X(85, KernelInfoGetAttribute_float, OrtStatus *, const OrtKernelInfo *, const char *, float *)           \
    X(86, KernelInfoGetAttribute_int64, OrtStatus *, const OrtKernelInfo *, const char *, int64_t *)         \
    X(88, KernelContext_GetInputCount, OrtStatus *, const OrtKernelContext *, size_t *)                      \
    X(89, KernelContext_GetOutputCount, OrtStatus *, const OrtKernelContext *, size_t *)                     \
    X(90, KernelContext_GetInput, OrtStatus *, const OrtKernelContext *, size_t, const OrtValue **)          \
    X(91, KernelContext_GetOutput, OrtStatus *, OrtKernelContext *, size_t, const int64_t *, size_t,         \
      OrtValue **)                                                                                           \
    X(93, ReleaseStatus, void, OrtStatus *)                                                                  \
    X(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo *)                                  \
    X(132, ReleaseAllocator, void, OrtAllocator *)                                                           \
    X(193, KernelContext_GetGPUComputeStream, OrtStatus *, const OrtKernelContext *, void **)                \
    X(249, KernelInfoGetConstantInput_tensor, OrtStatus *, const OrtKernelInfo *, size_t, int *,              \
      const OrtValue **)                                                                                     \
    X(274, KernelContext_ParallelFor, OrtStatus *, const OrtKernelContext *, void (*)(void *, size_t), size_t, \
      size_t, void *)                                                                                        \
    X(278, KernelInfoGetAllocator, OrtStatus *, const OrtKernelInfo *, int, OrtAllocator **)                 \
    X(414, GetTensorElementTypeAndShapeDataReference, OrtStatus *, const OrtValue *, int *, const int64_t **, \
      size_t *)

#define ORT_DECLARE(index, name, result, ...) \
    enum { INDEX_##name = index };            \
    typedef result (*name##_Function)(__VA_ARGS__);
ORT_FUNCTIONS(ORT_DECLARE)

#define ORT(api, name) (((const name##_Function *)(api))[INDEX_##name])
