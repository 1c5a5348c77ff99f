/* The vision encoder: a transformer over one image's patches. The aligner then turns each cell of
 * patches into one of the model's embeddings. */
#include "model/v41/vision.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "model/sampling.h"

#define EPS 1e-6f

/* Configuration. */

/* Half of a head's pairs turn with the patch's row and half with its column, at the same rates. */
static void read_rope(fb_vision *v, fb_config *config)
{
    double theta = fb_config_float(config, "rope_theta", 2, 1e12);
    int32_t rates = v->head_dim / 4;

    for (int32_t i = 0; i < 2 * rates; i++)
        v->host_frequencies[i] = 1 / (float)pow(theta, (double)(i % rates) / rates);
}

void fb_vision_configure(fb_vision *v, fb_model *model, fb_config *root)
{
    fb_config *config = fb_config_object_or_empty(root, "vision_config");
    fb_model_info *info = &model->info;
    int32_t heads;

    v->model = model;
    if (!fb_config_has(root, "vision_config"))
        return;
    v->block_count = fb_config_int(config, "num_hidden_layers", 1, FB_VISION_MAX_BLOCKS);
    v->dim = fb_config_width(config, "hidden_size");
    v->hidden_dim = fb_config_width(config, "intermediate_size");
    heads = fb_config_int(config, "num_attention_heads", 1, 128);
    fb_config_expect(config, "num_attention_heads",
                     v->dim == heads * 32 || v->dim == heads * 64 || v->dim == heads * 128,
                     "heads of 32, 64 or 128 channels");
    v->head_dim = FB_MIN(v->dim / heads, FB_VISION_MAX_HEAD_DIM);
    fb_config_expect(config, "max_wh_ratio", !fb_config_has(config, "max_wh_ratio"), "null");
    read_rope(v, config);

    info->images.patch = fb_config_int(config, "patch_size", 1, 32);
    info->images.cell = fb_config_int(config, "downsample_ratio", 1, 4);
    info->images.min_pixels = fb_config_int(config, "min_pixels", 0, 1 << 24);
    info->images.max_tokens = fb_config_int(config, "max_image_tokens", 4, 4096);
    info->image_token = fb_config_int(root, "image_token_id", 0, info->vocab_size - 1);
    info->step_image_tokens = 2 * info->images.max_tokens;
}

/* Weights. */

/* w1 holds the gate's rows, and then the values'. */
static const fb_matrix *load_gated(const fb_vision *v, fb_loader *loader)
{
    fb_matrix_spec spec = {.limit = INFINITY};

    spec.weight = fb_load_weight(loader, "mlp.w1", FB_WEIGHT_BF16, 2 * v->hidden_dim, v->dim, 1);
    spec.weight.rows = v->hidden_dim;
    spec.up = spec.weight;
    spec.up.seed++;
    if (spec.up.data)
        spec.up.data = (const uint16_t *)spec.up.data + (size_t)v->hidden_dim * v->dim;
    return fb_load_spec(loader, spec);
}

static void load_weights(fb_vision *v, int32_t model_dim, fb_loader *loader)
{
    static const char *const marks[] = {"image_start", "image_newline", "image_end"};
    fb_canvas_rules rules = v->model->info.images;

    for (int32_t index = 0; index < v->block_count; index++) {
        fb_vision_block *block = &v->blocks[index];

        fb_loader_enter(loader, "vision.blocks.%d.", index);
        block->attention_norm = fb_load_norm(loader, "norm1", v->dim);
        block->wqkv = fb_load_linear(loader, "attn.wqkv", true, 3 * v->dim, v->dim);
        block->wo = fb_load_linear(loader, "attn.wo", true, v->dim, v->dim);
        block->mlp_norm = fb_load_norm(loader, "norm2", v->dim);
        block->gate_up = load_gated(v, loader);
        block->down = fb_load_linear(loader, "mlp.w2", false, v->dim, v->hidden_dim);
    }
    fb_loader_enter(loader, "%s", "");
    v->patch_embed = fb_load_linear(loader, "vision.patch_embed.proj", true, v->dim,
                                    3 * rules.patch * rules.patch);
    v->norm = fb_load_norm(loader, "vision.norm", v->dim);
    v->frequencies = fb_load_floats(loader, v->host_frequencies, v->head_dim / 2);
    v->aligner_in =
        fb_load_linear(loader, "aligner.w1", true, model_dim, rules.cell * rules.cell * v->dim);
    v->aligner_out = fb_load_linear(loader, "aligner.w2", true, model_dim, model_dim);
    for (int32_t i = 0; i < FB_IMAGE_MARKS; i++) {
        const void *data = fb_load_bytes(loader, marks[i], FB_DTYPE_BF16, 0, model_dim);

        v->marks[i] =
            fb_load_spec(loader, (fb_matrix_spec){.weight = {FB_WEIGHT_BF16, 1, model_dim, data,
                                                             .seed = i, .deviation = 1}});
    }
}

