/* Exact prefill and replay: which rows run where, and that leaving the others out changes no bit.
 */
#include "base/numbers.h"
#include "model/rig.h"
#include "scratch.h"

#define V TINY_VOCABULARY
#define LAYERS 40
#define DECODER 20

static fb_layer_rows ran[LAYERS];
static int32_t layer_now;

static void on_mix(fb_backend *backend, const fb_mix_op *op)
{
    (void)backend;
    if (op->x_q8.data && (op->first || op->y.cols > op->x_q8.cols))
        ran[++layer_now].input += op->rows;
}

static void on_latents(fb_backend *backend, const fb_latents_op *op)
{
    (void)backend;
    ran[layer_now].window += op->rows.count;
}

static void on_moe(fb_backend *backend, const fb_moe_op *op)
{
    (void)backend;
    ran[layer_now].whole += op->rows;
}

/* Counts the rows of a prefill in chunks, with the release's layers, after a hit of `cached`. */
static void count_rows(const char *folder, int32_t length, int32_t cached, int32_t chunk)
{
    int32_t pages = FB_CEIL_DIV(length, FB_PAGE_TOKENS);
    fb_model_limits limits = {chunk, 1, 1, length, pages, 0, .drafts = false};
    int32_t *zeros = rig_alloc(length, sizeof *zeros);
    fb_span span = {zeros, .exact_from = length - 1, cached, zeros, zeros};
    fb_backend *backend = idle_backend();
    fb_model *model;

    backend->mix = on_mix;
    backend->latents = on_latents;
    backend->moe = on_moe;
    write_config(folder, RANK8, "{'text_config': {'engram_layer_ids': []}}");
    assert_ok(fb_model_open(folder, true, NULL, &limits, backend, &model, &err));
    fb_model_attach(model, zeros, zeros);
    memset(ran, 0, sizeof ran);
    for (span.first = fb_model_replay_from(model, cached, length - 1); span.first < length;
         span.first += span.count) {
        span.count = FB_MIN(chunk, length - span.first);
        span.logit_count = span.first + span.count == length;
        layer_now = -1;
        fb_model_forward(model, &span, 1);
        assert_ok(fb_model_finish(model, &err));
    }
    fb_model_close(model);
    rig_close(NULL);
}

static void prefill_runs_only_the_rows_it_needs(void **state)
{
    static const int32_t cases[][2] = {
        {8192, 8192}, {8192, 1000}, {20001, 4096}, {1024, 77}, {1, 1}};

    for (size_t i = 0; i < FB_COUNT(cases); i++) {
        int32_t length = cases[i][0], decoder_rows = 0;

        count_rows(*state, length, 0, cases[i][1]);
        for (int32_t l = 0; l < LAYERS; l++) {
            int32_t window = l < DECODER ? length : FB_MIN(127 * (40 - l) + 1, length);
            int32_t whole = l < DECODER ? length : FB_MIN(127 * (39 - l) + 1, length);

            assert_int_equal(ran[l].input, l == DECODER ? length : window);
            assert_int_equal(ran[l].window, window);
            assert_int_equal(ran[l].whole, whole);
            decoder_rows += l < DECODER ? 0 : ran[l].whole;
        }
        assert_true(length < 2414 || decoder_rows == 24150);
    }
}

static void replay_runs_only_the_rows_it_needs(void **state)
{
    count_rows(*state, 16385, 16384, 2048);
    for (int32_t l = 0; l < LAYERS; l++) {
        assert_int_equal(ran[l].window, 127 * (40 - l) + 1);
        assert_int_equal(ran[l].whole, 127 * (39 - l) + 1);
    }
    /* Behind a long new tail, only the encoder needs any of the cached positions. */
    count_rows(*state, 16384 + 4000, 16384, 2048);
    for (int32_t l = 0; l < DECODER; l++)
        assert_int_equal(ran[l].whole, 4000 + 127 * (DECODER - 1 - l));
    assert_int_equal(ran[DECODER].whole, 2414);
}

/* Long enough that replay starts after position 0, in the tiny checkpoint's eight layers. */
#define PROMPT 1301
#define LENGTH (PROMPT + 3)

/* What follows a prompt: its last logits, the drafts, and a few more positions' logits. */
typedef struct {
    float logits[1 + LENGTH - PROMPT][V], confidences[5];
    int32_t drafts[5];
} sequel;

static sequel sequel_of(fb_span prompt, int32_t chunk)
{
    float *logits = rig_alloc(prompt.logit_count, V * sizeof *logits);
    fb_drafts drafts;
    sequel out;

    rig_run_chunks(prompt, chunk, logits);
    memcpy(out.logits[0], logits + (prompt.logit_count - 1) * V, sizeof out.logits[0]);
    drafts = rig_draft(prompt.tokens[PROMPT], PROMPT);
    memcpy(out.drafts, drafts.tokens, sizeof out.drafts);
    memcpy(out.confidences, drafts.confidences, sizeof out.confidences);
    rig_run_chunks(rig_span(0, prompt.tokens, PROMPT, LENGTH, LENGTH - PROMPT), 1, out.logits[1]);
    assert_true(relative_error(out.logits[3], out.logits[3], V, false) == 0); /* No NaN. */
    return out;
}

