/* Images in the model: the goldens, and the same bits however a prompt is cut or batched.
 *
 * Built twice, as test_golden.c is. */
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/file.h"
#include "base/numbers.h"
#include "model/rig.h"
#include "model/v41/v41.h"
#include "scratch.h"

#ifdef PLAIN
#define GOLDEN "plain_image"
#define ENCODER_LIMIT 1e-4
#else
#define GOLDEN "ref_image"
#define ENCODER_LIMIT 0.01 /* That of one step from its golden input. */
#endif

#define V TINY_VOCABULARY
#define LENGTH 29
#define IMAGE_FIRST 6

static void expect_rows_close(const char *name, fb_tensor tensor, double limit)
{
    golden expected = golden_read(GOLDEN, "%s", name);
    float *ours = rig_alloc(expected.rows, expected.cols * sizeof *ours);
    double largest = 0;

    rig.backend->read(rig.backend, tensor, expected.rows, ours);
    for (int32_t at = 0; at < expected.rows * expected.cols; at += expected.cols)
        largest =
            fmax(largest, relative_error(ours + at, expected.values + at, expected.cols, false));
    print_message("%s: largest error %.2g\n", name, largest);
    expect_at_most(largest, limit);
}

static void the_image_matches(void **state)
{
    const int32_t *tokens = golden_read(GOLDEN, "tokens").data;
    const float *expected = golden_read(GOLDEN, "logits").values;
    fb_placed_image image = {.first = IMAGE_FIRST};
    double mean = 0, largest = 0;
    float logits[LENGTH][V];
    fb_buffer file = {0};
    const fb_vision *v;
    fb_span span;

    rig_open(state, TINY, 1, 128);
    v = &((const v41_model *)rig.model)->vision;
    assert_ok(fb_file_read(TINY "/golden/image.png", 1 << 20, &file, &err));
    assert_ok(fb_canvas_make(&rig.model->info.images, (fb_text){file.data, file.length},
                             &image.canvas, &err));
    span = rig_span(0, tokens, 0, LENGTH, LENGTH);
    span.images = &image;
    span.image_count = 1;
    rig_run(&span, 1, logits[0]);
    free(image.canvas.bitmap.rgb);
    fb_buffer_free(&file);

    expect_rows_close("patches", v->patches, 0);
    expect_rows_close("vision.out", v->x, ENCODER_LIMIT);
    expect_rows_close("aligner.out", fb_tensor_from(v->outputs, FB_IMAGE_MARKS), ENCODER_LIMIT);
    for (int32_t i = 0; i < LENGTH; i++) {
        double error = relative_error(logits[i], expected + i * V, V, true);

        mean += error / LENGTH;
        largest = fmax(largest, error);
    }
    print_message("logits: mean error %.2g, largest %.2g\n", mean, largest);
#ifdef PLAIN
    expect_at_most(largest, 1e-4);
#else
    expect_at_most(mean, 0.07);
    expect_at_most(largest, 0.6);
#endif
}

#ifndef PLAIN
#define IMAGES (FB_VISION_SLOTS + 2)
#define MAX_LENGTH 256

static int32_t encodings;

static void count_encoding(fb_backend *backend, const fb_patches_op *op)
{
    encodings++;
    rig.real.patches(backend, op);
}

static void paint(fb_canvas *canvas, int32_t seed)
{
    size_t bytes = fb_bitmap_bytes(&canvas->bitmap);

    canvas->bitmap.rgb = rig_alloc(bytes, 1);
    for (size_t at = 0; at < bytes; at++)
        canvas->bitmap.rgb[at] = (uint8_t)(at * (2 * seed + 1) + at / 97);
    canvas->digest = fb_sha256_of(canvas->bitmap.rgb, bytes);
}

/* Small images, some with text between them. The first two fill no whole number of cells. */
static fb_span prompt_of_images(int32_t sequence, int32_t count, int32_t logit_count)
{
    fb_canvas_rules rules = rig.model->info.images;
    fb_placed_image *images = rig_alloc(count, sizeof *images);
    int32_t *tokens = rig_alloc(MAX_LENGTH, sizeof *tokens), length = 0;
    fb_span span;

    rules.min_pixels = 0;
    for (int32_t i = 0; i < count; i++) {
        fb_canvas canvas = fb_canvas_plan(&rules, i == 0 ? 100 : 42, i == 1 ? 150 : 42);

        paint(&canvas, i);
        images[i] = (fb_placed_image){.canvas = canvas, .first = length};
        for (int32_t k = 0; k < canvas.tokens + (i + 2) % 5; k++, length++)
            tokens[length] = k < canvas.tokens ? rig.model->info.image_token : 20 + length;
    }
    span = rig_span(sequence, tokens, 0, length, logit_count);
    span.images = images;
    span.image_count = count;
    return span;
}

