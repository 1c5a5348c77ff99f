/* Each step of the forward pass from its golden input, which alone notices a missing quantiser.
 *
 * The model runs as usual, on a back end whose operations compare what they wrote with the golden
 * and then overwrite it. The limit is on the median over positions and layers. Attention's heads
 * can be seen only after their quantiser, so they have the limit for a quantiser after a product.
 */
#include <stdlib.h>

#include "base/numbers.h"
#include "model/rig.h"
#include "model/v41/v41.h"

#define MAX_SAMPLES 2048

enum {
    ATTENTION_IN,
    Q_LOW,
    WINDOW_KV,
    LATENT,
    GLOBAL_KV,
    INDEX_KEY,
    SELECTED,
    HEADS,
    ATTENTION_OUT,
    FFN_IN,
    FFN_OUT,
    LAYER_OUT,
    ENGRAM_OUT,
    STEP_COUNT
};

static const char *const names[STEP_COUNT] = {"attn.in",
                                              "attn.q_low",
                                              "attn.window_kv",
                                              "attn.latent",
                                              "attn.global_kv",
                                              "attn.indexer.k",
                                              "attn.indexer.selected",
                                              "attn.o",
                                              "attn.out",
                                              "ffn.in",
                                              "ffn.out",
                                              "out",
                                              "engram.out"};

static struct {
    const char *file;
    int32_t rows, layer;
    bool in_ffn;
    double errors[STEP_COUNT][MAX_SAMPLES];
    int32_t counts[STEP_COUNT];
} watch;

static golden golden_of(int step)
{
    return golden_read(watch.file, "layers.%d.%s", watch.layer, names[step]);
}

static void record(int step, double error)
{
    assert_true(watch.counts[step] < MAX_SAMPLES);
    watch.errors[step][watch.counts[step]++] = error;
}

static void compare(int step, const float *ours, golden expected)
{
    for (int32_t at = 0; at < expected.rows * expected.cols; at += expected.cols)
        record(step, relative_error(ours + at, expected.values + at, expected.cols, false));
}

static float *read_rows(fb_tensor tensor)
{
    float *values = rig_alloc(watch.rows, tensor.cols * sizeof *values);

    rig.backend->read(rig.backend, tensor, watch.rows, values);
    return values;
}

/* The golden is read back, so that it has the tensor's rounding too. */
static void compare_and_force(int step, fb_tensor tensor)
{
    golden expected = golden_of(step);
    float *ours = read_rows(tensor);

    if (!expected.data)
        return;
    rig.backend->write(rig.backend, tensor, watch.rows, expected.values);
    expected.values = read_rows(tensor);
    compare(step, ours, expected);
}

/* The experts' outputs are compared as their sum, and replaced by the golden and zeros. */
static void compare_and_force_terms(fb_tensor terms)
{
    golden expected = golden_of(FFN_OUT);
    float *values = read_rows(terms), *sums = rig_alloc(watch.rows, expected.cols * sizeof *sums);

    for (int32_t row = 0; row < watch.rows; row++)
        for (int32_t col = 0; col < terms.cols; col++) {
            int32_t at = row * expected.cols + col % expected.cols;

            sums[at] += values[row * terms.cols + col];
            values[row * terms.cols + col] = col < expected.cols ? expected.values[at] : 0;
        }
    compare(FFN_OUT, sums, expected);
    rig.backend->write(rig.backend, terms, watch.rows, values);
}

static void compare_cache(int step, fb_cache cache, fb_entry_kind kind, int32_t ratio)
{
    golden expected = golden_of(step);
    uint8_t *page = cache.base + rig.pages[0] * cache.page_bytes;

    compare(step, rig_read_entries(page, kind, FB_PAGE_TOKENS / ratio, expected.rows), expected);
}

static void on_mix(fb_backend *backend, const fb_mix_op *op)
{
    const v41_model *m = (const v41_model *)rig.model;
    bool ends_ffn = op->y.data && watch.in_ffn, ends_attention = op->y.data && !watch.in_ffn;
    fb_mix_op mix = *op;
    golden input;

    if (ends_ffn)
        compare_and_force_terms(op->y);
    if (ends_attention)
        compare_and_force(ATTENTION_OUT, op->y);
    if (op->norm)
        mix.x = m->act.x;
    rig.real.mix(backend, &mix);
    if (ends_ffn) {
        compare_and_force(LAYER_OUT, op->streams);
        watch.layer++;
    }
    watch.in_ffn = ends_attention;
    input = golden_of(watch.in_ffn ? FFN_IN : ATTENTION_IN);
    if (op->norm && input.data) {
        compare_and_force(watch.in_ffn ? FFN_IN : ATTENTION_IN, mix.x);
        backend->write(backend, op->x_q8, watch.rows, input.values);
    }
}

