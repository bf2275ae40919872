/* RoPE, packing heads, the cache, and reading heads back. */
#include "heads.h"

#include "ops/attention_operands.h"

/* An area of qkv, after RoPE if the call has a table. */
static void turn_area(const iso_call *call, area at, float *y, int step)
{
    const iso_heads *h = &call->attrs.heads;
    const int half = h->head_size / 2, end = at.col + at.cols;
    const int turned = call->in[2].type ? (h->heads + h->kv_heads) * h->head_size : 0;
    const int32_t *positions = call->in[1].data;
    const float *table = call->in[2].data;
    int own_col = at.col;
    const iso_view *source = iso_head_source(call, &own_col);
    const size_t x_step = source->cols;
    for (int col = at.col, count; col < end; col += count) {
        const int i = col % half, partner = col / half % 2 ? -half : half;
        const vec sign = v_set((partner < 0) == call->attrs.inverse ? -0.0f : 0);
        const float *x = iso_row(source, at.row) + own_col + col - at.col;
        float *to = y + col - at.col;
        count = ISO_MIN(ISO_LANES, ISO_MIN(half - i, end - col));
        for (int row = at.row; row < at.row + at.rows; row++, x += x_step, to += step) {
            vec value = v_load_some(x, count);
            if (col < turned) {
                const float *turn = table + (size_t)positions[row] * 2 * half + i;
                const vec across = v_mul(v_load_some(x + partner, count), v_load_some(turn + half, count));
                value = v_fma(value, v_load_some(turn, count), v_xor(across, sign));
            }
            if (count == ISO_LANES)
                v_store(to, value);
            else
                v_store_some(to, value, count);
        }
    }
}

static void rope_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    for (int i = 0; i < at.rows; i += ISO_LANES)
        turn_area(call, (area){at.row + i, at.col, ISO_MIN(ISO_LANES, at.rows - i), at.cols}, tiles[0][i],
                  ISO_TILE_STRIDE);
    iso_finish(call, at, tiles[0]);
}

void iso_rope(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols, (area_kernel){rope_area});
}

void iso_pack_head_rows(const float *x, int count, int channels, bool values, iso_word *words, int step,
                        float *scales)
{
    vec lanes[ISO_LANES], squares = v_zero();
    for (int block = 0; block < channels; block += ISO_BLOCK) {
        for (int i = 0; i < ISO_LANES; i++)
            lanes[i] = i < count ? v_block_chains(x + i * channels + block, x + i * channels + block,
                                                  channels - block, ISO_ROW_FLOOR)
                                 : v_set(1);
        squares = v_add(squares, v_sums(lanes));
    }
    vec scale = v_norm_scale(squares);
    if (values) {
        for (int i = 0; i < ISO_LANES; i++) {
            lanes[i] = v_zero();
            for (int j = 0; i < count && j < channels; j += ISO_LANES)
                lanes[i] = v_max_abs(v_load(x + i * channels + j), lanes[i]);
        }
        scale = v_max_abs(scale, v_peak_scale(v_largest(lanes, true)));
    }
    float inverses[ISO_LANES];
    uint32_t usable[ISO_LANES];
    v_store(scales, scale);
    v_store(inverses, v_inverse(scale));
    v_store(usable, v_usable(scale));
    for (int i = 0; i < count; i++, x += channels, words += step)
        for (int j = 0; j < channels; j += 2 * ISO_LANES) {
            const vec inverse = v_set(inverses[i]);
            const vec halves =
                v_narrow(v_round(v_load(x + j), inverse), v_round(v_load(x + j + ISO_LANES), inverse));
            v_store(words + j / 2, v_and(v_half_integers(halves), v_set_int(usable[i])));
        }
}

