/* Keeps the engine supplied with rows, and writes their results as they finish. */
#include "batch/batch.h"

#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "base/workers.h"
#include "batch/input.h"
#include "batch/resume.h"
#include "protocol/emit.h"

enum { WINDOW_BYTES = 256 << 20, PROGRESS_MS = 100, SYNC_SECONDS = 30, MOST_WORKERS = 32 };

struct fb_batch {
    fb_lines input;
    fb_results results;
};

/* A row that the engine has. */
typedef struct {
    fb_exchange *exchange; /* NULL if the place is free. */
    fb_row_key key;
    fb_buffer custom_id;
    uint64_t line_number;
    size_t bytes;
} pending_row;

typedef struct {
    fb_batch *batch;
    const fb_batch_options *options;
    fb_batch_counts *counts;
    fb_service *service;
    fb_resume resume;
    fb_workers *workers; /* One thread could not decode images as fast as several GPUs take them. */
    atomic_bool ending;

    uint64_t next_row;
    bool exhausted;
    pending_row *window;
    size_t window_size, pending, pending_bytes, cursor;
    fb_buffer line;
} batch_run;

fb_status fb_batch_open(const char *input, const char *output, fb_batch **out, fb_error *err)
{
    fb_batch *batch = malloc(sizeof *batch);
    fb_status status;

    *out = NULL;
    if (!batch)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the batch");
    *batch = (fb_batch){.input = {.fd = -1, .path = input, .limit_bytes = FB_MAX_BODY_BYTES},
                        .results.lines.fd = -1};
    status = fb_input_open(&batch->input, output, err);
    if (status == FB_OK)
        status = fb_results_open(output, &batch->results, err);
    if (status == FB_OK)
        *out = batch;
    else
        fb_batch_close(batch);
    return status;
}

void fb_batch_close(fb_batch *batch)
{
    if (!batch)
        return;
    if (batch->input.fd >= 0)
        close(batch->input.fd);
    fb_lines_free(&batch->input);
    fb_results_close(&batch->results);
    free(batch);
}

/* A row that never became an exchange has only a fault. */
static fb_status write_result(batch_run *run, const pending_row *row, const fb_fault *fault,
                              fb_error *err)
{
    fb_buffer *out = &run->line;
    fb_error message;

    fb_buffer_truncate(out, 0);
    fb_buffer_puts(out, FB_RESULT_START);
    fb_row_key_write(&row->key, out);
    fb_emit(out, "','custom_id':%r,'response':{'status_code':%d,'request_id':%s,'body':",
            row->key.kind < FB_ROW_REPEATED ? row->custom_id.data : "null",
            fault ? fault->http_status : 200,
            row->exchange ? fb_exchange_outcome(row->exchange).id : NULL);
    if (row->exchange)
        fb_exchange_write_reply(row->exchange, out);
    else
        fb_fault_write(fault, NULL, out);
    if (fault) {
        fb_error_set(&message, "line %" PRIu64 ": %s", row->line_number, fault->error.message);
        fb_emit(out, "},'error':{'code':%s,'message':%s,'line':%l}", fb_fault_code(fault),
                message.message, (int64_t)row->line_number);
    } else {
        fb_emit(out, "},'error':null");
    }
    fb_buffer_puts(out, FB_RESULT_END "\n");
    if (out->failed)
        return fb_fail(err, FB_NO_MEMORY, "no memory for a result");
    FB_TRY(fb_results_append(&run->batch->results, fb_text_in(out), err));
    fb_count_result(run->counts, row->key.kind);
    return FB_OK;
}

static fb_status find_api(const json_t *row, const fb_api **api, fb_error *err)
{
    const json_t *method = json_object_get(row, "method");
    const char *url = json_string_value(json_object_get(row, "url"));

    if (method && !json_is_null(method) &&
        (!json_is_string(method) || strcasecmp(json_string_value(method), "POST") != 0))
        return fb_fail(err, FB_INVALID, "method: expected POST");
    *api = url ? fb_api_at(url) : NULL;
    if (!*api)
        return fb_fail(err, FB_INVALID,
                       "url: expected /v1/chat/completions, /v1/completions, /v1/responses or "
                       "/v1/messages");
    if (!json_is_object(json_object_get(row, "body")))
        return fb_fail(err, FB_INVALID, "body: expected an object");
    return FB_OK;
}

typedef struct {
    fb_task task;
    const batch_run *run;
    fb_exchange *exchange;
    fb_exact_json row;
} start_task;

