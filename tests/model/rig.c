#include "model/rig.h"

#include <math.h>

#include "backend/formats.h"
#include "base/file.h"
#include "base/numbers.h"
#include "scratch.h"

#define MAX_ROWS 1024

test_rig rig;
fb_status (*rig_open_cpu)(int32_t, fb_backend **, fb_error *) = fb_cpu_open;

static struct {
    void **items;
    size_t count, capacity;
} owned;

void *rig_alloc(size_t count, size_t item_bytes)
{
    assert_true(FB_GROW(owned.items, owned.capacity, owned.count + 1));
    owned.items[owned.count] = calloc(count + 1, item_bytes);
    assert_non_null(owned.items[owned.count]);
    return owned.items[owned.count++];
}

static bool wants_cpu(void **state)
{
    return strcmp(*state, "cpu") == 0;
}

void rig_require(void **state)
{
    if (wants_cpu(state) || (WITH_CUDA && fb_gpu_present()))
        return;
    print_message("skipped: no GPU, or a build without CUDA\n");
    skip();
}

void rig_open(void **state, const char *dir, int32_t sequences, int32_t positions)
{
    int32_t pages = sequences * FB_CEIL_DIV(positions, FB_PAGE_TOKENS);
    fb_model_limits limits = {.rows = MAX_ROWS,
                              .spans = sequences,
                              .logit_rows = MAX_ROWS,
                              .positions = positions,
                              .table_pages = pages,
                              .drafts = true};
    bool dummy = strcmp(dir, TINY) != 0;
    const fb_model_info *info;

    rig_require(state);
    assert_ok(wants_cpu(state) ? rig_open_cpu(1, &rig.backend, &err)
                               : fb_cuda_open(&rig.backend, &err));
    rig.real = *rig.backend;
    if (!dummy)
        assert_ok(fb_tokenizer_open(TINY "/tokenizer.json", &rig.tokenizer, &err));
    assert_ok(fb_model_open(dir, dummy, rig.tokenizer, &limits, rig.backend, &rig.model, &err));
    info = fb_model_get_info(rig.model);
    fb_model_attach(rig.model, rig.backend->alloc(rig.backend, pages * info->page_bytes),
                    rig.backend->alloc(rig.backend, pages * info->window_page_bytes + 16));
    rig.sequence_pages = pages / sequences;
    rig.pages = rig_alloc(pages, sizeof *rig.pages);
    for (int32_t i = 0; i < pages; i++)
        rig.pages[i] = pages - 1 - i;
    rig_spoil_pages();
}

int rig_close(void **state)
{
    int failures = rig.failures;

    (void)state;
    fb_model_close(rig.model);
    fb_tokenizer_close(rig.tokenizer);
    if (rig.backend)
        rig.backend->close(rig.backend);
    rig = (test_rig){0};
    while (owned.count > 0)
        free(owned.items[--owned.count]);
    return failures;
}

void rig_expect_at_most(const char *name, double value, double limit)
{
    if (value <= limit)
        return;
    print_error("%s is %g, over %g\n", name, value, limit);
    rig.failures++;
}

static void spoil(void *pool, size_t page_bytes)
{
    size_t bytes = rig.model->limits.table_pages * page_bytes;
    void *junk = memset(rig_alloc(bytes, 1), 0xFF, bytes);

    assert_ok(fb_model_finish(rig.model, &err));
    rig.backend->transferred(rig.backend, rig.backend->transfer(rig.backend, pool, junk, bytes),
                             true);
}

void rig_spoil_windows(void)
{
    spoil(rig.model->window_pages, rig.model->info.window_page_bytes);
}

void rig_spoil_pages(void)
{
    spoil(rig.model->pages, rig.model->info.page_bytes);
    rig_spoil_windows();
}

fb_span rig_span(int32_t sequence, const int32_t *tokens, int32_t first, int32_t end,
                 int32_t logit_count)
{
    const int32_t *pages = rig.pages + sequence * rig.sequence_pages;

    return (fb_span){.tokens = tokens,
                     .first = first,
                     .count = end - first,
                     .logit_count = logit_count,
                     .exact_from = end - FB_MAX(logit_count, 1),
                     .pages = pages,
                     .window_pages = pages};
}

void rig_run(const fb_span *spans, int32_t count, float *logits)
{
    fb_model_forward(rig.model, spans, count);
    assert_ok(fb_model_finish(rig.model, &err));
    if (logits && rig.model->step.logit_rows > 0)
        rig.backend->read(rig.backend, rig.model->logits, rig.model->step.logit_rows, logits);
}

void rig_run_chunks(fb_span span, int32_t chunk, float *logits)
{
    int32_t end = span.first + span.count, logits_from = end - span.logit_count;

    for (; span.first < end; span.first += span.count) {
        span.count = FB_MIN(chunk, end - span.first);
        span.logit_count = FB_MAX(span.first + span.count - FB_MAX(logits_from, span.first), 0);
        rig_run(&span, 1, logits);
        if (logits)
            logits += (size_t)span.logit_count * rig.model->info.vocab_size;
    }
}

