#include "engine/front.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "engine/crew.h"
#include "engine/engine.h"

typedef struct {
    fb_parcel errands; /* For its next step; under the lock. */
    fb_parcel sent, reports;
} machine;

struct fb_front {
    fb_crew *crew;
    machine machines[FB_MAX_RANKS]; /* The first is this one, and needs no parcels. */

    fb_bell bell; /* It counts the samples, and its lock guards this group. */
    fb_balancer *balancer;
    uint64_t last_id;
    fb_stats stats;
    fb_status status;
    fb_error error;

    /* The rest belongs to the thread that steps. */
    const fb_report *reports[FB_MAX_RANKS];
    bool busy;
    fb_output *outputs;
    size_t output_count, output_capacity;
};

static fb_status equip(fb_front *front, fb_error *err)
{
    const fb_layout *layout = &front->crew->engines[0]->layout;

    front->balancer = fb_balancer_create(
        &(fb_balancer_spec){layout->ranks.count, layout->limits.spans,
                            layout->device_blocks[FB_PAGES] + layout->host_blocks[FB_PAGES]});
    if (!front->balancer || !FB_GROW(front->outputs, front->output_capacity,
                                     (size_t)layout->ranks.count * layout->limits.spans))
        return fb_fail(err, FB_NO_MEMORY, "no memory for the front end of %d ranks",
                       layout->ranks.count);
    return FB_OK;
}

fb_status fb_front_open(const fb_options *options, fb_engine **out, fb_error *err)
{
    if (fb_is_follower(options))
        return fb_fail(err, FB_INVALID,
                       "only mpirun's first process opens the engine: see fb_follow");

    fb_front *front = calloc(1, sizeof *front);

    if (!front)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the engine");
    front->bell = FB_BELL_INITIALIZER;

    fb_status status = fb_crew_open(options, &front->crew, err);

    if (status == FB_OK)
        status = equip(front, err);
    if (status != FB_OK) {
        fb_front_close(front);
        return status;
    }
    *out = front->crew->engines[0];
    (*out)->front = front;
    return FB_OK;
}

static void tell_all(fb_front *front, const fb_errand *errand)
{
    for (int32_t i = 1; i < front->crew->machine.count; i++)
        fb_parcel_add_errand(&front->machines[i].errands, errand);
}

/* Starts the other machines' step, with all the errands so far. */
static fb_status send_errands(fb_front *front, fb_error *err)
{
    const fb_crew *crew = front->crew;

    pthread_mutex_lock(&front->bell.lock);
    if (front->balancer)
        fb_balancer_start_step(front->balancer);
    for (machine *other = front->machines + 1; other < front->machines + crew->machine.count;
         other++) {
        fb_parcel empty = other->sent;

        other->sent = other->errands;
        other->errands = empty;
    }
    pthread_mutex_unlock(&front->bell.lock);
    for (int32_t i = 1; i < crew->machine.count; i++)
        FB_TRY(fb_parcel_send(&front->machines[i].sent, &crew->courier, i,
                              crew->ranks.timeout_seconds, err));
    return FB_OK;
}

void fb_front_close(fb_front *front)
{
    if (front->crew) {
        tell_all(front, &(fb_errand){.kind = FB_ERRAND_CLOSE});
        fb_crew_close(front->crew, front->status == FB_OK && send_errands(front, NULL) == FB_OK);
    }
    for (machine *each = front->machines; each < front->machines + FB_MAX_RANKS; each++) {
        fb_buffer_free(&each->errands.bytes);
        fb_buffer_free(&each->sent.bytes);
        fb_buffer_free(&each->reports.bytes);
    }
    fb_balancer_free(front->balancer);
    free(front->outputs);
    free(front);
}

static fb_status place(fb_front *front, const fb_request *request, fb_job *job, uint64_t *id,
                       fb_error *err)
{
    const fb_sequence *first = &job->samples[0].sequence;
    fb_demand demand = {first->names, first->name_count, first->length, job->sample_count};
    int32_t per_machine = front->crew->ranks.per_machine;

    if (front->status != FB_OK)
        return fb_fail(err, front->status, "%s", front->error.message);

    int32_t rank = fb_balancer_place(front->balancer, &demand);

    job->id = ++front->last_id;
    if (rank < per_machine) {
        FB_TRY(fb_inbox_add(&front->crew->engines[rank]->inbox, job, NULL, err));
    } else {
        fb_parcel_add_errand(&front->machines[rank / per_machine].errands,
                             &(fb_errand){FB_ERRAND_SUBMIT, rank, job->id, *request});
        fb_job_free(job);
    }
    if (id)
        *id = front->last_id;
    fb_bell_add(&front->bell, demand.samples);
    return FB_OK;
}

