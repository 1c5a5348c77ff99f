/* Which long prompt a group of ranks runs together: that of its oldest request, to the end.
 *
 * Only the last few thousand rows of a prompt go through the decoder. They get a step of their own,
 * so that they are spread over the ranks like any others, and no row has to move between layers.
 * The owner runs the last token itself, as it does the tokens that follow.
 */
#include "base/numbers.h"
#include "engine/engine.h"

static fb_sequence *oldest_to_share(const fb_scheduler *scheduler)
{
    fb_sequence *sequence;

    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (sequence->state == FB_SEQUENCE_READY && !fb_sequence_is_decoding(sequence) &&
            fb_scheduler_shares(scheduler, sequence))
            return sequence;
    return NULL;
}

static int32_t page_floor(int32_t position)
{
    return position / FB_PAGE_TOKENS * FB_PAGE_TOKENS;
}

static int32_t end_of_span(const fb_engine *engine, const fb_sequence *sequence, int32_t most_rows)
{
    int32_t goal = fb_sequence_goal(sequence), exact_from = fb_prefix_exact_from(sequence);
    int32_t decoder = page_floor(fb_model_decoder_from(engine->model, exact_from));
    int32_t end =
        goal - exact_from > FB_SHARED_EXACT_PAGES * FB_PAGE_TOKENS ? exact_from + 1 : goal;

    if (sequence->computed < decoder)
        end = decoder;
    return FB_MIN(end, page_floor(sequence->computed) + most_rows);
}

void fb_sharing_take_turns(fb_engine *engine)
{
    fb_scheduler *scheduler = &engine->scheduler;
    fb_rank *rank = engine->layout.limits.rank;
    fb_sequence *sequence = oldest_to_share(scheduler);
    const fb_sample *sample = fb_sample_of(sequence);
    uint64_t mine = sequence ? sample->job->id * FB_MAX_SAMPLES + sample->index : UINT64_MAX;
    uint64_t oldest = UINT64_MAX;

    engine->wishes[rank->index] = mine;
    if (fb_rank_share(rank, engine->wishes, sizeof mine))
        for (int32_t other = rank->group.first; fb_range_has(rank->group, other); other++)
            oldest = FB_MIN(oldest, engine->wishes[other]);
    scheduler->lent_rows = oldest < UINT64_MAX ? fb_lent_rows(&engine->layout.limits) : 0;
    scheduler->shared.sequence = mine == oldest ? sequence : NULL;
    if (!scheduler->shared.sequence)
        return;
    scheduler->shared.key = mine;
    scheduler->shared.first = sequence->computed;
    scheduler->shared.count =
        end_of_span(engine, sequence, rank->group.count * scheduler->lent_rows) -
        sequence->computed;
}
