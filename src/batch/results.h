/* A batch's output file. No failure or interruption of these calls loses a whole line of it. */
#pragma once

#include "base/path.h"
#include "batch/keys.h"

/* A result that was in the file when it was opened. */
typedef struct {
    fb_row_key key;
    uint32_t position; /* Among the results. */
    enum { FB_RECORD_UNCLAIMED, FB_RECORD_CLAIMED, FB_RECORD_SUPERSEDED } state;
} fb_record;

typedef struct {
    fb_lines lines;
    bool regular; /* If not, it is a pipe or a device, which is only written. */
    off_t length;
    fb_record *records;
    size_t record_count, record_capacity;
} fb_results;

/* Locks the file, reads its records, and mends a torn last line. Refuses a file that is in use or
 * holds anything else, and leaves it as it is. Close *out even on failure. */
fb_status fb_results_open(const char *path, fb_results *out, fb_error *err);
void fb_results_close(fb_results *results);

/* Moves the superseded records' lines to the end of another file, which is named in *aside.
 * The records must be in the order of their positions. */
fb_status fb_results_set_aside(fb_results *results, fb_path *aside, fb_error *err);

fb_status fb_results_append(fb_results *results, fb_text line, fb_error *err);
fb_status fb_results_sync(fb_results *results, fb_error *err);
