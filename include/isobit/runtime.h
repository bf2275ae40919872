/* Where and how work runs. Nothing here changes a bit of any result. */
#ifndef ISOBIT_RUNTIME_H
#define ISOBIT_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

#include "isobit/status.h"

typedef enum { ISO_DEVICE_AUTO, ISO_DEVICE_CPU, ISO_DEVICE_CUDA } iso_device;

typedef enum { ISO_ISA_AUTO, ISO_ISA_REFERENCE, ISO_ISA_AVX2, ISO_ISA_AVX512, ISO_ISA_NEON } iso_isa;

typedef enum {
    ISO_DISPATCH_SINGLE,    /* the whole plan at once */
    ISO_DISPATCH_SEPARATE,  /* op by op, with timings */
    ISO_DISPATCH_REFERENCE, /* unfused, on the reference kernels */
    ISO_DISPATCH_COMPARE,   /* both; ISO_MISMATCH names the first op whose bits differ */
} iso_dispatch;

/* A second accelerator that shares the CPU's products in prompts and scoring. */
typedef enum { ISO_HELPER_NONE, ISO_HELPER_AUTO, ISO_HELPER_CUDA, ISO_HELPER_OPENCL } iso_helper_kind;

/* All zeros are the defaults. Naming an `isa` or a `helper` makes ISO_DEVICE_AUTO mean the CPU. */
typedef struct {
    iso_device device;
    int device_index; /* below 0: the ranks of a machine take its GPUs in turn, as with ISO_DEVICE_AUTO */
    iso_isa isa;
    int threads; /* 0: every core that the process may use, divided among the ranks that share them */
    iso_dispatch dispatch;
    /* If mpirun or srun has started several processes, they share the work of iso_train, which all call.
     * A process can join once. If it fails, it should end, since other ranks may be waiting for it. */
    bool join_ranks;
    iso_helper_kind helper;
    int helper_index;
    double helper_share; /* of the output channels, up to 1; 0: measured once for each shape */
    int helper_mib;      /* the most that weights may take of its memory; 0: what is free */
} iso_runtime_options;

typedef struct iso_runtime iso_runtime;

/* One thread at a time may use a runtime and the things made on it. Close those first. */
ISO_API iso_status iso_runtime_open(const iso_runtime_options *options, iso_runtime **runtime);
ISO_API void iso_runtime_close(iso_runtime *runtime);

/* Such as "cpu, avx512, 8 threads". */
ISO_API const char *iso_runtime_describe(const iso_runtime *runtime);

/* From 0; 0 in a process that is alone. */
ISO_API int iso_runtime_rank(const iso_runtime *runtime);

typedef struct {
    const char *name;              /* NULL if there is no helper */
    const char *trouble;           /* why it gets no more work, or NULL */
    uint64_t bytes;                /* of the weights that it holds */
    int64_t products, redone;      /* shares that it did, and those that the CPU did for it */
    double multiply_adds, seconds; /* in the first, with the transfers */
} iso_helper_report;

ISO_API iso_helper_report iso_runtime_helper(const iso_runtime *runtime);

/* What ISO_DISPATCH_SEPARATE has measured so far, by kernel and shape. */
typedef struct {
    char name[96];
    long calls;
    double seconds;
} iso_timing;

ISO_API int iso_runtime_timings(const iso_runtime *runtime, const iso_timing **timings);

ISO_API const char *iso_version(void);

/* Names the definition of every op's bits. Equal versions give equal results. */
ISO_API int iso_arithmetic_version(void);

#endif
