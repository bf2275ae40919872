/* Attention on Hopper's tensor cores, which multiply for a whole group while its threads go on. */
#include "backends/cuda/attention/box_ring.cuh"
#include "backends/cuda/attention/kernels.cuh"

namespace iso::attention
{
namespace
{

#define EIGHT(kind, d, i)                                                                       \
    kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), \
        kind(d[i + 6]), kind(d[i + 7])
#define SUMS(kind, d) EIGHT(kind, d, 0), EIGHT(kind, d, 8), EIGHT(kind, d, 16), EIGHT(kind, d, 24)
#define WGMMA                                                                                                \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, " \
    "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

struct group_cores {
    static constexpr path PATH = path::wgmma;
    static constexpr int RANK = HOPPER;
    static constexpr bool SUBNORMALS = true;
    static constexpr int SIZE_STEP = 8; /* the copy engine needs heads that start at multiples of 16 bytes */
    static constexpr int ROW_RUN = 4;

    using matrix = CUtensorMap;
    template <typename Stage, typename Shape> using ring = box_ring<Stage, Shape>;

    static matrix describe(launcher &on, const integer_heads &heads)
    {
        return window_map(on, heads);
    }

    template <typename... Operands> static ISO_DEVICE void dots(Operands &...operands)
    {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        start_dots(operands...);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    static ISO_DEVICE void mix(fragment &sums, fragment_pairs &weights, const panel &values)
    {
        asm volatile("" : EIGHT("+r", weights, 0), EIGHT("+r", weights, 8));
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        const uint32_t *a = weights;
        asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 0, 1, 1, 1;"
                     : SUMS("=f", sums)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(&values, 0)));
#pragma unroll
        for (int k = 1; k < 4; k++) {
            a += 4;
            asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                         : SUMS("+f", sums)
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                           "l"(descriptor(&values, k * 16 * 128)));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int LEFT = 0, typename... Fragments> static ISO_DEVICE void finish(Fragments &...sums)
    {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
        (pin(sums), ...);
    }

    static ISO_DEVICE void publish()
    {
        publish_shared();
    }

  private:
    template <int PANELS, typename... More>
    static ISO_DEVICE void start_dots(fragment &sums, const panel (&rows)[PANELS],
                                      const panel (&columns)[PANELS], More &...more)
    {
        asm volatile(WGMMA "%32, %33, 0, 1, 1, 0, 0;"
                     : SUMS("=f", sums)
                     : "l"(descriptor(rows, 0)), "l"(descriptor(columns, 0)));
#pragma unroll
        for (int k = 1; k < 4 * PANELS; k++) {
            const int offset = k / 4 * sizeof(panel) + k % 4 * 32;
            asm volatile(WGMMA "%32, %33, 1, 1, 1, 0, 0;"
                         : SUMS("+f", sums)
                         : "l"(descriptor(rows, offset)), "l"(descriptor(columns, offset)));
        }
        if constexpr (sizeof...(more) > 0)
            start_dots(more...);
    }

    /* Keeps the compiler from reading sums before this point. */
    static ISO_DEVICE void pin(fragment &sums)
    {
        asm volatile("" : SUMS("+f", sums)::"memory");
    }

    /* A matrix descriptor: 128-byte swizzle, with 1024 bytes from each eight tokens to the next. */
    static ISO_DEVICE uint64_t descriptor(const panel *panels, int offset)
    {
        uint64_t first = (shared_address(panels) >> 4) + (1 << 16) | 64ull << 32 | 1ull << 62;
        asm("" : "+l"(first)); /* so that each offset costs one 64-bit addition */
        return first + (offset >> 4);
    }
};

const forward_kernel<group_cores, shape<64, 2, 2, 4>> forward_64;
const forward_kernel<group_cores, shape<128, 3, 1, 4>> forward_128;
const backward_kernel<group_cores, shape<64, 2, 2, 3>, shape<64, 3, 1, 4>> backward_64;
const backward_kernel<group_cores, shape<128, 2, 1, 3>, shape<128, 2, 1, 3>> backward_128;

} // namespace
} // namespace iso::attention
