/* The least time that an operation could take on an H100 80GB HBM3, by its measured ceilings. */
#pragma once

#include "backend/tensor.h"

#define FB_H100_BYTES_PER_MS 3.11e9
#define FB_H100_BF16_FLOPS_PER_MS 803e9
#define FB_H100_FP8_FLOPS_PER_MS 1455e9

double fb_floor_ms(double bytes, double flops, double flops_per_ms);

/* `rows` rows through FP8 or bf16 matrices of `weights` values in all. */
double fb_floor_product_ms(fb_weight_format format, double weights, double rows);
