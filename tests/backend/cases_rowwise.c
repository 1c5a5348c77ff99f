/* Embedding, norms, mHC and Engram. */
#include "backend/fixture/rowwise.h"
#include "backend/harness.h"

#define EMBED(...)                                                                                 \
    fb_build_embed, .shape = &(fb_embed_shape)                                                     \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define NORM(...)                                                                                  \
    fb_build_norm, .shape = &(fb_norm_shape)                                                       \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define MIX(...)                                                                                   \
    fb_build_mix, .shape = &(fb_mix_shape)                                                         \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define UNPACK(cols)                                                                               \
    fb_build_unpack, .shape = &(int32_t)                                                           \
    {                                                                                              \
        cols                                                                                       \
    }
#define ENGRAM(dim)                                                                                \
    fb_build_engram, .shape = &(int32_t)                                                           \
    {                                                                                              \
        dim                                                                                        \
    }

// clang-format off
CASES(rowwise,
    {"embed/tiny", SMALL, EMBED(512, 128, .copies = FB_STREAMS)},
    {"embed/odd", SMALL, EMBED(1001, 72, .copies = 1, .margins = true)},
    {"embed/real", REAL, EMBED(8200, 5120, .copies = FB_STREAMS)},

    {"norm/dense", SMALL, NORM(576, .add = true, .weight = true, .out = FB_BF16)},
    {"norm/odd", SMALL, NORM(72, .weight = true, .out = FB_BF16)},
    {"norm/tiny", SMALL, NORM(128, .out = FB_Q8)},
    {"norm/quantise", REAL, NORM(8192, .out = FB_Q8)},
    {"norm/taps", REAL, NORM(15360, .out = FB_Q8)},
    {"norm/real", REAL, NORM(5120, .add = true, .weight = true, .out = FB_Q8)},

    {"mix/tiny_first", SMALL, MIX(128, 1, 1, .reads = 1, .x_q8 = true)},
    {"mix/tiny", SMALL, MIX(128, 7, 1, .reads = 3, .h = true, .x = true, .x_q8 = true, .tap = true)},
    {"mix/tiny_apart", SMALL, MIX(128, 4, 2, .reads = 3, .apart = true, .x = true)},
    {"mix/attention", REAL, MIX(5120, 1, 20, .reads = 3, .x = true, .x_q8 = true)},
    {"mix/experts", REAL, MIX(5120, 7, 20, .reads = 2, .h = true, .x_q8 = true, .tap = true)},
    {"mix/apart", REAL, MIX(5120, 7, 20, .reads = 3, .apart = true, .x_q8 = true)},

    {"unpack/tiny", SMALL, UNPACK(384)},
    {"unpack/real", REAL, UNPACK(6144)},
    {"engram/tiny", SMALL, ENGRAM(128)},
    {"engram/real", REAL, ENGRAM(5120)})
// clang-format on
