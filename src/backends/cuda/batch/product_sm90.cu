/* Products of a few rows, which memory bounds. Blocks' sums join in a chain, so the depth is hard to split;
 * tiles are narrow, so that every processor has one. Weights and rows come through rings of their
 * own, each filled by one warp, so that the weights' can fill while earlier kernels run. */
#include <algorithm>

#include "backends/cuda/batch/narrow_wgmma.cuh"
#include "backends/cuda/batch/tile_ends.cuh"
#include "backends/cuda/batch/tiling.cuh"
#include "backends/cuda/roots.cuh"

namespace iso::batch
{
namespace
{

constexpr int WARPS = 4, THREADS = 32 * (WARPS + 2), MOST_SLOTS = 16;
/* What the rings leave of shared memory: for this kernel's barriers and scales, and for other kernels. */
constexpr int SPARE_BYTES = 16 << 10, MOST_ROW_SLOTS = 3;
/* Every copy of weights that is under way lengthens the queues in which other loads wait. */
constexpr int BYTES_IN_FLIGHT = 32 << 10;

/* Blocks in a slot. Two narrow slots make a leg. */
constexpr __host__ __device__ int slot_blocks(int width)
{
    return width < WIDEST ? 2 : 1;
}

struct product_job {
    CUtensorMap x_map, weight_map;
    iso_view x, weight, out;
    const float *bias, *addend;
    int up_rows; /* for SwiGLU, where `up` starts; a tile is then half `gate` and half `up` */
    int tile_rows, tile_cols;
    int x_slots, weight_slots;
    int in_flight; /* slots of weights */
    logit_survey survey;
};

struct ring_barriers {
    mbarrier full[MOST_SLOTS], empty[MOST_SLOTS];
};

struct ring {
    ring_barriers &barriers;
    char *memory;
    int slot_bytes, slots, slot = 0;
    uint32_t lap = 0;

    __device__ char *data() const
    {
        return memory + slot * slot_bytes;
    }

    __device__ mbarrier &full() const
    {
        return barriers.full[slot];
    }

    __device__ mbarrier &empty() const
    {
        return barriers.empty[slot];
    }

    __device__ void advance()
    {
        if (++slot == slots)
            slot = 0, lap ^= 1;
    }
};

template <int WIDTH, bool RELAY> struct narrow_product {
    static constexpr int BLOCKS = slot_blocks(WIDTH), BOXES = 2 * BLOCKS, WIDE = WIDTH / 8;
    using patch = float[WIDE][4];

    const product_job &job;
    ring x, weights;
    float (*scales)[BLOCKS][BOX];
    mailbox mail;
    const int first_block = RELAY ? blockIdx.x % 2 * LEG : 0;
    const int blocks = padded_cols(job.x) / ISO_BLOCK;
    const int end_block = WIDTH < WIDEST ? ISO_ROUND_UP(blocks, LEG) : blocks; /* the rest are zeros */
    /* One tile of rows counts as live, so that its weights need not wait for a load of the count. */
    const int row_tiles = job.x.rows > job.tile_rows ? ISO_CEIL_DIV(iso_live(&job.x), job.tile_rows) : 1;

    /* Calls work(top, left) for this block's tiles. */
    template <typename Work> __device__ __forceinline__ void visit(Work work) const
    {
        const int count = row_tiles * ISO_CEIL_DIV(job.out.cols, job.tile_cols);
#pragma unroll 1
        for (int n = blockIdx.x >> RELAY; n < count; n += gridDim.x)
            work(n % row_tiles * job.tile_rows, n / row_tiles * job.tile_cols);
    }

    static __device__ int next_slot(int block)
    {
        return block + BLOCKS + (RELAY && (block + BLOCKS) % LEG == 0 ? LEG : 0);
    }

    __device__ __forceinline__ void load_weights()
    {
        const uint64_t policy = cache_policy(row_tiles <= 1);
        ring oldest = weights;
        int flying = 0;
        visit([&](int, int left) {
#pragma unroll 1
            for (int block = first_block; block < end_block; block = next_slot(block), weights.advance()) {
                if (flying < job.in_flight)
                    flying++;
                else
                    oldest.full().wait(oldest.lap), oldest.advance();
                weights.empty().wait(weights.lap ^ 1);
                weights.full().arrive_expecting(weights.slot_bytes);
                asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                             ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(
                                 shared_address(weights.data())),
                             "l"(&job.weight_map), "r"(left), "r"(2 * block), "r"(weights.full().address()),
                             "l"(policy)
                             : "memory");
            }
        });
    }

