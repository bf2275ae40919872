#include "run/stored.h"

#include "base/error.h"

iso_status iso_stored_run_open(iso_stored_run *run, const char *folder)
{
    *run = (iso_stored_run){.folder = folder};
    ISO_TRY(iso_record_load(folder, &run->record));
    ISO_TRY(iso_log_read(&run->log, folder));
    run->steps = json_integer_value(json_object_get(json_object_get(run->record, "recipe"), "steps"));
    run->logged_steps = (int64_t)run->log.rows.count;
    run->finished = iso_record_weights(run->record, &run->weights);
    return ISO_OK;
}

void iso_stored_run_close(iso_stored_run *run)
{
    iso_log_close(&run->log);
    json_decref(run->record);
}
