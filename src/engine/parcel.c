#include "engine/parcel.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "engine/pixels.h"

#define ALIGNMENT 8

/* One walk over a structure both packs and unpacks it. */
typedef struct {
    fb_parcel *parcel;
    bool packs;
    bool malformed;
} walk;

/* `pointer` is the address of a pointer to `count` items. Packing only reads it. Returns how many
 * may be walked in turn: all, or none if the parcel lacks them. */
static size_t carry(walk *w, const void *pointer, size_t count, size_t item_bytes)
{
    static const char zeros[ALIGNMENT];
    fb_parcel *parcel = w->parcel;
    size_t bytes = count * item_bytes, padded = FB_ROUND_UP(bytes, ALIGNMENT);
    size_t left = (parcel->length - parcel->read) / ALIGNMENT * ALIGNMENT;
    char *data;

    memcpy(&data, pointer, sizeof data);
    if (!data || (!w->packs && item_bytes > 0 && count > left / item_bytes)) {
        w->malformed |= count > 0;
        return 0;
    }
    if (w->packs) {
        fb_buffer_add(&parcel->bytes, data, bytes);
        fb_buffer_add(&parcel->bytes, zeros, padded - bytes);
    } else {
        data = parcel->bytes.data + parcel->read;
        parcel->read += padded;
        memcpy((void *)pointer, &data, sizeof data);
    }
    return count;
}

#define CARRY(w, pointer, count) carry((w), &(pointer), (count), sizeof *(pointer))

static void carry_text(walk *w, const fb_text *text)
{
    CARRY(w, text->data, text->length);
}

static void carry_texts(walk *w, const fb_text *const *texts, size_t count)
{
    count = CARRY(w, *texts, count);
    for (size_t i = 0; i < count; i++)
        carry_text(w, &(*texts)[i]);
}

static void carry_constraint(walk *w, const fb_constraint *constraint)
{
    size_t tools = CARRY(w, constraint->tools, constraint->tool_count);

    for (size_t i = 0; i < tools; i++) {
        carry_text(w, &constraint->tools[i].name);
        carry_text(w, &constraint->tools[i].description);
        carry_text(w, &constraint->tools[i].parameters);
    }
    carry_text(w, &constraint->source);
    carry_texts(w, &constraint->choices, constraint->choice_count);
}

static void carry_bitmap(walk *w, const fb_bitmap *bitmap)
{
    carry(w, &bitmap->rgb, (size_t)bitmap->height, 3 * (size_t)bitmap->width);
}

static void carry_request(walk *w, const fb_request *request)
{
    size_t images = CARRY(w, request->images, request->image_count);

    for (size_t i = 0; i < images; i++)
        if (CARRY(w, request->images[i].pixels, 1))
            carry_bitmap(w, &request->images[i].pixels->canvas.bitmap);
    CARRY(w, request->prompt, request->prompt_count);
    CARRY(w, request->biases, request->bias_count);
    carry_constraint(w, &request->constraint);
    carry_texts(w, &request->stops, request->stop_count);
    CARRY(w, request->stop_tokens, request->stop_token_count);
    carry_text(w, &request->cache_salt);
}

/* With its NUL. */
static size_t string_bytes(const walk *w, const char *string)
{
    const fb_parcel *parcel = w->parcel;

    return 1 + (w->packs
                    ? strlen(string)
                    : strnlen(parcel->bytes.data + parcel->read, parcel->length - parcel->read));
}

static void carry_output(walk *w, const fb_output *output)
{
    size_t deltas = CARRY(w, output->deltas, output->delta_count);

    for (size_t i = 0; i < deltas; i++)
        carry_text(w, &output->deltas[i].text);
    CARRY(w, output->tokens, output->token_count);
    if (output->logprobs)
        CARRY(w, output->logprobs, output->token_count);
    if (output->prompt_logprobs)
        CARRY(w, output->prompt_logprobs, (size_t)output->prompt_tokens - 1);
    if (output->message)
        CARRY(w, output->message, string_bytes(w, output->message));
}

static void carry_errand(walk *w, const fb_errand **errand)
{
    if (CARRY(w, *errand, 1))
        carry_request(w, &(*errand)->request);
}

static void carry_report(walk *w, const fb_report **report)
{
    size_t outputs =
        CARRY(w, *report, 1) ? CARRY(w, (*report)->outputs, (*report)->output_count) : 0;

    for (size_t i = 0; i < outputs; i++)
        carry_output(w, &(*report)->outputs[i]);
}

void fb_parcel_add_errand(fb_parcel *parcel, const fb_errand *errand)
{
    carry_errand(&(walk){parcel, .packs = true}, &errand);
}

void fb_parcel_add_report(fb_parcel *parcel, const fb_report *report)
{
    carry_report(&(walk){parcel, .packs = true}, &report);
}

static fb_status verdict(const walk *w, const char *expected, fb_error *err)
{
    if (!w->malformed)
        return FB_OK;
    return fb_fail(err, FB_DEVICE,
                   "another machine's message of %" PRIu64 " bytes is malformed: expected %s. Run "
                   "one build on all machines",
                   w->parcel->length, expected);
}

/* Any pointer but NULL tells the walk that there is one to unpack. */
fb_status fb_parcel_take_errand(fb_parcel *parcel, const fb_errand **out, fb_error *err)
{
    walk w = {.parcel = parcel};

    *out = (const fb_errand *)parcel->bytes.data;
    carry_errand(&w, out);
    w.malformed = w.malformed || (*out)->kind > FB_ERRAND_CLOSE;
    return verdict(&w, "an errand", err);
}

fb_status fb_parcel_take_report(fb_parcel *parcel, const fb_report **out, fb_error *err)
{
    walk w = {.parcel = parcel};

    *out = (const fb_report *)parcel->bytes.data;
    carry_report(&w, out);
    return verdict(&w, "a rank's report", err);
}

static fb_status pass(const fb_courier *courier, fb_transfer message, double seconds, fb_error *err)
{
    if (message.bytes == 0)
        return FB_OK;
    courier->wire->post(courier->wire, &message, 1);
    if (fb_wire_wait(courier->wire, seconds, NULL) < 0)
        return FB_OK;
    return fb_rank_late(message.peer * courier->ranks_a_machine, seconds, err);
}

fb_status fb_parcel_send(fb_parcel *parcel, const fb_courier *courier, int32_t machine,
                         double seconds, fb_error *err)
{
    if (parcel->bytes.failed)
        return fb_fail(err, FB_NO_MEMORY, "no memory for a message to machine %d", machine);
    parcel->length = parcel->bytes.length;
    FB_TRY(pass(courier, (fb_transfer){machine, false, &parcel->length, sizeof parcel->length},
                seconds, err));
    FB_TRY(pass(courier, (fb_transfer){machine, false, parcel->bytes.data, parcel->length}, seconds,
                err));
    fb_buffer_truncate(&parcel->bytes, 0);
    return FB_OK;
}

fb_status fb_parcel_receive(fb_parcel *parcel, const fb_courier *courier, int32_t machine,
                            double seconds, fb_error *err)
{
    fb_buffer *bytes = &parcel->bytes;

    parcel->read = 0;
    FB_TRY(pass(courier, (fb_transfer){machine, true, &parcel->length, sizeof parcel->length},
                seconds, err));
    if (!FB_GROW(bytes->data, bytes->capacity, parcel->length))
        return fb_fail(err, FB_NO_MEMORY, "no memory for a message from machine %d", machine);
    return pass(courier, (fb_transfer){machine, true, bytes->data, parcel->length}, seconds, err);
}
