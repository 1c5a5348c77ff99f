#include "engine/speculation.h"

#include <math.h>

#include "base/numbers.h"

enum {
    COST_LIFETIME = 1024, /* In records. Contexts grow, so an old cost is measured again. */
    TRUSTED_SAMPLES = 2,  /* One may have been slow by chance. */
    RANKS = 128,          /* Survivals are sorted this finely. */
    FIRST_REST = 8,       /* In steps. */
    LONGEST_REST = 128,
    TRIAL_ROUNDS = 16, /* The first rounds try out sizes, and say little. */
};

#define RETRY_SHARE 0.005 /* Of the time, that trying a resting drafter again may waste. */
#define FADING 0.9
#define FADING_AT_REST 0.6

/* The ladder has every count up to 16, and then eight an octave. Kernels work in tiles, so the best
 * size is usually a round number, and those are all rungs. */
static int32_t rung_above(int32_t count)
{
    int32_t shift = count > 16 ? 28 - __builtin_clz(count - 1) : 0;

    return 8 * shift + ((count - 1) >> shift) + 1;
}

static int32_t count_at(int32_t rung)
{
    return rung <= 16 ? rung : (8 + rung % 8) << (rung / 8 - 1);
}

static int32_t samples_at(const fb_costs *costs, int32_t rung)
{
    return costs->records - costs->rungs[rung].updated < COST_LIFETIME ? costs->rungs[rung].samples
                                                                       : 0;
}

/* Noise only ever adds time, so a cost falls quickly and rises slowly. */
void fb_costs_record(fb_costs *costs, int32_t count, double seconds)
{
    int32_t rung = rung_above(count), samples = samples_at(costs, rung);
    double old = samples > 0 ? costs->rungs[rung].seconds : seconds;

    if (samples < TRUSTED_SAMPLES || seconds < 0.9 * old)
        costs->rungs[rung].seconds = fmin(seconds, old);
    else
        costs->rungs[rung].seconds = old + (fmin(seconds, 1.05 * old) - old) / 8;
    costs->rungs[rung].samples = FB_MIN(samples + 1, TRUSTED_SAMPLES);
    costs->rungs[rung].updated = costs->records++;
}

/* Interpolates. Outside what was measured it errs low, so that the range gets tried. */
static double estimate(const fb_costs *costs, int32_t rung)
{
    int32_t below = rung, above = rung;

    while (below > 0 && samples_at(costs, below) < TRUSTED_SAMPLES)
        below--;
    while (above < FB_COST_RUNGS && samples_at(costs, above) < TRUSTED_SAMPLES)
        above++;

    double low = costs->rungs[below].seconds;

    if (above == FB_COST_RUNGS || above == below)
        return low;
    return low + (costs->rungs[above].seconds - low) * (count_at(rung) - count_at(below)) /
                     (count_at(above) - count_at(below));
}

static float tame(float confidence)
{
    return fminf(fmaxf(confidence, -8), 8); /* NaN too. */
}

static float chance_of(const fb_speculator *speculator, int32_t position, float confidence)
{
    float logit = (1 + speculator->calibration[position].slope) * tame(confidence) +
                  speculator->calibration[position].offset;

    return 1 / (1 + expf(-logit));
}

/* Online logistic regression, quick at first and then steady. */
void fb_speculator_observe(fb_speculator *speculator, int32_t position, float confidence,
                           bool accepted)
{
    __typeof__(&speculator->calibration[0]) fit = &speculator->calibration[position];
    float error = (float)accepted - chance_of(speculator, position, confidence);
    float rate = 8.0f / (fit->seen + 16), x = tame(confidence);

    fit->offset += rate * error;
    fit->slope = fmaxf(fit->slope + rate * error * x / (4 + x * x), -1);
    fit->seen = FB_MIN(fit->seen + 1, 1000);
}

bool fb_speculator_should_draft(fb_speculator *speculator)
{
    if (speculator->rest == 0)
        return true;
    speculator->rest--;
    return false;
}

