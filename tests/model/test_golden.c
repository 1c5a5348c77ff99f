/* Logits and drafts of the tiny checkpoint against its goldens.
 *
 * Built twice. The ref goldens have the reference's rounding, which flips selections, so only their
 * statistics are compared: right implementations reach 0.059 where the limit is 0.08. With PLAIN,
 * the back end rounds nothing, and right implementations reach 9e-7 where the limit is 1e-4.
 */
#include <math.h>
#include <stdio.h>

#include "backend/cpu/cpu.h"
#include "model/rig.h"

#ifdef PLAIN
#define SET "plain_"
#else
#define SET "ref_"
#endif

#define V TINY_VOCABULARY
#define BLOCK 5

static const char *const files[] = {SET "9", SET "131", SET "700"};

typedef struct {
    double sum, largest;
    int32_t count;
} tally;

static void add(tally *errors, double error)
{
    errors->sum += error;
    errors->largest = isnan(error) ? INFINITY : fmax(errors->largest, error);
    errors->count++;
}

static double mean(tally errors)
{
    return errors.sum / errors.count;
}

static void logits_match(void **state)
{
    rig_open(state, TINY, 1, 700);
    for (size_t file = 0; file < 3; file++) {
        golden tokens = golden_read(files[file], "tokens");
        golden expected = golden_read(files[file], "logits");
        float *logits = rig_alloc(tokens.rows, V * sizeof *logits);
        tally errors = {0}, same = {0};

        rig_run_chunks(rig_span(0, tokens.data, 0, tokens.rows, tokens.rows), 1024, logits);
        for (int32_t at = 0; at < tokens.rows * V; at += V) {
            add(&errors, relative_error(logits + at, expected.values + at, V, true));
            add(&same, argmax(logits + at, V) == argmax(expected.values + at, V));
        }
        print_message("%s: mean error %.2g, largest %.2g, same argmax %.1f%%\n", files[file],
                      mean(errors), errors.largest, 100 * mean(same));
#ifdef PLAIN
        expect_at_most(errors.largest, 1e-4);
#else
        expect_at_most(mean(errors), tokens.rows == 700 ? 0.08 : 0.07);
        expect_at_most(errors.largest, 0.6);
        if (tokens.rows == 700)
            expect_at_most(1 - mean(same), 0.15);
#endif
    }
}

static struct {
    const int32_t *guesses;
    const float *base_logits, *logits;
    tally base_errors, errors;
} forced;

/* Compares the sampler's input, and takes the golden's guess in place of ours. */
static void force_guess(fb_backend *backend, const fb_sample_op *op)
{
    fb_tensor token = {op->tokens, FB_I32, 1, sizeof(int32_t), 1, 1, NULL};
    float base[V], sum[V];

    backend->read(backend, op->logits, 1, base);
    backend->read(backend, op->add, 1, sum);
    for (int32_t i = 0; i < V; i++)
        sum[i] += base[i];
    add(&forced.base_errors, relative_error(base, forced.base_logits, V, true));
    add(&forced.errors, relative_error(sum, forced.logits, V, true));
    backend->write(backend, token, 1, forced.guesses++);
    forced.base_logits += V;
    forced.logits += V;
}

static void drafts_match(void **state)
{
    tally confidence = {0};

    rig_open(state, TINY, 1, 768);
    rig.backend->sample = force_guess;
    forced.errors = forced.base_errors = (tally){0};
    for (size_t file = 0; file < 3; file++) {
        const int32_t *tokens = golden_read(files[file], "tokens").data;
        const int32_t *guesses = golden_read(files[file], "draft.tokens").data;
        const float *expected = golden_read(files[file], "draft.confidence").values;
        golden positions = golden_read(files[file], "draft.position");
        int32_t end = 0;

        forced.base_logits = golden_read(files[file], "draft.base_logits").values;
        forced.logits = golden_read(files[file], "draft.logits").values;
        for (int32_t i = 0; i < positions.rows; i++, guesses += BLOCK + 1) {
            int32_t first = end;
            fb_drafts drafts;

            end = ((const int32_t *)positions.data)[i] + 1;
            rig_run_chunks(rig_span(0, tokens, first, end, 1), 1024, NULL);
            forced.guesses = guesses + 1;
            drafts = rig_draft(guesses[0], end);
            for (int32_t k = 0; k < BLOCK; k++)
                add(&confidence, fabsf(drafts.confidences[k] - *expected++));
        }
    }
    print_message("%d drafts: base logits' mean error %.2g, logits' largest %.2g; confidences' "
                  "mean difference %.2g, largest %.2g\n",
                  confidence.count, mean(forced.base_errors), forced.errors.largest,
                  mean(confidence), confidence.largest);
#ifdef PLAIN
    expect_at_most(fmax(forced.base_errors.largest, forced.errors.largest), 1e-4);
    expect_at_most(confidence.largest, 1e-3);
#else
    expect_at_most(mean(forced.base_errors), 0.07);
    expect_at_most(mean(confidence), 0.15);
#endif
}

#ifdef PLAIN
/* Each step verifies all of the last drafts and then keeps only its first row, so every position
 * follows a rollback. */
static void greedy_drafts_are_accepted_as_often(void **state)
{
    golden accepted = golden_read("plain_131", "greedy.accepted");
    const int32_t *greedy = golden_read("plain_131", "greedy.tokens").data;
    int32_t prompt = *(const int32_t *)golden_read("plain_131", "greedy.prompt_length").data;
    int32_t tokens[256] = {0};
    float logits[(BLOCK + 1) * V];

    rig_open(state, TINY, 1, 256);
    memcpy(tokens, golden_read("plain_131", "tokens").data, prompt * sizeof *tokens);
    rig_run_chunks(rig_span(0, tokens, 0, prompt, 1), 1024, logits);
    tokens[prompt] = argmax(logits, V);
    assert_int_equal(tokens[prompt], greedy[0]);
    for (int32_t i = 0, at = prompt; i < accepted.rows; i++, at++) {
        int32_t right = 0;

        rig_run_chunks(rig_span(0, tokens, at, at + BLOCK + 1, BLOCK + 1), 1024, logits);
        tokens[at + 1] = argmax(logits, V);
        assert_int_equal(tokens[at + 1], greedy[i + 1]);
        memcpy(tokens + at + 2, rig_draft(tokens[at + 1], at + 1).tokens, BLOCK * sizeof *tokens);
        while (right < BLOCK && tokens[at + 2 + right] == greedy[i + 2 + right])
            right++;
        assert_int_equal(right, ((const int32_t *)accepted.data)[i]);
    }
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cpu_test(logits_match),
        cpu_test(drafts_match),
#ifdef PLAIN
        cpu_test(greedy_drafts_are_accepted_as_often),
#else
        cuda_test(logits_match),
        cuda_test(drafts_match),
#endif
    };

#ifdef PLAIN
    rig_open_cpu = fb_cpu_plain_open;
#endif
    return cmocka_run_group_tests(tests, NULL, NULL);
}
