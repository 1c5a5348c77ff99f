#include "model/floor.h"

#include <math.h>

double fb_floor_ms(double bytes, double flops, double flops_per_ms)
{
    return fmax(bytes / FB_H100_BYTES_PER_MS, flops / flops_per_ms);
}

double fb_floor_product_ms(fb_weight_format format, double weights, double rows)
{
    if (rows == 0)
        return 0;
    if (format == FB_WEIGHT_FP8)
        return fb_floor_ms(weights * (1 + 1.0 / 1024), 2 * weights * rows,
                           FB_H100_FP8_FLOPS_PER_MS);
    return fb_floor_ms(2 * weights, 2 * weights * rows, FB_H100_BF16_FLOPS_PER_MS);
}
