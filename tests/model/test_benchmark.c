/* What benchmarks rely on: the floors, and dummy weights that behave. */
#include <math.h>

#include "base/numbers.h"
#include "model/floor.h"
#include "model/rig.h"
#include "scratch.h"

/* The expected floors were worked out separately, with the release's router of 384 experts. This is
 * what that router costs beyond rank8's of 48. */
static double wider_router_ms(fb_workload work)
{
    double ms = 0;

    for (int32_t layer = 0; layer < 40; layer++) {
        int32_t rows = layer < 20 ? work.rows : FB_MIN(work.rows, 127 * (39 - layer) + 1);

        ms += fb_floor_product_ms(FB_WEIGHT_BF16, (384 - 48) * 5120, work.sequences * rows);
    }
    return ms;
}

/* Each to its last digit, but for the shortest prefill, where the two workings are 1% apart. */
static void floors_match_the_worked_ones(void **state)
{
    static const struct {
        fb_workload work;
        double ms, within_ms, experts_hit;
    } cases[] = {
        {{1, 8192, 1, 1}, 4.2, 0.05, 6},         {{16, 8192, 1, 1}, 13.1, 0.05, 42.3},
        {{64, 8192, 1, 1}, 14.8, 0.05, 48},      {{256, 8192, 1, 1}, 16.6, 0.05, 48},
        {{768, 8192, 1, 1}, 26.3, 0.05, 48},     {{64, 131072, 1, 1}, 15.3, 0.05, 48},
        {{1, 1024, 1024, 1}, 26.2, 0.26, 47},    {{1, 8192, 8192, 1}, 134, 0.5, 47},
        {{1, 131072, 131072, 1}, 1944, 0.5, 47},
    };

    (void)state;
    for (size_t i = 0; i < FB_COUNT(cases); i++) {
        fb_floor floor;

        assert_ok(fb_model_floor(RANK8, &cases[i].work, &floor, &err));
        floor.ms += wider_router_ms(cases[i].work);
        print_message("%.2f ms, against %g\n", floor.ms, cases[i].ms);
        expect_at_most(fabs(floor.ms - cases[i].ms), cases[i].within_ms);
        expect_at_most(fabs(floor.experts_hit - cases[i].experts_hit), 0.06);
    }
}

#define VOCABULARY 2048
#define ROWS 16
#define UNIFORM_EXPERTS_HIT 42.3 /* By 16 rows that each take 6 of 48. */

/* rank8's layers and routing, at a tenth of its width. */
static void open_narrow_rank8(void **state, int32_t positions)
{
    char folder[] = "/tmp/finback-test-XXXXXX";

    rig_require(state);
    assert_non_null(mkdtemp(folder));
    write_config(folder, RANK8,
                 "{'text_config': {'hidden_size': 512, 'moe_intermediate_size': 128,"
                 "'vocab_size': 2048, 'num_attention_heads': 4, 'o_groups': 2, 'q_lora_rank': 128,"
                 "'o_lora_rank': 64, 'index_n_heads': 8, 'index_topk': 32, 'engram_n_heads': 2,"
                 "'engram_vocab_size': 1000, 'engram_num_embeddings': [6126, 6332],"
                 "'engram_compressed_vocab_size': 2000, 'dspark_noise_token_id': 9}}");
    rig_open(state, folder, ROWS, positions);
    scratch_remove_tree(folder);
}

static void assert_step_is_lively(const fb_span *spans, int32_t count)
{
    float *logits = rig_alloc(ROWS, VOCABULARY * sizeof *logits);
    double squares = 0, hit;

    rig_run(spans, count, logits);
    hit = fb_model_experts_hit(rig.model);
    for (int32_t i = 0; i < ROWS * VOCABULARY; i++)
        squares += logits[i] * logits[i];
    print_message("%.1f experts hit a layer\n", hit);
    expect_at_most(fabs(hit / UNIFORM_EXPERTS_HIT - 1), 0.03);
    expect_at_most(fabs(sqrt(squares / (ROWS * VOCABULARY)) - 1), 0.2);
}

/* Rows of different sequences on scrambled caches; then rows of one sequence, as drafts are. */
static void dummy_weights_route_tokens_independently(void **state)
{
    int32_t tokens[256];
    fb_span spans[ROWS];

    open_narrow_rank8(state, 256);
    fb_model_scramble(rig.model, 2 * ROWS, 2 * ROWS);
    for (int32_t i = 0; i < 256; i++)
        tokens[i] = i * 7;
    for (int32_t i = 0; i < ROWS; i++)
        spans[i] = rig_span(i, tokens, 200 + i, 201 + i, 1);
    assert_step_is_lively(spans, ROWS);
    assert_true(isfinite(rig_draft(5, 201).confidences[4]));
    spans[0] = rig_span(0, tokens, 201, 201 + ROWS, ROWS);
    assert_step_is_lively(spans, 1);
    spans[0] = rig_span(0, tokens, 0, ROWS, ROWS);
    assert_step_is_lively(spans, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cpu_test(floors_match_the_worked_ones),
        cpu_test(dummy_weights_route_tokens_independently),
        cuda_test(dummy_weights_route_tokens_independently),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
