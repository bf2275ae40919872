/* Attention on the tensor cores of every GPU from sm_75 on: each warp multiplies its own 16 rows. */
#include "backends/cuda/attention/kernels.cuh"

namespace iso::attention
{
namespace
{

struct warp_cores {
    static constexpr path PATH = path::mma;
    static constexpr int RANK = TENSOR_CORES;
    static constexpr int STAGES = 1; /* some of these GPUs have only 64 KiB of shared memory */
    static constexpr bool SUBNORMALS = false;

    template <int PANELS>
    static ISO_DEVICE void dots(fragment &sums, const panel (&rows)[PANELS], const panel (&columns)[PANELS])
    {
        const int lane = threadIdx.x % 32, first_row = threadIdx.x % GROUP / 32 * 16;
        clear(sums);
#pragma unroll
        for (int k = 0; k < 4 * PANELS; k++) {
            uint32_t a[4], b[4];
            load<false>(a, rows[k / 4], first_row + lane % 16, k % 4 * 2 + lane / 16);
#pragma unroll
            for (int n = 0; n < 4; n++) {
                load<false>(b, columns[k / 4], 16 * n + lane % 8 + lane / 16 * 8, k % 4 * 2 + lane / 8 % 2);
                multiply(sums + 8 * n, a, b);
                multiply(sums + 8 * n + 4, a, b + 2);
            }
        }
    }

    static ISO_DEVICE void mix(fragment &sums, const fragment_pairs &weights, const panel &values)
    {
        const int lane = threadIdx.x % 32;
        clear(sums);
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int n = 0; n < 4; n++) {
                uint32_t b[4];
                load<true>(b, values, 16 * k + lane % 16, 2 * n + lane / 16);
                multiply(sums + 8 * n, weights + 4 * k, b);
                multiply(sums + 8 * n + 4, weights + 4 * k, b + 2);
            }
    }

    template <typename... Fragments> static ISO_DEVICE void finish(Fragments &...)
    {
    }

    static ISO_DEVICE void publish()
    {
    }

  private:
    static ISO_DEVICE void clear(fragment &sums)
    {
#pragma unroll
        for (float &sum : sums)
            sum = 0;
    }

    /* Four matrices of 8 x 8. Each lane names one of their rows. */
    template <bool TRANSPOSED>
    static ISO_DEVICE void load(uint32_t (&to)[4], const panel &from, int token, int chunk)
    {
        const uint32_t address = shared_address(&from) + panel::offset(token, chunk);
        if (TRANSPOSED)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "r"(address));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "r"(address));
    }

    /* 16 rows by 8 columns, over 16 terms. */
    static ISO_DEVICE void multiply(float *d, const uint32_t *a, const uint32_t *b)
    {
#if __CUDA_ARCH__ >= 800
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
        for (int k = 0; k < 2; k++)
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
                "{%0, %1, %2, %3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
    }
};

const forward_kernel<warp_cores, shape<64, 2, 2>> forward_64;
const forward_kernel<warp_cores, shape<128, 1, 2>> forward_128;
const backward_kernel<warp_cores, shape<64, 2, 2>, shape<64, 1, 2>> backward_64;
const backward_kernel<warp_cores, shape<128, 1, 2>, shape<128, 1, 2>> backward_128;

} // namespace
} // namespace iso::attention
