#include "engine/crew.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/system.h"
#include "engine/engine.h"

/* What ranks must have in common, or they would wait for each other in vain or differ in bits. */
static fb_status check_settings(fb_crew *crew, fb_engine *engine, fb_rank *rank, fb_error *err)
{
    const fb_layout *layout = &engine->layout;
    fb_digest *table = crew->settings[rank->index - crew->first];
    const int64_t settings[] = {layout->ranks.count,
                                layout->ranks.group_size,
                                layout->ranks.spare_experts,
                                layout->limits.rows,
                                layout->limits.spans,
                                layout->limits.positions,
                                layout->max_drafts,
                                (int64_t)layout->plan.weight_bytes,
                                crew->options->role,
                                crew->options->dummy_weights,
                                crew->options->processed_logprobs};
    fb_sha256 hash;

    fb_sha256_start(&hash);
    fb_sha256_add(&hash, settings, sizeof settings);
    fb_sha256_add(&hash, FB_VERSION, sizeof FB_VERSION);
    fb_sha256_add(&hash, engine->backend->numerics, strlen(engine->backend->numerics));
    table[rank->index] = fb_sha256_finish(&hash);
    if (!fb_rank_share(rank, table, sizeof *table))
        return fb_team_status(crew->team, err);
    if (memcmp(&table[rank->index], &table[0], sizeof *table) != 0)
        return fb_fail(err, FB_INVALID,
                       "its model, device, version or limits differ from rank 0's. Give all "
                       "machines the same flags, with --max-model-len and --max-num-seqs");
    return FB_OK;
}

static fb_status open_device(void *context, int32_t index, fb_error *err)
{
    fb_crew *crew = context;
    int32_t local = index - crew->first;

    if (local == 0)
        return FB_OK;
    FB_TRY(fb_engine_create(crew->options, &crew->engines[local], err));
    return fb_engine_prepare_beside(crew->engines[local], crew->engines[0], crew->options, local,
                                    err);
}

static fb_status load(void *context, int32_t index, fb_error *err)
{
    fb_crew *crew = context;
    fb_engine *engine = crew->engines[index - crew->first];
    fb_rank *rank = &crew->seats[index - crew->first];

    *rank = fb_ranks_seat(&engine->layout.ranks, index);
    rank->team = crew->team;
    rank->neighbours = crew->seats;
    rank->backend = engine->backend;
    engine->layout.limits.rank = rank;
    if (crew->machine.count > 1 &&
        !(rank->host_wire = fb_machines_rank_wire(index, crew->ranks.per_machine)))
        return fb_fail(err, FB_NO_MEMORY, "no memory for a wire to the other machines");
    FB_TRY(check_settings(crew, engine, rank, err));
    FB_TRY(fb_rank_connect(rank, err));
    FB_TRY(fb_engine_load(engine, crew->options, err));
    /* Steps can time out, so none may start while a rank still loads. */
    return check_settings(crew, engine, rank, err);
}

static fb_status open_ranks(fb_crew *crew, const fb_options *options, fb_error *err)
{
    const fb_ranks *ranks = &crew->ranks;

    FB_TRY(fb_ranks_choose(options, &crew->ranks, err));
    crew->machine = fb_this_machine();
    crew->first = crew->machine.index * ranks->per_machine;
    crew->options = options;
    if (crew->machine.count > 1) {
        FB_TRY(fb_machines_join(err));
        crew->courier = (fb_courier){fb_machines_front_wire(), ranks->per_machine};
        if (!crew->courier.wire)
            return fb_fail(err, FB_NO_MEMORY, "no memory for a wire to the other machines");
    }
    FB_TRY(fb_engine_create(options, &crew->engines[0], err));
    FB_TRY(fb_engine_prepare(crew->engines[0], options, err));
    /* Every rank of a fleet's worker asks for the weights' hashes, which are kept once made. */
    if (options->role != FB_WORKER_WHOLE)
        FB_TRY(fb_engine_identity(crew->engines[0], (char[65]){0}, err));

    fb_team_spec team = {crew->first, ranks->per_machine, ranks->timeout_seconds,
                         ranks->on_gpu && fb_system_resources().cpus > ranks->per_machine};

    FB_TRY(fb_team_open(&team, &crew->team, err));
    FB_TRY(fb_team_run(crew->team, open_device, crew, false, err));
    return fb_team_run(crew->team, load, crew, false, err);
}

fb_status fb_crew_open(const fb_options *options, fb_crew **out, fb_error *err)
{
    fb_crew *crew = calloc(1, sizeof *crew);
    fb_status status = crew ? open_ranks(crew, options, err)
                            : fb_fail(err, FB_NO_MEMORY, "no memory for the engine");

    *out = status == FB_OK ? crew : NULL;
    if (crew && status != FB_OK)
        fb_crew_close(crew, false);
    return status;
}

/* No rank's memory may go while another's device can still write to it. */
static fb_status fall_silent(void *context, int32_t index, fb_error *err)
{
    fb_crew *crew = context;
    fb_rank *rank = &crew->seats[index - crew->first];

    (void)err;
    if (fb_team_status(crew->team, NULL) != FB_OK)
        fb_rank_disconnect(rank); /* The queue may be waiting for a message that will never come. */
    if (rank->backend)
        rank->backend->exchange->drain(rank->backend);
    fb_rank_disconnect(rank);
    return FB_OK;
}

/* The first engine goes last, since the others borrow from it. */
static fb_status free_engine(void *context, int32_t index, fb_error *err)
{
    fb_crew *crew = context;

    (void)err;
    if (index > crew->first)
        fb_engine_free(crew->engines[index - crew->first]);
    return FB_OK;
}

