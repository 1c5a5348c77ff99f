/* The three quantisers and the weights' formats, which must equal the goldens. */
#include "model/rig.h"

#define EPS 1e-20f
#define SIDE 128

static int32_t count_different(const float *ours, const float *expected, int32_t count)
{
    int32_t different = 0;

    for (int32_t i = 0; i < count; i++)
        different += ours[i] != expected[i];
    return different;
}

static const float *vector_of(const float *values, int32_t count)
{
    return rig.backend->vector(rig.backend, &(fb_weight){FB_WEIGHT_F32, 1, count, .data = values});
}

static fb_tensor ones(fb_kind kind, int32_t cols)
{
    fb_tensor tensor = rig.backend->tensor(rig.backend, kind, 1, cols, 1);
    float *values = rig_alloc(cols, sizeof *values);

    for (int32_t i = 0; i < cols; i++)
        values[i] = 1;
    rig.backend->write(rig.backend, tensor, 1, values);
    return tensor;
}

/* A quantiser follows a norm and RoPE. At position 0, the norm of ones gives it the norm's weights.
 */
static const float *quantise(fb_entry_kind kind, const float *values, int32_t count)
{
    fb_backend *backend = rig.backend;
    const float *norm = vector_of(values, count), *frequencies = vector_of(values, FB_ROPE_DIM / 2);
    fb_cache cache = fb_window_cache(rig.model, 0);
    fb_row_block block = fb_row_block_stage(backend, 1, 1);
    const int32_t *tokens;
    fb_rows rows;

    block.rows[0] = (fb_row){.previous = -1};
    fb_row_block_add_table(&block, &(int32_t){0}, 0, 0);
    rows = fb_row_block_upload(backend, &block, &tokens);
    if (kind == FB_ENTRY_WINDOW)
        backend->latents(backend, &(fb_latents_op){rows, ones(FB_BF16, count), norm, frequencies,
                                                   cache, .eps = EPS});
    else if (kind == FB_ENTRY_GLOBAL)
        backend->compress(backend,
                          &(fb_compress_op){rows, 1, ones(FB_F32, count), .norm = norm, frequencies,
                                            EPS, .entries = cache, ones(FB_BF16, count)});
    else
        backend->index_keys(backend, &(fb_index_keys_op){rows, 1, ones(FB_BF16, count), norm,
                                                         frequencies, EPS, cache});
    assert_ok(fb_model_finish(rig.model, &err));
    return rig_read_entries(cache.base, kind, FB_PAGE_TOKENS, 1);
}

static void the_caches_quantisers_match(void **state)
{
    static const char *const names[] = {
        [FB_ENTRY_WINDOW] = "q8", [FB_ENTRY_GLOBAL] = "q4_global", [FB_ENTRY_KEY] = "q4_index"};
    golden in = golden_read("ops", "quant.in");

    rig_open(state, TINY, 1, 128);
    for (fb_entry_kind kind = FB_ENTRY_WINDOW; kind <= FB_ENTRY_KEY; kind++) {
        const float *expected = golden_read("ops", "quant.%s", names[kind]).values;
        int32_t dim = kind == FB_ENTRY_KEY ? FB_INDEX_DIM : FB_HEAD_DIM, different = 0;

        for (int32_t at = 0; at < in.rows * in.cols; at += dim)
            different += count_different(quantise(kind, in.values + at, dim), expected + at, dim);
        print_message("%s: %d values differ\n", names[kind], different);
        expect_at_most(different, 0);
    }
}

/* A GPU has one scale a row here, and folds the weights' scales, so these two are the CPU's. */

static void the_products_quantiser_matches(void **state)
{
    golden in = golden_read("ops", "quant.in");
    fb_norm_op op = {.rows = in.rows};

    rig_open(state, TINY, 1, 128);
    op.in = rig.backend->tensor(rig.backend, FB_BF16, in.rows, in.cols, 1);
    op.out = rig.backend->tensor(rig.backend, FB_Q8, in.rows, in.cols, 1);
    rig.backend->write(rig.backend, op.in, in.rows, in.values);
    rig.backend->norm(rig.backend, &op);
    rig.backend->read(rig.backend, op.out, in.rows, in.values);
    assert_int_equal(
        count_different(in.values, golden_read("ops", "quant.q8").values, in.rows * in.cols), 0);
}

/* Its product with the identity is its transpose. */
static void assert_decodes(const char *name, fb_weight_format format)
{
    fb_backend *backend = rig.backend;
    fb_loader loader = {.backend = backend, .checkpoint = rig.model->checkpoint};
    const float *expected = golden_read("ops", "decoded.%s", name).values;
    float *values = rig_alloc(SIDE, SIDE * sizeof *values);
    fb_product product = {SIDE, fb_load_matrix(&loader, name, format, SIDE, SIDE),
                          fb_load_tensor(&loader, FB_Q8, SIDE, SIDE),
                          fb_load_tensor(&loader, FB_F32, SIDE, SIDE)};

    assert_int_equal(loader.status, FB_OK);
    for (int32_t i = 0; i < SIDE; i++)
        values[i * SIDE + i] = 1;
    backend->write(backend, product.in, SIDE, values);
    backend->products(backend, &product, 1);
    backend->read(backend, product.out, SIDE, values);
    for (int32_t i = 0; i < SIDE * SIDE; i++)
        assert_true(values[i % SIDE * SIDE + i / SIDE] == expected[i]);
}

static void weights_decode_exactly(void **state)
{
    rig_open(state, TINY, 1, 128);
    assert_decodes("layers.0.attn.wq_a", FB_WEIGHT_FP8);
    assert_decodes("layers.0.ffn.experts.0.w1", FB_WEIGHT_MXFP4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cpu_test(the_caches_quantisers_match),
        cpu_test(the_products_quantiser_matches),
        cpu_test(weights_decode_exactly),
        cuda_test(the_caches_quantisers_match),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