static void start(fb_task *task, int worker)
{
    start_task *self = (start_task *)task;
    fb_exact_json body = {json_object_get(self->row.value, "body"),
                          json_object_get(self->row.numerals, "body")};

    (void)worker;
    if (!self->run->ending)
        fb_exchange_start(self->exchange, body);
    fb_exact_json_free(&self->row);
    free(self);
}

static fb_status submit(batch_run *run, const fb_api *api, fb_row *row, const fb_line *line,
                        fb_error *err)
{
    while (run->window[run->cursor].exchange)
        run->cursor = (run->cursor + 1) % run->window_size;

    pending_row *place = &run->window[run->cursor];
    start_task *task = malloc(sizeof *task);
    fb_exchange *exchange = task ? fb_exchange_create(run->service, api, place) : NULL;

    if (!exchange) {
        free(task);
        return fb_fail(err, FB_NO_MEMORY, "no memory for a row");
    }
    *task = (start_task){{.run = start}, run, exchange, row->json};
    row->json = (fb_exact_json){0};
    *place = (pending_row){exchange, row->key, row->custom_id, line->number, line->text.length};
    row->custom_id = (fb_buffer){0};
    run->pending++;
    run->pending_bytes += place->bytes;
    fb_workers_add(run->workers, &task->task);
    return FB_OK;
}

static fb_status refuse(batch_run *run, const fb_row *row, const fb_line *line, fb_row_kind kind,
                        const char *message, fb_error *err)
{
    pending_row refused = {
        .key = row->key, .custom_id = row->custom_id, .line_number = line->number};
    fb_fault fault = fb_fault_of(400, "%s", message);

    refused.key.kind = kind;
    if (kind >= FB_ROW_REPEATED)
        refused.key.line = fb_key_of_place(line, run->resume.seed);
    return write_result(run, &refused, &fault, err);
}

static fb_status start_row(batch_run *run, const fb_line *line, fb_row *row, fb_error *err)
{
    const fb_api *api;
    fb_error cause;
    fb_status status = fb_row_parse(line, run->resume.seed, row, &cause);

    if (status == FB_INVALID)
        return refuse(run, row, line, FB_ROW_UNREADABLE, cause.message, err);
    if (status != FB_OK)
        return fb_fail(err, status, "%s", cause.message);
    if (fb_key_set_has(&run->resume.ids, row->key.custom_id)) {
        fb_error_set(&cause, "duplicate custom_id: another line has %s", row->custom_id.data);
        return refuse(run, row, line, FB_ROW_REPEATED, cause.message, err);
    }
    FB_TRY(fb_key_set_add(&run->resume.ids, row->key.custom_id, err));
    if (find_api(row->json.value, &api, &cause) != FB_OK)
        return refuse(run, row, line, FB_ROW_FAILED, cause.message, err);
    return submit(run, api, row, line, err);
}

static fb_status start_next_row(batch_run *run, fb_error *err)
{
    fb_line line;
    fb_row row;

    do
        FB_TRY(fb_lines_next(&run->batch->input, &line, err));
    while (line.number && fb_resume_is_done(&run->resume, run->next_row++));
    run->exhausted = !line.number;
    if (run->exhausted)
        return FB_OK;

    fb_status status = start_row(run, &line, &row, err);

    fb_row_free(&row);
    return status;
}

static fb_status finish_row(batch_run *run, pending_row *row, fb_error *err)
{
    fb_outcome outcome = fb_exchange_outcome(row->exchange);
    fb_error note;

    if (outcome.fault && outcome.fault->http_status >= 500) {
        FB_TRY(fb_service_status(run->service, err));
        fb_error_set(&note, "Line %" PRIu64 " is left for the next run: %s", row->line_number,
                     outcome.fault->error.message);
        run->options->log(run->options->context, note.message);
        return FB_OK;
    }
    if (!outcome.fault) {
        run->counts->prompt_tokens += (uint64_t)outcome.prompt_tokens;
        run->counts->cached_tokens += (uint64_t)outcome.cached_tokens;
        run->counts->completion_tokens += (uint64_t)outcome.completion_tokens;
    }
    row->key.kind = outcome.fault     ? FB_ROW_FAILED
                    : outcome.cut_off ? FB_ROW_CUT_OFF
                                      : FB_ROW_ANSWERED;
    row->key.context = outcome.met_context ? (uint32_t)run->resume.context : 0;
    return write_result(run, row, outcome.fault, err);
}