static void record_round(fb_speculator *speculator, double tokens, double cost)
{
    double fading = speculator->last_rest > 0 ? FADING_AT_REST : FADING;

    speculator->rounds = FB_MIN(speculator->rounds + 1, TRIAL_ROUNDS);
    if (speculator->rounds < TRIAL_ROUNDS)
        fading = FADING_AT_REST;
    speculator->tokens = fading * (speculator->tokens + tokens);
    speculator->cost = fading * (speculator->cost + cost);

    double loss = speculator->cost / speculator->tokens - 1;
    double rest = fmax(fmax(2 * speculator->last_rest, FIRST_REST), loss / RETRY_SHARE);
    bool pays = loss <= 0 || speculator->rounds < TRIAL_ROUNDS;

    speculator->rest = speculator->last_rest = pays ? 0 : (int32_t)fmin(rest, LONGEST_REST);
}

/* The drafts of all sequences, counted by survival from the highest down. */
typedef struct {
    struct {
        int32_t drafts;
        float survivals;
    } before[RANKS + 1];
} ranking;

static void rank_drafts(const fb_speculator *speculator, fb_proposal *const *proposals,
                        int32_t count, ranking *out)
{
    *out = (ranking){0};
    for (int32_t i = 0; i < count; i++) {
        float survival = 1;

        for (int32_t position = 0; position < proposals[i]->length; position++) {
            survival *= chance_of(speculator, position, proposals[i]->confidences[position]);

            int32_t rank = FB_MIN((int32_t)((1 - survival) * RANKS), RANKS - 1);

            proposals[i]->ranks[position] = rank;
            out->before[rank + 1].drafts++;
            out->before[rank + 1].survivals += survival;
        }
    }
    for (int32_t rank = 0; rank < RANKS; rank++) {
        out->before[rank + 1].drafts += out->before[rank].drafts;
        out->before[rank + 1].survivals += out->before[rank].survivals;
    }
}

/* The rank that holds the last of the best `drafts`. */
static int32_t last_rank(const ranking *ranks, int32_t drafts)
{
    int32_t rank = 0;

    while (ranks->before[rank + 1].drafts < drafts)
        rank++;
    return rank;
}

static double survivals_of_best(const ranking *ranks, int32_t drafts)
{
    const __typeof__(*ranks->before) *at = &ranks->before[last_rank(ranks, drafts)];
    double share = (double)(drafts - at[0].drafts) / FB_MAX(at[1].drafts - at[0].drafts, 1);

    return at[0].survivals + share * (at[1].survivals - at[0].survivals);
}

static void choose_best(const ranking *ranks, fb_proposal *const *proposals, int32_t count,
                        int32_t drafts)
{
    int32_t last = last_rank(ranks, drafts), in_last = drafts - ranks->before[last].drafts;

    for (int32_t i = 0; i < count; i++) {
        fb_proposal *proposal = proposals[i];

        proposal->chosen = 0;
        while (proposal->chosen < proposal->length &&
               (proposal->ranks[proposal->chosen] < last ||
                (proposal->ranks[proposal->chosen] == last && in_last-- > 0)))
            proposal->chosen++;
    }
}

/* The rate to raise is that of this step and the recent ones together. This step's own would spend
 * too much time on poor drafts, and too little on good ones. */
void fb_speculator_choose(fb_speculator *speculator, fb_proposal *const *proposals, int32_t count,
                          int32_t rows, int32_t room)
{
    double drafting = estimate(&speculator->draft_costs, rung_above(count));
    double plain = estimate(&speculator->step_costs, rung_above(rows));
    double best_rate = 0, best_tokens = 0, best_cost = 0;
    int32_t best_drafts = 0;
    ranking ranks;

    rank_drafts(speculator, proposals, count, &ranks);

    int32_t most = FB_MIN(ranks.before[RANKS].drafts, FB_MAX(room - rows, 0));

    for (int32_t rung = rung_above(rows); rung <= rung_above(rows + most); rung++) {
        int32_t drafts = FB_MIN(count_at(rung) - rows, most);
        double tokens = 1 + survivals_of_best(&ranks, drafts) / rows;
        double cost = plain > 0 ? (drafting + estimate(&speculator->step_costs, rung)) / plain : 1;
        double rate = (speculator->tokens + tokens) / (speculator->cost + cost);

        if (rate > best_rate) {
            best_rate = rate;
            best_tokens = tokens;
            best_cost = cost;
            best_drafts = drafts;
        }
    }
    choose_best(&ranks, proposals, count, best_drafts);
    record_round(speculator, best_tokens, best_cost);
}
