/* The sampler: a few passes over each row, and no sort. sampling.h has the definitions. */
#include "backend/cpu/operations.h"
#include "backend/cpu/ranks.h"
#include "base/error.h"
#include "base/numbers.h"

_Static_assert(3 * sizeof(float) * FB_MAX_VOCABULARY <= FB_CPU_SCRATCH_BYTES, "three rows fit");

/* Logits to values: bias, penalties and mask. */
static void adjust(const fb_sample_op *op, const fb_sample_row *row, const float *logits,
                   float *values)
{
    int32_t count = op->logits.cols;

    memcpy(values, logits, count * sizeof *values);
    /* Each starts from the logit, so a token's adjustment replaces what its drafts alone gave. */
    for (int32_t i = 0; i < row->recent_count; i++) {
        fb_adjustment none = {.token = op->recent[row->first_recent + i * op->recent_stride]};

        values[none.token] = fb_sample_adjust(op, row, none, logits[none.token]);
    }
    for (int32_t i = 0; i < row->adjustment_count; i++) {
        fb_adjustment adjustment = op->adjustments[row->first_adjustment + i];

        values[adjustment.token] = fb_sample_adjust(op, row, adjustment, logits[adjustment.token]);
    }
    if (row->mask >= 0) {
        const uint32_t *mask = op->masks + (int64_t)row->mask * FB_CEIL_DIV(count, 32);

        for (int32_t i = 0; i < count; i++)
            values[i] = fb_sample_allows(mask, i) ? values[i] : -INFINITY;
    }
}

static int32_t first_largest(const fb_cpu *cpu, const float *values, int32_t count)
{
    float largest = cpu->kernels->largest(values, count);
    int32_t index = 0;

    while (values[index] != largest)
        index++;
    return index;
}

/* Top-p over one row's values. */
typedef struct {
    uint32_t *weights;
    uint64_t target;
    int32_t *scratch;
} nucleus;

static void ban(const fb_cpu *cpu, const fb_sample_row *row, float *values, int32_t count,
                float best, const nucleus *top_p)
{
    uint64_t last =
        top_p ? fb_cpu_cut(values, top_p->weights, count, top_p->target, top_p->scratch) : 0;

    cpu->kernels->filter(values, count, last, best, fb_sample_sharpness(row),
                         fb_sample_least_exponent(row));
}

static int32_t race(const fb_cpu *cpu, const fb_sample_row *row, const float *values, int32_t count,
                    float best, float *scores)
{
    cpu->kernels->race(scores, values, count, best, fb_sample_sharpness(row), fb_noise_key(row));
    return first_largest(cpu, scores, count);
}

/* Draws from what top-k, top-p and min-p keep, and bans the rest if `whole`. Top-p's cut is slow,
 * and seldom needed: a token that wins without it, and is inside it, wins with it too. */
static int32_t draw(const fb_cpu *cpu, const fb_sample_row *row, float *values, int32_t count,
                    float best, bool whole, uint8_t *scratch)
{
    nucleus top_p = {.weights = fb_cpu_take(&scratch, count * sizeof *top_p.weights)};
    float sharpness = fb_sample_sharpness(row);
    int32_t token;

    top_p.scratch = (int32_t *)scratch;
    if (row->top_k > 0 && row->top_k < count)
        cpu->kernels->filter(values, count,
                             fb_cpu_cut(values, NULL, count, row->top_k, top_p.scratch), best,
                             sharpness, -INFINITY);
    if (row->top_p < 1)
        top_p.target = fb_sample_nucleus(
            row, cpu->kernels->weigh(top_p.weights, values, count, best, sharpness));
    if (whole || row->min_p > 0)
        ban(cpu, row, values, count, best, whole && row->top_p < 1 ? &top_p : NULL);
    token = race(cpu, row, values, count, best, (float *)scratch);
    if (whole || row->top_p >= 1 ||
        cpu->kernels->weight_above(top_p.weights, values, count, fb_rank(values[token], token)) <
            top_p.target)
        return token;
    ban(cpu, row, values, count, best, &top_p);
    return race(cpu, row, values, count, best, (float *)scratch);
}

static void report(const fb_cpu *cpu, const fb_sample_row *row, const float *values, int32_t count,
                   float sharpness, fb_sample_result *result)
{
    float best = cpu->kernels->largest(values, count);
    float offset = fb_log(cpu->kernels->partition(values, count, best, sharpness));
    uint64_t ranks[FB_MAX_TOP_LOGPROBS];

    result->logprob = fb_sample_exponent(values[result->token], best, sharpness) - offset;
    fb_cpu_top_list(values, count, row->top_logprobs, ranks);
    for (int32_t i = 0; i < row->top_logprobs && fb_rank_value(ranks[i]) > -INFINITY; i++) {
        result->top_tokens[i] = fb_rank_index(ranks[i]);
        result->top_logprobs[i] =
            fb_sample_exponent(fb_rank_value(ranks[i]), best, sharpness) - offset;
    }
}

/* Leaves the result as it is if there is nothing to choose from. */
static void sample(const fb_cpu *cpu, const fb_sample_op *op, const fb_sample_row *row,
                   const float *logits, fb_sample_result *result, uint8_t *scratch)
{
    int32_t count = op->logits.cols;
    float *values = fb_cpu_take(&scratch, count * sizeof *values);
    float sharpness = fb_sample_sharpness(row), best;
    bool processed = row->top_logprobs >= 0 && op->processed_logprobs;

    if (cpu->kernels->any_broken(logits, count))
        return;
    adjust(op, row, logits, values);
    best = cpu->kernels->largest(values, count);
    if (best == -INFINITY)
        return;
    if (row->temperature > 0 && (row->target < 0 || processed))
        result->token = draw(cpu, row, values, count, best, processed, scratch);
    else
        result->token = first_largest(cpu, values, count);
    if (row->target >= 0)
        result->token = row->target;

    if (processed)
        report(cpu, row, values, count, sharpness, result);
    else if (row->top_logprobs >= 0)
        report(cpu, row, logits, count, 1, result);
}

static void sample_row(const fb_cpu *cpu, const void *context, int64_t row, uint8_t *scratch)
{
    const fb_sample_op *op = context;
    float *logits = fb_cpu_row(op->logits, row);
    fb_sample_result result = {.token = -1};

    for (int i = 0; i < FB_MAX_TOP_LOGPROBS; i++) {
        result.top_tokens[i] = -1;
        result.top_logprobs[i] = -INFINITY;
    }
    if (op->add.data)
        cpu->kernels->add(logits, logits, fb_cpu_row(op->add, row), op->logits.cols);
    sample(cpu, op, &op->settings[row], logits, &result, scratch);
    if (op->tokens)
        op->tokens[row] = FB_MAX(result.token, 0);
    if (op->results)
        op->results[row] = result;
}

void fb_cpu_sample(fb_cpu *cpu, const fb_sample_op *op)
{
    if (op->logits.cols > FB_MAX_VOCABULARY)
        cpu->status = fb_fail(&cpu->error, FB_INVALID,
                              "the vocabulary has %d tokens, and at most %d are supported",
                              op->logits.cols, FB_MAX_VOCABULARY);
    else
        fb_cpu_run(cpu, sample_row, op, op->rows, (int64_t)op->rows * op->logits.cols * 256);
}
