/* time_vision FOLDER WIDTH HEIGHT
 *
 * Times the vision encoder and aligner of FOLDER/config.json on the GPU, with dummy weights, from
 * pixels on the host to embeddings on the device. Prints the median in ms, and then a profile.
 * bench/vision.py runs it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"
#include "model/v41/v41.h"

#define RUNS 11
#define MAX_LINES 32

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

static fb_status encode(fb_model *model, const fb_canvas *canvas, fb_error *err)
{
    fb_vision_encode(&((const v41_model *)model)->vision, canvas, FB_IMAGE_MARKS);
    return fb_model_finish(model, err);
}

static fb_status report(fb_model *model, fb_canvas *canvas, fb_error *err)
{
    fb_backend *backend = model->backend;
    fb_profile_line lines[MAX_LINES];
    double ms[RUNS];

    FB_TRY(fb_bitmap_make(canvas->bitmap.width, canvas->bitmap.height, &canvas->bitmap, err));
    for (size_t i = 0; i < fb_bitmap_bytes(&canvas->bitmap); i++)
        canvas->bitmap.rgb[i] = (uint8_t)(i * 2654435761u >> 16);
    for (int run = 0; run < RUNS; run++) {
        double start = fb_system_seconds();

        FB_TRY(encode(model, canvas, err));
        ms[run] = (fb_system_seconds() - start) * 1000;
    }
    qsort(ms, RUNS, sizeof *ms, ascending);
    printf("%.2f\n", ms[RUNS / 2]);
    backend->profile(backend, NULL, 0);
    FB_TRY(encode(model, canvas, err));
    for (int32_t i = 0, count = backend->profile(backend, lines, MAX_LINES); i < count; i++)
        printf("  %-24s %3d x %7.1f us\n", lines[i].name, lines[i].calls,
               lines[i].total_us / lines[i].calls);
    return FB_OK;
}

int main(int argc, char **argv)
{
    const fb_model_limits limits = {.rows = 1, .spans = 1, .logit_rows = 1, .positions = 128};
    fb_error err = {"usage: time_vision FOLDER WIDTH HEIGHT"};
    fb_backend *backend = NULL;
    fb_model *model = NULL;
    fb_canvas canvas = {0};
    fb_status status = argc == 4 ? fb_cuda_open(&backend, &err) : FB_INVALID;

    if (status == FB_OK)
        status = fb_model_open(argv[1], true, NULL, &limits, backend, &model, &err);
    if (status == FB_OK) {
        canvas = fb_canvas_plan(&model->info.images, (int32_t)strtol(argv[2], NULL, 10),
                                (int32_t)strtol(argv[3], NULL, 10));
        status = report(model, &canvas, &err);
    }
    if (status != FB_OK)
        fprintf(stderr, "%s\n", err.message);
    free(canvas.bitmap.rgb);
    fb_model_close(model);
    if (backend)
        backend->close(backend);
    return status == FB_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
