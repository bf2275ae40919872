/* All that a helper accelerator implements. C and CUDA both compile this.
 *
 * An operand is [block][row][word], or if the device wants it `transposed`, [block][row / 32][word][row %
 * 32]. A word holds two int16, each of which fp16 holds too, or four int8. Its rows are a multiple of 128,
 * with zeros past the real ones. Calls come from one thread, which may be left waiting in one for ever. */
#ifndef ISO_HELPER_DEVICE_H
#define ISO_HELPER_DEVICE_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ISO_HELPER_TILE = 32 };

typedef struct {
    int rows, cols, blocks;
    int words; /* in a row's block: 64 of int16, or 32 of int8 */
} iso_helper_shape;

typedef struct iso_helper_device iso_helper_device;

/* Functions have finished their work when they return, and give false if they failed. */
struct iso_helper_device {
    char name[96];
    size_t memory; /* that weights may take */
    bool transposed;
    void *in; /* host memory, of the kind that the device reaches fastest */
    float *out;
    /* Replaces those two. */
    bool (*reserve)(iso_helper_device *device, size_t in_bytes, size_t out_bytes);
    /* Keeps a copy of the operand in `in`. */
    bool (*store)(iso_helper_device *device, size_t bytes, void **weight);
    void (*drop)(iso_helper_device *device, void *weight);
    /* `in` holds an operand of `rows` rows, and then its scales as [block][row]. From c = +0, and block by
     * block, out[row][col] is c = fma(the exact product of that row and the weight's row `col`, the scale,
     * c). */
    bool (*multiply)(iso_helper_device *device, void *weight, iso_helper_shape shape);
    void (*close)(iso_helper_device *device);
};

enum { ISO_ANY_HELPER = -1 }; /* the first device that is not a CPU */

/* Gives NULL, and the reason, if there is no such device. */
typedef iso_helper_device *iso_helper_open_function(int index, char *reason, size_t reason_size);

iso_helper_open_function iso_opencl_helper;
__attribute__((visibility("default"))) iso_helper_open_function iso_cuda_helper; /* in the CUDA module */

static inline size_t iso_helper_word_count(iso_helper_shape s, int rows)
{
    return (size_t)rows * s.blocks * s.words;
}

static inline size_t iso_helper_in_bytes(iso_helper_shape s)
{
    return 4 * (iso_helper_word_count(s, s.rows) + (size_t)s.rows * s.blocks);
}

static inline size_t iso_helper_out_bytes(iso_helper_shape s)
{
    return sizeof(float) * s.rows * s.cols;
}

#ifdef __cplusplus
}
#endif

#endif
