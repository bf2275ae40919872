/* A data set in each format. */
#include "fuzz.h"

#include <stdio.h>

#include "base/file.h"
#include "isobit/data.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const names[] = {"rows.jsonl", "rows.json", "rows.csv", "rows.tsv", "rows.txt"};
    const iso_tokenizer *tokenizer = fuzz_tokenizer();
    fuzz_input input = {(const char *)data, size};
    const char *name = names[fuzz_choose(&input, ISO_COUNT(names))];
    fuzz_replace(name, input);
    char model[PATH_MAX];
    snprintf(model, sizeof model, "%s", fuzz_path("demo"));
    const iso_data_options options = {
        fuzz_path(name),       .seq_len = size % 2 ? 16 : 200, .vocab_size = iso_tokenizer_size(tokenizer),
        .model_folder = model, .whole_rows = size % 7 == 0,    .threads = 1};
    iso_data *set;
    if (!iso_data_open(&options, tokenizer, &set)) {
        for (int64_t i = 0; i < iso_data_count(set); i++) {
            const iso_example e = iso_data_example(set, i);
            fuzz_expect(e.length >= 1 && e.length <= options.seq_len && !e.is_target[0], "a length in range");
            int targets = 0;
            for (int n = 0; n < e.length; targets += e.is_target[n++])
                fuzz_expect(e.ids[n] >= 0 && e.ids[n] < options.vocab_size, "ids of the vocabulary");
            fuzz_expect(targets == e.targets, "the stated number of targets");
        }
        iso_data_close(set);
    }
    fuzz_restore();
    return 0;
}
