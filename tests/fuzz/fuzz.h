/* What the libFuzzer targets share. They run from the repository's root. */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include <stdint.h>

#include "base/array.h"
#include "isobit/chat.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct {
    const char *bytes;
    size_t size;
} fuzz_input;

/* Takes the input's first byte as a choice among `count`. */
size_t fuzz_choose(fuzz_input *input, size_t count);

/* Takes what comes before the first form feed, or else all. */
fuzz_input fuzz_part(fuzz_input *input);

/* A path in the folder that $FUZZ_FOLDER names, which run.sh has filled. Valid until the next call. */
const char *fuzz_path(const char *name);

/* The file holds the input until fuzz_restore. */
void fuzz_replace(const char *name, fuzz_input input);
void fuzz_restore(void);

/* A finding unless it holds. */
void fuzz_expect(bool holds, const char *what);

/* The demo's, with a template. Opened once. */
const iso_tokenizer *fuzz_tokenizer(void);
const iso_chat *fuzz_chat(void);

#endif
