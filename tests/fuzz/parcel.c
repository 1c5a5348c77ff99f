/* What machines tell each other in a step. A parcel's layout is the compiler's, so a saved one
 * would go stale. An input is instead the damage done to a sound one. */
#include "engine/parcel.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/pixels.h"
#include "fuzz.h"

static void add_errand(fb_parcel *parcel)
{
    static const int32_t tokens[] = {5, 6, 7};
    static const fb_text texts[] = {{"yes", 3}, {0}};
    fb_pixels pixels = {.canvas.bitmap = {2, 3, (uint8_t[18]){0}}};
    const fb_tool tool = {texts[0], texts[0], texts[0], true};
    const fb_request request = {
        .prompt = tokens,
        .prompt_count = 3,
        .images = &(fb_image){.pixels = &pixels},
        .image_count = 1,
        .biases = &(fb_bias){5, 1},
        .bias_count = 1,
        .constraint = {.source = texts[0], texts, 2, &tool, .tool_count = 1},
        .stops = texts,
        .stop_count = 2,
        .stop_tokens = tokens,
        .stop_token_count = 1,
        .cache_salt = texts[0]};

    fb_parcel_add_errand(parcel, &(fb_errand){.request = request});
}

static void add_report(fb_parcel *parcel)
{
    static const fb_logprobs logprobs;
    const fb_output outputs[] = {{.tokens = &(int32_t){5},
                                  .logprobs = &logprobs,
                                  .token_count = 1,
                                  .deltas = &(fb_delta){.text = fb_text_of("yes")},
                                  .delta_count = 1,
                                  .prompt_logprobs = &logprobs,
                                  .prompt_tokens = 2},
                                 {.message = "no token"}};

    fb_parcel_add_report(parcel, &(fb_report){.outputs = outputs, .output_count = 2});
}

/* Packing them again reads all that they point to. */
static fb_status pass_errand(fb_parcel *from, fb_parcel *to, fb_error *err)
{
    const fb_errand *errand;

    FB_TRY(fb_parcel_take_errand(from, &errand, err));
    fb_parcel_add_errand(to, errand);
    return FB_OK;
}

static fb_status pass_report(fb_parcel *from, fb_parcel *to, fb_error *err)
{
    const fb_report *report;

    FB_TRY(fb_parcel_take_report(from, &report, err));
    fb_parcel_add_report(to, report);
    return FB_OK;
}

/* Of each three bytes of the damage, two are an offset and the third goes there. One byte left over
 * says how much of the end is lost. The copy has no spare room, so that a read past it is seen. */
static fb_parcel damaged(const fb_buffer *sound, fb_text damage)
{
    const uint8_t *edit = (const uint8_t *)damage.data;
    size_t length = sound->length - (damage.length % 3 == 1 ? edit[damage.length - 1] : 0);
    fb_parcel parcel = {.bytes.data = malloc(length), .length = length};

    require(parcel.bytes.data);
    memcpy(parcel.bytes.data, sound->data, length);
    for (size_t i = 0; i + 3 <= damage.length; i += 3)
        parcel.bytes.data[(edit[i] | edit[i + 1] << 8) % length] = (char)edit[i + 2];
    return parcel;
}

static void try_kind(void (*add)(fb_parcel *), __typeof__(pass_errand) *pass, fb_text damage)
{
    fb_parcel sound = {0}, again = {0};
    fb_error err = {{0}};

    add(&sound);

    fb_parcel parcel = damaged(&sound.bytes, damage);
    bool accepted = succeeded(pass(&parcel, &again, &err), &err);

    require(parcel.read <= parcel.length && (!accepted || again.bytes.length == parcel.read));
    if (damage.length < 3)
        require(accepted == (parcel.length == sound.bytes.length));
    fb_buffer_free(&sound.bytes);
    fb_buffer_free(&parcel.bytes);
    fb_buffer_free(&again.bytes);
}

void fuzz_parcel(fb_text damage)
{
    try_kind(add_errand, pass_errand, damage);
    try_kind(add_report, pass_report, damage);
}
