/* Finds out which rows of a batch already have their results. */
#pragma once

#include "batch/batch.h"
#include "batch/results.h"

/* Set the first two and zero the rest. */
typedef struct {
    uint64_t seed;
    int32_t context;

    uint8_t *done; /* A bit for each row. */
    size_t done_capacity;
    fb_key_set ids;    /* The custom_ids that are taken. */
    size_t superseded; /* Results that were set aside, */
    fb_path aside;     /* in this file. */
    size_t strangers;  /* Results that stay, although the input has no row with their id. */
} fb_resume;

/* Counts the rows and their results, sets aside the results that no longer answer their rows, and
 * frees the records. Leaves the input at its start. */
fb_status fb_resume_survey(fb_resume *resume, fb_lines *input, fb_results *results,
                           fb_batch_counts *counts, fb_error *err);
void fb_resume_free(fb_resume *resume);

bool fb_resume_is_done(const fb_resume *resume, uint64_t row);

void fb_count_result(fb_batch_counts *counts, fb_row_kind kind);