fb_status fb_front_add(fb_front *front, const fb_request *request, fb_job *job, uint64_t *id,
                       fb_error *err)
{
    pthread_mutex_lock(&front->bell.lock);

    fb_status status = place(front, request, job, id, err);

    pthread_mutex_unlock(&front->bell.lock);
    return status;
}

/* Every rank is told, and those that do not have the request ignore it. */
void fb_front_cancel(fb_front *front, uint64_t id)
{
    pthread_mutex_lock(&front->bell.lock);
    fb_crew_cancel(front->crew, id);
    tell_all(front, &(fb_errand){.kind = FB_ERRAND_CANCEL, .id = id});
    pthread_mutex_unlock(&front->bell.lock);
}

/* A step. */

static fb_status gather_reports(fb_front *front, fb_error *err)
{
    const fb_crew *crew = front->crew;
    int32_t per_machine = crew->ranks.per_machine;

    for (int32_t i = 1; i < crew->machine.count; i++)
        FB_TRY(fb_parcel_receive(&front->machines[i].reports, &crew->courier, i,
                                 crew->ranks.timeout_seconds, err));
    front->output_count = 0;
    front->busy = false;
    for (int32_t rank = 0; rank < crew->ranks.count; rank++) {
        const fb_report *report = &crew->reports[rank];

        if (rank >= per_machine)
            FB_TRY(
                fb_parcel_take_report(&front->machines[rank / per_machine].reports, &report, err));
        if (!FB_GROW(front->outputs, front->output_capacity,
                     front->output_count + report->output_count))
            return fb_fail(err, FB_NO_MEMORY, "no memory for a step's outputs");
        for (size_t i = 0; i < report->output_count; i++)
            front->outputs[front->output_count++] = report->outputs[i];
        front->busy |= report->busy;
        front->reports[rank] = report;
    }
    return FB_OK;
}

static void add_stats(fb_stats *total, const fb_stats *rank, int32_t ranks)
{
    total->running += rank->running;
    total->cache_usage += rank->cache_usage / ranks;
    total->steps = rank->steps;
    total->expert_moves = rank->expert_moves;
    total->preemptions += rank->preemptions;
    total->prompt_tokens += rank->prompt_tokens;
    total->generated_tokens += rank->generated_tokens;
    total->cached_tokens += rank->cached_tokens;
    total->host_tokens += rank->host_tokens;
    total->store_tokens += rank->store_tokens;
    total->encoded_images += rank->encoded_images;
    total->failed_handovers += rank->failed_handovers;
    total->drafts += rank->drafts;
    for (int32_t i = 0; i < FB_MAX_DRAFTS; i++) {
        total->drafted[i] += rank->drafted[i];
        total->accepted[i] += rank->accepted[i];
    }
}

static fb_status step(fb_front *front, fb_error *err)
{
    int32_t ranks = front->crew->ranks.count;

    FB_TRY(send_errands(front, err));
    FB_TRY(fb_crew_step(front->crew, err));
    FB_TRY(gather_reports(front, err));
    pthread_mutex_lock(&front->bell.lock);
    front->stats = (fb_stats){0};
    for (int32_t rank = 0; rank < ranks; rank++) {
        fb_balancer_report(front->balancer, rank, &front->reports[rank]->load);
        front->bell.unfinished -= front->reports[rank]->load.finished;
        add_stats(&front->stats, &front->reports[rank]->stats, ranks);
    }
    pthread_mutex_unlock(&front->bell.lock);
    return FB_OK;
}

fb_status fb_front_step(fb_front *front, const fb_output **outputs, size_t *count, fb_error *err)
{
    fb_error error;
    fb_status status = front->status == FB_OK ? step(front, &error) : FB_OK;

    if (status != FB_OK) {
        pthread_mutex_lock(&front->bell.lock);
        front->status = status;
        front->error = error;
        pthread_mutex_unlock(&front->bell.lock);
    }
    *outputs = front->outputs;
    *count = front->status == FB_OK ? front->output_count : 0;
    return front->status == FB_OK ? FB_OK : fb_fail(err, front->status, "%s", front->error.message);
}

bool fb_front_wait(fb_front *front, int32_t timeout_ms)
{
    return front->busy || fb_bell_wait(&front->bell, timeout_ms);
}

fb_bell *fb_front_bell(fb_front *front)
{
    return &front->bell;
}

fb_stats fb_front_stats(fb_front *front)
{
    pthread_mutex_lock(&front->bell.lock);

    fb_stats stats = front->stats;

    stats.requests = front->last_id;
    stats.waiting = FB_MAX(front->bell.unfinished - stats.running, 0);
    pthread_mutex_unlock(&front->bell.lock);
    return stats;
}

fb_engine *fb_front_rank(fb_front *front, int32_t index)
{
    return front->crew->engines[index];
}
