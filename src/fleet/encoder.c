#include "fleet/encoder.h"

#include <stdlib.h>

#include "base/error.h"

static fb_status write_entry(const fb_image_entries *entries, fb_store_item item,
                             const void *embeddings, fb_error *err)
{
    fb_store_put(entries->store, &item.key, embeddings, item.size_bytes);
    fb_store_flush(entries->store);
    return fb_image_entry_find(entries, item)
               ? FB_OK
               : fb_fail(err, FB_UNAVAILABLE, "the KV store did not take the image's embeddings");
}

fb_status fb_encoder_serve(fb_encoder *encoder, const fb_image_entries *entries, fb_text request,
                           fb_error *err)
{
    fb_canvas canvas;

    FB_TRY(fb_image_request_read(entries, request, &canvas, err));
    FB_TRY(fb_image_entries_check(entries, err));

    fb_store_item item = fb_image_entry(entries, &canvas);
    void *embeddings = malloc(item.size_bytes);

    if (!embeddings)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the image's embeddings");
    pthread_mutex_lock(&encoder->lock);
    fb_status status = fb_model_encode(encoder->model, &canvas, embeddings, err);

    pthread_mutex_unlock(&encoder->lock);
    if (status == FB_OK)
        status = write_entry(entries, item, embeddings, err);
    free(embeddings);
    return status;
}