fb_drafts rig_draft(int32_t token, int32_t position)
{
    fb_sample_row greedy = {.position = position + 1, .top_p = 1, .repetition_penalty = 1};
    fb_drafts drafts = fb_model_draft(rig.model, &(fb_draft_request){token, position, rig.pages}, 1,
                                      &(fb_sampling){.rows = &greedy});

    assert_ok(fb_model_finish(rig.model, &err));
    return drafts;
}

static float entry_value(fb_entry_kind kind, const uint8_t *page, int32_t entries, int32_t entry,
                         int32_t channel)
{
    const uint8_t *at = page + entry * (kind == FB_ENTRY_KEY ? 64 : rig.backend->entry_bytes[kind]);
    float nibble = fb_e2m1_decode(at[channel / 2] >> channel % 2 * 4);

    if (kind == FB_ENTRY_WINDOW)
        return fb_e4m3_decode(at[channel]) * fb_e8m0_decode(at[512 + channel / 32]);
    if (kind == FB_ENTRY_GLOBAL)
        return nibble * fb_e4m3_decode(at[256 + channel / 16]);
    return nibble * fb_e8m0_decode(page[entries * 64 + entry * 4 + channel / 32]);
}

float *rig_read_entries(void *page, fb_entry_kind kind, int32_t entries, int32_t count)
{
    int32_t bytes = entries * rig.backend->entry_bytes[kind];
    int32_t dim = kind == FB_ENTRY_KEY ? FB_INDEX_DIM : FB_HEAD_DIM;
    fb_tensor words = {page, FB_I32, bytes / 4, 4, 1, bytes / 4, NULL};
    float *values = rig_alloc(count, dim * sizeof *values);
    uint8_t *copy = rig_alloc(bytes, 1);

    rig.backend->read(rig.backend, words, 1, copy);
    for (int32_t i = 0; i < count * dim; i++)
        values[i] = entry_value(kind, copy, entries, i / dim, i % dim);
    return values;
}

void write_config(const char *folder, const char *source, const char *patch)
{
    char *quoted = strdup(patch);
    json_t *config, *changes;

    for (char *at = quoted; (at = strchr(at, '\''));)
        *at = '"';
    changes = json_loads(quoted, 0, NULL);
    assert_non_null(changes);
    assert_ok(fb_file_read_json(scratch_path(source, "config.json").text, &config, &err));
    assert_int_equal(json_object_update_recursive(config, changes), 0);
    assert_int_equal(json_dump_file(config, scratch_path(folder, "config.json").text, 0), 0);
    json_decref(changes);
    json_decref(config);
    free(quoted);
}

static float value_at(const fb_stored_tensor *tensor, size_t i)
{
    const uint16_t *halves = tensor->data;

    switch (tensor->dtype) {
    case FB_DTYPE_F32:
        return ((const float *)tensor->data)[i];
    case FB_DTYPE_BF16:
        return fb_bf16_decode(halves[i]);
    case FB_DTYPE_F16:
        return fb_bits_float((halves[i] & 0x8000u) << 16 | (halves[i] & 0x7FFFu) << 13) * 0x1p112f;
    default:
        return 0;
    }
}

golden golden_read(const char *file, const char *format, ...)
{
    const fb_stored_tensor *tensor;
    fb_checkpoint *checkpoint;
    golden found = {0};
    char name[128];
    va_list args;

    snprintf(name, sizeof name, TINY "/golden/%s.safetensors", file);
    assert_ok(fb_checkpoint_open_file(name, &checkpoint, &err));
    va_start(args, format);
    vsnprintf(name, sizeof name, format, args);
    va_end(args);
    tensor = fb_checkpoint_find(checkpoint, name);
    if (tensor) {
        size_t count = tensor->size_bytes / fb_dtype_size(tensor->dtype);

        found.rows = (int32_t)tensor->shape[0];
        found.cols = (int32_t)(count / found.rows);
        found.data = memcpy(rig_alloc(tensor->size_bytes, 1), tensor->data, tensor->size_bytes);
        found.values = rig_alloc(count, sizeof(float));
        for (size_t i = 0; i < count; i++)
            found.values[i] = value_at(tensor, i);
    }
    fb_checkpoint_close(checkpoint);
    return found;
}

static double mean_of(const float *values, int32_t count)
{
    double sum = 0;

    for (int32_t i = 0; i < count; i++)
        sum += values[i];
    return sum / count;
}

double relative_error(const float *ours, const float *expected, int32_t count, bool centred)
{
    double our_mean = centred ? mean_of(ours, count) : 0;
    double mean = centred ? mean_of(expected, count) : 0, difference = 0, size = 0;

    for (int32_t i = 0; i < count; i++) {
        difference += pow(ours[i] - our_mean - (expected[i] - mean), 2);
        size += pow(expected[i] - mean, 2);
    }
    return isnan(difference) ? INFINITY : sqrt(difference / size);
}

int32_t argmax(const float *values, int32_t count)
{
    int32_t best = 0;

    for (int32_t i = 1; i < count; i++)
        if (values[i] > values[best])
            best = i;
    return best;
}
