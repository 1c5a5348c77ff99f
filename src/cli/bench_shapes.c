/* What `bench kernels` runs: each operation at the released model's shapes, and what it must cost.
 */
#include "cli/bench_shapes.h"

#include "backend/dummy.h"
#include "backend/fixture/caches.h"
#include "backend/fixture/products.h"
#include "backend/fixture/rowwise.h"
#include "backend/fixture/sample.h"
#include "backend/fixture/sparse.h"
#include "base/numbers.h"

enum { DIM = 5120, HIDDEN = 2304, VOCABULARY = 129280, WINDOW = 128, MOST_SEQUENCES = 1024 };

/* Reading each input and writing each output once. */
static bench_work rows_work(const fb_fixture *f, const void *shape)
{
    bench_work work = {0};

    (void)shape;
    for (const fb_port *port = f->ports; port < f->ports + f->port_count; port++)
        work.bytes += (double)f->rows * port->cols * port->tensor.item_bytes *
                      (port->role == FB_PORT_IN_OUT ? 2 : 1);
    return work;
}

static double weight_bytes(fb_weight_format format, int32_t rows, int32_t cols)
{
    fb_weight weight = {format, rows, .cols = cols};

    return (double)(fb_weight_bytes(&weight) + fb_weight_scale_bytes(&weight));
}

static bench_work products_work(const fb_fixture *f, const void *shape)
{
    const fb_product_shape *list = ((const fb_products_shape *)shape)->list;
    bench_work work = rows_work(f, shape);

    for (const fb_product_shape *s = list; s < list + FB_MAX_PRODUCTS && s->name; s++) {
        int32_t rows = s->gated ? 2 * s->rows : s->rows;

        work.bytes += weight_bytes(s->format, rows, s->cols);
        *(s->format == FB_WEIGHT_FP8 ? &work.fp8_flops : &work.bf16_flops) +=
            2.0 * f->rows * rows * s->cols;
    }
    return work;
}

static bench_work moe_work(const fb_fixture *f, const void *shape)
{
    const fb_moe_shape *s = shape;
    bench_work work = rows_work(f, shape);

    work.bytes += fb_moe_experts_hit(f) * weight_bytes(FB_WEIGHT_MXFP4, 3 * s->hidden, s->dim) +
                  weight_bytes(FB_WEIGHT_FP8, s->dim, s->hidden);
    work.fp8_flops = 2.0 * f->rows * (3 * s->top + 1) * s->hidden * s->dim;
    return work;
}

/* A prompt's rows share their entries. */
static double sequences(const fb_fixture *f, const fb_sparse_shape *s)
{
    return s->layout == FB_ROWS_PROMPT ? 1 : f->rows;
}

static bench_work select_work(const fb_fixture *f, const void *shape)
{
    const fb_sparse_shape *s = shape;
    int32_t scored =
        FB_MIN(s->context / s->ratio,
               s->pool_mode == FB_POOL_USE ? s->pool_blocks * FB_POOL_BLOCK : INT32_MAX);
    bench_work work = rows_work(f, shape);

    work.bytes += sequences(f, s) * scored * f->backend->entry_bytes[FB_ENTRY_KEY];
    work.fp8_flops = 2.0 * f->rows * scored * s->heads * FB_INDEX_DIM;
    return work;
}

static bench_work attend_work(const fb_fixture *f, const void *shape)
{
    const fb_sparse_shape *s = shape;
    const int32_t *entry_bytes = f->backend->entry_bytes;
    int32_t selected = s->ratio ? s->top : 0;
    bench_work work = rows_work(f, shape);

    work.bytes += sequences(f, s) *
                  (WINDOW * entry_bytes[FB_ENTRY_WINDOW] + selected * entry_bytes[FB_ENTRY_GLOBAL]);
    work.bf16_flops = 4.0 * f->rows * (WINDOW + selected) * s->heads * FB_HEAD_DIM;
    return work;
}

static bench_work dense_attend_work(const fb_fixture *f, const void *shape)
{
    const fb_dense_attend_shape *s = shape;
    double channels = (double)f->rows * s->context * s->head_dim;
    bench_work work = rows_work(f, shape);

    work.bytes += 2 * channels * s->kv_heads * f->backend->entry_bytes[FB_ENTRY_VALUE];
    work.bf16_flops = 4 * channels * s->heads;
    return work;
}

/* The fixture's port is a whole page, of which a row writes one key. */
static bench_work index_keys_work(const fb_fixture *f, const void *shape)
{
    (void)shape;
    return (bench_work){.bytes = (double)f->rows * (FB_INDEX_DIM * f->ports[0].tensor.item_bytes +
                                                    f->backend->entry_bytes[FB_ENTRY_KEY])};
}