/* More images than there are slots: in one step, then in chunks that end inside them. */
static void cutting_a_prompt_changes_no_bit(void **state)
{
    float whole[3][V], cut[3][V];
    fb_span prompt;

    rig_open(state, TINY, 1, MAX_LENGTH);
    rig.backend->patches = count_encoding;
    prompt = prompt_of_images(0, IMAGES, 3);
    rig_run(&prompt, 1, whole[0]);
    for (int32_t chunk = 1; chunk < 50; chunk *= 7) {
        rig_spoil_pages();
        encodings = 0;
        rig_run_chunks(prompt, chunk, cut[0]);
        assert_true(relative_error(cut[0], whole[0], 3 * V, false) == 0);
        assert_in_range(encodings, IMAGES - FB_VISION_SLOTS, IMAGES);
    }
}

/* The second sequence has the first's images, and the third has none. */
static void batching_changes_no_bit_and_encodes_an_image_once(void **state)
{
    float alone[3][V], together[3][V];
    fb_span spans[3];

    rig_open(state, TINY, 3, MAX_LENGTH);
    rig.backend->patches = count_encoding;
    encodings = 0;
    for (int32_t i = 0; i < 3; i++)
        spans[i] = prompt_of_images(i, i ? 3 : 2, 1);
    spans[2].image_count = 0;
    rig_run(spans, 3, together[0]);
    rig_spoil_pages();
    for (int32_t i = 0; i < 3; i++)
        rig_run(&spans[i], 1, alone[i]);
    assert_true(relative_error(together[0], alone[0], 3 * V, false) == 0);
    assert_true(relative_error(alone[2], alone[1], V, false) > 0.01);
    assert_int_equal(encodings, 3);
}

#define WIDE_DIM 5120
#define WIDE_CELLS (14 * 12)

/* Two blocks of the release's encoder and its aligner, on an image with ragged cells. */
static void encode_wide(void **state, float *cells)
{
    char folder[] = "/tmp/finback-test-XXXXXX";
    const fb_vision *v;
    fb_canvas canvas;

    assert_non_null(mkdtemp(folder));
    write_config(folder, TINY, "{'text_config': {'hidden_size': 5120}," RELEASE_VISION "}");
    write_config(folder, folder, "{'vision_config': {'num_hidden_layers': 2, 'min_pixels': 0}}");
    rig_open(state, folder, 1, 128);
    scratch_remove_tree(folder);
    v = &((const v41_model *)rig.model)->vision;
    canvas = fb_canvas_plan(&rig.model->info.images, 40 * 14, 35 * 14);
    paint(&canvas, 0);
    fb_vision_encode(v, &canvas, FB_IMAGE_MARKS);
    rig.backend->read(rig.backend, fb_tensor_from(v->outputs, FB_IMAGE_MARKS), WIDE_CELLS, cells);
    assert_ok(fb_model_finish(rig.model, &err));
    rig_close(state);
}

static void the_real_widths_agree_with_the_cpu(void **state)
{
    static float ours[WIDE_CELLS][WIDE_DIM], expected[WIDE_CELLS][WIDE_DIM];
    double largest = 0;

    rig_require(state);
    encode_wide(state, ours[0]);
    encode_wide(&(void *){"cpu"}, expected[0]);
    for (int32_t i = 0; i < WIDE_CELLS; i++)
        largest = fmax(largest, relative_error(ours[i], expected[i], WIDE_DIM, false));
    print_message("largest error %.2g\n", largest);
    expect_at_most(largest, ENCODER_LIMIT);
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cpu_test(the_image_matches),
#ifndef PLAIN
        cpu_test(cutting_a_prompt_changes_no_bit),
        cpu_test(batching_changes_no_bit_and_encodes_an_image_once),
        cuda_test(the_image_matches),
        cuda_test(cutting_a_prompt_changes_no_bit),
        cuda_test(batching_changes_no_bit_and_encodes_an_image_once),
        cuda_test(the_real_widths_agree_with_the_cpu),
#endif
    };

#ifdef PLAIN
    rig_open_cpu = fb_cpu_plain_open;
#endif
    return cmocka_run_group_tests(tests, NULL, NULL);
}
