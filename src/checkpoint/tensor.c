#include "checkpoint/tensor.h"

static const struct {
    const char *name;
    size_t size_bytes;
} DTYPES[FB_DTYPE_COUNT] = {
    [FB_DTYPE_BOOL] = {"BOOL", 1},       [FB_DTYPE_U8] = {"U8", 1},
    [FB_DTYPE_I8] = {"I8", 1},           [FB_DTYPE_F8_E4M3] = {"F8_E4M3", 1},
    [FB_DTYPE_F8_E5M2] = {"F8_E5M2", 1}, [FB_DTYPE_F8_E8M0] = {"F8_E8M0", 1},
    [FB_DTYPE_U16] = {"U16", 2},         [FB_DTYPE_I16] = {"I16", 2},
    [FB_DTYPE_F16] = {"F16", 2},         [FB_DTYPE_BF16] = {"BF16", 2},
    [FB_DTYPE_U32] = {"U32", 4},         [FB_DTYPE_I32] = {"I32", 4},
    [FB_DTYPE_F32] = {"F32", 4},         [FB_DTYPE_U64] = {"U64", 8},
    [FB_DTYPE_I64] = {"I64", 8},         [FB_DTYPE_F64] = {"F64", 8},
};

const char *fb_dtype_name(fb_dtype dtype)
{
    return DTYPES[dtype].name;
}

size_t fb_dtype_size(fb_dtype dtype)
{
    return DTYPES[dtype].size_bytes;
}
