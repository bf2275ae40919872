/* The gradient of picking rows: zeros, and then the rows put back. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tile.cuh"

namespace iso
{
namespace
{

__global__ void __launch_bounds__(TILE_THREADS) scatter(const __grid_constant__ iso_call call)
{
    const tile t(call.in[0]);
    for (int h = 0; h < 2; h++) {
        const int row = t.count(h) ? ((const int32_t *)call.in[1].data)[t.row(h)] : -1;
        if (row >= 0)
            t.read(call.in[0], h).store(iso_row(&call.out[0], row) + t.first_col, t.count(h));
    }
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_ZERO>,
           [](launcher &on, const iso_call &call) {
               on.check(cudaMemsetAsync(call.out[0].data, 0, iso_reference_bytes(&call.out[0]), on.stream));
           }},
    kernel{GENERAL, is_kind<ISO_OP_SCATTER>,
           [](launcher &on, const iso_call &call) {
               on.launch(scatter, tile_grid(call.in[0]), TILE_THREADS, 0, call);
           }},
};

} // namespace
} // namespace iso
