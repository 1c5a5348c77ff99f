/* The tokens that each row may choose: its constraint's, and before min_tokens, none that stop. */
#pragma once

#include <pthread.h>

#include "base/gang.h"
#include "engine/job.h"

typedef struct {
    const fb_codec *codec;
    int32_t vocab_size;
    fb_gang *gang;
    fb_grammar_cache *grammars;
    pthread_mutex_t index_lock;
    fb_token_index *index; /* Made for the first constraint. */

    /* The step's. */
    fb_sample **samples;
    int32_t sample_count;
    fb_sample_row *rows;
    uint32_t *words;
    _Atomic int32_t count;
} fb_masks;

/* The masks must be destroyed even on failure. */
fb_status fb_masks_init(fb_masks *masks, const fb_codec *codec, int32_t vocab_size, int32_t rows,
                        fb_gang *gang, fb_error *err);
void fb_masks_destroy(fb_masks *masks); /* Accepts zeroed masks. */

/* Compiles the request's constraint, if any, and gives the job's samples their matchers. Any thread
 * may call it while steps go on. */
fb_status fb_masks_constrain(fb_masks *masks, const fb_request *request, fb_job *job,
                             fb_error *err);

/* Adds a sample that chooses a token in this step. */
void fb_masks_add(fb_masks *masks, fb_sample *sample);

/* Makes the added samples' masks, and sets their rows' `mask` and their `failing_row`. Returns how
 * many masks `words` holds. */
int32_t fb_masks_make(fb_masks *masks, fb_sample_row *rows);
