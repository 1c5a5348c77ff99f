#include "grammar/datum.h"

#include <stdio.h>
#include <utf8proc.h>

#include "grammar/charset.h"
#include "grammar/scanner.h"

static void skip_space(fb_scanner *s)
{
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\n' || *s->at == '\r' || *s->at == '\t'))
        s->at++;
}

static bool take(fb_scanner *s, const char *word)
{
    skip_space(s);
    return fb_scan_word(s, word);
}

static fb_text unescape(fb_scanner *s, const char *end)
{
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char *text = FB_NEW(s->c, char, (size_t)(end - s->at)), *out = text;

    while (s->at < end) {
        const char *name;
        uint32_t character;

        if (!fb_scan_word(s, "\\")) {
            *out++ = *s->at++;
        } else if ((name = memchr(names, *s->at, sizeof names - 1))) {
            *out++ = meanings[name - names];
            s->at++;
        } else if (fb_scan_word(s, "u") && fb_take_utf16(&s->at, end, &character)) {
            out += utf8proc_encode_char((int32_t)character, (uint8_t *)out);
        } else {
            fb_scan_refuse(s, "invalid JSON: unknown escape in a string");
        }
    }
    return (fb_text){text, (size_t)(out - text)};
}

/* The opening quote has been read. */
static fb_text parse_string(fb_scanner *s)
{
    const char *end = s->at;
    bool escaped = false;
    fb_text text;

    for (; end < s->end && *end != '"' && (uint8_t)*end >= ' '; end++) {
        if (*end == '\\' && end + 1 < s->end) {
            escaped = true;
            end++;
        }
    }
    if (end == s->end || *end != '"')
        fb_scan_refuse(s, "invalid JSON: the string is not closed, or holds a control character");
    text = escaped ? unescape(s, end) : (fb_text){s->at, (size_t)(end - s->at)};
    s->at = end + 1;
    return text;
}

static fb_text parse_number(fb_scanner *s)
{
    const char *first = s->at;
    bool valid;

    fb_scan_word(s, "-");
    valid = fb_scan_word(s, "0") || fb_scan_while(s, FB_DIGITS).length;
    if (valid && fb_scan_word(s, "."))
        valid = fb_scan_while(s, FB_DIGITS).length;
    if (valid && (fb_scan_word(s, "e") || fb_scan_word(s, "E")))
        valid = fb_scan_while(s, "+-").length <= 1 && fb_scan_while(s, FB_DIGITS).length;
    if (!valid)
        fb_scan_refuse(s, "invalid JSON: expected a value");
    return (fb_text){first, (size_t)(s->at - first)};
}

static fb_datum *parse_value(fb_scanner *s);

static void parse_children(fb_scanner *s, fb_datum *parent, const char *close)
{
    const fb_datum **link = &parent->first;

    if (take(s, close))
        return;
    fb_descend(s->c);
    do {
        fb_text key = {0};
        fb_datum *child;

        if (parent->kind == FB_DATUM_OBJECT) {
            if (!take(s, "\""))
                fb_scan_refuse(s, "invalid JSON: expected a key");
            key = parse_string(s);
            if (!take(s, ":"))
                fb_scan_refuse(s, "invalid JSON: expected ':'");
        }
        child = parse_value(s);
        child->key = key;
        child->parent = parent;
        *link = child;
        link = &child->next;
        parent->count++;
    } while (take(s, ","));
    if (!take(s, close))
        fb_scan_refuse(s, "invalid JSON: expected ',' or '%s'", close);
    fb_ascend(s->c);
}

static fb_datum *parse_value(fb_scanner *s)
{
    fb_datum *datum = FB_NEW(s->c, fb_datum, 1);

    if (take(s, "\"")) {
        datum->kind = FB_DATUM_STRING;
        datum->text = parse_string(s);
    } else if (fb_scan_word(s, "{")) {
        datum->kind = FB_DATUM_OBJECT;
        parse_children(s, datum, "}");
    } else if (fb_scan_word(s, "[")) {
        datum->kind = FB_DATUM_ARRAY;
        parse_children(s, datum, "]");
    } else if (fb_scan_word(s, "true")) {
        datum->kind = FB_DATUM_TRUE;
    } else if (fb_scan_word(s, "false")) {
        datum->kind = FB_DATUM_FALSE;
    } else if (!fb_scan_word(s, "null")) {
        datum->kind = FB_DATUM_NUMBER;
        datum->text = parse_number(s);
    }
    return datum;
}

const fb_datum *fb_datum_parse(fb_compiler *c, fb_text text)
{
    fb_scanner s = fb_scanner_open(c, text);
    const fb_datum *root = parse_value(&s);

    skip_space(&s);
    if (s.at < s.end)
        fb_scan_refuse(&s, "invalid JSON: text after the value");
    return root;
}

const fb_datum *fb_datum_find(fb_compiler *c, const fb_datum *object, fb_text key)
{
    const fb_datum *found = NULL;

    if (object->kind != FB_DATUM_OBJECT)
        return NULL;
    fb_spend(c, object->count);
    FB_EACH_CHILD (member, object)
        if (fb_text_equal(member->key, key))
            found = member; /* Of repeated keys the last counts, as in other parsers. */
    return found;
}

const fb_datum *fb_datum_get(fb_compiler *c, const fb_datum *object, const char *key)
{
    const fb_datum *member = fb_datum_find(c, object, fb_text_of(key));

    return member && member->kind != FB_DATUM_NULL ? member : NULL;
}

void fb_datum_locate(const fb_datum *datum, char *out, size_t size_bytes)
{
    char *const end = out + size_bytes - 1;
    char *at = end; /* The pointer is written backwards, leaving room for its head. */

    *end = '\0';
    for (; datum->parent; datum = datum->parent) {
        fb_text step = datum->key;
        char index[16];

        if (datum->parent->kind == FB_DATUM_ARRAY) {
            unsigned position = 0;

            for (const fb_datum *item = datum->parent->first; item != datum; item = item->next)
                position++;
            step = (fb_text){index, (size_t)snprintf(index, sizeof index, "%u", position)};
        }
        if (2 * step.length + sizeof "/..." > (size_t)(at - out))
            break;
        while (step.length--) {
            char byte = step.data[step.length];

            *--at = byte == '/' ? '1' : byte == '~' ? '0' : byte ? byte : '?';
            if (byte == '/' || byte == '~')
                *--at = '~';
        }
        *--at = '/';
    }
    memmove(out + (datum->parent ? 3 : 1), at, (size_t)(end - at) + 1);
    memcpy(out, datum->parent ? "..." : "#", datum->parent ? 3 : 1);
}