    __device__ __forceinline__ void load_rows()
    {
        const int scale_bytes = job.tile_rows * sizeof(float);
        visit([&](int top, int) {
            await_earlier();
            let_next_start(); /* any sooner, and what the next kernel fetches would delay the weights */
#pragma unroll 1
            for (int block = first_block; block < end_block; block = next_slot(block), x.advance()) {
                const int count = max(0, min(BLOCKS, blocks - block));
                x.empty().wait(x.lap ^ 1);
                x.full().arrive_expecting(x.slot_bytes + count * scale_bytes);
                load_pack(x.data(), job.x_map, top, block * ISO_BLOCK, x.full());
#pragma unroll
                for (int i = 0; i < BLOCKS; i++)
                    if (i < count)
                        load_bytes(scales[x.slot][i], row_scales(job.x, block + i) + top, scale_bytes,
                                   x.full());
            }
        });
    }

    struct slot_result {
        patch parts[BLOCKS];
        float row_scales[BLOCKS][2];
        uint32_t to_release; /* the rows' barrier in odd lanes, and the weights' in even ones */

        /* Waits until only PENDING later slots are on the tensor cores. */
        template <int PENDING> __device__ __forceinline__ void finish()
        {
            wait_for_products<PENDING>();
#pragma unroll
            for (int i = 0; i < BLOCKS; i++)
                pin(parts[i]);
            __syncwarp();
            arrive_in_cluster(to_release, threadIdx.x % 32 < 2);
        }

        __device__ __forceinline__ void join(patch &sum, int count) const
        {
#pragma unroll
            for (int i = 0; i < BLOCKS; i++)
#pragma unroll
                for (int j = 0; j < 4 * WIDE; j++)
                    if (BLOCKS == 1 || i < count)
                        sum[j / 4][j % 4] =
                            fmaf(parts[i][j / 4][j % 4], row_scales[i][j % 4 / 2], sum[j / 4][j % 4]);
        }
    };

    /* The tensor cores always take 64 rows. Those past the tile's are whatever follows it, and are dropped.
     */
    __device__ __forceinline__ void start_slot(slot_result &result, int own_row)
    {
        weights.full().wait(weights.lap);
        x.full().wait(x.lap);
        begin_products();
#pragma unroll
        for (int k = 0; k < ISO_BLOCK; k += INSTRUCTION_DEPTH)
#pragma unroll
            for (int i = 0; i < BLOCKS; i++) {
                const int number = 2 * i + k / BOX;
                const box *a = (const box *)(x.data() + number * job.tile_rows * BOX_ROW_BYTES);
                const box *b = (const box *)(weights.data() + number * WIDTH * BOX_ROW_BYTES);
                start_narrow(result.parts[i], describe<false>(a, k % BOX), describe<false>(b, k % BOX), k);
            }
        commit_products();
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; i++)
            result.row_scales[i / 2][i % 2] = scales[x.slot][i / 2][own_row + i % 2 * 8];
        result.to_release = (threadIdx.x % 2 ? x.empty() : weights.empty()).address();
        x.advance(), weights.advance();
    }

    __device__ __forceinline__ void sum_blocks(patch &sum, int own_row)
    {
#pragma unroll 1
        for (int block = first_block; block < blocks; block += WIDTH < WIDEST ? LEG << RELAY : BLOCKS) {
            slot_result first, second;
            start_slot(first, own_row);
            if (WIDTH < WIDEST)
                start_slot(second, own_row);
            publish_shared(); /* or else the next copy could overtake the reading of the scales */
            first.template finish<(WIDTH < WIDEST)>();
            if (WIDTH < WIDEST)
                second.template finish<0>();
            if (RELAY && block)
                mail.receive(sum);
            first.join(sum, blocks - block);
            if (WIDTH < WIDEST)
                second.join(sum, blocks - block - BLOCKS);
            if (RELAY && block + LEG < blocks)
                mail.send(sum);
        }
    }

