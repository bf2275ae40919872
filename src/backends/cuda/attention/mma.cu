/* Attention on the tensor cores of every GPU from sm_75 on: each warp multiplies its own 16 rows. */
#include "backends/cuda/attention/kernels.cuh"

namespace iso::attention
{
namespace
{

template <int THREAD_COUNT> struct thread_loader {
    static constexpr int THREADS = THREAD_COUNT;

    template <int PANELS>
    ISO_DEVICE void panels(panel (&to)[PANELS], const integer_heads &from, int head, int row, int count) const
    {
        if (from.size % 8)
            return pairs(to, PANELS, from.at(head, row), from.row_stride, from.size, count);
        share_out<THREADS, ISO_RUN * 8>([&](unsigned n) {
            const int token = n / 8, chunk = n % 8;
#pragma unroll
            for (int k = 0; k < PANELS; k++) {
                const int channel = k * ISO_RUN + chunk * 8;
                copy_or_clear(to[k].chunks + panel::place(token, chunk), from.at(head, row + token) + channel,
                              token < count && channel < from.size);
            }
        });
    }

  private:
    /* For heads that start at no multiple of 16 bytes. */
    static ISO_DEVICE void pairs(panel *to, int panels, const __half *from, int stride, int size, int count)
    {
#pragma unroll 1
        for (unsigned n = threadIdx.x % THREADS; n < panels * ISO_RUN * 32; n += THREADS) {
            const int k = n / (ISO_RUN * 32), token = n / 32 % ISO_RUN, pair = n % 32;
            const int channel = k * ISO_RUN + 2 * pair;
            copy_or_clear((uint32_t *)&to[k].chunks[panel::place(token, pair / 4)] + pair % 4,
                          from + (token * stride + channel), token < count && channel < size);
        }
    }
};

/* Has a single stage, since some of these GPUs have only 64 KiB of shared memory. On the others, several
 * blocks share a processor and hide each other's loads. */
template <typename Stage, typename Shape> struct single_stage {
    using memory = Stage;

    Stage &stage;
    int index, count;

    ISO_DEVICE single_stage(Stage &stage) : stage(stage)
    {
    }

    template <typename Load, typename LoadOwn> ISO_DEVICE void open(int steps, Load load, LoadOwn load_own)
    {
        const thread_loader<GROUP> own;
        load_own(own);
        index = 0, count = steps;
        fill(load);
    }

    ISO_DEVICE void wait_for_own() const
    {
        end_copy_group();
        wait_for_copies<0>();
    }

    ISO_DEVICE const Stage &acquire() const
    {
        wait_for_own();
        __syncthreads();
        return stage;
    }

    template <typename Load> ISO_DEVICE void release(Load load)
    {
        __syncthreads();
        fill(load);
    }

  private:
    template <typename Load> ISO_DEVICE void fill(Load load)
    {
        const thread_loader<Shape::THREADS> loader;
        if (index < count)
            load(loader, stage, index++);
    }
};

struct warp_cores {
    static constexpr path PATH = path::mma;
    static constexpr int RANK = TENSOR_CORES;
    static constexpr bool SUBNORMALS = false;
    static constexpr int SIZE_STEP = 2, ROW_RUN = 2;

    using matrix = integer_heads;
    template <typename Stage, typename Shape> using ring = single_stage<Stage, Shape>;

    static matrix describe(launcher &, const integer_heads &heads)
    {
        return heads;
    }

    template <int PANELS, typename... More>
    static ISO_DEVICE void dots(fragment &sums, const panel (&rows)[PANELS], const panel (&columns)[PANELS],
                                More &...more)
    {
        const int lane = threadIdx.x % 32, row = threadIdx.x % GROUP / 32 * 16 + lane % 16;
#pragma unroll
        for (int k = 0; k < 4 * PANELS; k++) {
            uint32_t a[4], b[4];
            load_matrices<false>(a, rows[k / 4].chunks + panel::place(row, k % 4 * 2 + lane / 16));
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const int place = panel::place(lane % 8 + lane / 16 * 8, k % 4 * 2 + lane / 8 % 2);
                load_matrices<false>(b, columns[k / 4].chunks + panel::place(16 * n, 0) + place);
                multiply(sums + 8 * n, a, b, k);
            }
        }
        if constexpr (sizeof...(more) > 0)
            dots(more...);
    }

    static ISO_DEVICE void mix(fragment &sums, const fragment_pairs &weights, const panel &values)
    {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int n = 0; n < 4; n++) {
                uint32_t b[4];
                load_matrices<true>(b, values.chunks + panel::place(16 * k, 0) +
                                           panel::place(lane % 16, 2 * n + lane / 16));
                multiply(sums + 8 * n, (const uint32_t(&)[4])weights[4 * k], b, k);
            }
    }

    template <int LEFT = 0, typename... Fragments> static ISO_DEVICE void finish(Fragments &...)
    {
    }

    static ISO_DEVICE void publish()
    {
    }

  private:
    /* 16 rows by 16 columns, over 16 terms. */
    static ISO_DEVICE void multiply(float *sums, const uint32_t (&a)[4], const uint32_t (&b)[4], bool adds)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i] = adds ? sums[i] : 0;
        multiply_16x8x16((float(&)[4])sums[0], a, b[0], b[1]);
        multiply_16x8x16((float(&)[4])sums[4], a, b[2], b[3]);
    }
};

const forward_kernel<warp_cores, shape<64, 2, 2>> forward_64;
const forward_kernel<warp_cores, shape<128, 1, 2>> forward_128;
const backward_kernel<warp_cores, shape<64, 2, 2>, shape<64, 1, 2>> backward_64;
const backward_kernel<warp_cores, shape<128, 1, 2>, shape<128, 1, 2>> backward_128;

} // namespace
} // namespace iso::attention
