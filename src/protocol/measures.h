/* What a service counts about its requests. */
#pragma once

#include "finback.h"

enum { FB_HISTOGRAM_BOUNDS = 22 };

/* Its upper bounds are 1, 2, 5, 10, 20, 50... times its unit. */
typedef struct {
    double unit, sum;
    uint64_t counts[FB_HISTOGRAM_BOUNDS + 1]; /* Not cumulative. The last has no bound. */
} fb_histogram;

double fb_histogram_bound(const fb_histogram *histogram, int index);
void fb_histogram_add(fb_histogram *histogram, double value);

/* Each counts samples. */
typedef struct {
    fb_histogram first_token_seconds, between_outputs_seconds, token_seconds, total_seconds;
    fb_histogram prompt_tokens, generated_tokens;
    uint64_t finished[FB_FINISH_ERROR + 1];
} fb_measures;

fb_measures fb_measures_empty(void);

/* On the monotonic clock. The last two are zero before a sample's first output. */
typedef struct {
    double arrival, first_output, last_output;
} fb_sample_times;

void fb_measures_add(fb_measures *measures, const fb_output *output, fb_sample_times *times,
                     double now);
