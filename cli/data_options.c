#include "data_options.h"

#include <inttypes.h>

#include "output.h"

void cli_data_notes(const iso_data_stats *stats, int seq_len)
{
    if (stats->truncated)
        cli_note("%" PRId64 " of %" PRId64 " rows truncated to %d tokens; --seq-len %" PRId64
                 " would keep them whole",
                 stats->truncated, stats->rows, seq_len, stats->longest_row);
    if (stats->skipped)
        cli_note("%" PRId64 " of %" PRId64 " rows skipped, for having no target within %d tokens",
                 stats->skipped, stats->rows, seq_len);
    if (stats->spelled)
        cli_note("%" PRId64 " of %" PRId64
                 " rows spell a special token, which stays text; pass --parse-special if "
                 "the token is meant",
                 stats->spelled, stats->rows);
    if (stats->empty_answers)
        cli_note("%" PRId64 " of %" PRId64 " rows have an empty answer, so their only target is its end",
                 stats->empty_answers, stats->rows);
    if (stats->plain_prompts)
        cli_note(
            "prompts and completions are joined as plain text; pass --prompt-style chat to use the model's "
            "chat template");
}
