#include "batch/keys.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/numbers.h"
#include "protocol/protocol.h"

enum { KEY_DIGITS = 3 * 16 + 8 + 1 };

uint64_t fb_key_of_text(fb_text text, uint64_t seed)
{
    return XXH3_64bits_withSeed(text.data, text.length, seed);
}

static uint64_t mix(uint64_t value, uint64_t seed)
{
    return XXH3_64bits_withSeed(&value, sizeof value, seed);
}

uint64_t fb_key_of_place(const fb_line *line, uint64_t seed)
{
    return mix(line->number, fb_key_of_text(line->text, seed));
}

/* The model is shown these objects as they were written, so their order and nulls count. */
static bool is_shown(const char *key)
{
    static const char *const shown[] = {"parameters", "input_schema", "schema",     "json",
                                        "arguments",  "input",        "guided_json"};

    for (size_t i = 0; i < FB_COUNT(shown); i++)
        if (strcmp(key, shown[i]) == 0)
            return true;
    return false;
}

static uint64_t key_of_value(json_t *value, json_t *numerals, bool shown, fb_buffer *scratch)
{
    uint64_t key = json_typeof(value);
    const char *name;
    json_t *member;

    if (json_is_object(value) && !shown) {
        json_object_foreach (value, name, member)
            if (!json_is_null(member))
                key += fb_key_of_text(
                    fb_text_of(name),
                    key_of_value(member, json_object_get(numerals, name), is_shown(name), scratch));
        return key;
    }
    if (json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            key = mix(
                key_of_value(json_array_get(value, i), json_array_get(numerals, i), false, scratch),
                key);
        return key;
    }
    if (json_is_string(value))
        return fb_key_of_text(fb_text_of_json(value), key);
    fb_buffer_truncate(scratch, 0);
    fb_python_json_value(scratch, value, numerals);
    return fb_key_of_text(fb_text_in(scratch), key);
}

fb_status fb_row_parse(const fb_line *line, uint64_t seed, fb_row *out, fb_error *err)
{
    fb_buffer scratch = {0};

    *out = (fb_row){0};
    if (line->too_long)
        return fb_fail(err, FB_INVALID, "longer than the limit of %zu bytes", FB_MAX_BODY_BYTES);
    FB_TRY(fb_body_parse(line->text, &out->json, err));

    json_t *id = json_object_get(out->json.value, "custom_id");

    if (!json_is_string(id) && !json_is_number(id))
        return fb_fail(err, FB_INVALID, "expected an object whose custom_id is a string");
    fb_python_json_value(&out->custom_id, id, json_object_get(out->json.numerals, "custom_id"));
    out->key = (fb_row_key){
        .line = fb_key_of_text(line->text, seed),
        .request = mix(key_of_value(out->json.value, out->json.numerals, false, &scratch), seed),
        .custom_id = fb_key_of_text(fb_text_in(&out->custom_id), 0),
    };

    bool failed = scratch.failed || out->custom_id.failed;

    fb_buffer_free(&scratch);
    return failed ? fb_fail(err, FB_NO_MEMORY, "no memory for a row") : FB_OK;
}

void fb_row_free(fb_row *row)
{
    fb_exact_json_free(&row->json);
    fb_buffer_free(&row->custom_id);
}

void fb_row_key_write(const fb_row_key *key, fb_buffer *out)
{
    fb_buffer_printf(out, "%016" PRIx64 "%016" PRIx64 "%016" PRIx64 "%08" PRIx32 "%d", key->line,
                     key->request, key->custom_id, key->context, key->kind);
}

static uint64_t take_digits(const char **at, int count, bool *valid)
{
    uint64_t value = 0;

    for (; count--; ++*at) {
        bool letter = **at >= 'a' && **at <= 'f';

        *valid &= letter || (**at >= '0' && **at <= '9');
        value = value << 4 | (uint64_t)((**at & 15) + 9 * letter);
    }
    return value;
}

bool fb_row_key_read(fb_text result, fb_row_key *out)
{
    bool valid = true;

    if (!fb_text_starts_with(result, FB_RESULT_START) ||
        result.length <= strlen(FB_RESULT_START) + KEY_DIGITS)
        return false;

    const char *at = result.data + strlen(FB_RESULT_START);

    out->line = take_digits(&at, 16, &valid);
    out->request = take_digits(&at, 16, &valid);
    out->custom_id = take_digits(&at, 16, &valid);
    out->context = (uint32_t)take_digits(&at, 8, &valid);
    out->kind = (fb_row_kind)take_digits(&at, 1, &valid);
    return valid && *at == '"' && out->kind <= FB_ROW_UNREADABLE;
}

/* The key's slot, or the empty one where it would go. Zero marks those, so keys are made odd. */
static uint64_t *slot_of(const fb_key_set *set, uint64_t key)
{
    size_t mask = set->capacity - 1, at = key >> 1 & mask;

    while (set->slots[at] && set->slots[at] != (key | 1))
        at = (at + 1) & mask;
    return &set->slots[at];
}

bool fb_key_set_has(const fb_key_set *set, uint64_t key)
{
    return set->count && *slot_of(set, key);
}

fb_status fb_key_set_add(fb_key_set *set, uint64_t key, fb_error *err)
{
    if (4 * set->count >= 3 * set->capacity) {
        fb_key_set larger = {.count = set->count, .capacity = FB_MAX(2 * set->capacity, 1024)};

        larger.slots = calloc(larger.capacity, sizeof *larger.slots);
        if (!larger.slots)
            return fb_fail(err, FB_NO_MEMORY, "no memory for the batch's ids");
        for (size_t i = 0; i < set->capacity; i++)
            if (set->slots[i])
                *slot_of(&larger, set->slots[i]) = set->slots[i];
        free(set->slots);
        *set = larger;
    }
    *slot_of(set, key) = key | 1;
    set->count++;
    return FB_OK;
}
