#include "model/loader.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "base/numbers.h"

typedef struct {
    char text[192];
} name_text;

static name_text join(const char *start, const char *end)
{
    name_text name;

    snprintf(name.text, sizeof name.text, "%s%s", start, end);
    return name;
}

static uint64_t seed_of(const fb_loader *loader, const char *name)
{
    name_text full = join(loader->prefix, name);
    fb_digest digest = fb_sha256_of(full.text, strlen(full.text));
    uint64_t seed;

    memcpy(&seed, digest.bytes, sizeof seed);
    return seed;
}

static fb_dtype dtype_of(fb_weight_format format)
{
    static const fb_dtype dtypes[] = {[FB_WEIGHT_F32] = FB_DTYPE_F32,
                                      [FB_WEIGHT_BF16] = FB_DTYPE_BF16,
                                      [FB_WEIGHT_FP8] = FB_DTYPE_F8_E4M3,
                                      [FB_WEIGHT_MXFP4] = FB_DTYPE_I8};

    return dtypes[format];
}

void fb_loader_enter(fb_loader *loader, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(loader->prefix, sizeof loader->prefix, format, args);
    va_end(args);
}

const void *fb_load_bytes(fb_loader *loader, const char *name, fb_dtype dtype, int64_t rows,
                          int64_t cols)
{
    const int64_t shape[] = {rows, cols};
    const fb_stored_tensor *tensor;
    int rank = rows ? 2 : 1;

    if (!loader->checkpoint || loader->status != FB_OK)
        return NULL;
    loader->status = fb_checkpoint_require(loader->checkpoint, join(loader->prefix, name).text,
                                           dtype, rank, shape + 2 - rank, &tensor, loader->err);
    return tensor ? tensor->data : NULL;
}

fb_weight fb_load_weight(fb_loader *loader, const char *name, fb_weight_format format, int32_t rows,
                         int32_t cols, float gain)
{
    bool nibbles = format == FB_WEIGHT_MXFP4;
    fb_weight weight = {.format = format,
                        .rows = rows,
                        .cols = cols,
                        .seed = seed_of(loader, name),
                        .deviation = gain / sqrtf((float)cols),
                        .checkpoint = loader->checkpoint};

    weight.data = fb_load_bytes(loader, join(name, format == FB_WEIGHT_F32 ? "" : ".weight").text,
                                dtype_of(format), rows, nibbles ? cols / 2 : cols);
    if (nibbles || format == FB_WEIGHT_FP8)
        weight.scales = fb_load_bytes(loader, join(name, ".scale").text, FB_DTYPE_F8_E8M0,
                                      nibbles ? rows : rows / 32, cols / 32);
    return weight;
}

const fb_matrix *fb_load_spec(fb_loader *loader, fb_matrix_spec spec)
{
    return loader->status == FB_OK ? loader->backend->matrix(loader->backend, &spec) : NULL;
}

const fb_matrix *fb_load_matrix(fb_loader *loader, const char *name, fb_weight_format format,
                                int32_t rows, int32_t cols)
{
    return fb_load_spec(
        loader, (fb_matrix_spec){.weight = fb_load_weight(loader, name, format, rows, cols, 1)});
}

const fb_matrix *fb_load_linear(fb_loader *loader, const char *name, bool biased, int32_t rows,
                                int32_t cols)
{
    fb_matrix_spec spec = {.weight = fb_load_weight(loader, name, FB_WEIGHT_BF16, rows, cols, 1)};

    if (biased)
        spec.bias =
            fb_load_vector(loader, join(name, ".bias").text,
                           (fb_weight){.format = FB_WEIGHT_BF16, .cols = rows, .deviation = 0.1f});
    return fb_load_spec(loader, spec);
}

const fb_matrix *fb_load_table(fb_loader *loader, const char *name, int32_t rows, int32_t cols)
{
    fb_weight weight = fb_load_weight(loader, name, FB_WEIGHT_BF16, rows, cols, sqrtf((float)cols));

    return fb_load_spec(loader, (fb_matrix_spec){.weight = weight});
}

static const float *vector_of(fb_loader *loader, fb_weight weight)
{
    weight.cols *= FB_MAX(weight.rows, 1);
    weight.rows = 1;
    return loader->status == FB_OK ? loader->backend->vector(loader->backend, &weight) : NULL;
}

const float *fb_load_vector(fb_loader *loader, const char *name, fb_weight shape)
{
    shape.seed = seed_of(loader, name);
    shape.data = fb_load_bytes(loader, name, dtype_of(shape.format), shape.rows, shape.cols);
    return vector_of(loader, shape);
}

const float *fb_load_norm(fb_loader *loader, const char *name, int32_t count)
{
    return fb_load_vector(
        loader, join(name, ".weight").text,
        (fb_weight){.format = FB_WEIGHT_BF16, .cols = count, .mean = 1, .deviation = 0.1f});
}

const float *fb_load_floats(fb_loader *loader, const float *values, int32_t count)
{
    return vector_of(loader, (fb_weight){.format = FB_WEIGHT_F32, .cols = count, .data = values});
}

fb_tensor fb_load_tensor(fb_loader *loader, fb_kind kind, int32_t rows, int32_t cols)
{
    if (loader->status != FB_OK)
        return (fb_tensor){0};
    return loader->backend->tensor(loader->backend, kind, rows, cols, 1);
}
