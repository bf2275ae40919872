/* A list of calls as one CUDA graph. */
#pragma once

#include "backends/cuda/kernel.cuh"

struct iso_program {
    cudaGraphExec_t graph = nullptr;
    std::vector<void *> kept;

    ~iso_program();
};

namespace iso
{

size_t view_bytes(const iso_view *view);
size_t scratch_bytes(const device &gpu, const iso_call &call);

/* If no kernel accepts some call, `refused` points to it. */
cudaError_t build_program(const device &gpu, cudaStream_t stream, const iso_call *calls, int count,
                          iso_program &program, const iso_call *&refused);

} // namespace iso
