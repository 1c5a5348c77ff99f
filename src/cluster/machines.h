/* The processes that mpirun started, one a machine. */
#pragma once

#include "backend/backend.h"

/* This process among them, from the environment alone: 0 of 1 without mpirun. */
typedef struct {
    int32_t index, count;
} fb_machine;

fb_machine fb_this_machine(void);

/* A process can join once. Leaving waits for all the others, so it is not for after a failure: then
 * the process just ends, and mpirun ends the rest. */
fb_status fb_machines_join(fb_error *err);
void fb_machines_leave(void);

/* For host memory; NULL without memory. The peers of a rank's wire are ranks, of which each machine
 * has `per_machine`. Those of the front end's wire are machines. */
fb_wire *fb_machines_rank_wire(int32_t rank, int32_t per_machine);
fb_wire *fb_machines_front_wire(void);