/* Each image stages its pixels, its rows with their pages, and its cells' patches. */
static size_t staged_bytes(const fb_model *model)
{
    fb_canvas_rules rules = model->info.images;
    size_t patches = (size_t)model->info.step_image_tokens * rules.cell * rules.cell;
    size_t a_patch = 3 * rules.patch * rules.patch + fb_row_block_bytes(1, 1) + sizeof(int32_t);

    return patches * a_patch + fb_vision_step_images(model) * 3 * fb_staged_bytes(1);
}

static void make_activations(fb_vision *v, int32_t model_dim, fb_loader *loader)
{
    fb_canvas_rules rules = v->model->info.images;
    int32_t ways = rules.cell * rules.cell, rows = rules.max_tokens * ways;
    fb_backend *backend = loader->backend;
    int64_t page_bytes = 2 * FB_PAGE_TOKENS * v->dim * backend->entry_bytes[FB_ENTRY_VALUE];

    v->patches = fb_load_tensor(loader, FB_BF16, rows, 3 * rules.patch * rules.patch);
    v->stream = fb_load_tensor(loader, FB_BF16, rows, v->dim);
    v->x = fb_load_tensor(loader, FB_BF16, rows, v->dim);
    v->y = fb_load_tensor(loader, FB_BF16, rows, v->dim);
    v->qkv = fb_load_tensor(loader, FB_BF16, rows, 3 * v->dim);
    v->hidden = fb_load_tensor(loader, FB_BF16, rows, v->hidden_dim);
    v->cells = fb_load_tensor(loader, FB_BF16, rules.max_tokens, ways * v->dim);
    v->aligned = fb_load_tensor(loader, FB_BF16, rules.max_tokens, model_dim);
    v->outputs = fb_load_tensor(loader, FB_BF16,
                                FB_IMAGE_MARKS + FB_VISION_SLOTS * rules.max_tokens, model_dim);
    v->keys_values = (fb_cache){
        backend->alloc(backend, FB_CEIL_DIV(rows, FB_PAGE_TOKENS) * page_bytes), page_bytes};
    loader->staging_bytes += staged_bytes(v->model);
}

void fb_vision_load(fb_vision *v, int32_t model_dim, fb_loader *loader)
{
    fb_worker_role role = v->model->limits.role;

    if (loader->checkpoint && !fb_checkpoint_find(loader->checkpoint, "vision.norm.weight"))
        v->model->info.images = (fb_canvas_rules){0};
    if (!v->model->info.images.max_tokens)
        return;
    if (role == FB_WORKER_PREFILL || role == FB_WORKER_DECODE) {
        v->outputs = fb_load_tensor(loader, FB_BF16, 1, model_dim); /* For its layout. */
    } else {
        load_weights(v, model_dim, loader);
        if (loader->status == FB_OK)
            make_activations(v, model_dim, loader);
    }
    v->model->info.embedding_bytes = v->outputs.stride * v->outputs.item_bytes;
    loader->staging_bytes += fb_vision_place_staged_bytes(v->model);
}

/* The forward pass. */

/* The patches as one sequence, in pages of their own. Its tokens are zeros. */
static fb_rows plan_rows(fb_backend *backend, int32_t count, const int32_t **tokens)
{
    int32_t pages = FB_CEIL_DIV(count, FB_PAGE_TOKENS);
    fb_row_block block = fb_row_block_stage(backend, count, pages);

    for (int32_t row = 0; row < count; row++) {
        block.rows[row] = (fb_row){.position = row};
        block.tokens[row] = 0;
    }
    for (; block.table_count < pages; block.table_count++)
        block.tables[block.table_count] = block.table_count;
    return fb_row_block_upload(backend, &block, tokens);
}

