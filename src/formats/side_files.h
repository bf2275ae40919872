/* The files that go with a model's weights. */
#ifndef ISO_FORMATS_SIDE_FILES_H
#define ISO_FORMATS_SIDE_FILES_H

#include "formats/safetensors.h"

#define ISO_EXTRA_TEMPLATES "additional_chat_templates"
#define ISO_TOOL_TEMPLATE (ISO_EXTRA_TEMPLATES "/tool_use.jinja")

/* Their paths inside a model's folder, and a NULL. config.json and generation_config.json come first, then
 * the files that decide a text's tokens, then those that only other programs read. */
extern const char *const iso_side_files[];
enum { ISO_FIRST_TEXT_FILE = 2, ISO_SIDE_FILES_READ = 8 };

/* Writes to the folder `to`, which may be `from`, all that transformers needs beside the weights. config.json
 * gets the saved weights' type and tying. Side files of an older model in `to` that `from` lacks are removed.
 */
iso_status iso_copy_side_files(const char *from, const char *to, iso_stored_type saved, bool tied);

/* The same without config.json, for an adapter's folder. */
iso_status iso_copy_tokenizer_files(const char *from, const char *to);

#endif
