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

/* Bans what top-k, top-p and min-p leave out. */
static void filter(const fb_cpu *cpu, const fb_sample_row *row, float *values, int32_t count,
                   float best, uint8_t *scratch)
{
    uint32_t *weights = fb_cpu_take(&scratch, count * sizeof *weights);
    float sharpness = fb_sample_sharpness(row);
    uint64_t last = 0;

    if (row->top_k > 0 && row->top_k < count) {
        last = fb_cpu_cut(values, NULL, count, row->top_k, (int32_t *)scratch);
        cpu->kernels->filter(values, count, last, best, sharpness, -INFINITY);
    }
    if (row->top_p < 1) {
        uint64_t total = cpu->kernels->weigh(weights, values, count, best, sharpness);

        last =
            fb_cpu_cut(values, weights, count, fb_sample_nucleus(row, total), (int32_t *)scratch);
    }
    cpu->kernels->filter(values, count, last, best, sharpness, fb_sample_least_exponent(row));
}

static int32_t first_largest(const fb_cpu *cpu, const float *values, int32_t count)
{
    float largest = cpu->kernels->largest(values, count);
    int32_t index = 0;

    while (values[index] != largest)
        index++;
    return index;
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

    if (cpu->kernels->any_broken(logits, count))
        return;
    adjust(op, row, logits, values);
    best = cpu->kernels->largest(values, count);
    if (best == -INFINITY)
        return;
    if (row->temperature > 0 && (row->target < 0 || op->processed_logprobs))
        filter(cpu, row, values, count, best, scratch);

    if (row->target >= 0) {
        result->token = row->target;
    } else if (row->temperature > 0) {
        cpu->kernels->race((float *)scratch, values, count, best, sharpness, fb_noise_key(row));
        result->token = first_largest(cpu, (float *)scratch, count);
    } else {
        result->token = first_largest(cpu, values, count);
    }

    if (row->top_logprobs >= 0 && op->processed_logprobs)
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