/* Each cell's patches in reading order, with -1 past the image's edges. */
static const int32_t *plan_cells(fb_backend *backend, const fb_canvas *canvas,
                                 fb_canvas_rules rules)
{
    int32_t across = canvas->bitmap.width / rules.patch, down = canvas->bitmap.height / rules.patch;
    int32_t ways = rules.cell * rules.cell, count = canvas->cell_rows * canvas->cell_cols * ways;
    int32_t *patches = backend->stage(backend, count * sizeof *patches);

    for (int32_t i = 0; i < count; i++) {
        int32_t y = i / ways / canvas->cell_cols * rules.cell + i % ways / rules.cell;
        int32_t x = i / ways % canvas->cell_cols * rules.cell + i % rules.cell;

        patches[i] = y < down && x < across ? y * across + x : -1;
    }
    return backend->upload(backend, patches, count * sizeof *patches);
}

/* stream += y, where there is one; x = norm(weight, stream). */
static void add_and_norm(const fb_vision *v, int32_t rows, fb_tensor y, const float *weight)
{
    fb_backend *backend = v->model->backend;

    backend->norm(backend, &(fb_norm_op){rows, v->stream, y, weight, EPS, v->x});
}

static void run_blocks(const fb_vision *v, fb_rows rows, int32_t grid_cols)
{
    fb_backend *backend = v->model->backend;
    fb_dense_attend_op attend = {.rows = rows,
                                 .head_dim = v->head_dim,
                                 .grid_cols = grid_cols,
                                 .q = fb_tensor_columns(v->qkv, 0, v->dim),
                                 .k = fb_tensor_columns(v->qkv, v->dim, v->dim),
                                 .v = fb_tensor_columns(v->qkv, 2 * v->dim, v->dim),
                                 .frequencies = v->frequencies,
                                 .cache = v->keys_values,
                                 .out = v->x};

    for (const fb_vision_block *block = v->blocks; block < v->blocks + v->block_count; block++) {
        add_and_norm(v, rows.count, block > v->blocks ? v->y : (fb_tensor){0},
                     block->attention_norm);
        FB_MULTIPLY(backend, {rows.count, block->wqkv, v->x, v->qkv});
        backend->dense_attend(backend, &attend);
        FB_MULTIPLY(backend, {rows.count, block->wo, v->x, v->y});
        add_and_norm(v, rows.count, v->y, block->mlp_norm);
        FB_MULTIPLY(backend, {rows.count, block->gate_up, v->x, v->hidden});
        FB_MULTIPLY(backend, {rows.count, block->down, v->hidden, v->y});
    }
    add_and_norm(v, rows.count, v->y, v->norm);
}

void fb_vision_encode(const fb_vision *v, const fb_canvas *canvas, int32_t first_row)
{
    fb_backend *backend = v->model->backend;
    fb_canvas_rules rules = v->model->info.images;
    const fb_bitmap *bitmap = &canvas->bitmap;
    int32_t across = bitmap->width / rules.patch, cells = canvas->cell_rows * canvas->cell_cols;
    const uint8_t *rgb = fb_upload_copy(backend, bitmap->rgb, fb_bitmap_bytes(bitmap));
    const int32_t *zeros, *cell_patches = plan_cells(backend, canvas, rules);
    fb_rows rows = plan_rows(backend, across * (bitmap->height / rules.patch), &zeros);

    backend->patches(backend,
                     &(fb_patches_op){rgb, bitmap->width, bitmap->height, rules.patch, v->patches});
    FB_MULTIPLY(backend, {rows.count, v->patch_embed, v->patches, v->stream});
    run_blocks(v, rows, across);
    backend->gather(backend, &(fb_gather_op){cells, rules.cell * rules.cell, cell_patches, NULL,
                                             v->x, v->cells});
    FB_MULTIPLY(backend, {cells, v->aligner_in, v->cells, v->aligned});
    backend->gelu(backend, &(fb_gelu_op){cells, v->aligned});
    FB_MULTIPLY(backend,
                {cells, v->aligner_out, v->aligned, fb_tensor_from(v->outputs, first_row)});
    for (int32_t i = 0; i < FB_IMAGE_MARKS; i++)
        backend->embed(backend,
                       &(fb_embed_op){1, v->marks[i], zeros, fb_tensor_from(v->outputs, i)});
}
