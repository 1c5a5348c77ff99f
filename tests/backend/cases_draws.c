/* Statistics of the sampler's draws, against a plain sort in double precision.
 *
 * Each chi-square may lie 5 deviations from its mean, on either side. All seeds are fixed.
 */
#include <stdlib.h>

#include "backend/harness.h"

#define BATCH 250

/* Draws from one row of logits. */
typedef struct {
    trial *trial;
    fb_sample_op op;
} urn;

static urn new_urn(trial *t, const float *logits, int32_t count)
{
    fb_backend *backend = t->subject;
    urn u = {t, {.rows = BATCH, .processed_logprobs = true, .recent_stride = 1}};

    u.op.logits = backend->tensor(backend, FB_F32, BATCH, count, 1);
    u.op.results = backend->alloc(backend, BATCH * sizeof *u.op.results);
    for (int32_t row = 0; row < BATCH; row++)
        backend->write(backend, fb_tensor_from(u.op.logits, row), 1, logits);
    return u;
}

/* A batch in which `step` is added to the seed, the sample and the position from row to row. The
 * results last until the next. */
static const fb_sample_result *draw(urn *u, fb_sample_row *next, fb_sample_row step)
{
    fb_backend *backend = u->trial->subject;
    fb_sample_row *rows = backend->stage(backend, BATCH * sizeof *rows);
    fb_sample_result *results = backend->stage(backend, BATCH * sizeof *results);

    for (int32_t i = 0; i < BATCH; i++) {
        rows[i] = *next;
        rows[i].mask = rows[i].target = -1;
        next->seed += step.seed;
        next->sample += step.sample;
        next->position += step.position;
    }
    u->op.host_settings = rows;
    u->op.settings = backend->upload(backend, rows, BATCH * sizeof *rows);
    backend->sample(backend, &u->op);
    backend->download(backend, results, u->op.results, BATCH * sizeof *results);
    return expect_finished(u->trial) ? results : NULL;
}

static void expect_fit(trial *t, const char *what, const int32_t *counts, const double *chances,
                       int32_t bins, int32_t draws)
{
    double chi_square = 0, freedom = -1, spread, deviations;

    for (int32_t i = 0; i < bins; i++) {
        double expected = chances[i] * draws;

        if (expected == 0) {
            expect(t, counts[i] == 0, "%s: %d was drawn, which the filters forbid", what, i);
            continue;
        }
        expect(t, counts[i] > 0, "%s: %d was never drawn", what, i);
        chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
        freedom++;
    }
    spread = 2 / (9 * freedom); /* Wilson and Hilferty: the cube root is nearly normal. */
    deviations = (cbrt(chi_square / freedom) - (1 - spread)) / sqrt(spread);
    expect(t, fabs(deviations) < 5, "%s: chi-square is %.1f with %.0f degrees of freedom", what,
           chi_square, freedom);
}

/* Distributions. */

#define TOKENS 40
#define DRAWS 20000

static void normalise(double *chances)
{
    double total = 0;

    for (int32_t i = 0; i < TOKENS; i++)
        total += chances[i];
    for (int32_t i = 0; i < TOKENS; i++)
        chances[i] /= total;
}

/* Token 7 * place % TOKENS has the place-th best logit. */
static void exact_chances(const fb_sample_row *row, const float *logits, double *chances)
{
    double before = 0;

    for (int32_t place = 0; place < TOKENS; place++)
        chances[7 * place % TOKENS] =
            row->top_k && place >= row->top_k
                ? 0
                : exp((double)logits[7 * place % TOKENS] / row->temperature);
    normalise(chances);
    for (int32_t place = 0; place < TOKENS; place++) {
        double *chance = &chances[7 * place % TOKENS];
        bool kept = (row->top_p == 1 || before < row->top_p) && *chance >= row->min_p * chances[0];

        before += *chance;
        *chance = kept ? *chance : 0;
    }
    normalise(chances);
}

static void check_distribution(trial *t, const void *shape)
{
    fb_sample_row row = *(const fb_sample_row *)shape;
    float logits[TOKENS];
    double chances[TOKENS];
    int32_t counts[TOKENS] = {0};
    const fb_sample_result *results;
    urn u;

    for (int32_t place = 0; place < TOKENS; place++)
        logits[7 * place % TOKENS] = 1 - 0.08f * (float)place;
    exact_chances(&row, logits, chances);
    u = new_urn(t, logits, TOKENS);
    row.top_logprobs = -1;
    for (int32_t done = 0; done < DRAWS; done += BATCH) {
        if (!(results = draw(&u, &row, (fb_sample_row){.position = 1})))
            return;
        for (int32_t i = 0; i < BATCH; i++)
            counts[results[i].token]++;
    }
    expect_fit(t, "tokens", counts, chances, TOKENS, DRAWS);

    row.top_logprobs = 0;
    results = draw(&u, &row, (fb_sample_row){.position = 1});
    for (int32_t i = 0; results && i < BATCH; i++)
        if (!expect(t, fabs(results[i].logprob - log(chances[results[i].token])) < 1e-5,
                    "token %d has log-probability %g, not %g", results[i].token, results[i].logprob,
                    log(chances[results[i].token])))
            return;
}

