/* V4.1's indexer and sparse attention. Lists must be equal, item for item: Q4i's products are
 * exact, so both back ends have the same scores. */
#include "backend/fixture/sparse.h"
#include "backend/harness.h"

#define MOST 1048576

// clang-format off
#define SELECT(context, ratio, heads, top, ...) \
    fb_build_select, .shape = &(fb_sparse_shape){FB_ROWS_MIXED, context, ratio, heads, top, __VA_ARGS__}
#define ATTEND(context, ratio, heads, top, ...) \
    fb_build_attend, .shape = &(fb_sparse_shape){FB_ROWS_MIXED, context, ratio, heads, top, __VA_ARGS__}

CASES(sparse,
    {"select/tiny", SMALL, SELECT(2200, 2, 8, 32, .pool_mode = FB_POOL_NONE)},
    {"select/tiny_build", SMALL, SELECT(1100, 1, 8, 32, .pool_mode = FB_POOL_BUILD, 8)},
    {"select/tiny_use", SMALL, SELECT(1100, 1, 8, 32, .pool_mode = FB_POOL_USE, 8)},
    {"select/odd", SMALL, SELECT(700, 2, 5, 19, .pool_mode = FB_POOL_BUILD, 1)},
    {"select/pairs", REAL, SELECT(MOST, 2, 32, 512, .pool_mode = FB_POOL_NONE)},
    {"select/build", REAL, SELECT(MOST, 1, 32, 512, .pool_mode = FB_POOL_BUILD, 2048)},
    {"select/use", REAL, SELECT(MOST, 1, 32, 512, .pool_mode = FB_POOL_USE, 2048)},
    {"select/prompt", REAL, fb_build_select,
     &(fb_sparse_shape){FB_ROWS_PROMPT, 4099, 1, 32, 512, .pool_mode = FB_POOL_NONE}, .max_rows = 8192},

    {"attend/tiny_window", SMALL, ATTEND(700, 0, 4, 32, .groups = 2), .max_rows = 140},
    {"attend/tiny", SMALL, ATTEND(700, 2, 4, 32, .groups = 2), .max_rows = 140},
    {"attend/odd", REAL, ATTEND(3000, 1, 21, 100, .groups = 3)},
    {"attend/window", REAL, ATTEND(MOST, 0, 64, 512, .groups = 8)},
    {"attend/pairs", REAL, ATTEND(MOST, 2, 64, 512, .groups = 8)},
    {"attend/sharp", REAL, ATTEND(MOST, 1, 64, 512, .groups = 8, .sharpness = 16)})
// clang-format on
