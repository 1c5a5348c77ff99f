/* What a fleet's workers say to each other, directly or through their router. */
#include <string.h>

#include "fleet/vision_workers.h"
#include "protocol/emit.h"
#include "protocol/exchange.h"
#include "protocol/faults.h"

static fb_fault encode(fb_exchange *exchange, fb_text body)
{
    fb_error err;
    fb_status status = fb_encode_image(fb_service_engine(exchange->service), body, &err);

    if (status == FB_DEVICE)
        fb_service_fail(exchange->service, status, &err);
    return status == FB_OK ? (fb_fault){0} : fb_fault_of_status(status, err.message);
}

static void write_stored(const fb_exchange *exchange, fb_buffer *out)
{
    (void)exchange;
    fb_emit(out, "{'stored':true}");
}

const fb_api *fb_api_served_at(const fb_engine *engine, const char *path)
{
    static const fb_api encoding = {
        .path = FB_ENCODE_PATH, .id_prefix = "enc-", .run = encode, .write_reply = write_stored};

    return fb_engine_info(engine)->role == FB_WORKER_VISION && strcmp(path, encoding.path) == 0
               ? &encoding
               : fb_api_at(path);
}

void fb_write_transfer(const fb_exchange *exchange, fb_buffer *out)
{
    if (fb_engine_info(fb_service_engine(exchange->service))->role != FB_WORKER_PREFILL ||
        exchange->choice_count == 0 || out->failed)
        return;
    fb_buffer_truncate(out, out->length - 1); /* The object's closing brace. */
    fb_emit(out, ",'kv_transfer_params':{'cached_tokens':%l}}",
            fb_exchange_outcome(exchange).cached_tokens);
}

void fb_read_transfer(fb_draft *draft, fb_field body)
{
    fb_field cached = {.reader = body.reader};

    if (draft->info->role == FB_WORKER_DECODE)
        cached = fb_member(fb_member(body, "kv_transfer_params"), "cached_tokens");
    draft->exchange->most_cached_tokens = fb_field_integer(cached, 0, INT64_MAX, INT64_MAX);
}
