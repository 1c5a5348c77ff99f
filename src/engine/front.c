#include "engine/front.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "engine/crew.h"
#include "engine/engine.h"

typedef struct {
    fb_parcel errands; /* For its next step; under the lock. */
    fb_parcel sent, reports;
} machine;

struct fb_front {
    fb_crew *crew;
    machine machines[FB_MAX_RANKS]; /* The first is this one, and needs no parcels. */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    fb_balancer *balancer;
    uint64_t last_id;
    int32_t open_samples;
    bool woken;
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
    pthread_mutex_init(&front->lock, NULL);
    pthread_cond_init(&front->changed, NULL);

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

    pthread_mutex_lock(&front->lock);
    if (front->balancer)
        fb_balancer_start_step(front->balancer);
    for (machine *other = front->machines + 1; other < front->machines + crew->machine.count;
         other++) {
        fb_parcel empty = other->sent;

        other->sent = other->errands;
        other->errands = empty;
    }
    pthread_mutex_unlock(&front->lock);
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
    pthread_cond_destroy(&front->changed);
    pthread_mutex_destroy(&front->lock);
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
    front->open_samples += demand.samples;
    pthread_cond_signal(&front->changed);
    return FB_OK;
}

fb_status fb_front_add(fb_front *front, const fb_request *request, fb_job *job, uint64_t *id,
                       fb_error *err)
{
    pthread_mutex_lock(&front->lock);

    fb_status status = place(front, request, job, id, err);

    pthread_mutex_unlock(&front->lock);
    return status;
}

/* Every rank is told, and those that do not have the request ignore it. */
void fb_front_cancel(fb_front *front, uint64_t id)
{
    pthread_mutex_lock(&front->lock);
    fb_crew_cancel(front->crew, id);
    tell_all(front, &(fb_errand){.kind = FB_ERRAND_CANCEL, .id = id});
    pthread_mutex_unlock(&front->lock);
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
        const fb_report *report =
            rank < per_machine
                ? &crew->reports[rank]
                : fb_parcel_next_report(&front->machines[rank / per_machine].reports);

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
    pthread_mutex_lock(&front->lock);
    front->stats = (fb_stats){0};
    for (int32_t rank = 0; rank < ranks; rank++) {
        fb_balancer_report(front->balancer, rank, &front->reports[rank]->load);
        front->open_samples -= front->reports[rank]->load.finished;
        add_stats(&front->stats, &front->reports[rank]->stats, ranks);
    }
    pthread_mutex_unlock(&front->lock);
    return FB_OK;
}

fb_status fb_front_step(fb_front *front, const fb_output **outputs, size_t *count, fb_error *err)
{
    fb_error error;
    fb_status status = front->status == FB_OK ? step(front, &error) : FB_OK;

    if (status != FB_OK) {
        pthread_mutex_lock(&front->lock);
        front->status = status;
        front->error = error;
        pthread_mutex_unlock(&front->lock);
    }
    *outputs = front->outputs;
    *count = front->status == FB_OK ? front->output_count : 0;
    return front->status == FB_OK ? FB_OK : fb_fail(err, front->status, "%s", front->error.message);
}

bool fb_front_wait(fb_front *front, int32_t timeout_ms)
{
    struct timespec deadline = fb_system_deadline(timeout_ms > 0 ? timeout_ms * 1000000LL : 0);
    bool expired = timeout_ms == 0;

    if (front->busy)
        return true;
    pthread_mutex_lock(&front->lock);
    while (front->open_samples == 0 && !front->woken && !expired)
        expired = timeout_ms < 0 ? pthread_cond_wait(&front->changed, &front->lock)
                                 : pthread_cond_timedwait(&front->changed, &front->lock, &deadline);

    bool has_work = front->open_samples > 0;

    front->woken = false;
    pthread_mutex_unlock(&front->lock);
    return has_work;
}

void fb_front_wake(fb_front *front)
{
    pthread_mutex_lock(&front->lock);
    front->woken = true;
    pthread_cond_signal(&front->changed);
    pthread_mutex_unlock(&front->lock);
}

fb_stats fb_front_stats(fb_front *front)
{
    pthread_mutex_lock(&front->lock);

    fb_stats stats = front->stats;

    stats.requests = front->last_id;
    stats.waiting = FB_MAX(front->open_samples - stats.running, 0);
    pthread_mutex_unlock(&front->lock);
    return stats;
}

fb_engine *fb_front_rank(fb_front *front, int32_t index)
{
    return front->crew->engines[index];
}