static void assert_same(sequel ours, sequel expected)
{
    assert_memory_equal(&ours, &expected, sizeof ours);
}

static int32_t *some_tokens(int32_t count)
{
    const int32_t *source = golden_read("ref_700", "tokens").data;
    int32_t *tokens = rig_alloc(count, sizeof *tokens);

    for (int32_t i = 0; i < count; i++)
        tokens[i] = source[(i + i / 700 * 333) % 700];
    return tokens;
}

/* What is not computed stays NaN, so a row too few shows. */
static void dropping_rows_and_replaying_change_no_bit(void **state)
{
    const int32_t *tokens = some_tokens(LENGTH);
    sequel every_row;

    rig_open(state, TINY, 1, LENGTH + 8);
    every_row = sequel_of(rig_span(0, tokens, 0, PROMPT, PROMPT), 1024);
    rig_spoil_pages();
    assert_same(sequel_of(rig_span(0, tokens, 0, PROMPT, 1), 257), every_row);
    for (int32_t cached = 1280; cached > 0; cached -= 640) {
        int32_t from = fb_model_replay_from(rig.model, cached, PROMPT - 1);
        fb_span replay = rig_span(0, tokens, from, PROMPT, 1);

        assert_true(from > 0);
        replay.cached = cached;
        rig_spoil_windows();
        assert_same(sequel_of(replay, 333), every_row);
    }
}

/* A chunk without logits, one with them, a token with drafts, and a lone token. */
static void a_mixed_step_gives_each_sequence_its_own_bits(void **state)
{
    static const int32_t shapes[4][3] = {{3, 300, 0}, {0, 200, 2}, {127, 133, 6}, {64, 65, 1}};
    const int32_t *tokens = some_tokens(400);
    float alone[10][V], together[10][V];
    fb_span spans[4];

    rig_open(state, TINY, 4, 384);
    for (int pass = 0; pass < 2; pass++) {
        rig_spoil_pages();
        for (int32_t i = 0, row = 0; i < 4; row += spans[i++].logit_count) {
            spans[i] = rig_span(i, tokens + i, shapes[i][0], shapes[i][1], shapes[i][2]);
            rig_run_chunks(rig_span(i, tokens + i, 0, spans[i].first, 0), 1024, NULL);
            if (pass == 0)
                rig_run(&spans[i], 1, alone[row]);
        }
        if (pass == 1)
            rig_run(spans, 4, together[0]);
        rig_run_chunks(rig_span(0, tokens, 300, 301, 1), 1, pass ? together[9] : alone[9]);
    }
    assert_true(relative_error(together[0], alone[0], 10 * V, false) == 0);
}

/* Sampled, with a penalty, so that each request's own earlier drafts matter. */
static void drafts_are_the_same_in_any_batch(void **state)
{
    const int32_t *tokens = some_tokens(400), lengths[3] = {1, 126, 255};
    fb_draft_request requests[3];
    fb_sample_row rows[3];
    int32_t guesses[5][3];
    float confidences[5][3];
    fb_drafts drafts;

    rig_open(state, TINY, 3, 384);
    for (int32_t i = 0; i < 3; i++) {
        fb_span prompt = rig_span(i, tokens, 0, lengths[i], 1);

        rig_run(&prompt, 1, NULL);
        requests[i] = (fb_draft_request){tokens[lengths[i]], lengths[i], prompt.window_pages};
        rows[i] = (fb_sample_row){.seed = i,
                                  .position = lengths[i] + 1,
                                  .temperature = 1,
                                  .top_p = 1,
                                  .repetition_penalty = 1,
                                  .presence_penalty = 1000};
        drafts = fb_model_draft(rig.model, &requests[i], 1, &(fb_sampling){.rows = &rows[i]});
        assert_ok(fb_model_finish(rig.model, &err));
        for (int32_t k = 0; k < 5; k++) {
            guesses[k][i] = drafts.tokens[k];
            confidences[k][i] = drafts.confidences[k];
            for (int32_t earlier = 0; earlier < k; earlier++)
                assert_int_not_equal(guesses[earlier][i], guesses[k][i]);
        }
    }
    drafts = fb_model_draft(rig.model, requests, 3, &(fb_sampling){.rows = rows});
    assert_ok(fb_model_finish(rig.model, &err));
    assert_memory_equal(drafts.tokens, guesses, sizeof guesses);
    assert_memory_equal(drafts.confidences, confidences, sizeof confidences);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(prefill_runs_only_the_rows_it_needs),
        scratch_test(replay_runs_only_the_rows_it_needs),
        cpu_test(dropping_rows_and_replaying_change_no_bit),
        cpu_test(a_mixed_step_gives_each_sequence_its_own_bits),
        cpu_test(drafts_are_the_same_in_any_batch),
        cuda_test(dropping_rows_and_replaying_change_no_bit),
        cuda_test(a_mixed_step_gives_each_sequence_its_own_bits),
        cuda_test(drafts_are_the_same_in_any_batch),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
