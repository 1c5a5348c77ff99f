/* A queue of independent products, which the threads then share. */
#pragma once

#include "backend/cpu/device.h"

/* A rectangle of a matrix, times some tokens. */
typedef struct {
    const fb_weight *weight, *up; /* `up` is NULL unless the product is gated. */
    int32_t first_row, rows, first_col, cols;
    float limit;
    const float *bias; /* For the rectangle's rows, or NULL. */

    int32_t tokens;
    fb_tensor in, out;                 /* Views that start at the rectangle's columns and rows. */
    const int32_t *in_rows, *out_rows; /* Each token's row; NULL for 0, 1, 2... */
    const float *factors;              /* Each token's, for a gated product; NULL for ones. */
} fb_cpu_job;

fb_cpu_queue *fb_cpu_queue_create(fb_cpu *cpu);

/* What the job points to lasts until the next flush. A full queue flushes itself. */
void fb_cpu_enqueue(fb_cpu *cpu, fb_cpu_job job);
void fb_cpu_flush(fb_cpu *cpu);
