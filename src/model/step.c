/* A row's level says where it leaves the stack: 2l if it needs only layer l's input, 2l + 1 if it
 * also needs that layer's window entry, and twice the layer count if it needs logits.
 */
#include "model/step.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"
#include "model/family.h"

size_t fb_row_block_bytes(int32_t rows, size_t table_items)
{
    return rows * sizeof(fb_row) + (rows + table_items) * sizeof(int32_t);
}

fb_row_block fb_row_block_stage(fb_backend *backend, int32_t rows, size_t table_items)
{
    fb_row *staged = backend->stage(backend, fb_row_block_bytes(rows, table_items));
    int32_t *tokens = (int32_t *)(staged + rows);

    return (fb_row_block){staged, tokens, tokens + rows, rows, 0};
}

int32_t fb_row_block_add_table(fb_row_block *block, const int32_t *pages, int32_t first,
                               int32_t last)
{
    int32_t from = FB_MAX(first, 0) / FB_PAGE_TOKENS, count = last / FB_PAGE_TOKENS + 1 - from;
    int32_t start = block->table_count;

    memcpy(block->tables + start, pages + from, count * sizeof *pages);
    block->table_count += count;
    return start - from;
}

fb_rows fb_row_block_upload(fb_backend *backend, const fb_row_block *block, const int32_t **tokens)
{
    const fb_row *device = backend->upload(
        backend, block->rows, fb_row_block_bytes(block->row_count, block->table_count));

    *tokens = (const int32_t *)(device + block->row_count);
    return (fb_rows){block->row_count, block->rows, device, *tokens + block->row_count};
}

/* Each span's window pages: those of its rows, one before, and two for its ragged ends. */
static size_t window_items(int32_t rows, int32_t spans)
{
    return rows / FB_PAGE_TOKENS + 3 * (size_t)spans;
}

size_t fb_step_staged_bytes(const fb_model_limits *limits)
{
    return fb_staged_bytes(fb_row_block_bytes(
        limits->rows, limits->table_pages + window_items(limits->rows, limits->spans)));
}

/* The level of a row on which `layer` depends at `target`: each layer below reaches one window
 * further back. */
static int32_t level_for(const fb_depth *depth, int32_t layer, int32_t target, int32_t position)
{
    return 2 * (layer - FB_CEIL_DIV(target - position, depth->reach)) + 1;
}

/* Negative for a row that nothing depends on. */
static int32_t level_of(const fb_depth *depth, const fb_span *span, int32_t position)
{
    int32_t for_pages, for_logits;

    if (position >= span->first + span->count - span->logit_count)
        return 2 * depth->layers;
    if (position >= span->exact_from)
        return 2 * depth->layers - 1;
    for_logits = level_for(depth, depth->layers, span->exact_from, position);
    for_pages = position >= span->cached
                    ? 2 * depth->last_source
                    : level_for(depth, depth->last_source, span->cached, position);
    return FB_MAX(for_logits, for_pages);
}

int32_t fb_model_replay_from(const fb_model *model, int32_t cached, int32_t exact_from)
{
    const fb_depth *depth = &model->depth;
    int32_t reach = model->info.window_page_bytes ? depth->reach : 0;
    int32_t from = FB_MIN(cached - reach * depth->last_source, exact_from - reach * depth->layers);

    return FB_MAX(from, 0);
}

int32_t fb_model_decoder_from(const fb_model *model, int32_t exact_from)
{
    const fb_depth *depth = &model->depth;

    return FB_MAX(exact_from - depth->reach * (depth->layers - depth->last_source), 0);
}

/* Fills `levels` and `reaching`, and returns how many table items the spans need. */
static size_t count_levels(fb_model *model, const fb_span *spans, int32_t count)
{
    fb_step_rows *step = &model->step;
    int32_t top = 2 * model->depth.layers, rows = 0, pages = 0;

    memset(step->reaching, 0, (top + 2) * sizeof *step->reaching);
    for (const fb_span *span = spans; span < spans + count; span++) {
        int32_t end = span->first + span->count;

        assert(span->count > 0 && rows + span->count <= model->limits.rows);
        assert(span->logit_count <= span->count && end <= model->limits.positions);
        pages += FB_CEIL_DIV(end, FB_PAGE_TOKENS);
        for (int32_t position = span->first; position < end; position++) {
            int32_t level = level_of(&model->depth, span, position);

            step->levels[rows++] = level;
            if (level >= 0)
                step->reaching[level]++;
        }
    }
    for (int32_t level = top - 1; level >= 0; level--)
        step->reaching[level] += step->reaching[level + 1];
    step->logit_rows = step->reaching[top];
    assert(count <= model->limits.spans && pages <= model->limits.table_pages);
    assert(step->logit_rows <= model->limits.logit_rows);
    return pages + window_items(rows, count);
}

/* `next` holds the next free row of each level. */
static void place_span(fb_model *model, const fb_span *span, const int32_t *levels, int32_t *next,
                       fb_row_block *block)
{
    int32_t last = span->first + span->count - 1, previous = -1, windows = 0, images = 0;
    int32_t pages = fb_row_block_add_table(block, span->pages, 0, last);
    /* Only drafts are rolled back, so a scored prompt's other logit rows need no carry. */
    int32_t resumable = FB_MAX(FB_MIN(span->logit_count, FB_MAX_DRAFTS + 1), 1);

    if (model->info.window_page_bytes)
        windows =
            fb_row_block_add_table(block, span->window_pages, span->first - FB_PAGE_TOKENS, last);
    for (int32_t position = span->first; position <= last; position++) {
        int32_t level = *levels++, row;
        bool cached = position < span->cached;

        if (level < 0)
            continue;
        row = next[level]++;
        assert(span->tokens[position] >= 0 && span->tokens[position] < model->info.vocab_size);
        block->tokens[row] = span->tokens[position];
        block->rows[row] = (fb_row){.position = position,
                                    .pages = pages,
                                    .windows = windows,
                                    .window_first = FB_MAX(position - model->depth.reach, 0),
                                    .window_last = position,
                                    .previous = cached ? -1 : previous,
                                    .cached = cached,
                                    .last = position > last - resumable};
        while (images < span->image_count && span->images[images].first <= position)
            images++;
        model->step.histories[row] =
            (fb_history){span->tokens, position, images ? &span->images[images - 1] : NULL};
        model->step.image_rows += fb_in_image(&model->step.histories[row]);
        previous = row;
    }
}

void fb_step_plan(fb_model *model, const fb_span *spans, int32_t count)
{
    fb_step_rows *step = &model->step;
    size_t table_items = count_levels(model, spans, count);
    fb_row_block block = fb_row_block_stage(model->backend, step->reaching[0], table_items);
    const int32_t *levels = step->levels;
    int32_t next[2 * FB_MAX_LAYERS + 1];

    step->image_rows = 0;
    memcpy(next, step->reaching + 1, (2 * model->depth.layers + 1) * sizeof *next);
    for (int32_t i = 0; i < count; levels += spans[i++].count)
        place_span(model, &spans[i], levels, next, &block);
    step->rows = fb_row_block_upload(model->backend, &block, &step->tokens);
}
