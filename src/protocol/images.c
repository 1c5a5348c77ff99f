/* An image among a message's parts, as each API spells it. */
#include "base/system.h"
#include "protocol/exchange.h"

#define MAX_IMAGES 256
#define DOWNLOAD_SECONDS 30 /* For all of a request's images. */

/* The field that holds a URL or, for Anthropic, perhaps bare base64. */
static fb_field source_of(fb_field part, bool *is_base64)
{
    static const char *const sources[] = {"base64", "url", NULL};
    fb_field holder;

    if (fb_field_is(fb_member(part, "type"), "image")) {
        holder = fb_required(fb_member(part, "source"));
        *is_base64 = fb_field_word(fb_required(fb_member(holder, "type")), sources, 0) == 0;
        return fb_required(fb_member(holder, *is_base64 ? "data" : "url"));
    }
    *is_base64 = false;
    holder = fb_required(fb_member(part, "image_url"));
    return json_is_object(holder.value) ? fb_required(fb_member(holder, "url")) : holder;
}

static fb_status open_image(fb_draft *draft, fb_text source, bool is_base64, fb_image *out,
                            fb_error *err)
{
    const fb_service *service = draft->exchange->service;
    fb_buffer file = {0};
    fb_status status = is_base64 ? fb_media_decode_base64(source, &file, err)
                                 : fb_media_read(&fb_service_settings(service)->media, source,
                                                 draft->download_deadline, &file, err);

    if (status == FB_OK)
        status = fb_image_open(fb_service_engine(service), fb_text_in(&file), out, err);
    fb_buffer_free(&file);
    return status;
}

void fb_read_image(fb_draft *draft, fb_field part)
{
    bool is_base64;
    fb_field source = source_of(part, &is_base64);
    fb_text text = fb_field_text(source);
    fb_image image;
    fb_error err;

    if (draft->image_count == 0)
        draft->download_deadline = fb_system_seconds() + DOWNLOAD_SECONDS;
    if (draft->image_count == MAX_IMAGES)
        fb_field_refuse(part, "a request may have at most %d images", MAX_IMAGES);
    if (!fb_reader_ok(&draft->reader))
        return;

    fb_status status = open_image(draft, text, is_base64, &image, &err);

    if (status == FB_OK)
        fb_draft_add_image(draft, image);
    else if (status == FB_NO_MEMORY)
        fb_reader_check(&draft->reader, status, &err);
    else
        fb_field_refuse(source, "%s", err.message);
}
