#include "fleet/entry.h"

#include <string.h>

#include "base/error.h"

typedef struct {
    fb_digest key;
    int32_t width, height;
} request_head;

fb_store_item fb_image_entry(const fb_image_entries *entries, const fb_canvas *canvas)
{
    const fb_digest parts[] = {entries->root, canvas->digest};

    return (fb_store_item){.key = fb_sha256_of(parts, sizeof parts),
                           .size_bytes = fb_embeddings_bytes(entries->model, canvas)};
}

bool fb_image_entry_find(const fb_image_entries *entries, fb_store_item item)
{
    fb_store_read_free(fb_store_get(entries->store, &item, 1));
    return item.found;
}

fb_status fb_image_entries_check(const fb_image_entries *entries, fb_error *err)
{
    return fb_store_get_stats(entries->store).away
               ? fb_fail(err, FB_UNAVAILABLE, "the KV store is out of reach")
               : FB_OK;
}

void fb_image_request_write(const fb_image_entries *entries, const fb_canvas *canvas,
                            fb_buffer *out)
{
    const fb_bitmap *bitmap = &canvas->bitmap;
    request_head head = {fb_image_entry(entries, canvas).key, bitmap->width, bitmap->height};

    fb_buffer_add(out, &head, sizeof head);
    fb_buffer_add(out, bitmap->rgb, fb_bitmap_bytes(bitmap));
}

fb_status fb_image_request_read(const fb_image_entries *entries, fb_text request, fb_canvas *out,
                                fb_error *err)
{
    request_head head;

    if (request.length < sizeof head)
        return fb_fail(err, FB_INVALID, "found %zu bytes, expected a key, a size and pixels",
                       request.length);
    memcpy(&head, request.data, sizeof head);

    fb_bitmap bitmap = {head.width, head.height, (uint8_t *)request.data + sizeof head};

    FB_TRY(
        fb_canvas_adopt(&entries->model->images, bitmap, request.length - sizeof head, out, err));
    if (memcmp(fb_image_entry(entries, out).key.bytes, head.key.bytes, sizeof head.key) != 0)
        return fb_fail(err, FB_INVALID,
                       "the caller has other weights or another numerics id than this worker");
    return FB_OK;
}
