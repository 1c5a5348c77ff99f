/* A schema's JSON. Jansson cannot serve here: bounds must keep all their digits, whatever their
 * size, and references and messages need each value's parent. */
#pragma once

#include "grammar/compiler.h"

typedef enum {
    FB_DATUM_NULL,
    FB_DATUM_FALSE,
    FB_DATUM_TRUE,
    FB_DATUM_NUMBER,
    FB_DATUM_STRING,
    FB_DATUM_ARRAY,
    FB_DATUM_OBJECT,
} fb_datum_kind;

typedef struct fb_datum {
    fb_datum_kind kind;
    uint32_t count; /* Of children. */
    fb_text text;   /* A string's value, or a number as written. */
    fb_text key;    /* Under an object. */
    const struct fb_datum *parent, *first, *next;
} fb_datum;

#define FB_EACH_CHILD(child, datum)                                                                \
    for (const fb_datum *child = (datum)->first; (child); (child) = (child)->next) /* NOLINT */

/* The result points into `text`. */
const fb_datum *fb_datum_parse(fb_compiler *c, fb_text text);

/* An object's member, or NULL. */
const fb_datum *fb_datum_find(fb_compiler *c, const fb_datum *object, fb_text key);

/* The same, with null counting as absent. */
const fb_datum *fb_datum_get(fb_compiler *c, const fb_datum *object, const char *key);

/* Writes the JSON pointer from the root, such as #/properties/a. A long one loses its start. */
void fb_datum_locate(const fb_datum *datum, char *out, size_t size_bytes);
