/* Places requests on ranks. Plain logic, so that a simulation can drive it.
 *
 * It remembers where it sent each page, and takes a page to be there still until the rank has been
 * sent as many other pages as it can keep. So it needs nothing of a rank but a few counts a step.
 */
#pragma once

#include "base/hash.h"

typedef struct fb_balancer fb_balancer;

/* What each rank has room for. */
typedef struct {
    int32_t ranks, sequences;
    int64_t cache_pages; /* On the device and in host memory. */
} fb_balancer_spec;

fb_balancer *fb_balancer_create(const fb_balancer_spec *spec); /* NULL without memory. */
void fb_balancer_free(fb_balancer *balancer);

typedef struct {
    const fb_digest *names; /* Of the prompt's whole pages. Each stands for all before it too. */
    int32_t name_count, tokens, samples;
} fb_demand;

int32_t fb_balancer_place(fb_balancer *balancer, const fb_demand *demand);

/* A rank after a step. */
typedef struct {
    int32_t prompt_rows; /* That the step ran. */
    bool has_prompts;    /* Some are left. */
    int32_t finished;    /* Samples, in this step. */
    int32_t free_pages;
} fb_rank_load;

/* A step starts with all that was placed so far, and ends with a report from each rank. */
void fb_balancer_start_step(fb_balancer *balancer);
void fb_balancer_report(fb_balancer *balancer, int32_t index, const fb_rank_load *load);