static void on_engram(fb_backend *backend, const fb_engram_op *op)
{
    rig.real.engram(backend, op);
    compare_and_force(ENGRAM_OUT, op->streams);
}

static void on_latents(fb_backend *backend, const fb_latents_op *op)
{
    rig.real.latents(backend, op);
    if (op->q_rows == 0) /* The drafter's context. */
        return;
    compare_and_force(Q_LOW, op->q_out);
    compare_cache(WINDOW_KV, op->window, FB_ENTRY_WINDOW, 1);
}

static void on_compress(fb_backend *backend, const fb_compress_op *op)
{
    golden expected = golden_of(LATENT);
    float *latents;

    rig.real.compress(backend, op);
    compare_cache(GLOBAL_KV, op->entries, FB_ENTRY_GLOBAL, op->ratio);
    latents = read_rows(op->latent);
    for (int32_t entry = 0; entry < expected.rows; entry++) {
        float *ours = latents + ((entry + 1) * op->ratio - 1) * FB_HEAD_DIM;
        const float *latent = expected.values + entry * FB_HEAD_DIM;

        record(LATENT, relative_error(ours, latent, FB_HEAD_DIM, false));
        memcpy(ours, latent, FB_HEAD_DIM * sizeof *ours);
    }
    backend->write(backend, op->latent, watch.rows, latents);
}

static void on_index_keys(fb_backend *backend, const fb_index_keys_op *op)
{
    rig.real.index_keys(backend, op);
    compare_cache(INDEX_KEY, op->cache, FB_ENTRY_KEY, op->ratio);
}

/* Records, for each row that had a choice, whether it chose otherwise. */
static void on_select(fb_backend *backend, const fb_select_op *op)
{
    const int32_t *expected = golden_of(SELECTED).data, *ours;
    int32_t top = op->selection.cols;

    rig.real.select(backend, op);
    ours = (const int32_t *)read_rows(op->selection);
    for (int32_t row = (top + 1) * op->ratio - 1; row < watch.rows; row++)
        record(SELECTED, memcmp(ours + row * top, expected + row * top, top * sizeof *ours) != 0);
}

static void on_attend(fb_backend *backend, const fb_attend_op *op)
{
    rig.real.attend(backend, op);
    compare_and_force(HEADS, op->out);
}

static void run_watched(void **state, const char *file)
{
    golden tokens = golden_read(file, "tokens");

    rig_open(state, TINY, 1, tokens.rows);
    memset(&watch, 0, sizeof watch);
    watch.file = file;
    watch.rows = tokens.rows;
    rig.backend->mix = on_mix;
    rig.backend->engram = on_engram;
    rig.backend->latents = on_latents;
    rig.backend->compress = on_compress;
    rig.backend->index_keys = on_index_keys;
    rig.backend->select = on_select;
    rig.backend->attend = on_attend;
    rig_run_chunks(rig_span(0, tokens.data, 0, tokens.rows, tokens.rows), tokens.rows, NULL);
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

static double quantile(int step, double share)
{
    assert_true(watch.counts[step] > 0);
    qsort(watch.errors[step], watch.counts[step], sizeof(double), ascending);
    return watch.errors[step][(int32_t)(share * watch.counts[step])];
}

/* The heads leave attention quantised, so they get the limit for a product with a quantiser after
 * it. */
static void every_step_matches(void **state)
{
    run_watched(state, "ref_9");
    for (int step = 0; step < STEP_COUNT; step++) {
        if (step == SELECTED)
            continue;
        print_message("%-16s median error %.4f\n", names[step], quantile(step, 0.5));
        expect_at_most(quantile(step, 0.5), step == HEADS ? 0.025 : 0.01);
    }
}

/* The index queries never leave `select`, so their quantiser shows only in what they choose. */
static void selections_match(void **state)
{
    run_watched(state, "ref_131");
    assert_true(quantile(SELECTED, 0.9) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cpu_test(every_step_matches),
        cpu_test(selections_match),
        cuda_test(every_step_matches),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
