/* A step's images: finding or making their embeddings, and putting those in the streams.
 *
 * Each image is placed before the next is encoded, so a step may hold more than there are slots.
 */
#include <assert.h>
#include <string.h>

#include "base/error.h"
#include "model/sampling.h"
#include "model/v41/vision.h"

static int32_t first_row_of(const fb_vision *v, int32_t slot)
{
    return FB_IMAGE_MARKS + slot * v->model->info.images.max_tokens;
}

/* The slot that holds the image's cells. It takes the one that was wanted longest ago if none does.
 */
static int32_t slot_for(fb_vision *v, const fb_canvas *canvas)
{
    int32_t oldest = 0;

    for (int32_t slot = 0; slot < FB_VISION_SLOTS; slot++) {
        if (v->slots[slot].used &&
            memcmp(&v->slots[slot].digest, &canvas->digest, sizeof canvas->digest) == 0)
            return slot;
        if (v->slots[slot].used < v->slots[oldest].used)
            oldest = slot;
    }
    v->slots[oldest].digest = canvas->digest;
    fb_vision_encode(v, canvas, first_row_of(v, oldest));
    v->model->encoded_images++;
    return oldest;
}

/* The row of `outputs` that holds the image's first cell. */
static int32_t cells_of(fb_vision *v, const fb_canvas *canvas)
{
    int32_t slot = slot_for(v, canvas);

    v->slots[slot].used = ++v->clock;
    return first_row_of(v, slot);
}

fb_status fb_vision_export(fb_vision *v, const fb_canvas *canvas, void *embeddings, fb_error *err)
{
    fb_backend *backend = v->model->backend;
    fb_tensor cells = fb_tensor_from(v->outputs, cells_of(v, canvas));
    size_t bytes = fb_embeddings_bytes(&v->model->info, canvas);
    size_t mark_bytes = FB_IMAGE_MARKS * v->model->info.embedding_bytes;
    uint8_t *staged = backend->stage(backend, bytes);

    backend->download(backend, staged, v->outputs.data, mark_bytes);
    backend->download(backend, staged + mark_bytes, cells.data, bytes - mark_bytes);
    FB_TRY(backend->finish(backend, err));
    memcpy(embeddings, staged, bytes);
    return FB_OK;
}

/* An image is its start, then each row of cells followed by a newline, and then its end. */
static int32_t output_row(const fb_canvas *canvas, int32_t first_cell, int32_t token)
{
    int32_t row = (token - 1) / (canvas->cell_cols + 1),
            col = (token - 1) % (canvas->cell_cols + 1);

    if (token == 0)
        return FB_IMAGE_START;
    if (token == canvas->tokens - 1)
        return FB_IMAGE_END;
    return col == canvas->cell_cols ? FB_IMAGE_NEWLINE : first_cell + row * canvas->cell_cols + col;
}

static bool lies_in(const fb_history *history, const fb_placed_image *image)
{
    return history->image == image && fb_in_image(history);
}

/* Places and marks all the step's rows that lie in this image. */
static void place_image(fb_vision *v, const fb_step_rows *step, const fb_placed_image *image,
                        fb_tensor streams, uint8_t *marks)
{
    fb_backend *backend = v->model->backend;
    int32_t first_cell = FB_IMAGE_MARKS, count = 0, *from, *to;
    fb_tensor source = v->outputs;

    if (image->embeddings)
        source.data = fb_upload_copy(backend, image->embeddings,
                                     fb_embeddings_bytes(&v->model->info, &image->canvas));
    else
        first_cell = cells_of(v, &image->canvas);
    for (int32_t row = 0; row < step->rows.count; row++)
        count += lies_in(&step->histories[row], image);
    from = backend->stage(backend, 2 * sizeof *from * count);
    to = from + count;
    for (int32_t row = 0, i = 0; i < count; row++) {
        if (!lies_in(&step->histories[row], image))
            continue;
        from[i] =
            output_row(&image->canvas, first_cell, step->histories[row].position - image->first);
        to[i++] = row;
        marks[row] = 1;
    }
    from = backend->upload(backend, from, 2 * sizeof *from * count);
    backend->gather(backend, &(fb_gather_op){count, 1, from, from + count, source, streams});
}

const uint8_t *fb_vision_place(fb_vision *v, const fb_step_rows *step, fb_tensor streams)
{
    fb_backend *backend = v->model->backend;
    uint8_t *marks = memset(backend->stage(backend, step->rows.count), 0, step->rows.count);
    int32_t tokens = 0;

    for (int32_t row = 0; row < step->rows.count; row++) {
        const fb_history *history = &step->histories[row];

        if (marks[row] || !fb_in_image(history))
            continue;
        tokens += history->image->canvas.tokens;
        assert(tokens <= v->model->info.step_image_tokens);
        place_image(v, step, history->image, streams, marks);
    }
    return backend->upload(backend, marks, step->rows.count);
}

size_t fb_vision_place_staged_bytes(const fb_model *model)
{
    size_t rows = model->limits.rows, padding = fb_vision_step_images(model) * fb_staged_bytes(1);
    size_t handed_over = model->info.step_image_tokens * model->info.embedding_bytes + padding;

    return fb_staged_bytes(rows) + rows * 2 * sizeof(int32_t) + padding +
           (model->limits.role == FB_WORKER_WHOLE ? 0 : handed_over);
}
