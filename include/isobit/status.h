/* How every isobit call reports failure. The library never prints, exits or aborts. */
#ifndef ISOBIT_STATUS_H
#define ISOBIT_STATUS_H

#ifdef __cplusplus
#define ISO_API extern "C" __attribute__((visibility("default")))
#else
#define ISO_API __attribute__((visibility("default")))
#endif

typedef enum {
    ISO_OK = 0,
    ISO_INVALID,     /* an argument or a file's content is wrong */
    ISO_UNSUPPORTED, /* valid, but not implemented here */
    ISO_IO,          /* a file or the network failed */
    ISO_NO_MEMORY,
    ISO_DEVICE,   /* an accelerator is missing or failed */
    ISO_MISMATCH, /* bits differ where they must be equal */
    ISO_DIVERGED, /* a loss or gradient is not finite */
    ISO_STOPPED,  /* a callback asked to stop */
} iso_status;

/* What went wrong in this thread's last failed call: where, what, and what to do about it. */
ISO_API const char *iso_error_message(void);

#endif
