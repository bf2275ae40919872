#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"

static char replaced[PATH_MAX], aside[PATH_MAX];

size_t fuzz_choose(fuzz_input *input, size_t count)
{
    if (!input->size)
        return 0;
    input->size--;
    return (unsigned char)(*input->bytes++ - '0') % count;
}

fuzz_input fuzz_part(fuzz_input *input)
{
    const char *end = input->size ? memchr(input->bytes, '\f', input->size) : NULL;
    const fuzz_input part = {input->bytes, end ? (size_t)(end - input->bytes) : input->size};
    input->bytes += part.size + (end != NULL), input->size -= part.size + (end != NULL);
    return part;
}

void fuzz_expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "expected: %s (the last error: %s)\n", what, iso_error_message());
    abort();
}

const char *fuzz_path(const char *name)
{
    static char path[PATH_MAX];
    const char *folder = getenv("FUZZ_FOLDER");
    fuzz_expect(folder && !iso_path_join(path, folder, name), "a folder in $FUZZ_FOLDER");
    return path;
}

void fuzz_replace(const char *name, fuzz_input input)
{
    snprintf(aside, sizeof aside, "%s", fuzz_path("aside"));
    snprintf(replaced, sizeof replaced, "%s", fuzz_path(name));
    rename(replaced, aside);
    FILE *file = fopen(replaced, "wb");
    fuzz_expect(file && (!input.size || fwrite(input.bytes, input.size, 1, file)) && !fclose(file),
                "room to write");
}

void fuzz_restore(void)
{
    remove(replaced);
    rename(aside, replaced);
}

const iso_tokenizer *fuzz_tokenizer(void)
{
    static iso_tokenizer *tokenizer;
    fuzz_expect(tokenizer || !iso_tokenizer_open(fuzz_path("demo"), &tokenizer), "the demo's tokenizer");
    return tokenizer;
}

const iso_chat *fuzz_chat(void)
{
    static iso_chat *chat;
    fuzz_expect(chat || !iso_chat_open(fuzz_path("demo"), NULL, &chat), "the demo's template");
    return chat;
}
