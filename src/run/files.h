/* Folders of files that are written aside, listed with their digests, and then put in place. */
#ifndef ISO_RUN_FILES_H
#define ISO_RUN_FILES_H

#include "base/digest.h"
#include "formats/json.h"

/* A listing is a JSON object from paths inside a folder to their SHA-256. These leave the names that it has
 * already. */
iso_status iso_list_file(json_t *listing, const char *folder, const char *name);
iso_status iso_list_folder(json_t *listing, const char *folder);

/* ISO_MISMATCH if a file is absent or has another digest. */
iso_status iso_check_listed(const json_t *listing, const char *folder, const char *name);

iso_status iso_move_listed(json_t *listing, const char *from, const char *to);
iso_status iso_remove_listed(json_t *listing, const char *folder);

/* Makes an empty folder inside `parent`, in place of any that an interrupted save left. */
iso_status iso_stage_open(const char *parent, char stage[PATH_MAX]);

/* Removes a folder that only this library writes to. It keeps the last error. */
void iso_stage_discard(const char *stage);

/* Removes what an interrupted save left inside `parent`. */
void iso_stage_sweep(const char *parent);

#endif
