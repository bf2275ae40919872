/* Raising and passing on errors. */
#ifndef ISO_BASE_ERROR_H
#define ISO_BASE_ERROR_H

#include "isobit/status.h"

/* The format's arguments may include iso_error_message(), to put context in front of a cause. */
__attribute__((format(printf, 1, 2))) void iso_set_error(const char *format, ...);

/* Records the message and yields `status`. A macro, so that static analysis sees the value. */
#define iso_fail(status, ...) (iso_set_error(__VA_ARGS__), (status))
#define iso_no_memory() iso_fail(ISO_NO_MEMORY, "out of memory")

#define ISO_TRY(call)                     \
    do {                                  \
        const iso_status failed = (call); \
        if (failed)                       \
            return failed;                \
    } while (0)

#endif
