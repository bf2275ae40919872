/* Calls on one row run as stages of one kernel, which has a block on every processor. Weights do not wait
 * for the stages before theirs: see ring.cuh. */
#pragma once

#include "backends/cuda/decode/logits.cuh"
#include "backends/cuda/kernel.cuh"

namespace iso::decode
{

/* A fence takes microseconds while weights stream past it, so most rows go from stage to stage without one.
 * They hold this NaN, which no arithmetic gives, from the kernel's start, and readers poll until it is gone.
 */
constexpr uint32_t UNWRITTEN = ~0u;

struct input_row {
    const float *values;
    bool polled;

    __device__ float peek(int col) const
    {
        float x;
        asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(x) : "l"(values + col) : "memory");
        return x;
    }

    __device__ float read(int col) const
    {
        float x;
        do
            x = peek(col);
        while (polled && iso_bits(x) == UNWRITTEN);
        return x;
    }

    /* Reads x[n] from column first + n * step on, with zeros from `cols` on. A whole warp calls it. */
    template <int HELD, int COUNT>
    __device__ void read(chain<COUNT> (&x)[HELD], int first, int step, int cols) const
    {
        const input_row own = {values + first + x->col(0), polled};
        const int present = cols - first - x->col(0);
        uint32_t most;
        do {
#pragma unroll
            for (int i = 0; i < HELD * COUNT; i++) {
                const int col = i / COUNT * step + i % COUNT * CHAINS;
                x[i / COUNT].v[i % COUNT] = col < present ? own.peek(col) : 0;
            }
            most = 0;
#pragma unroll
            for (int i = 0; i < HELD * COUNT; i++)
                most = max(most, iso_bits(x[i / COUNT].v[i % COUNT]));
        } while (__any_sync(~0u, own.polled && most == UNWRITTEN));
    }
};

__device__ inline void publish(float *to, float x)
{
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

/* A gather, or an element-wise op. */
struct map_stage {
    iso_op_kind op;
    iso_map_function function;
    float scalar;
    iso_view a, out;
    const void *b;
    const float *addend;
};

constexpr int MOST_HELD = 4,
              MOST_NORM_COLS = MOST_HELD * HALVES * ISO_BLOCK; /* blocks for each half of a warp */

/* A row pack. Unless it is stored, each block that needs it makes it from the values, after an optional norm
 * of at most MOST_NORM_COLS columns, or else times a factor that is not 0. */
struct packed_row {
    iso_view stored;
    input_row source;
    const float *norm_weight;
    float epsilon, factor;
};

/* Stores whichever are present. */
struct pack_stage {
    packed_row row;
    float *normed, *inverse_rms;
    iso_view pack;
};

/* A strip is as many weight rows as one tensor-core product takes. It travels in chunks. */
constexpr int STRIP_ROWS = 8, CHUNK_COLS = 1024, CHUNK_BLOCKS = CHUNK_COLS / ISO_BLOCK;

/* A weight whose outputs are dealt to the blocks, a strip at a time. In x8 its bytes travel in pairs, as if
 * they were fp16. */
struct dealt_weight {
    const __half *integers;
    int stride;
    int rounds, rest; /* the first `rest` blocks get one more */
    int up_rows;      /* for SwiGLU, the distance from a `gate` strip to the `up` strip that comes with it */

    __device__ int strips() const
    {
        return (rounds + (blockIdx.x < rest)) << !!up_rows;
    }

    __device__ int first_row(int strip) const
    {
        return (blockIdx.x + (strip >> !!up_rows) * gridDim.x) * STRIP_ROWS + (strip & 1) * up_rows;
    }

    __device__ const __half *start(int strip) const
    {
        return integers + (size_t)first_row(strip) * stride;
    }
};

constexpr int MOST_SHALLOW_COLS = 4 * ISO_BLOCK;

/* A product of so little depth, such as an adapter's second, that a thread sums each output. */
struct shallow_product {
    packed_row x; /* never stored */
    const __half *weight;
    const float *scales;
    input_row addend;
};

struct product_stage {
    packed_row x;
    dealt_weight weight;
    int outputs;
    int batch; /* strips whose blocks' sums shared memory holds at once; even */
    const float *scales, *bias;
    input_row addend;
    float *out;
    shallow_product share; /* if it has a weight, it is added before SwiGLU */
};

/* What joins a run of keys to those before it. */
struct alignas(16) run_summary {
    float top, sum, scale;
};

/* What runs of keys give each line, which is one head of one query, before they are joined. */
struct run_parts {
    run_summary *summaries; /* [line][run] */
    float *mixes;           /* [line][32 channels][run][channel] */
    int most_runs;

    /* `room` is the padded size of a head. */
    static size_t bytes(int lines, int room, int most_runs)
    {
        return (size_t)lines * most_runs * (sizeof(run_summary) + room * sizeof(float));
    }

    static run_parts in(void *memory, int lines, int most_runs)
    {
        run_summary *summaries = (run_summary *)memory;
        return {summaries, (float *)(summaries + (size_t)lines * most_runs), most_runs};
    }

    __device__ run_summary *summary(int line, int run) const
    {
        return summaries + (size_t)line * most_runs + run;
    }

    /* `col` counts through the padded lines. */
    __device__ float *mix(unsigned col, int run) const
    {
        return mixes + ((size_t)(col / WARP) * most_runs + run) * WARP + col % WARP;
    }
};

constexpr int QUERIES = 8; /* heads that a block takes at once */

struct attention_stage {
    iso_heads heads;
    float score_scale, epsilon;
    /* The queries come from `pack`. Or else from `qkv`, and its keys and values enter the cache. */
    iso_view pack, cache, runs;
    void *next_cache; /* of the next attention, if that repeats this one */
    input_row qkv;
    const float *turns, *norm_weight;
    bool repeats; /* the attention before had the same keys' positions and the same split among blocks */
    const int32_t *position, *pages;
    run_parts parts;
    float *out, *log_sums;
};

struct logit_stage {
    logit_row row;
    const iso_axis *axis;
    const iso_sampling *sampling;
    int32_t *id;
    float *log_prob;
    iso_softmax *softmax;
};

enum class step { map, pack, product, attend, join_runs, survey, weigh, sample, log_prob };

/* What a block waits for before a stage. */
enum class boundary {
    fence,   /* all blocks, and all that they have written */
    arrival, /* all blocks, which spares memory the polling of a long row */
    none,
};

struct alignas(256) stage {
    step kind;
    boundary before;
    union {
        map_stage map;
        pack_stage pack;
        product_stage product;
        attention_stage attention;
        logit_stage logits;
    };
};

ISO_INLINE int blocks_of(const iso_view &v)
{
    return ISO_CEIL_DIV(v.cols, ISO_BLOCK);
}

/* Of shared memory, for a row like `x` and the sums of some strips. */
size_t workspace_bytes(const iso_view &x, int strips = 0);
size_t most_workspace_bytes(const device &gpu);

/* `polled` holds all polled rows, a multiple of 4 values. The first stage writes none of them. */
void launch_stages(launcher &on, const std::vector<stage> &stages, float *polled, size_t polled_count);

/* Each stage calls this once. Before it, a stage reads nothing that the stage before writes. */
__device__ inline void await_inputs()
{
    asm volatile("bar.sync %0, %1;" ::"n"(INPUT_BARRIER), "n"(CREW + WARP) : "memory");
}

} // namespace iso::decode
