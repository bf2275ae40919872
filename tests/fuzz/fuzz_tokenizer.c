/* A tokenizer.json, then after a form feed a text for it. */
#include "fuzz.h"

#include <stdlib.h>
#include <utf8proc.h>

static void expect_utf8(const iso_text *text)
{
    for (size_t at = 0; at < text->count;) {
        const utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text->items + at,
                                                         (utf8proc_ssize_t)(text->count - at), &(int32_t){0});
        fuzz_expect(length > 0, "valid UTF-8");
        at += length;
    }
}

static void round_trip(const iso_tokenizer *tokenizer, fuzz_input input, int flags)
{
    iso_ids ids = {0};
    iso_offsets offsets = {0};
    iso_text text = {0};
    iso_decoder *decoder = NULL;
    if (!iso_encode_spans(tokenizer, input.bytes, input.size, flags, NULL, 0, &ids, &offsets)) {
        for (size_t i = 0; i < ids.count; i++)
            fuzz_expect(ids.items[i] >= 0 && offsets.items[i] <= input.size &&
                            (!i || offsets.items[i - 1] <= offsets.items[i]),
                        "ids, at offsets that are in order");
        bool decodes = !iso_decode(tokenizer, ids.items, ids.count, &text) &&
                       !iso_decoder_open(tokenizer, ids.items, ids.count / 2, flags, &decoder) &&
                       !iso_decoder_add_stop(decoder, "a b", 3);
        for (size_t i = ids.count / 2; decodes && i < ids.count; i++)
            decodes = !iso_decoder_push(decoder, ids.items[i], &text);
        if (decodes && !iso_decoder_flush(decoder, &text))
            expect_utf8(&text);
    }
    iso_decoder_close(decoder);
    free(ids.items), free(offsets.items), free(text.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_input input = {(const char *)data, size};
    fuzz_replace("run/tokenizer.json", fuzz_part(&input));
    iso_tokenizer *tokenizer;
    if (!iso_tokenizer_open(fuzz_path("run"), &tokenizer)) {
        round_trip(tokenizer, input, 0);
        round_trip(tokenizer, input, ISO_ADD_SPECIAL | ISO_PARSE_SPECIAL);
        iso_tokenizer_close(tokenizer);
    }
    fuzz_restore();
    return 0;
}
