#include "engine/masks.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"

#define GRAMMAR_CACHE_BYTES ((size_t)256 << 20)
#define PARALLEL_FROM_SAMPLES 4

static size_t words_of(const fb_masks *masks)
{
    return FB_CEIL_DIV(masks->vocab_size, 32);
}

fb_status fb_masks_init(fb_masks *masks, const fb_codec *codec, int32_t vocab_size, int32_t rows,
                        fb_gang *gang, fb_error *err)
{
    *masks = (fb_masks){.codec = codec,
                        .vocab_size = vocab_size,
                        .gang = gang,
                        .index_lock = PTHREAD_MUTEX_INITIALIZER};
    masks->samples = calloc(rows, sizeof *masks->samples);
    masks->words = calloc(rows * words_of(masks), sizeof *masks->words);
    if (!masks->samples || !masks->words)
        return fb_fail(err, FB_NO_MEMORY, "no memory for %d token masks", rows);
    return fb_grammar_cache_create(GRAMMAR_CACHE_BYTES, &masks->grammars, err);
}

void fb_masks_destroy(fb_masks *masks)
{
    fb_grammar_cache_free(masks->grammars);
    fb_token_index_free(masks->index);
    free(masks->samples);
    free(masks->words);
}

/* Setting a request up. */

static fb_status require_index(fb_masks *masks, fb_error *err)
{
    const fb_codec *codec = masks->codec;
    fb_status status = fb_codec_require(codec, err);

    pthread_mutex_lock(&masks->index_lock);
    if (status == FB_OK && !masks->index)
        status =
            fb_token_index_from_tokenizer(codec->tokenizer, masks->vocab_size, codec->end_tokens,
                                          codec->end_count, &masks->index, err);
    pthread_mutex_unlock(&masks->index_lock);
    return status;
}

static fb_match_start start_of(fb_phase phase)
{
    return phase == FB_PHASE_REASONING ? FB_MATCH_FROM_REASONING
           : phase == FB_PHASE_OPENING ? FB_MATCH_FROM_OPENING
           : phase == FB_PHASE_CALLS   ? FB_MATCH_FROM_CALLS
                                       : FB_MATCH_FROM_CONTENT;
}

fb_status fb_masks_constrain(fb_masks *masks, const fb_request *request, fb_job *job, fb_error *err)
{
    const fb_constraint *constraint = &request->constraint;
    fb_grammar *grammar;
    fb_status status;

    if (constraint->answer == FB_ANSWER_FREE && !constraint->tool_count &&
        !constraint->call_required)
        return FB_OK;
    FB_TRY(fb_grammar_cache_compile(masks->grammars, constraint, &grammar, err));
    status = require_index(masks, err);
    for (int32_t i = 0; status == FB_OK && i < job->sample_count; i++)
        status = fb_matcher_create(grammar, masks->index, start_of(request->format.start),
                                   &job->samples[i].matcher, err);
    fb_grammar_release(grammar);
    return status;
}

/* A step. */

static bool is_too_short(const fb_job *job, int32_t position)
{
    return position < job->min_length && job->stop_token_count > 0;
}

void fb_masks_add(fb_masks *masks, fb_sample *sample)
{
    sample->failing_row = FB_NO_ROW;
    if (sample->matcher || is_too_short(sample->job, sample->sequence.length))
        masks->samples[masks->sample_count++] = sample;
}

/* Bans the stop tokens, unless the constraint leaves nothing else. */
static void ban_stops(const fb_masks *masks, const fb_job *job, uint32_t *mask)
{
    bool has_others = false;

    for (int32_t token = 0; token < masks->vocab_size && !has_others; token++) {
        if (mask[token / 32] == 0)
            token |= 31;
        else
            has_others = mask[token / 32] >> token % 32 & 1 && !fb_job_stops_at(job, token);
    }
    for (int32_t i = 0; has_others && i < job->stop_token_count; i++)
        mask[job->stop_tokens[i] / 32] &= ~(1u << job->stop_tokens[i] % 32);
}

static fb_status mask_row(fb_masks *masks, fb_sample *sample, fb_sample_row *row)
{
    bool constrained = sample->matcher && !fb_matcher_allows_all(sample->matcher);
    bool too_short = is_too_short(sample->job, row->position);

    if (!constrained && !too_short)
        return FB_OK;
    row->mask = masks->count++;

    uint32_t *mask = masks->words + row->mask * words_of(masks);

    if (constrained)
        FB_TRY(fb_matcher_fill_mask(sample->matcher, mask, &sample->error));
    else
        memset(mask, 0xFF, words_of(masks) * sizeof *mask);
    if (too_short)
        ban_stops(masks, sample->job, mask);
    return FB_OK;
}

/* An end token that did not end the sample was ignored, so the matcher does not see it either. */
static bool is_matched(const fb_masks *masks, const fb_sample *sample, int32_t token)
{
    return sample->matcher && !fb_codec_ends(masks->codec, token);
}

static fb_status catch_up(const fb_masks *masks, fb_sample *sample)
{
    for (; sample->matched < sample->sequence.length; sample->matched++) {
        int32_t token = sample->sequence.tokens[sample->matched];
        bool allowed;

        if (is_matched(masks, sample, token))
            FB_TRY(fb_matcher_accept(sample->matcher, token, &allowed, &sample->error));
    }
    return FB_OK;
}

/* A draft that the constraint forbids cannot be sampled, so the rows after it do not matter. */
static void mask_sample(void *context, int64_t index, int32_t thread)
{
    fb_masks *masks = context;
    fb_sample *sample = masks->samples[index];
    const int32_t *drafts = sample->sequence.tokens + sample->sequence.length;
    int32_t row = 0, taken = 0;
    fb_status status = catch_up(masks, sample);

    (void)thread;
    for (bool allowed = true; status == FB_OK && allowed; row++) {
        status = mask_row(masks, sample, &masks->rows[sample->first_row + row]);
        if (status != FB_OK || row == sample->sequence.draft_count)
            break;
        if (is_matched(masks, sample, drafts[row])) {
            status = fb_matcher_accept(sample->matcher, drafts[row], &allowed, &sample->error);
            taken += status == FB_OK && allowed;
        }
    }
    if (taken > 0)
        fb_matcher_rollback(sample->matcher, taken);
    sample->status = status;
    sample->failing_row = status == FB_OK ? FB_NO_ROW : row;
}

int32_t fb_masks_make(fb_masks *masks, fb_sample_row *rows)
{
    int32_t count = masks->sample_count;

    masks->sample_count = 0;
    masks->count = 0;
    masks->rows = rows;
    fb_gang_run(masks->gang, mask_sample, masks, count, count >= PARALLEL_FROM_SAMPLES);
    return masks->count;
}
