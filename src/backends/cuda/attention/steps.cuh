/* Which runs a kernel steps through, and which of their scores it masks. */
#pragma once

#include "backends/cuda/attention/fragment.cuh"
#include "ops/attention_runs.h"

namespace iso::attention
{

/* The runs of a document, counted from its first token, that a kernel steps through. */
struct steps {
    int begin, end;

    ISO_DEVICE int count() const
    {
        return end - begin;
    }

    ISO_DEVICE bool holds(int step) const
    {
        return (unsigned)(step - begin) < (unsigned)max(end - begin, 0);
    }
};

ISO_DEVICE steps keys_seen_by(const iso_heads &h, const iso_run &queries)
{
    const int end = iso_keys_seen(&h, &queries);
    return {end ? iso_first_key(&h, queries.position) / ISO_RUN : 0, ISO_CEIL_DIV(end, ISO_RUN)};
}

/* The first query that sees the key at `position`, and one past the last. */
ISO_DEVICE int first_query(const iso_heads &h, int position)
{
    return h.keys ? 0 : position;
}

ISO_DEVICE int query_end(const iso_heads &h, int length, int position)
{
    if (h.keys)
        return position < min(h.keys, length) ? min(h.queries, length) : 0;
    return h.window && h.window < length - position ? position + h.window : length;
}

ISO_DEVICE steps queries_seeing(const iso_heads &h, const iso_run &keys)
{
    if (!keys.length)
        return {0, 0};
    const int end = query_end(h, keys.length, h.keys ? keys.position : keys.position + keys.count - 1);
    return {first_query(h, keys.position) / ISO_RUN, ISO_CEIL_DIV(end, ISO_RUN)};
}

/* The tokens of one step in the document of `run`. */
ISO_DEVICE int step_count(const iso_run &run, int step)
{
    return min(ISO_RUN, run.length - step * ISO_RUN);
}

/* `pages` is NULL without a cache. */
ISO_DEVICE int step_row(const iso_run &run, int step, const int32_t *pages)
{
    return pages ? __ldg(pages + run.pages + step) * ISO_RUN : run.row - run.position + step * ISO_RUN;
}

/* The values of a fragment that count. */
struct mask {
    uint32_t bits = ~0u; /* 16 for each row */

    ISO_DEVICE bool shows(int i) const
    {
        return bits >> (side_of(i) * 16 + i / 4 * 2 + i % 2) & 1;
    }

    /* Goes in the order of the bits, which become predicates several at a time. */
    template <typename... Fragments> ISO_DEVICE void hide(float hidden, Fragments &...x) const
    {
#pragma unroll
        for (int bit = 0; bit < HELD; bit++) {
            const int i = bit % 16 / 2 * 4 + bit / 16 * 2 + bit % 2;
            ((x[i] = shows(i) ? x[i] : hidden), ...);
        }
    }

    /* Rows are queries, and columns are the keys of `step`. */
    static ISO_DEVICE mask of_queries(const iso_heads &h, const iso_run &queries, int step)
    {
        const auto row = [&](int side) {
            const int position = late(queries.position) + held_row(side);
            return before(step, iso_key_end(&h, queries.length, position)) &
                   ~before(step, iso_first_key(&h, position));
        };
        return {row(0) | row(1) << 16};
    }

    /* Rows are keys, and columns are the queries of `step`. */
    static ISO_DEVICE mask of_keys(const iso_heads &h, const iso_run &keys, int step)
    {
        const auto row = [&](int side) {
            const int position = late(keys.position) + held_row(side);
            return before(step, query_end(h, keys.length, position)) &
                   ~before(step, first_query(h, position));
        };
        return {row(0) | row(1) << 16};
    }

  private:
    /* A row's bits for the tokens of `step` that come before `position`. */
    static ISO_DEVICE uint32_t before(int step, int position)
    {
        const int column = min(max(position - step * ISO_RUN - held_column(0), 0), ISO_RUN);
        return (1u << (column / 8 * 2 + min(column % 8, 2))) - 1;
    }
};

struct no_mask {
    ISO_DEVICE bool shows(int) const
    {
        return true;
    }
};

/* The steps that need no mask. */
ISO_DEVICE steps keys_seen_whole(const iso_heads &h, const iso_run &queries)
{
    return {
        ISO_CEIL_DIV(iso_first_key(&h, queries.position + ISO_RUN - 1), ISO_RUN),
        (h.keys ? iso_keys_shared(&h, queries.length, queries.position, queries.count) : queries.position) /
            ISO_RUN};
}

ISO_DEVICE steps queries_seeing_whole(const iso_heads &h, const iso_run &keys)
{
    if (h.keys)
        return {0, query_end(h, keys.length, keys.position + keys.count - 1) / ISO_RUN};
    return {keys.position / ISO_RUN + 1, query_end(h, keys.length, keys.position) / ISO_RUN};
}

} // namespace iso::attention
