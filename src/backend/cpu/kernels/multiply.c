/* Products of a panel of weights with some tokens.
 *
 * Tile    Four rows by up to TILE_TOKENS tokens, with a vector of sums for each pair.
 * Order   A lane sums its own columns from first to last, and vec_sum4 adds the lanes. Neither the
 *         tile nor the route below changes that, so a token has the same bits in any batch.
 * Routes  One tile of tokens decodes the weights in registers, as they stream from memory. More
 *         tokens decode the panel once, into scratch, where it stays in cache.
 */
#include "backend/cpu/kernels/operand.h"
#include "base/numbers.h"

#define ITEM_BYTES ((int32_t)sizeof(vec) / STEP)
#define TILE_ROWS 4

/* How far ahead of a tile its rows are fetched. The processor's own prefetcher does badly on four
 * short rows at once. */
#define AHEAD_BYTES 8192

KERNEL int64_t column_bytes(fb_weight_format format, int64_t cols)
{
    return format == FB_WEIGHT_F32    ? cols * 4
           : format == FB_WEIGHT_BF16 ? cols * 2
           : format == FB_WEIGHT_FP8  ? cols
                                      : cols / 2;
}

/* The step-th operand in a row's block. */
KERNEL vec load_weights(fb_weight_format format, const uint8_t *row, const uint8_t *scales,
                        int64_t block, int step)
{
    const uint8_t *from =
        row + block * column_bytes(format, FB_CPU_BLOCK) + column_bytes(format, step * STEP);

    return format == FB_WEIGHT_F32    ? operand_from_floats(from)
           : format == FB_WEIGHT_BF16 ? operand_load_bf16(from)
           : format == FB_WEIGHT_FP8  ? operand_load_fp8(from, scales[block])
                                      : operand_load_fp4(from, scales[block]);
}

KERNEL const uint8_t *row_scales(fb_weight_format format, const fb_cpu_panel *panel, int64_t row)
{
    return format == FB_WEIGHT_MXFP4 ? panel->scales + row * panel->scale_stride : panel->scales;
}

/* Fetches what lies a tile's block of weights further along the stream, and moves on. The stream
 * may run past the weights' end, so it is a number and not a pointer. */
KERNEL void fetch(fb_weight_format format, uintptr_t *stream)
{
    UNROLL
    for (int line = 0; line < column_bytes(format, TILE_ROWS * FB_CPU_BLOCK) / 64; line++) {
        __builtin_prefetch((const void *)*stream); // NOLINT(performance-no-int-to-ptr)
        *stream += 64;
    }
}

KERNEL void tile(int tokens, fb_weight_format format, bool streaming, const fb_cpu_panel *panel,
                 int32_t first, const uint8_t *packed, int64_t token_bytes, float *out,
                 int64_t out_stride)
{
    const uint8_t *rows[TILE_ROWS], *scales[TILE_ROWS];
    vec sums[TILE_TOKENS][TILE_ROWS];
    uintptr_t stream;

    UNROLL
    for (int r = 0; r < TILE_ROWS; r++) {
        int64_t row = FB_MIN(first + r, panel->rows - 1);

        rows[r] = panel->data + row * panel->row_bytes;
        scales[r] = row_scales(format, panel, row);
        UNROLL
        for (int t = 0; t < tokens; t++)
            sums[t][r] = vec_splat(0);
    }
    stream = (uintptr_t)rows[0] + FB_MAX(TILE_ROWS * panel->row_bytes, AHEAD_BYTES);

    for (int64_t block = 0; block < panel->cols / FB_CPU_BLOCK; block++) {
        if (streaming)
            fetch(format, &stream);
        UNROLL
        for (int step = 0; step < FB_CPU_BLOCK / STEP; step++) {
            vec inputs[TILE_TOKENS];

            UNROLL
            for (int t = 0; t < tokens; t++)
                inputs[t] = vec_load(packed + t * token_bytes +
                                     (block * FB_CPU_BLOCK + step * STEP) * ITEM_BYTES);
            UNROLL
            for (int r = 0; r < TILE_ROWS; r++) {
                vec weights = load_weights(format, rows[r], scales[r], block, step);

                UNROLL
                for (int t = 0; t < tokens; t++)
                    sums[t][r] = operand_dot(weights, inputs[t], sums[t][r]);
            }
        }
    }

    UNROLL
    for (int t = 0; t < tokens; t++) {
        vec4 totals = vec_sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);

        memcpy(out + t * out_stride + first, &totals, sizeof totals);
    }
}