    /* Calls work(index, j, i) for each value [j][i] of a patch that lies in the result and whose i is a
     * multiple of STEP. */
    template <int STEP, typename Work>
    __device__ __forceinline__ void visit_values(int top, int left, int own_row, int live, Work work) const
    {
        const int own_col = left + threadIdx.x % 4 * 2,
                  end = min(job.out.cols, left + job.tile_cols) - own_col;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const int row = top + own_row + 8 * lower, count = row < min(live, top + job.tile_rows) ? end : 0;
            const size_t first = (size_t)row * job.out.cols + own_col;
#pragma unroll
            for (int n = 0; n < 2 * WIDE; n += STEP)
                if (const int col = n / 2 * 8 + n % 2; col < count)
                    work(first + col, n / 2, 2 * lower + n % 2);
        }
    }

    __device__ __forceinline__ void make_tile(int top, int left)
    {
        constexpr bool ADDS_EARLY = WIDTH < WIDEST; /* when registers allow */
        const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4,
                  own_col = left + threadIdx.x % 4 * 2;
        const int live = iso_live(&job.x);
        const bool finishes = !RELAY || (blocks - 1) / LEG % 2 == blockIdx.x % 2;
        patch sum = {}, addend = {};
        const auto load_addend = [&] {
            if (job.addend)
                visit_values<1>(top, left, own_row, live,
                                [&](size_t at, int j, int i) { addend[j][i] = __ldcg(job.addend + at); });
        };
        float2 weight_scales[WIDE];
#pragma unroll
        for (int j = 0; j < WIDE; j++) {
            const int row =
                own_col + (job.up_rows && j >= WIDE / 2 ? job.up_rows + 8 * j - WIDTH / 2 : 8 * j);
            weight_scales[j] =
                *(const float2 *)(row_scales(job.weight, 0) + min(row, padded_rows(job.weight) - 2));
        }
        await_earlier();
        if (ADDS_EARLY && finishes)
            load_addend();
        sum_blocks(sum, own_row);
        if (!finishes)
            return;
        if (!ADDS_EARLY)
            load_addend();
#pragma unroll
        for (int j = 0; j < 4 * WIDE; j++)
            sum[j / 4][j % 4] *= j % 2 ? weight_scales[j / 4].y : weight_scales[j / 4].x;
        if (job.bias)
#pragma unroll
            for (int j = 0; j < 4 * WIDE; j++)
                sum[j / 4][j % 4] += job.bias[min(own_col + j / 4 * 8 + j % 2, job.out.cols - 1)];
        if (job.up_rows)
#pragma unroll
            for (int j = 0; j < 2 * WIDE; j++)
                sum[j / 4][j % 4] =
                    sum[j / 4][j % 4] * sigmoid(sum[j / 4][j % 4]) * sum[WIDE / 2 + j / 4][j % 4];
        if constexpr (WIDTH == WIDEST)
            if (job.out.type != ISO_F32)
                return pack_gated(job.out, mail, sum, own_row, left / ISO_BLOCK, live);
        if (job.addend)
#pragma unroll
            for (int j = 0; j < 4 * WIDE; j++)
                sum[j / 4][j % 4] += addend[j / 4][j % 4];
        if constexpr (WIDTH == WIDEST)
            if (job.survey.summaries)
                return store_logits(job.out, job.survey, sum, top + own_row, left,
                                    min(live, top + job.tile_rows));
        float *out = (float *)job.out.data;
        if (job.out.cols % 2)
            visit_values<1>(top, left, own_row, live, [&](size_t at, int j, int i) { out[at] = sum[j][i]; });
        else
            visit_values<2>(top, left, own_row, live, [&](size_t at, int j, int i) {
                *(float2 *)(out + at) = {sum[j][i], sum[j][i + 1]};
            });
    }
};

template <int WIDTH, bool RELAY = false>
__global__ void __launch_bounds__(THREADS, 1) multiply(const __grid_constant__ product_job job)
{
    using product = narrow_product<WIDTH, RELAY>;
    extern __shared__ __align__(1024) char shared[];
    __shared__ ring_barriers barriers[2];
    __shared__ __align__(16) float scales[MOST_ROW_SLOTS][product::BLOCKS][BOX];
    __shared__ mbarrier mail_arrived;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0),
              x_bytes = product::BOXES * job.tile_rows * BOX_ROW_BYTES;
    /* Lanes would take turns at making barriers, and slowly, so each warp makes one kind. */
    if (elected()) {
        if (warp < 4) {
            mbarrier *kind = warp % 2 ? barriers[warp / 2].empty : barriers[warp / 2].full;
#pragma unroll 1
            for (int slot = 0; slot < (warp / 2 ? job.weight_slots : job.x_slots); slot += 4)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    kind[slot + i].init(warp % 2 ? WARPS : 1);
        } else if (warp == WARPS) {
            prefetch_map(job.weight_map), prefetch_map(job.x_map);
        } else {
            mail_arrived.init(1);
        }
    }
    constexpr int WEIGHT_BYTES = product::BOXES * WIDTH * BOX_ROW_BYTES;
    char *weights = shared + job.x_slots * x_bytes;
    product p = {job,
                 {barriers[0], shared, x_bytes, job.x_slots},
                 {barriers[1], weights, WEIGHT_BYTES, job.weight_slots},
                 scales,
                 {mail_arrived, (float4 *)(weights + job.weight_slots * WEIGHT_BYTES)}};
    publish_shared();
    __syncthreads();
    if (RELAY || job.out.type != ISO_F32)
        sync_cluster();
    if (warp == WARPS) {
        if (elected())
            p.load_weights();
    } else if (warp > WARPS) {
        if (elected())
            p.load_rows();
    } else {
        p.visit([&](int top, int left) { p.make_tile(top, left); });
    }
    leave();
}