/* One token has half of the probability, and all the others share the rest. Noise that is too
 * coarse starves such a tail, and noise that can be infinite feeds it. */
static void check_tail(trial *t, const void *shape)
{
    enum { BINS = 17 };
    int32_t count = *(const int32_t *)shape, draws = t->on_gpu ? 100000 : 2000, counts[BINS] = {0};
    float *logits = calloc(count, sizeof *logits);
    fb_sample_row row = {.seed = 5, .temperature = 1, .top_p = 1, .top_logprobs = -1};
    double chances[BINS] = {0.5};
    urn u;

    if (!logits)
        abort();
    logits[0] = logf((float)count - 1);
    for (int32_t token = 1; token < count; token++)
        chances[1 + token * (BINS - 1) / count] += 0.5 / (count - 1);
    u = new_urn(t, logits, count);
    free(logits);
    for (int32_t done = 0; done < draws; done += BATCH) {
        const fb_sample_result *results = draw(&u, &row, (fb_sample_row){.position = 1});

        if (!results)
            return;
        for (int32_t i = 0; i < BATCH; i++)
            counts[results[i].token ? 1 + results[i].token * (BINS - 1) / count : 0]++;
    }
    expect_fit(t, "bins", counts, chances, BINS, draws);
}

/* Independence. */

typedef struct {
    fb_sample_row first, second; /* Where the two series of draws start, */
    fb_sample_row step;          /* and how both go on. */
} pairing;

static void check_pairs(trial *t, const void *shape)
{
    enum { SIDES = 8 };
    pairing p = *(const pairing *)shape;
    float logits[SIDES] = {0};
    double chances[SIDES * SIDES];
    int32_t counts[SIDES * SIDES] = {0}, firsts[BATCH];
    urn u = new_urn(t, logits, SIDES);

    p.first.temperature = p.second.temperature = p.first.top_p = p.second.top_p = 1;
    p.first.top_logprobs = p.second.top_logprobs = -1;
    for (int32_t i = 0; i < SIDES * SIDES; i++)
        chances[i] = 1.0 / (SIDES * SIDES);
    for (int32_t done = 0; done < DRAWS; done += BATCH) {
        const fb_sample_result *results = draw(&u, &p.first, p.step);

        for (int32_t i = 0; results && i < BATCH; i++)
            firsts[i] = results[i].token;
        if (!results || !(results = draw(&u, &p.second, p.step)))
            return;
        for (int32_t i = 0; i < BATCH; i++)
            counts[firsts[i] * SIDES + results[i].token]++;
    }
    expect_fit(t, "pairs", counts, chances, SIDES * SIDES, DRAWS);
}

#define FROM(...)                                                                                  \
    .run = check_distribution, .shape = &(fb_sample_row)                                           \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }
#define TAIL(count)                                                                                \
    .run = check_tail, .shape = &(int32_t)                                                         \
    {                                                                                              \
        count                                                                                      \
    }
#define PAIRS(...)                                                                                 \
    .run = check_pairs, .shape = &(pairing)                                                        \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

// clang-format off
CASES(draws,
    {"draws/plain", SMALL, FROM(.temperature = 1, .top_p = 1)},
    {"draws/top_k", SMALL, FROM(.seed = 1, .temperature = 0.5f, .top_k = 9, .top_p = 1)},
    {"draws/top_p", SMALL, FROM(.seed = 2, .temperature = 2, .top_p = 0.6f)},
    {"draws/min_p", SMALL, FROM(.seed = 3, .temperature = 0.7f, .top_p = 1, .min_p = 0.1f)},
    {"draws/filters", SMALL, FROM(.seed = 4, .temperature = 1, .top_k = 20, .top_p = 0.8f, .min_p = 0.4f)},
    {"draws/tail", SMALL, TAIL(2000)},
    {"draws/long_tail", REAL, TAIL(129280)},
    {"draws/samples_of_a_request", SMALL, PAIRS(.second = {.sample = 1}, .step = {.position = 1})},
    {"draws/neighbouring_samples", SMALL, PAIRS(.second = {.sample = 1}, .step = {.sample = 2})},
    {"draws/neighbouring_positions", SMALL, PAIRS(.second = {.position = 1}, .step = {.position = 2})},
    {"draws/neighbouring_seeds", SMALL, PAIRS(.second = {.seed = 1}, .step = {.seed = 2})},
    {"draws/seed_for_sample", SMALL, PAIRS({.seed = 1}, {.sample = 1}, .step = {.position = 1})},
    {"draws/position_for_sample", SMALL, PAIRS({.position = 1}, {.sample = 1}, .step = {.seed = 1})})
// clang-format on
