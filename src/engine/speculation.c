#include "engine/speculation.h"

#include <math.h>

#include "base/numbers.h"

enum {
    COST_LIFETIME = 1024, /* In records. Contexts grow, so an old cost is measured again. */
    RANKS = 128,          /* Survivals are sorted this finely. */
    FIRST_REST = 8,       /* In steps. */
    LONGEST_REST = 128,
    TRIAL_ROUNDS = 12, /* The first steps of each size are slow, and say little. */
};

/* One bucket for each count up to 16, then eight an octave. */
static int32_t bucket_of(int32_t count)
{
    int32_t shift = FB_MAX(28 - __builtin_clz(count), 0);

    return FB_MIN(8 * shift + (count >> shift), FB_COST_BUCKETS - 1);
}

static bool is_known(const fb_costs *costs, int32_t bucket)
{
    return costs->buckets[bucket].samples > 0 &&
           costs->records - costs->buckets[bucket].updated < COST_LIFETIME;
}

void fb_costs_record(fb_costs *costs, int32_t count, double seconds)
{
    int32_t index = bucket_of(count);
    __typeof__(&costs->buckets[0]) bucket = &costs->buckets[index];

    if (!is_known(costs, index))
        bucket->samples = 0;
    /* Noise only ever adds time, so the first samples keep the least, and later ones are capped. */
    if (bucket->samples == 0 || (bucket->samples < 3 && seconds < bucket->seconds)) {
        bucket->count = count;
        bucket->seconds = seconds;
    } else if (bucket->samples >= 3) {
        bucket->count += (count - bucket->count) / 8;
        bucket->seconds += (fmin(seconds, 1.25 * bucket->seconds) - bucket->seconds) / 8;
    }
    bucket->samples = FB_MIN(bucket->samples + 1, 3);
    bucket->updated = costs->records++;
}

/* One sample may have been slow by chance. Taking a little off gets the size a second try. */
static double seconds_in(const fb_costs *costs, int32_t bucket)
{
    return costs->buckets[bucket].seconds * (costs->buckets[bucket].samples == 1 ? 0.97 : 1.0);
}

double fb_costs_estimate(const fb_costs *costs, int32_t count)
{
    int32_t below = bucket_of(count), above = below;

    while (below >= 0 && !(is_known(costs, below) && costs->buckets[below].count <= count))
        below--;
    while (above < FB_COST_BUCKETS &&
           !(is_known(costs, above) && costs->buckets[above].count > count))
        above++;
    if (above == FB_COST_BUCKETS)
        return below < 0 ? 0 : seconds_in(costs, below);

    double low_count = below < 0 ? 0 : costs->buckets[below].count;
    double low = below < 0 ? 0 : seconds_in(costs, below);

    return low + (seconds_in(costs, above) - low) * (count - low_count) /
                     (costs->buckets[above].count - low_count);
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

static void record_gain(fb_speculator *speculator, double gain)
{
    speculator->rounds = FB_MIN(speculator->rounds + 1, TRIAL_ROUNDS);
    speculator->gain += (gain - speculator->gain) / (speculator->next_rest > 0 ? 2 : 8);
    if (speculator->gain >= 0 || speculator->rounds < TRIAL_ROUNDS)
        speculator->next_rest = 0;
    else
        speculator->next_rest = FB_MIN(FB_MAX(2 * speculator->next_rest, FIRST_REST), LONGEST_REST);
    speculator->rest = speculator->next_rest;
}

void fb_speculator_choose(fb_speculator *speculator, fb_proposal *const *proposals, int32_t count,
                          int32_t rows, int32_t room)
{
    struct {
        int32_t drafts;
        float survivals;
    } ranks[RANKS] = {0};

    for (int32_t i = 0; i < count; i++) {
        float survival = 1;

        for (int32_t position = 0; position < proposals[i]->length; position++) {
            survival *= chance_of(speculator, position, proposals[i]->confidences[position]);

            int32_t rank = FB_MIN((int32_t)((1 - survival) * RANKS), RANKS - 1);

            proposals[i]->ranks[position] = rank;
            ranks[rank].drafts++;
            ranks[rank].survivals += survival;
        }
    }

    /* With nothing measured yet, every size costs the same. */
    double drafting = fb_costs_estimate(&speculator->draft_costs, count) + 1e-9;
    double plain = fb_costs_estimate(&speculator->step_costs, rows);
    double tokens = rows, best_rate = rows / (drafting + plain);
    int32_t drafts = 0, best_drafts = 0, best_rank = -1, in_best_rank = 0;

    for (int32_t rank = 0; rank < RANKS && drafts < room - rows; rank++) {
        int32_t taken = FB_MIN(ranks[rank].drafts, room - rows - drafts);

        if (taken == 0)
            continue;
        drafts += taken;
        tokens += ranks[rank].survivals * taken / ranks[rank].drafts;

        double rate =
            tokens / (drafting + fb_costs_estimate(&speculator->step_costs, rows + drafts));

        if (rate > best_rate) {
            best_rate = rate;
            best_drafts = drafts;
            best_rank = rank;
            in_best_rank = taken;
        }
    }

    for (int32_t i = 0; i < count; i++) {
        fb_proposal *proposal = proposals[i];

        proposal->chosen = 0;
        while (best_drafts > 0 && proposal->chosen < proposal->length &&
               (proposal->ranks[proposal->chosen] < best_rank ||
                (proposal->ranks[proposal->chosen] == best_rank && in_best_rank-- > 0)))
            proposal->chosen++;
    }
    if (plain > 0)
        record_gain(speculator, best_rate * plain / rows - 1);
}
