#include "arith/sums.h"

float iso_row_dot(const float *a, const float *b, size_t count, float start)
{
    if (count <= ISO_BLOCK)
        return iso_block_dot(a, b, (int)count, start);
    size_t span = ISO_BLOCK;
    while (span * ISO_BLOCK < count)
        span *= ISO_BLOCK;
    float sums[ISO_BLOCK];
    int parts = 0;
    for (size_t at = 0; at < count; at += span)
        sums[parts++] = iso_row_dot(a + at, b ? b + at : NULL, count - at < span ? count - at : span, start);
    return iso_block_dot(sums, NULL, parts, 0);
}

float iso_column_dot(const float *a, const float *b, float start)
{
    float chain[ISO_BLOCK / 2];
    for (int n = 0; n < ISO_BLOCK / 2; n++) {
        const int i = n / 8 * 16 + n % 8;
        chain[n] = fmaf(a[i + 8], b ? b[i + 8] : 1, fmaf(a[i], b ? b[i] : 1, start));
    }
    for (int left = ISO_BLOCK / 4; left > 0; left /= 2)
        for (int n = 0; n < left; n++)
            chain[n] = chain[2 * n] + chain[2 * n + 1];
    return chain[0];
}

/* The reference spends its time here, and baseline x86-64 has to call a function for each fma. */
#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("fma", "default")))
#endif
static void
add_scaled(float *restrict sum, float a, const float *restrict b, int count)
{
    for (int i = 0; i < count; i++)
        sum[i] = fmaf(a, b[i], sum[i]);
}

void iso_add_scaled(float *restrict sum, float a, const float *restrict b, int count)
{
    add_scaled(sum, a, b, count);
}
