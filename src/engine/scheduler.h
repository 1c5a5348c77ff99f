/* Chooses each step's rows. Plain logic, with no device, clock or I/O, so a simulation can drive
 * it.
 *
 * Sequences start in order of arrival, when their pages fit. Each step takes every decoding
 * sequence, and fills up with prompt chunks. When pages run out, the youngest goes back to wait.
 * Window pages never run out: each place owns two, and a span that needs more is cut to the spare.
 */
#pragma once

#include "engine/prefix.h"
#include "model/model.h"

typedef struct {
    fb_prefix_cache cache;
    fb_model_limits limits;
    int32_t max_image_tokens; /* The model's step_image_tokens. */
    bool awaits_images;       /* The model has no encoder: others supply the embeddings. */
    bool skip_prompts; /* For benchmarks: take whatever the pages hold for a prompt's entries. */

    /* A longer prompt than this, unless it is 0, runs only when the rank's group shares it. */
    int32_t longest_unshared;
    /* For the next step: the rows that are the group's, and this rank's span if it has the turn. */
    int32_t lent_rows;
    struct {
        fb_sequence *sequence;
        uint64_t key;
        int32_t first, count;
    } shared;

    fb_sequence_list waiting, running; /* Oldest first. */
    int32_t waiting_count, running_count;
    uint64_t preemptions;

    /* The step that was planned last. */
    fb_span *spans;
    fb_sequence **members;
    int32_t span_count, rows, logit_rows;
    int32_t decode_rows; /* The rows that are not of prompts. */

    int32_t load, image_tokens,
        spare_windows; /* What the step being planned has used, and has left. */
} fb_scheduler;

/* The window pages that this many places own, and the fewest that let prompts advance. */
#define FB_OWNED_WINDOWS(places) (2 * (places))
#define FB_MIN_WINDOWS(places) (FB_OWNED_WINDOWS(places) + 1)

/* The device must have pages for the longest sequence, and FB_MIN_WINDOWS(limits->spans).
 * False without memory; the scheduler must still be destroyed. It may not be moved. */
bool fb_scheduler_init(fb_scheduler *scheduler, const fb_prefix_cache *cache,
                       const fb_model_limits *limits);
void fb_scheduler_destroy(fb_scheduler *scheduler); /* Accepts a zeroed one. */

/* Moves blocks between the tiers. Call it after each plan, while that step runs. */
void fb_scheduler_tend(fb_scheduler *scheduler);

/* The calls below are made between steps. Sequences are borrowed until they are removed. */

void fb_scheduler_add(fb_scheduler *scheduler, fb_sequence *sequence);
void fb_scheduler_remove(fb_scheduler *scheduler, fb_sequence *sequence); /* Even if it is out. */

/* Plans a step. It is empty if all sequences are waiting for the tiers. A span with the last token
 * has as many of the sequence's drafts as fit, and draft_count is lowered to that. */
void fb_scheduler_plan(fb_scheduler *scheduler);

/* Records that the sequence has run the positions below `computed`, all of which are among its
 * `length` tokens, and drops its drafts. Call it for each member of a step. */
void fb_scheduler_advance(fb_scheduler *scheduler, fb_sequence *sequence, int32_t computed);

/* Lends the drafter window pages for `count` positions from `computed` on, if there are some to
 * spare. They are taken back when the next step is planned. */
bool fb_scheduler_lend_windows(fb_scheduler *scheduler, fb_sequence *sequence, int32_t count);

/* Whether a sequence that is ready leaves its prompt to the group. */
static inline bool fb_scheduler_shares(const fb_scheduler *scheduler, const fb_sequence *sequence)
{
    return scheduler->longest_unshared > 0 &&
           sequence->length - sequence->held.cached > scheduler->longest_unshared &&
           sequence->image_count == 0 && !fb_sequence_is_scoring(sequence);
}

static inline bool fb_sequence_is_decoding(const fb_sequence *sequence)
{
    return sequence->state == FB_SEQUENCE_READY && sequence->computed == sequence->length - 1;
}
