/* Random numbers from counters, keyed by what they are for and never by who draws them. */
#ifndef ISO_ARITH_RANDOM_H
#define ISO_ARITH_RANDOM_H

#include "arith/scalar.h"

/* The values are part of the arithmetic. */
typedef enum {
    ISO_FOR_INIT = 1,
    ISO_FOR_SHUFFLE,
    ISO_FOR_SPLIT,
    ISO_FOR_DITHER,
    ISO_FOR_MOMENTS,
    ISO_FOR_SAMPLE,
    ISO_FOR_ADAPTER,
    ISO_FOR_DROPOUT
} iso_purpose;

typedef struct {
    uint32_t word[4];
} iso_draw;

/* Philox 4x32-10, with the seed as key and (index, stream, purpose) as counter. */
ISO_INLINE iso_draw iso_random(uint64_t seed, iso_purpose purpose, uint32_t stream, uint64_t index)
{
    uint32_t a = (uint32_t)index, b = (uint32_t)(index >> 32), c = stream, d = purpose;
    uint32_t low_key = (uint32_t)seed, high_key = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
        const uint64_t first = (uint64_t)a * 0xd2511f53, second = (uint64_t)c * 0xcd9e8d57;
        a = (uint32_t)(second >> 32) ^ b ^ low_key, b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ high_key, d = (uint32_t)first;
    }
    const iso_draw draw = {{a, b, c, d}};
    return draw;
}

/* Maps 64 random bits to [0, bound). */
ISO_INLINE uint64_t iso_below(uint32_t low, uint32_t high, uint64_t bound)
{
    return (uint64_t)((unsigned __int128)((uint64_t)high << 32 | low) * bound >> 64);
}

#define ISO_HASH_C1 0x85ebca6bu
#define ISO_HASH_C2 0xc2b2ae35u

/* MurmurHash3's finalizer: stretches one Philox word over many values inside a kernel. */
ISO_INLINE uint32_t iso_hash(uint32_t x)
{
    x = (x ^ x >> 16) * ISO_HASH_C1;
    x = (x ^ x >> 13) * ISO_HASH_C2;
    return x ^ x >> 16;
}

/* The key of one site of the graph, such as one linear layer, under a key drawn for the step or tile. */
ISO_INLINE uint32_t iso_site_key(uint32_t key, uint32_t site)
{
    return iso_hash(key + site * 0x9e3779b9);
}

#endif
