/* Acceptance by shared noise beside that by rejection sampling, on the tiny checkpoint.
 *
 * Both rules judge the same drafts. Rejection sampling accepts one with the chance min(1, P / D),
 * where P is the model's probability of it and D the drafter's.
 */
#include <math.h>
#include <stdio.h>

#include "engine/harness.h"

enum { BLOCK = 5, VOCABULARY = 512, PROMPTS = 60, PROMPT_TOKENS = 32, ANSWER_TOKENS = 200 };

static struct {
    void (*sample)(fb_backend *, const fb_sample_op *);
    int32_t drafts[BLOCK];
    double drafters[BLOCK], rounds, shared[BLOCK], rejection[BLOCK];
} seen;

static double probability(const fb_sample_op *op, int32_t row, int32_t token)
{
    const float *logits = fb_tensor_from(op->logits, row).data;
    double sum = 0;

    for (int32_t i = 0; i < VOCABULARY; i++)
        sum += exp((double)(logits[i] - logits[token]) / op->host_settings->temperature);
    return 1 / sum;
}

/* The CPU has sampled when it returns, and leaves the drafter's whole logits in place. */
static void watch(fb_backend *backend, const fb_sample_op *op)
{
    double shared = 1, rejection = 1;

    seen.sample(backend, op);
    if (op->tokens) {
        int32_t position = op->host_settings->recent_count;

        seen.drafts[position] = op->tokens[0];
        seen.drafters[position] = probability(op, 0, op->tokens[0]);
    } else if (op->rows == BLOCK + 1) {
        seen.rounds++;
        for (int32_t i = 0; i < BLOCK; i++) {
            shared *= op->results[i].token == seen.drafts[i];
            rejection *= fmin(probability(op, i, seen.drafts[i]) / seen.drafters[i], 1);
            seen.shared[i] += shared;
            seen.rejection[i] += rejection;
        }
    }
}

static double tokens_a_step(const double *survivors)
{
    double tokens = 1;

    for (int32_t i = 0; i < BLOCK; i++)
        tokens += survivors[i] / seen.rounds;
    return tokens;
}

static void measure(void **state)
{
    static const float temperatures[] = {0.3f, 0.6f, 1};
    fb_options options = plain_options();

    (void)state;
    options.no_speculation = false;
    for (size_t t = 0; t < FB_COUNT(temperatures); t++) {
        reopen(&options);
        memset(&seen, 0, sizeof seen);
        seen.sample = fb_rig_backend(engine)->sample;
        fb_rig_backend(engine)->sample = watch;
        set_rig((fb_rig){.fixed = true, .fixed_drafts = BLOCK});
        for (int32_t i = 0; i < PROMPTS; i++) {
            fb_request request =
                request_for(random_tokens(PROMPT_TOKENS), PROMPT_TOKENS, ANSWER_TOKENS);

            request.temperature = temperatures[t];
            request.seed = i;
            complete(&request);
        }
        printf("temperature %.1f, %.0f steps: first draft %.3f against %.3f, tokens a step %.2f "
               "against %.2f\n",
               temperatures[t], seen.rounds, seen.shared[0] / seen.rounds,
               seen.rejection[0] / seen.rounds, tokens_a_step(seen.shared),
               tokens_a_step(seen.rejection));
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {on_tiny(measure)};

    return run_subject_tests(tests, argc, argv);
}
