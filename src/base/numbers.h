/* Small integer helpers. The macros evaluate their arguments more than once. */
#pragma once

#define FB_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FB_MAX(a, b) ((a) > (b) ? (a) : (b))
#define FB_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define FB_ROUND_UP(a, b) (FB_CEIL_DIV(a, b) * (b))
#define FB_COUNT(array) (sizeof(array) / sizeof *(array))
