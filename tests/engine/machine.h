/* A simulated device, model and store for the scheduler, driven by one seed.
 *
 * A page holds a fingerprint of the tokens behind each position, and a window page also how many
 * layers of that position are right. The model fails the test when a result rests on anything
 * wrong. Copies and reads end late, and the store loses entries.
 */
#pragma once

#include "engine/scheduler.h"

typedef struct {
    int32_t layers, last_source; /* No layers means no windows, as in a dense model. */
    int32_t pages, windows, host_blocks;
    bool caching, store;
    int32_t fault_percent;
    fb_model_limits limits;
} machine_spec;

typedef struct machine machine;

machine *machine_open(const machine_spec *spec, uint64_t seed);
void machine_close(machine *m);

fb_scheduler *machine_scheduler(machine *m);
uint32_t machine_random(machine *m, uint32_t below);

/* Plans a step and runs its spans. The caller then advances the members. */
void machine_step(machine *m);

/* Every block's holders are exactly the sequences and the I/O that name it. */
void machine_audit(const machine *m);