static void pack_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    const iso_heads *h = &call->attrs.heads;
    const iso_slabs pack = iso_slabs_of(&call->out[0]);
    const int channels = 2 * pack.width;
    float *x = worker->scratch, scales[ISO_LANES];
    if (channels > h->head_size)
        memset(x, 0, sizeof *x * ISO_LANES * channels);
    for (int row = first; row < end; row += ISO_LANES)
        for (int head = 0; head < pack.slabs; head++) {
            const int count = ISO_MIN(ISO_LANES, end - row);
            int col = head * h->head_size;
            const iso_view *source = iso_head_source(call, &col);
            fetch_lines(iso_row(source, row + count) + col * ISO_LANES, ISO_LANES * h->head_size, false);
            fetch_lines(iso_slab_row(&pack, head, row + count), ISO_LANES * pack.width, true);
            turn_area(call, (area){row, head * h->head_size, count, h->head_size}, x, channels);
            iso_pack_head_rows(x, count, channels, head >= h->heads + h->kv_heads,
                               iso_slab_row(&pack, head, row), pack.width, scales);
            v_store_some(iso_slab_scale(&pack, head, row), v_load(scales), count);
        }
}

void iso_pack_heads(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], pack_band);
}

void iso_read_head(const iso_view *view, head_shape shape, int head, int row, int count, iso_word *words,
                   int step, float *scales)
{
    const iso_slabs slabs = shape.exact ? iso_slabs_of(view) : (iso_slabs){0};
    const iso_word *from = shape.exact ? iso_slab_row(&slabs, head, row)
                                       : (const iso_word *)iso_row(view, row) + head * shape.size;
    const size_t from_step = shape.exact ? slabs.width : view->cols;
    for (int i = 0; i < count; i++, from += from_step, words += step)
        for (int w = 0; w < shape.width; w += ISO_LANES)
            v_store(words + w, v_load_some(from + w, shape.words - w));
    for (int i = 0; i < count; i += ISO_LANES)
        v_store_some(scales + i,
                     shape.exact ? v_load_some(iso_slab_scale(&slabs, head, row + i), count - i) : v_set(1),
                     count - i);
}

void iso_read_head_run(const iso_view *view, head_shape shape, int head, int row, int count, iso_word *words,
                       float *scales)
{
    iso_read_head(view, shape, head, row, count, words, shape.width, scales);
    memset(words + count * shape.width, 0, sizeof *words * (ISO_RUN - count) * shape.width);
    for (int i = count; i < ISO_RUN; i++)
        scales[i] = 1;
}

void iso_mix_operand(head_shape shape, const iso_word *rows, iso_word *operand)
{
    for (int w = 0; w < token_words(shape, ISO_RUN); w++, operand += shape.channels)
        for (int d = 0; d < shape.size; d += ISO_LANES) {
            const iso_word *pair = rows + 2 * w * shape.width + d / 2;
            v_store(operand + d, shape.exact ? v_pair(v_load_int16(pair), v_load_int16(pair + shape.width))
                                             : v_load(rows + w * shape.width + d));
        }
}

static void store_run(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const iso_view *qkv = &call->in[0], *cache = &call->out[0];
    const iso_run *run = (const iso_run *)call->in[1].data + task;
    if (!run->length)
        return;
    const int row = ((const int32_t *)call->in[2].data)[run->pages + run->position / ISO_RUN] * ISO_RUN +
                    run->position % ISO_RUN;
    if (qkv->type == ISO_F32) {
        for (int i = 0; i < run->count; i++)
            memcpy(iso_row(cache, row + i), iso_row(qkv, run->row + i + 1) - cache->cols,
                   cache->cols * sizeof(float));
        return;
    }
    const iso_slabs to = iso_slabs_of(cache);
    for (int head = 0; head < to.slabs; head++)
        iso_read_head(qkv, head_shape_of(call), call->attrs.heads.heads + head, run->row, run->count,
                      iso_slab_row(&to, head, row), to.width, iso_slab_scale(&to, head, row));
}

void iso_cache_store(const iso_call *call, const iso_cpu *cpu)
{
    iso_pool_run(cpu->pool, iso_live(&call->in[1]), (size_t)iso_live(&call->in[0]) * call->out[0].cols,
                 store_run, call);
}
