/* Turns the tokens that samples have gained into text and outputs, while the device works. */
#pragma once

#include "engine/job.h"

typedef struct {
    fb_output *items;
    size_t count, capacity;
    fb_delta *deltas;
    size_t delta_count, delta_capacity;
    fb_buffer text;
} fb_outputs;

/* Makes room for a step of this many samples. False without memory; it must still be destroyed. */
bool fb_outputs_init(fb_outputs *outputs, int32_t samples);
void fb_outputs_destroy(fb_outputs *outputs); /* Accepts zeroed outputs. */

void fb_outputs_clear(fb_outputs *outputs);

/* Adds the sample's next output, or gives NULL without memory. A stop string finishes the sample
 * here, and the tokens after it are left out. */
const fb_output *fb_outputs_add(fb_outputs *outputs, fb_sample *sample);

/* Points the outputs at their deltas, which may have moved until now. */
void fb_outputs_seal(fb_outputs *outputs);