/* A tile's weights, with both halves of a gated one, in one copy. */
CUtensorMap weight_map(launcher &on, const iso_view &w, unsigned halves, unsigned width)
{
    const cuuint64_t row_bytes = pack_stride(w) * sizeof(__half), rows = padded_rows(w) / halves;
    const cuuint64_t size[] = {STRIDE_STEP, rows, halves, row_bytes / BOX_ROW_BYTES},
                     strides[] = {row_bytes, rows * row_bytes, BOX_ROW_BYTES};
    const cuuint32_t box[] = {STRIDE_STEP, width / halves, halves, 2u * slot_blocks(width)};
    return encode_map(on, true, w.data, 4, size, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

} // namespace

bool prefers_product(const device &gpu, const iso_call &call)
{
    return gpu.products == path::wgmma &&
           (call.in[0].rows <= BOX || best_tiling(gpu, call).count <= gpu.processors);
}

bool product_packs(const device &gpu, const iso_call &call)
{
    const tiling tiles = best_tiling(gpu, call);
    return call.kind == ISO_OP_PRODUCT_SWIGLU && !call.out[0].type && !call.in[ISO_ADDEND].type &&
           call.out[ISO_ROWS].cols % ISO_BLOCK == 0 && call.in[0].rows <= BOX && tiles.width == WIDEST &&
           tiles.count <= gpu.processors;
}

bool product_surveys(const device &gpu, const iso_call &call)
{
    return call.kind == ISO_OP_PRODUCT && !call.out[ISO_ROWS].type && best_tiling(gpu, call).width == WIDEST;
}

void launch_product(sequence &s, const iso_call &call, logit_survey survey)
{
    const device &gpu = s.on.gpu;
    const iso_view &x = call.in[0], &w = call.in[1];
    const tiling tiles = best_tiling(gpu, call);
    const int halves = call.kind == ISO_OP_PRODUCT_SWIGLU ? 2 : 1, boxes = 2 * slot_blocks(tiles.width);
    const int x_bytes = boxes * tiles.rows * BOX_ROW_BYTES,
              weight_bytes = boxes * tiles.width * BOX_ROW_BYTES;
    const bool packs = !call.out[0].type;
    const int mail_bytes = mailbox::bytes(tiles.relay ? tiles.width / 2 : packs ? LANE_VALUES / 2 : 0);
    const int room = (int)gpu.shared_bytes - SPARE_BYTES - mail_bytes;
    product_job job = {pack_map(s.on, x, tiles.rows, boxes),
                       weight_map(s.on, w, halves, tiles.width),
                       x,
                       w,
                       *iso_result(&call),
                       (const float *)call.in[2].data,
                       (const float *)call.in[ISO_ADDEND].data};
    job.up_rows = halves > 1 ? w.rows / 2 : 0;
    job.tile_rows = tiles.rows, job.tile_cols = tiles.width / halves;
    /* A kernel that asks for no more than it can fill starts before all blocks of the last one have left. */
    const int needed =
        ISO_CEIL_DIV(tiles.count, gpu.processors) * blocks_taken(x, tiles) / slot_blocks(tiles.width);
    const bool seldom_needs_rows = tiles.width == WIDEST && x.rows <= BOX;
    job.x_slots = seldom_needs_rows ? 2 : std::clamp(room / (x_bytes + weight_bytes), 2, MOST_ROW_SLOTS);
    job.weight_slots = std::min({(room - job.x_slots * x_bytes) / weight_bytes, MOST_SLOTS, needed});
    job.in_flight = std::min(job.weight_slots, std::max(BYTES_IN_FLIGHT / weight_bytes, 2));
    job.survey = survey;
    const auto function = tiles.relay         ? multiply<RELAY_WIDTH, true>
                          : tiles.width == 16 ? multiply<16>
                          : tiles.width == 32 ? multiply<32>
                          : tiles.width == 64 ? multiply<64>
                                              : multiply<128>;
    s.launch(function, std::min(tiles.count << tiles.relay, gpu.processors), THREADS,
             job.x_slots * x_bytes + job.weight_slots * weight_bytes + mail_bytes, job,
             tiles.relay || packs ? 2 : 1);
}

} // namespace iso::batch