static fb_status finish_rows(batch_run *run, fb_error *err)
{
    for (fb_news news; fb_service_next(run->service, &news);) {
        pending_row *row = news.user;

        FB_TRY(finish_row(run, row, err));
        run->pending--;
        run->pending_bytes -= row->bytes;
        fb_exchange_free(row->exchange);
        fb_buffer_free(&row->custom_id);
        row->exchange = NULL;
    }
    return FB_OK;
}

static fb_status run_rows(batch_run *run, fb_error *err)
{
    struct pollfd news = {.fd = fb_service_descriptor(run->service), .events = POLLIN};
    double started = fb_system_seconds(), reported = 0, synced = 0;

    for (bool wanted = true; wanted && (!run->exhausted || run->pending);) {
        if (!run->exhausted && run->pending < run->window_size && run->pending_bytes < WINDOW_BYTES)
            FB_TRY(start_next_row(run, err));
        else
            poll(&news, 1, PROGRESS_MS);

        double now = run->counts->seconds = fb_system_seconds() - started;

        if (now - reported >= PROGRESS_MS * 1e-3) {
            wanted = run->options->progress(run->options->context, run->counts);
            reported = now;
        }
        FB_TRY(finish_rows(run, err));
        if (now - synced >= SYNC_SECONDS) {
            FB_TRY(fb_results_sync(&run->batch->results, err));
            synced = now;
        }
    }
    run->counts->seconds = fb_system_seconds() - started;
    return fb_results_sync(&run->batch->results, err);
}

static fb_status resume(batch_run *run, fb_engine *engine, fb_error *err)
{
    const fb_batch_options *options = run->options;
    const fb_resume *found = &run->resume;
    char identity[65] = "";
    fb_error text;

    if (run->batch->results.regular)
        FB_TRY(fb_engine_identity(engine, identity, err));
    fb_error_set(&text, "%s %d %s", identity, options->max_tokens,
                 options->effort ? options->effort : "");
    run->resume.seed = fb_key_of_text(fb_text_of(text.message), 0);
    run->resume.context = fb_engine_info(engine)->plan.max_model_len;
    FB_TRY(
        fb_resume_survey(&run->resume, &run->batch->input, &run->batch->results, run->counts, err));

    if (run->counts->reused) {
        fb_error_set(&text, "Resuming: %" PRIu64 " of %" PRIu64 " rows have their results",
                     run->counts->reused, run->counts->rows);
        options->log(options->context, text.message);
    }
    if (found->superseded) {
        fb_error_set(&text,
                     "Moved %zu results to %s: their rows, the model or the defaults changed",
                     found->superseded, found->aside.text);
        options->log(options->context, text.message);
    }
    if (found->strangers) {
        fb_error_set(&text, "Kept %zu results whose ids are not in the input", found->strangers);
        options->log(options->context, text.message);
    }
    return FB_OK;
}

fb_status fb_batch_run(fb_batch *batch, fb_engine *engine, const fb_batch_options *options,
                       fb_batch_counts *counts, fb_error *err)
{
    const fb_service_options service = {.model_names = &options->model_name,
                                        .model_name_count = 1,
                                        .offline = true,
                                        .max_tokens = options->max_tokens,
                                        .effort = options->effort};
    const fb_plan *plan = &fb_engine_info(engine)->plan;
    /* As many again wait as run, so that the engine always has the next rows at hand. */
    batch_run run = {.batch = batch,
                     .options = options,
                     .counts = counts,
                     .window_size = 2 * (size_t)plan->ranks * plan->max_num_seqs};
    fb_status status;

    *counts = (fb_batch_counts){0};
    run.window = calloc(run.window_size, sizeof *run.window);
    if (!run.window)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the batch");
    status = resume(&run, engine, err);
    if (status == FB_OK)
        status = fb_service_open(engine, &service, &run.service, err);
    if (status == FB_OK)
        status =
            fb_workers_open(FB_MIN(fb_system_resources().cpus, MOST_WORKERS), &run.workers, err);
    if (status == FB_OK)
        status = run_rows(&run, err);

    run.ending = true;
    fb_workers_close(run.workers);
    fb_service_close(run.service);
    for (size_t i = 0; i < run.window_size; i++)
        fb_buffer_free(&run.window[i].custom_id);
    free(run.window);
    fb_buffer_free(&run.line);
    fb_resume_free(&run.resume);
    return status;
}
