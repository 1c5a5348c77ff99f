/* One machine's ranks: a thread each, a place to meet, and the first failure among them. */
#pragma once

#include "finback.h"

typedef struct fb_team fb_team;

typedef struct {
    int32_t first, count; /* Its ranks. */
    double timeout_seconds;
    bool spins; /* Each thread has a core to itself, and a device that must not wait for it. */
} fb_team_spec;

fb_status fb_team_open(const fb_team_spec *spec, fb_team **out, fb_error *err);

/* Whether every rank has left its task, or does so in a moment. If not, a thread is stuck: the team
 * and all that its tasks use must be left as they are. */
bool fb_team_settle(fb_team *team);
void fb_team_close(fb_team *team); /* A settled one. Accepts NULL. */

/* Runs the task on each rank's thread. Returns when all are done, or at once when one fails. Only
 * a `timed` task can time out: loading takes as long as it takes. */
typedef fb_status fb_team_task(void *context, int32_t rank, fb_error *err);
fb_status fb_team_run(fb_team *team, fb_team_task *task, void *context, bool timed, fb_error *err);

/* For the tasks. Each rank arrives at every meeting, and later waits for the others to. After a
 * failure nobody arrives or waits, and both return false. */
bool fb_team_arrive(fb_team *team, int32_t rank);
bool fb_team_await(fb_team *team, int32_t rank);

/* How long a rank may be waited for in the current task; INFINITY if that is not timed. */
double fb_team_patience(const fb_team *team);

/* The first failure lasts. */
void fb_team_time_out(fb_team *team, int32_t late_rank);
fb_status fb_team_status(fb_team *team, fb_error *err);

/* Words a time-out. */
fb_status fb_rank_late(int32_t rank, double seconds, fb_error *err);
