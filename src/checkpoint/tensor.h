/* A tensor as it lies in a checkpoint. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define FB_TENSOR_MAX_RANK 8

typedef enum {
    FB_DTYPE_BOOL,
    FB_DTYPE_U8,
    FB_DTYPE_I8,
    FB_DTYPE_F8_E4M3,
    FB_DTYPE_F8_E5M2,
    FB_DTYPE_F8_E8M0,
    FB_DTYPE_U16,
    FB_DTYPE_I16,
    FB_DTYPE_F16,
    FB_DTYPE_BF16,
    FB_DTYPE_U32,
    FB_DTYPE_I32,
    FB_DTYPE_F32,
    FB_DTYPE_U64,
    FB_DTYPE_I64,
    FB_DTYPE_F64,
    FB_DTYPE_COUNT,
} fb_dtype;

const char *fb_dtype_name(fb_dtype dtype); /* As safetensors spells it. */
size_t fb_dtype_size(fb_dtype dtype);      /* Bytes in one element. */

typedef struct {
    const char *name;
    fb_dtype dtype;
    int rank;
    int64_t shape[FB_TENSOR_MAX_RANK];
    const void *data; /* Row-major, read-only, and aligned only to its element. */
    size_t size_bytes;

    /* Where it is stored. */
    const char *path;
    uint64_t offset_bytes;
} fb_stored_tensor;
