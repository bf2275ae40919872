/* Ranks that are threads of this process and take turns, over the most awkward link that is still correct: it
 * spoils a receiver's memory at once, and reads a sender's only at the end. */
#ifndef TESTS_THREADS_AS_RANKS_H
#define TESTS_THREADS_AS_RANKS_H

#include "ranks/ranks.h"

enum { MOST_RANKS = 8 };

/* Calls `work` on each of `count` threads, which takes over its `ranks`. A failure there ends the program,
 * since the others would wait for ever. */
void run_as_ranks(int count, void (*work)(iso_ranks *ranks, void *context), void *context);

/* For those threads, where cmocka's assertions cannot be used. */
void require_ok(iso_status status);

#endif
