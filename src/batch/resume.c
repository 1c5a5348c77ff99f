/* A first pass matches rows to results by their bytes, and parses nothing. Only if results are left
 * over does a second one parse the other rows, which were edited or saved in another way. */
#include "batch/resume.h"

#include <stdlib.h>

#include "base/error.h"

typedef struct {
    fb_resume *resume;
    fb_lines *input;
    fb_results *results;
    fb_batch_counts *counts;
} survey;

typedef int comparison(const void *left, const void *right);

#define ORDER_BY(name, member)                                                                     \
    static int name(const void *left, const void *right)                                           \
    {                                                                                              \
        const fb_record *a = left, *b = right;                                                     \
                                                                                                   \
        return (a->member > b->member) - (a->member < b->member);                                  \
    }

ORDER_BY(by_line, key.line)
ORDER_BY(by_custom_id, key.custom_id)
ORDER_BY(by_position, position)

static void sort(fb_results *results, comparison *order)
{
    if (results->record_count)
        qsort(results->records, results->record_count, sizeof *results->records, order);
}

/* The first record that is equal to the key in the order that they are sorted in, or NULL. */
static fb_record *find(const fb_results *results, fb_row_key key, comparison *order)
{
    const fb_record wanted = {.key = key};
    size_t low = 0, high = results->record_count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;

        if (order(&results->records[middle], &wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low < results->record_count && order(&results->records[low], &wanted) == 0
               ? &results->records[low]
               : NULL;
}

void fb_count_result(fb_batch_counts *counts, fb_row_kind kind)
{
    counts->finished++;
    counts->cut_off += kind == FB_ROW_CUT_OFF;
    counts->failed += kind >= FB_ROW_FAILED;
}

bool fb_resume_is_done(const fb_resume *resume, uint64_t row)
{
    return row / 8 < resume->done_capacity && resume->done[row / 8] >> row % 8 & 1;
}

static bool still_holds(const fb_resume *resume, const fb_record *record)
{
    if (!record || record->state != FB_RECORD_UNCLAIMED ||
        (record->key.context && record->key.context != (uint32_t)resume->context))
        return false;
    return record->key.kind == FB_ROW_UNREADABLE ||
           fb_key_set_has(&resume->ids, record->key.custom_id) ==
               (record->key.kind == FB_ROW_REPEATED);
}

static fb_status claim(const survey *work, fb_record *record, uint64_t row, fb_error *err)
{
    fb_resume *resume = work->resume;
    size_t before = resume->done_capacity;

    if (!FB_GROW(resume->done, resume->done_capacity, row / 8 + 1))
        return fb_fail(err, FB_NO_MEMORY, "no memory for the batch's rows");
    for (size_t i = before; i < resume->done_capacity; i++)
        resume->done[i] = 0;
    resume->done[row / 8] |= 1 << row % 8;
    record->state = FB_RECORD_CLAIMED;
    work->counts->reused++;
    fb_count_result(work->counts, record->key.kind);
    return record->key.kind < FB_ROW_REPEATED
               ? fb_key_set_add(&resume->ids, record->key.custom_id, err)
               : FB_OK;
}

static fb_status match_bytes(const survey *work, const fb_line *line, uint64_t row, fb_error *err)
{
    uint64_t seed = work->resume->seed;
    fb_record *record =
        find(work->results, (fb_row_key){.line = fb_key_of_text(line->text, seed)}, by_line);

    work->counts->rows++;
    if (!still_holds(work->resume, record))
        record = find(work->results, (fb_row_key){.line = fb_key_of_place(line, seed)}, by_line);
    return still_holds(work->resume, record) ? claim(work, record, row, err) : FB_OK;
}

static fb_status match_meaning(const survey *work, const fb_line *line, uint64_t row, fb_error *err)
{
    const fb_record *end = work->results->records + work->results->record_count;
    fb_row parsed;

    if (fb_resume_is_done(work->resume, row))
        return FB_OK;

    fb_status status = fb_row_parse(line, work->resume->seed, &parsed, err);
    fb_row_key key = parsed.key;

    fb_row_free(&parsed);
    if (status != FB_OK)
        return status == FB_INVALID ? FB_OK : status;
    for (fb_record *record = find(work->results, key, by_custom_id);
         record && record < end && record->key.custom_id == key.custom_id; record++) {
        if (record->key.kind < FB_ROW_REPEATED && record->key.request == key.request &&
            still_holds(work->resume, record))
            return claim(work, record, row, err);
        if (record->state == FB_RECORD_UNCLAIMED)
            record->state = FB_RECORD_SUPERSEDED;
    }
    return FB_OK;
}

static fb_status pass(const survey *work,
                      fb_status (*match)(const survey *, const fb_line *, uint64_t, fb_error *),
                      fb_error *err)
{
    for (uint64_t row = 0;; row++) {
        fb_line line;

        FB_TRY(fb_lines_next(work->input, &line, err));
        if (!line.number)
            break;
        FB_TRY(match(work, &line, row, err));
    }
    fb_lines_rewind(work->input);
    return FB_OK;
}

/* Supersedes the unclaimed records that no row can claim, and counts the rest. */
static void judge_records(fb_resume *resume, fb_results *results)
{
    resume->superseded = resume->strangers = 0;
    for (size_t i = 0; i < results->record_count; i++) {
        fb_record *record = &results->records[i];

        if (record->state == FB_RECORD_UNCLAIMED &&
            (record->key.kind >= FB_ROW_REPEATED ||
             fb_key_set_has(&resume->ids, record->key.custom_id)))
            record->state = FB_RECORD_SUPERSEDED;
        resume->superseded += record->state == FB_RECORD_SUPERSEDED;
        resume->strangers += record->state == FB_RECORD_UNCLAIMED;
    }
}

fb_status fb_resume_survey(fb_resume *resume, fb_lines *input, fb_results *results,
                           fb_batch_counts *counts, fb_error *err)
{
    const survey work = {resume, input, results, counts};

    sort(results, by_line);
    FB_TRY(pass(&work, match_bytes, err));
    judge_records(resume, results);
    if (resume->strangers) {
        sort(results, by_custom_id);
        FB_TRY(pass(&work, match_meaning, err));
        judge_records(resume, results);
    }
    if (resume->superseded) {
        sort(results, by_position);
        FB_TRY(fb_results_set_aside(results, &resume->aside, err));
    }
    free(results->records);
    results->records = NULL;
    results->record_count = results->record_capacity = 0;
    return FB_OK;
}

void fb_resume_free(fb_resume *resume)
{
    free(resume->done);
    free(resume->ids.slots);
}