KERNEL void tiles(int tokens, fb_weight_format format, bool streaming, fb_cpu_panel panel,
                  const uint8_t *packed, int64_t token_bytes, float *out, int64_t out_stride)
{
    for (int32_t first = 0; first < panel.rows; first += TILE_ROWS)
        tile(tokens, format, streaming, &panel, first, packed, token_bytes, out, out_stride);
}

static void pack(void *packed, const float *values, int32_t cols)
{
    int32_t whole = cols / FB_CPU_BLOCK * FB_CPU_BLOCK;
    uint8_t *to = packed;

    for (int32_t col = 0; col < whole; col += STEP, to += sizeof(vec))
        vec_store(to, operand_from_floats(values + col));
    if (whole < cols) {
        float rest[FB_CPU_BLOCK] = {0};

        memcpy(rest, values + whole, (cols - whole) * sizeof *rest);
        for (int32_t col = 0; col < FB_CPU_BLOCK; col += STEP, to += sizeof(vec))
            vec_store(to, operand_from_floats(rest + col));
    }
}

/* Writes the panel as operands, with zeros up to a whole block. */
KERNEL fb_cpu_panel decode(fb_weight_format format, fb_cpu_panel panel, uint8_t *scratch)
{
    int32_t blocks = panel.cols / FB_CPU_BLOCK, rest = panel.cols % FB_CPU_BLOCK;
    fb_cpu_panel decoded = {.format = OPERAND_FORMAT,
                            .rows = panel.rows,
                            .cols = FB_ROUND_UP(panel.cols, FB_CPU_BLOCK),
                            .data = scratch};

    decoded.row_bytes = (int64_t)decoded.cols * ITEM_BYTES;
    for (int32_t row = 0; row < panel.rows; row++) {
        const uint8_t *from = panel.data + row * panel.row_bytes;
        const uint8_t *scales = row_scales(format, &panel, row);

        for (int32_t block = 0; block < blocks; block++) {
            UNROLL
            for (int step = 0; step < FB_CPU_BLOCK / STEP; step++, scratch += sizeof(vec))
                vec_store(scratch, load_weights(format, from, scales, block, step));
        }
        if (rest && (format == FB_WEIGHT_F32 || format == FB_WEIGHT_BF16)) {
            uint8_t padded[FB_CPU_BLOCK * sizeof(float)] = {0};

            memcpy(padded, from + column_bytes(format, panel.cols - rest),
                   column_bytes(format, rest));
            for (int step = 0; step < FB_CPU_BLOCK / STEP; step++, scratch += sizeof(vec))
                vec_store(scratch, load_weights(format, padded, NULL, 0, step));
        }
    }
    return decoded;
}

static void multiply_decoded(fb_cpu_panel panel, const uint8_t *packed, int64_t token_bytes,
                             int32_t tokens, float *out, int64_t out_stride)
{
    for (int32_t first = 0; first < tokens; first += TILE_TOKENS)
        WITH_CONSTANT(FB_MIN(tokens - first, TILE_TOKENS), tiles, OPERAND_FORMAT, false, panel,
                      packed + first * token_bytes, token_bytes, out + first * out_stride,
                      out_stride);
}

KERNEL void multiply_format(fb_weight_format format, fb_cpu_panel panel, const uint8_t *packed,
                            int64_t token_bytes, int32_t tokens, float *out, int64_t out_stride,
                            void *scratch)
{
    bool whole = panel.cols % FB_CPU_BLOCK == 0;

    if (whole && tokens <= TILE_TOKENS)
        WITH_CONSTANT(tokens, tiles, format, true, panel, packed, token_bytes, out, out_stride);
    else
        multiply_decoded(decode(format, panel, scratch), packed, token_bytes, tokens, out,
                         out_stride);
}

static void multiply(const fb_cpu_panel *panel, const void *packed, int64_t token_bytes,
                     int32_t tokens, float *out, int64_t out_stride, void *scratch)
{
#define FORMAT(name)                                                                               \
    if (panel->format == (name))                                                                   \
    multiply_format(name, *panel, packed, token_bytes, tokens, out, out_stride, scratch)

#ifndef __AVX512BF16__
    FORMAT(FB_WEIGHT_F32);
#endif
    FORMAT(FB_WEIGHT_BF16);
    FORMAT(FB_WEIGHT_FP8);
    FORMAT(FB_WEIGHT_MXFP4);
}

const fb_cpu_multiplier PATH_NAME(fb_cpu_multiplier) = {ITEM_BYTES, pack, multiply};
