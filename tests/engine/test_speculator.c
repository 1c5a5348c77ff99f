/* The scheduler of drafts against each fixed length, on simulated costs and acceptance. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "check.h"
#include "cli/bench.h"
#include "engine/speculation.h"

enum { BLOCK = 5, MOST_USERS = 256, WARMUP = 32, STEPS = 256 };

typedef struct {
    double (*step_ms)(int32_t rows), (*draft_ms)(int32_t sequences);
} machine;

/* Shaped like a GPU's: experts are read as rows come to hit them, and then arithmetic takes over,
 * in whole tiles. */
static double gpu_step_ms(int32_t rows)
{
    int32_t tiled = FB_ROUND_UP(rows, 64);

    return 3.4 + 12.5 * (1 - pow(0.875, rows)) + 0.012 * rows + 0.028 * fmax(tiled - 256, 0);
}

static double gpu_draft_ms(int32_t sequences)
{
    return 1.1 + 0.6 * (1 - pow(0.35, sequences)) + 0.02 * sequences;
}

static double cpu_step_ms(int32_t rows)
{
    return 10 + 30 * rows;
}

static double cpu_draft_ms(int32_t sequences)
{
    return 20 * sequences;
}

/* Expected tokens a second. `bias` is added to every confidence. */
static double rate_of(machine costs, bench_load load, int32_t count, int32_t drafts, float bias)
{
    static bench_user users[MOST_USERS];
    static fb_proposal proposals[MOST_USERS], *list[MOST_USERS];
    bench_round *rounds = bench_draw_rounds(load, users, count, FB_MAX(STEPS / count, 16));
    fb_speculator speculator = {0};
    double tokens = 0, ms = 0;
    uint64_t noise = 0;

    assert_non_null(rounds);
    for (int32_t step = -WARMUP; step < STEPS; step++) {
        bool drafting = drafts < 0 ? fb_speculator_should_draft(&speculator) : drafts > 0;
        int32_t rows = count;

        if (step == 0)
            tokens = ms = 0;
        for (int32_t i = 0; drafting && i < count; i++) {
            list[i] = &proposals[i];
            *list[i] = (fb_proposal){.length = BLOCK, .chosen = drafts};
            bench_revise(&users[i], 0, BLOCK, NULL, list[i]->confidences);
            for (int32_t position = 0; position < BLOCK; position++)
                list[i]->confidences[position] += bias;
        }
        if (drafting) {
            ms += costs.draft_ms(count);
            fb_costs_record(&speculator.draft_costs, count, costs.draft_ms(count) / 1000);
        }
        if (drafting && drafts < 0)
            fb_speculator_choose(&speculator, list, count, count, count * (1 + BLOCK));
        for (int32_t i = 0; drafting && i < count; i++) {
            int32_t chosen = list[i]->chosen, right, accepted;

            users[i].luck = 0;
            right = bench_accept(&users[i], chosen);
            accepted = FB_MIN(right, chosen);
            for (int32_t position = 0; position < FB_MIN(accepted + 1, BLOCK); position++)
                fb_speculator_observe(&speculator, position, list[i]->confidences[position],
                                      position < right);
            tokens += accepted - users[i].luck;
            rows += chosen;
        }

        /* A step in twenty is held up, and all are a little uneven. */
        double jitter = 1 + 0.02 * bench_random(&noise) + (bench_random(&noise) < 0.05);

        fb_costs_record(&speculator.step_costs, rows, costs.step_ms(rows) * jitter / 1000);
        tokens += count;
        ms += costs.step_ms(rows);
    }
    free(rounds);
    return 1000 * tokens / ms;
}

static double gain_over_fixed(machine costs, bench_load load, int32_t count, float bias)
{
    double best = 0;

    for (int32_t drafts = 0; drafts <= BLOCK; drafts++)
        best = fmax(best, rate_of(costs, load, count, drafts, 0));
    return rate_of(costs, load, count, BENCH_SCHEDULED, bias) / best - 1;
}

static void it_keeps_up_with_the_best_fixed_length(void **state)
{
    static const int32_t counts[] = {1, 16, 128, MOST_USERS};
    double least = INFINITY, most_on_mixed = 0;

    (void)state;
    for (bench_load load = BENCH_HIGH; load <= BENCH_MIXED; load++)
        for (size_t i = 0; i < FB_COUNT(counts); i++) {
            double gain = gain_over_fixed((machine){gpu_step_ms, gpu_draft_ms}, load, counts[i], 0);

            print_message("%s, %d users: %+.1f%%\n", bench_load_names[load], counts[i], 100 * gain);
            least = fmin(least, gain);
            most_on_mixed = load == BENCH_MIXED ? fmax(most_on_mixed, gain) : most_on_mixed;
        }
    assert_true(least > -0.03);
    assert_true(most_on_mixed > 0.05);
}

static void it_corrects_confidences_by_what_is_accepted(void **state)
{
    const machine gpu = {gpu_step_ms, gpu_draft_ms};

    (void)state;
    for (int bias = -4; bias <= 4; bias += 8) {
        assert_true(gain_over_fixed(gpu, BENCH_MIXED, 128, (float)bias) > 0);
        assert_true(gain_over_fixed(gpu, BENCH_PUBLISHED, 1, (float)bias) > -0.03);
    }
}

static void the_drafter_rests_where_it_does_not_pay(void **state)
{
    (void)state;
    assert_true(gain_over_fixed((machine){cpu_step_ms, cpu_draft_ms}, BENCH_LOW, 4, 0) > -0.03);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_keeps_up_with_the_best_fixed_length),
        cmocka_unit_test(it_corrects_confidences_by_what_is_accepted),
        cmocka_unit_test(the_drafter_rests_where_it_does_not_pay),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
