/* Synthetic acceptance, since dummy weights accept nothing.
 *
 * A draft's chance is the sigmoid of three terms: its user's, its own and its position's. The last
 * is solved for, so that the mean survivals are exactly the load's.
 */
#include <math.h>
#include <stdlib.h>

#include "cli/bench.h"

#define USER_SPREAD 0.7      /* In logits, either way. */
#define DRAFT_DEVIATION 1.2  /* Likewise, */
#define CONFIDENCE_NOISE 0.5 /* and the error of what the scheduler sees. */

const char *const bench_load_names[] = {"published", "high", "low", "mixed", NULL};

/* DSpark's with thinking (3.51 tokens a step) and without (4.07), and a poor drafter's (1.64). */
static const double survivals[][FB_MAX_DRAFTS] = {
    [BENCH_PUBLISHED] = {0.81, 0.62, 0.47, 0.36, 0.25, 0.17, 0.12},
    [BENCH_HIGH] = {0.88, 0.74, 0.65, 0.46, 0.34, 0.25, 0.18},
    [BENCH_LOW] = {0.40, 0.15, 0.06, 0.02, 0.01, 0.004, 0.002},
};

static double normal(uint64_t *state)
{
    double radius = sqrt(-2 * log(bench_random(state)));

    return radius * cos(2 * M_PI * bench_random(state));
}

static double sigmoid(double logit)
{
    return 1 / (1 + exp(-logit));
}

static double survival_of(const bench_round *round, int32_t drafts)
{
    double survival = 1;

    for (int32_t i = 0; i < drafts; i++)
        survival *= round->chances[i];
    return survival;
}

/* Turns this position's logits, which `confidences` hold, into chances with the wanted survival. */
static void calibrate(bench_round *rounds, int32_t count, int32_t position, double wanted,
                      uint64_t *state)
{
    double low = -16, high = 16;

    while (high - low > 1e-3) {
        double offset = (low + high) / 2, sum = 0;

        for (bench_round *round = rounds; round < rounds + count; round++)
            sum += survival_of(round, position) * sigmoid(round->confidences[position] + offset);
        *(sum < wanted * count ? &low : &high) = offset;
    }
    for (bench_round *round = rounds; round < rounds + count; round++) {
        round->chances[position] = sigmoid(round->confidences[position] + low);
        round->confidences[position] += low + CONFIDENCE_NOISE * normal(state);
    }
}

/* `rounds` has `each` for one user, and then for the next. */
static void draw(bench_load load, bench_round *rounds, int32_t count, int32_t each, uint64_t *state)
{
    int32_t users = (count + each - 1) / each;

    for (int32_t i = 0; i < count; i++) {
        int32_t user = i / each;
        double shift = USER_SPREAD * ((2.0 * user + 1) / users - 1);

        for (int32_t position = 0; position < FB_MAX_DRAFTS; position++)
            rounds[i].confidences[position] = shift + DRAFT_DEVIATION * normal(state);
    }
    for (int32_t position = 0; position < FB_MAX_DRAFTS; position++)
        calibrate(rounds, count, position, survivals[load][position], state);
}

static double worth(const bench_round *round)
{
    return survival_of(round, 1) + survival_of(round, 3) + survival_of(round, 5);
}

static int compare_worths(const void *a, const void *b)
{
    double first = worth(*(bench_round *const *)a), second = worth(*(bench_round *const *)b);

    return (first > second) - (first < second);
}

/* Rounds that are alike get draws far apart, so that a short run has little luck either way. */
static bool spread_draws(bench_round *rounds, int32_t count)
{
    const double golden = (sqrt(5) - 1) / 2;
    bench_round **order = calloc(count, sizeof *order);

    if (!order)
        return false;
    for (int32_t i = 0; i < count; i++)
        order[i] = &rounds[i];
    qsort(order, count, sizeof *order, compare_worths);
    for (int32_t i = 0; i < count; i++)
        order[i]->draw = fmod(0.5 + i * golden, 1);
    free(order);
    return true;
}

/* A mixed load is half high and half low: by user, or for one user, by time. */
bench_round *bench_draw_rounds(bench_load load, bench_user *users, int32_t count, int32_t rounds)
{
    int32_t total = count * rounds, first = load == BENCH_MIXED ? total / 2 : total;
    bench_round *all = calloc(total, sizeof *all);
    uint64_t state = 0;

    if (!all)
        return NULL;
    draw(load == BENCH_MIXED ? BENCH_HIGH : load, all, first, rounds, &state);
    draw(BENCH_LOW, all + first, total - first, rounds, &state);
    if (!spread_draws(all, total)) {
        free(all);
        return NULL;
    }
    for (int32_t i = 0; i < count; i++)
        users[i] = (bench_user){.rounds = all + i * rounds, .round_count = rounds};
    return all;
}

void bench_revise(void *user, int32_t position, int32_t count, int32_t *drafts, float *confidences)
{
    bench_user *self = user;
    const bench_round *round = &self->rounds[self->drafted++ % self->round_count];

    (void)position, (void)drafts;
    for (int32_t i = 0; i < count; i++)
        confidences[i] = round->confidences[i];
}

int32_t bench_accept(void *user, int32_t verified)
{
    bench_user *self = user;
    const bench_round *round = &self->rounds[(self->drafted - 1) % self->round_count];
    double survival = 1;
    int32_t right = 0;

    for (int32_t i = 0; i < FB_MAX_DRAFTS; i++) {
        survival *= round->chances[i];
        right += survival > round->draw;
        if (i < verified)
            self->luck += (survival > round->draw) - survival;
    }
    return right;
}
