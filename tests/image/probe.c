/* canvas_probe MIN_PIXELS MAX_TOKENS FILE...
 *
 * For each file, prints "WIDTH HEIGHT TOKENS" and then the canvas's bytes, or a line "error: ...".
 * With MAX_TOKENS of 0 it prints the decoded image instead. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "image/canvas.h"

static void show(const fb_canvas_rules *rules, const char *path)
{
    fb_buffer file = {0};
    fb_canvas canvas = {0};
    fb_error err;
    fb_status status = fb_file_read(path, SIZE_MAX / 2, &file, &err);
    fb_text bytes = {file.data, file.length};

    if (status == FB_OK)
        status = rules->max_tokens ? fb_canvas_make(rules, bytes, &canvas, &err)
                                   : fb_bitmap_decode(bytes, &canvas.bitmap, &err);
    if (status == FB_OK) {
        printf("%d %d %d\n", canvas.bitmap.width, canvas.bitmap.height, canvas.tokens);
        fwrite(canvas.bitmap.rgb, 1, fb_bitmap_bytes(&canvas.bitmap), stdout);
    } else {
        printf("error: %s\n", err.message);
    }
    free(canvas.bitmap.rgb);
    fb_buffer_free(&file);
}

int main(int argc, char **argv)
{
    for (int i = 3; i < argc; i++)
        show(&(fb_canvas_rules){14, 3, (int32_t)strtol(argv[1], NULL, 10),
                                (int32_t)strtol(argv[2], NULL, 10)},
             argv[i]);
    return argc > 3 ? EXIT_SUCCESS : EXIT_FAILURE;
}
