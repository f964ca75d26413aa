/* The CPU backend's part of the table. */
#pragma once

#include "bridge.h"
#include "cpu_features.h"

/* The fields of seqx.kernels.cpu.tiles.Plan. */
typedef struct {
    int64_t tiles, nanoseconds, scratch_bytes, shared_bytes;
} Plan;

typedef void PlanFunction(const Slot *slots, int64_t phase, Plan *plan);
typedef void RunFunction(const Slot *slots, int64_t phase, int64_t tile, void *scratch, void *shared);

typedef struct {
    PlanFunction *plan;
    RunFunction *run;
} CpuCode;

typedef struct {
    int phases;
    const CpuCode *code; /* for each instruction set; empty where it was not built */
} CpuKernel;

typedef struct {
    const char *name;
    int needs;
} InstructionSet;

extern const InstructionSet seqx_instruction_sets[];
extern const int seqx_instruction_set_count;
extern const Backend seqx_cpu;
EXPORT const char *seqx_instruction_set(void);