static bool end_ranks(fb_crew *crew)
{
    if (!fb_team_settle(crew->team))
        return false;
    fb_team_run(crew->team, fall_silent, crew, true, NULL);
    if (!fb_team_settle(crew->team))
        return false;
    fb_team_run(crew->team, free_engine, crew, false, NULL);
    return fb_team_settle(crew->team);
}

void fb_crew_close(fb_crew *crew, bool together)
{
    if (crew->courier.wire)
        crew->courier.wire->close(crew->courier.wire);
    if (crew->team && !end_ranks(crew))
        return;
    fb_engine_free(crew->engines[0]);
    fb_team_close(crew->team);
    if (together && crew->machine.count > 1)
        fb_machines_leave();
    free(crew);
}

static fb_rank_load load_of(const fb_engine *engine, const fb_report *report)
{
    const fb_scheduler *scheduler = &engine->scheduler;
    fb_rank_load load = {.has_prompts = scheduler->waiting_count > 0,
                         .free_pages = fb_pool_available(&engine->cache.tiers.device[FB_PAGES])};
    const fb_sequence *sequence;

    for (int32_t i = 0; i < scheduler->span_count; i++)
        load.prompt_rows += scheduler->spans[i].count - scheduler->spans[i].logit_count;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        load.has_prompts |= !fb_sequence_is_decoding(sequence);
    for (size_t i = 0; i < report->output_count; i++)
        load.finished += report->outputs[i].finish != FB_FINISH_NONE;
    return load;
}

static fb_status step(void *context, int32_t index, fb_error *err)
{
    fb_crew *crew = context;
    fb_engine *engine = crew->engines[index - crew->first];
    fb_report *report = &crew->reports[index - crew->first];

    FB_TRY(fb_engine_step(engine, &report->outputs, &report->output_count, err));
    report->stats = engine->stats;
    report->stats.encoded_images = fb_model_encoded_images(engine->model);
    report->load = load_of(engine, report);
    report->busy = engine->in_progress && engine->scheduler.span_count > 0;
    return FB_OK;
}

fb_status fb_crew_step(fb_crew *crew, fb_error *err)
{
    return fb_team_run(crew->team, step, crew, true, err);
}

void fb_crew_cancel(fb_crew *crew, uint64_t id)
{
    for (int32_t i = 0; i < crew->ranks.per_machine; i++)
        fb_inbox_cancel(&crew->engines[i]->inbox, id);
}

/* A machine other than the first. */

bool fb_is_follower(const fb_options *options)
{
    return options->data_parallel_size > 1 && fb_this_machine().index > 0;
}

/* A job holds its images' pixels, and the errand's go with the parcel. */
static fb_status make_job(fb_engine *engine, fb_request request, fb_job **out, fb_error *err)
{
    fb_image *images = calloc(request.image_count + 1, sizeof *images);
    bool copied = images != NULL;

    for (size_t i = 0; copied && i < request.image_count; i++) {
        images[i] = request.images[i];
        images[i].pixels = fb_pixels_copy(images[i].pixels);
        copied = images[i].pixels != NULL;
    }
    request.images = images;

    fb_status status = copied ? fb_engine_make_job(engine, &request, out, err)
                              : fb_fail(err, FB_NO_MEMORY, "no memory for a request's images");

    for (size_t i = 0; images && i < request.image_count; i++)
        fb_image_close(&images[i]);
    free(images);
    return status;
}

static fb_status take_request(fb_crew *crew, const fb_errand *errand, fb_error *err)
{
    fb_job *job;

    if (errand->rank < crew->first || errand->rank >= crew->first + crew->ranks.per_machine)
        return fb_fail(err, FB_DEVICE, "a request came for rank %d, which is not on this machine",
                       errand->rank);
    FB_TRY(make_job(crew->engines[0], errand->request, &job, err));
    job->id = errand->id;

    fb_status status =
        fb_inbox_add(&crew->engines[errand->rank - crew->first]->inbox, job, NULL, err);

    if (status != FB_OK)
        fb_job_free(job);
    return status;
}

/* Each parcel of errands starts a step. The front end may be idle, or busy, for any time. */
static fb_status follow(fb_crew *crew, fb_parcel *errands, fb_parcel *reports, fb_error *err)
{
    for (;;) {
        FB_TRY(fb_parcel_receive(errands, &crew->courier, 0, INFINITY, err));
        for (const fb_errand *errand; errands->read < errands->length;) {
            FB_TRY(fb_parcel_take_errand(errands, &errand, err));
            if (errand->kind == FB_ERRAND_CLOSE)
                return FB_OK;
            if (errand->kind == FB_ERRAND_CANCEL)
                fb_crew_cancel(crew, errand->id);
            else
                FB_TRY(take_request(crew, errand, err));
        }
        FB_TRY(fb_crew_step(crew, err));
        for (int32_t i = 0; i < crew->ranks.per_machine; i++)
            fb_parcel_add_report(reports, &crew->reports[i]);
        FB_TRY(fb_parcel_send(reports, &crew->courier, 0, crew->ranks.timeout_seconds, err));
    }
}

fb_status fb_follow(const fb_options *options, fb_error *err)
{
    fb_parcel errands = {0}, reports = {0};
    fb_crew *crew;

    if (!fb_is_follower(options))
        return fb_fail(err, FB_INVALID, "this process is not a follower: it opens the engine");
    FB_TRY(fb_crew_open(options, &crew, err));

    fb_status status = follow(crew, &errands, &reports, err);

    fb_crew_close(crew, status == FB_OK);
    fb_buffer_free(&errands.bytes);
    fb_buffer_free(&reports.bytes);
    return status;
}
