/* EPLB on synthetic routing: 384 experts, of which a tenth take half the rows.
 *
 * The favourites drift. At any time several are fading while others rise, so that all are replaced
 * in TURNOVER_STEPS. A layer is revised every 43 steps, as the release's are, from the load that
 * was read a step before; and it is judged on steps drawn afresh, at a random time until the next.
 */
#include <math.h>

#include "backend/dummy.h"
#include "base/numbers.h"
#include "base/system.h"
#include "check.h"
#include "cluster/placement.h"

enum { EXPERTS = 384, FAVOURITES = 38, TOP = 6, ROWS = 384, ROUND_STEPS = 43 };
enum { TURNOVER_STEPS = 7600, FADING_AT_ONCE = 10, WARM_ROUNDS = 20, ROUNDS = 200 };

static uint64_t draws;
static int32_t order[EXPERTS]; /* In which experts come into favour. */
static int32_t tickets[EXPERTS * FB_TICKETS];

static double uniform(void)
{
    return ((double)(fb_dummy_hash(7, draws++) >> 11) + 0.5) / 0x1p53;
}

static double normal(void)
{
    return sqrt(-2 * log(uniform())) * cos(2 * M_PI * uniform());
}

static void shuffle_favour(void)
{
    for (int32_t i = 0; i < EXPERTS; i++) {
        int32_t other = (int32_t)(uniform() * (i + 1));

        order[i] = order[other];
        order[other] = i;
    }
}

/* Each expert's share of the pairs. */
static void popularity(double step, double turnover, double shares[EXPERTS])
{
    double head = step / turnover * FAVOURITES, cold = 0.5 / (EXPERTS - FAVOURITES);

    for (int32_t i = 0; i < EXPERTS; i++) {
        double age = fmod(head - i + 100 * EXPERTS, EXPERTS);
        double favour = fmin(fmin(age, FAVOURITES + FADING_AT_ONCE - age) / FADING_AT_ONCE, 1);

        shares[order[i]] = cold + fmax(favour, 0) * (0.5 / FAVOURITES - cold);
    }
}

/* A count of rare events has its mean for a variance. */
static void record(fb_placement *placement, const double shares[EXPERTS], int32_t rows)
{
    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        double mean = shares[expert] * rows * TOP * placement->ranks * ROUND_STEPS;

        placement->load[expert] = (float)(fmax(mean + sqrt(mean) * normal(), 0) / ROUND_STEPS);
    }
}

/* Routes a step row by row, through the tickets. Returns the busiest rank's load over the mean. */
static double run_step(int32_t ranks, const double shares[EXPERTS])
{
    enum { LOTS = 1 << 16 };
    static int16_t lots[LOTS];
    int32_t loads[FB_MAX_RANKS] = {0}, most = 0;
    double sum = 0;

    for (int32_t expert = 0, lot = 0; expert < EXPERTS; expert++)
        for (sum += shares[expert]; lot < FB_MIN(lround(sum * LOTS), LOTS); lot++)
            lots[lot] = (int16_t)expert;
    for (int32_t pair = 0; pair < ranks * ROWS * TOP; pair++)
        loads[fb_address_rank(
            fb_ticket(tickets, lots[fb_dummy_hash(7, draws++) % LOTS], pair / TOP))]++;
    for (int32_t rank = 0; rank < ranks; rank++)
        most = FB_MAX(most, loads[rank]);
    return (double)most / (ROWS * TOP);
}

/* Follows the moves in `held`, and checks that every ticket leads to its expert. */
static void check_moves(const fb_placement *placement, const fb_move *moves, int32_t count,
                        int32_t held[FB_MAX_RANKS][EXPERTS])
{
    uint64_t senders = 0, receivers = 0;

    for (int32_t expert = 0; expert < EXPERTS; expert++) {
        int32_t home = fb_home_rank(placement, expert);

        held[home][expert - fb_home_experts(placement, home).first] = expert;
    }
    for (const fb_move *move = moves; move < moves + count; move++) {
        assert_false(senders >> move->from & 1 || receivers >> move->to & 1);
        senders |= (uint64_t)1 << move->from;
        receivers |= (uint64_t)1 << move->to;
        held[move->to][move->to_slot] = held[move->from][move->from_slot];
        assert_false(placement->fixed[held[move->to][move->to_slot]]);
    }
    for (int32_t i = 0; i < EXPERTS * FB_TICKETS; i++)
        if (held[fb_address_rank(tickets[i])][fb_address_index(tickets[i])] != i / FB_TICKETS)
            fail_msg("a ticket of expert %d leads elsewhere", i / FB_TICKETS);
}

typedef struct {
    double imbalance, moves_a_round;
} outcome;

static outcome simulate(int32_t ranks, int32_t spares, double turnover, int32_t rows)
{
    static int32_t held[FB_MAX_RANKS][EXPERTS];
    double shares[EXPERTS], seconds = 0;
    fb_move moves[FB_MAX_RANKS];
    fb_placement placement;
    outcome mean = {0};

    memset(held, -1, sizeof held);
    shuffle_favour();
    assert_true(fb_placement_init(&placement, EXPERTS, ranks, spares));
    placement.fixed[order[0]] = ranks < FB_MAX_RANKS;
    for (int32_t round = 0; round < WARM_ROUNDS + ROUNDS; round++) {
        popularity((round + 0.5) * ROUND_STEPS, turnover, shares);
        record(&placement, shares, rows);
        seconds -= fb_system_seconds();

        int32_t count = fb_placement_revise(&placement, moves);

        fb_placement_deal(&placement, tickets);
        seconds += fb_system_seconds();
        check_moves(&placement, moves, count, held);
        if (round < WARM_ROUNDS)
            continue;
        popularity((round + 1 + uniform()) * ROUND_STEPS + 1, turnover, shares);
        mean.imbalance += run_step(ranks, shares) / ROUNDS;
        mean.moves_a_round += (double)count / ROUNDS;
    }
    fb_placement_destroy(&placement);
    print_message("%2d ranks, %d spare, turnover in %.0f steps: busiest %.3f of the mean, "
                  "%.2f moves and %.0f us a revision\n",
                  ranks, spares, turnover, mean.imbalance, mean.moves_a_round,
                  1e6 * seconds / (WARM_ROUNDS + ROUNDS));
    return mean;
}

static void the_busiest_rank_stays_near_the_mean(void **state)
{
    (void)state;
    assert_true(simulate(8, 0, TURNOVER_STEPS, ROWS).imbalance > 1.15);
    assert_true(simulate(8, 4, TURNOVER_STEPS, ROWS).imbalance <= 1.05);
    assert_true(simulate(64, 0, TURNOVER_STEPS, ROWS).imbalance > 1.8);
    assert_true(simulate(64, 1, TURNOVER_STEPS, ROWS).imbalance <= 1.09);
}

static void a_faster_drift_is_still_followed(void **state)
{
    (void)state;
    assert_true(simulate(8, 4, TURNOVER_STEPS / 4.0, ROWS).imbalance <= 1.1);
    assert_true(simulate(64, 1, TURNOVER_STEPS / 4.0, ROWS).imbalance <= 1.25);
}

static void nothing_moves_without_a_gain(void **state)
{
    (void)state;
    assert_true(simulate(8, 4, INFINITY, ROWS).moves_a_round < 0.05);
    assert_true(simulate(7, 4, TURNOVER_STEPS, 16).moves_a_round == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_busiest_rank_stays_near_the_mean),
        cmocka_unit_test(a_faster_drift_is_still_followed),
        cmocka_unit_test(nothing_moves_without_a_gain),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
