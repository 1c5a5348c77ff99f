/* The sampler: the same tokens on every back end. cases_draws.c checks their distribution. */
#include "backend/fixture/sample.h"
#include "backend/harness.h"

/* A few units in the last place of a sum of many exponentials, and of its logarithm. */
static bool near(float ours, float expected)
{
    return ours == expected || fabsf(ours - expected) <= 4e-6f + 3e-7f * fabsf(expected);
}

static void read_results(fb_backend *backend, const void *shape, fb_sample_result *results)
{
    fb_fixture fixture = {.backend = backend, .capacity = FB_DISTINCT_ROWS};

    fb_build_sample(&fixture, shape);
    if (backend->finish(backend, NULL) != FB_OK)
        return;
    fb_fixture_arrange(&fixture, FB_DISTINCT_ROWS, 0);
    fixture.launch(&fixture);
    backend->read(backend, fixture.ports[fixture.port_count - 1].tensor, FB_DISTINCT_ROWS, results);
}

static void check_sampler(trial *t, const void *shape)
{
    fb_sample_result ours[FB_DISTINCT_ROWS] = {0}, expected[FB_DISTINCT_ROWS] = {0};

    check_fixture(t, fb_build_sample, shape, t->on_gpu ? 257 : FB_DISTINCT_ROWS);
    read_results(t->subject, shape, ours);
    read_results(t->reference, shape, expected);
    for (int32_t row = 0; row < FB_DISTINCT_ROWS; row++) {
        const fb_sample_result *a = &ours[row], *b = &expected[row];
        bool same = expect(t, a->token == b->token && near(a->logprob, b->logprob),
                           "row %d: token %d at %.9g, not %d at %.9g", row, a->token, a->logprob,
                           b->token, b->logprob);

        for (int i = 0; same && i < FB_MAX_TOP_LOGPROBS; i++)
            same =
                expect(t,
                       a->top_tokens[i] == b->top_tokens[i] &&
                           near(a->top_logprobs[i], b->top_logprobs[i]),
                       "row %d, place %d: token %d at %.9g, not %d at %.9g", row, i,
                       a->top_tokens[i], a->top_logprobs[i], b->top_tokens[i], b->top_logprobs[i]);
    }
}

#define SAMPLE(...)                                                                                \
    .run = check_sampler, .shape = &(fb_sample_shape)                                              \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define VARIED FB_LOGITS_VARIED
#define USUAL .settings = {.temperature = 1, .top_p = 0.95f, .top_logprobs = 20}

// clang-format off
CASES(sample,
    {"sample/few", SMALL, SAMPLE(13, VARIED, .adjustments = 3, .masks = true)},
    {"sample/tiny", SMALL, SAMPLE(512, VARIED, .add = true)},
    {"sample/odd", SMALL, SAMPLE(3001, VARIED, .adjustments = 300, .masks = true)},
    {"sample/odd_processed", SMALL,
     SAMPLE(3003, VARIED, .adjustments = 40, .masks = true, .processed_logprobs = true)},
    {"sample/flat", REAL, SAMPLE(129280, FB_LOGITS_FLAT, USUAL)},
    {"sample/peaked", REAL, SAMPLE(129280, FB_LOGITS_PEAKED, USUAL, .add = true)},
    {"sample/varied", REAL, SAMPLE(129280, VARIED, .adjustments = 1000, .masks = true)},
    {"sample/processed", REAL, SAMPLE(151936, VARIED, .processed_logprobs = true)},
    {"sample/huge", REAL, SAMPLE(460001, VARIED, .adjustments = 10)})
// clang-format on