#define ROWWISE(name, type, ...) fb_build_##name, &(type){__VA_ARGS__}, .work = rows_work
#define PRODUCTS(...) fb_build_products, &(fb_products_shape){{__VA_ARGS__}}, .work = products_work
#define SPARSE(name, ...) fb_build_##name, &(fb_sparse_shape){__VA_ARGS__}, .work = name##_work
#define SAMPLE(style, logprobs, ...)                                                               \
    ROWWISE(sample, fb_sample_shape, VOCABULARY, style,                                            \
            {.temperature = 1, .top_p = 0.95f, .top_logprobs = (logprobs)}, __VA_ARGS__),          \
        .most_rows = MOST_SEQUENCES

#define FP8 FB_WEIGHT_FP8
#define BF16 FB_WEIGHT_BF16
#define MIXER "fn", FB_WEIGHT_F32, FB_MIX_COEFFICIENTS, FB_STREAMS *DIM, FB_F32, .segments = 20

// clang-format off
const bench_kernel bench_kernel_list[] = {
    {"embed", ROWWISE(embed, fb_embed_shape, VOCABULARY, DIM, .copies = FB_STREAMS)},
    {"mix_attention", ROWWISE(mix, fb_mix_shape, DIM, 1, 20, .reads = 2, .x = true, .x_q8 = true)},
    {"mix_experts", ROWWISE(mix, fb_mix_shape, DIM, 7, 20, .reads = 2, .x_q8 = true)},
    {"attention_in", PRODUCTS({"wq_a", FP8, 1280, DIM, .out = FB_BF16},
                              {"wkv", FP8, FB_HEAD_DIM, DIM, .out = FB_BF16}, {MIXER})},
    {"compressor", PRODUCTS({"wkv", BF16, FB_HEAD_DIM, DIM, .out = FB_F32},
                            {"wgate", BF16, FB_HEAD_DIM, DIM, .out = FB_F32})},
    {"latents", ROWWISE(latents, int32_t, 1280)},
    {"compress", ROWWISE(compress, int32_t, 2)},
    {"index_keys", fb_build_index_keys, &(int32_t){2}, .work = index_keys_work},
    {"wq_b", PRODUCTS({"wq_b", FP8, 32768, 1280, .out = FB_BF16})},
    {"select_8k", SPARSE(select, FB_ROWS_DECODE, 8192, 1, 32, .top = 512), MOST_SEQUENCES},
    {"select_128k", SPARSE(select, FB_ROWS_DECODE, 131072, 1, 32, 512,
                           .pool_mode = FB_POOL_BUILD, 2048), 64},
    {"select_pool", SPARSE(select, FB_ROWS_DECODE, 131072, 1, 32, 512,
                           .pool_mode = FB_POOL_USE, 2048), 64},
    {"select_prompt", SPARSE(select, FB_ROWS_PROMPT, 8192, 2, 32, .top = 512)},
    {"attend_window", SPARSE(attend, FB_ROWS_DECODE, 256, 0, 64, .groups = 8), MOST_SEQUENCES},
    {"attend_8k", SPARSE(attend, FB_ROWS_DECODE, 8192, 2, 64, 512, .groups = 8), MOST_SEQUENCES},
    {"attend_prompt", SPARSE(attend, FB_ROWS_PROMPT, 8192, 2, 64, 512, .groups = 8)},
    {"wo_a", PRODUCTS({"wo_a", FP8, 8192, 4096, FB_BF16, .groups = 8})},
    {"norm", ROWWISE(norm, fb_norm_shape, 8192, .out = FB_Q8)},
    {"wo_b", PRODUCTS({"wo_b", FP8, DIM, 8192, .out = FB_BF16})},
    {"ffn_in", PRODUCTS({"shared", FP8, HIDDEN, DIM, FB_BF16, .gated = true},
                        {"router", BF16, 48, DIM, FB_F32, .segments = 5}, {MIXER})},
    {"moe", fb_build_moe, &(fb_moe_shape){48, 6, DIM, HIDDEN, .segments = 5}, .work = moe_work},
    {"unpack", ROWWISE(unpack, int32_t, 6144)},
    {"engram_wkv", PRODUCTS({"wkv", FP8, (FB_STREAMS + 1) * DIM, 6144, .out = FB_BF16})},
    {"engram_gate", ROWWISE(engram, int32_t, DIM)},
    {"head", PRODUCTS({"head", BF16, VOCABULARY, DIM, .out = FB_F32}), MOST_SEQUENCES},
    {"sample_flat", SAMPLE(FB_LOGITS_FLAT, -1, .masks = false)},
    {"sample_peaked", SAMPLE(FB_LOGITS_PEAKED, -1, .masks = false)},
    {"sample_top20", SAMPLE(FB_LOGITS_FLAT, 20, .masks = false)},
    {"sample_masked", SAMPLE(FB_LOGITS_FLAT, -1, .adjustments = 500, .masks = true)},
    {"dense_attend", fb_build_dense_attend, &(fb_dense_attend_shape){2048, 64, 9, 3},
     dense_attend_work, 256},
    {0},
};
// clang-format on
