/* Runs a file of requests in OpenAI's Batch format, and resumes where an earlier run stopped. */
#pragma once

#include "protocol/protocol.h"

typedef struct fb_batch fb_batch;

/* Checks both files and locks the output, so that a mistake shows before a model is loaded.
 * "-" is standard input or output. The paths must outlive *out, which is NULL on failure. */
fb_status fb_batch_open(const char *input, const char *output, fb_batch **out, fb_error *err);
void fb_batch_close(fb_batch *batch); /* Accepts NULL. */

typedef struct {
    uint64_t rows;
    uint64_t finished;                /* The rows that have a result, */
    uint64_t reused, failed, cut_off; /* and these are some of them. */

    /* Of this run. */
    uint64_t prompt_tokens, cached_tokens, completion_tokens;
    double seconds;
} fb_batch_counts;

typedef struct {
    const char *model_name;
    int32_t max_tokens; /* As in fb_service_options. */
    const char *effort;

    void (*log)(void *context, const char *line);
    /* Called about ten times a second. Returning false ends the run, which is no failure. */
    bool (*progress)(void *context, const fb_batch_counts *counts);
    void *context;
} fb_batch_options;

/* Sets *counts even on failure. A row that failed for no fault of its own gets no result, so that
 * the next run tries it again. Close the engine afterwards: it may hold unfinished requests. */
fb_status fb_batch_run(fb_batch *batch, fb_engine *engine, const fb_batch_options *options,
                       fb_batch_counts *counts, fb_error *err);
