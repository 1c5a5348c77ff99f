/* The sampler's operation: from a row of logits to a token and its log-probabilities.
 *
 * In order: bias, penalties, mask, temperature, top-k, top-p (summing integers), min-p; then the
 * largest sum of logit and Gumbel noise wins. The noise depends only on (seed, sample, position,
 * token), so a drafter that shares it is right exactly when it names the same token.
 */
#pragma once

#include "backend/tensor.h"
#include "finback.h"

/* What one token's logit gets. A row's list names a token at most once. */
typedef struct {
    int32_t token;
    int32_t generated; /* How often the answer holds it. */
    int32_t in_prompt; /* The repetition penalty alone counts the prompt too. */
    float bias;        /* -INFINITY bans it. */
} fb_adjustment;

typedef struct {
    uint64_t seed;
    int32_t sample, position; /* The position of the token being chosen. */
    float temperature;        /* 0 is greedy. */
    int32_t top_k;            /* 0 is off. */
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int32_t first_adjustment, adjustment_count;
    int32_t first_recent,
        recent_count;     /* Drafts that count as generated, beyond the adjustments. */
    int32_t mask;         /* Its index, or -1. */
    int32_t target;       /* If not -1, score this token instead of choosing one. */
    int32_t top_logprobs; /* -1: no log-probabilities at all. */
} fb_sample_row;

/* Its token is -1 if no token was allowed, or a logit was NaN. */
typedef fb_logprobs fb_sample_result;

typedef struct {
    int32_t rows;
    fb_tensor logits, add;   /* FB_F32; the sum is sampled. add may be left out; both may change. */
    bool processed_logprobs; /* Report the filtered distribution, not the model's own. */
    const fb_sample_row *host_settings, *settings;
    const fb_adjustment *adjustments;
    const int32_t *recent; /* A row's i-th is recent[first_recent + i * recent_stride]. */
    int32_t recent_stride;
    const uint32_t *masks;     /* [masks, ceil(vocabulary / 32)]; a set bit allows its token */
    int32_t *tokens;           /* [rows], always valid ids; may be NULL */
    fb_sample_result *results; /* [rows]; may be NULL */
} fb_sample_op;
