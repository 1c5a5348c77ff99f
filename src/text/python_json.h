/* JSON as Python's json.dumps(ensure_ascii=False) writes it, which is what models were trained on.
 * Running out of memory shows in out->failed. */
#pragma once

#include <jansson.h>

#include "text/utf8.h"

void fb_python_json_escape(fb_buffer *out, fb_text text); /* A string, without its quotes. */
void fb_python_json_string(fb_buffer *out, fb_text text);
void fb_python_json_value(fb_buffer *out, const json_t *value);

/* A parsed value. Jansson holds no integer past int64, so a text with one is read twice: `value`
 * has every number as a real, and `numerals` is its twin with each number's spelling as a string.
 * Otherwise `numerals` is NULL. */
typedef struct {
    json_t *value, *numerals;
} fb_exact_json;

/* `value` is NULL unless the text is a JSON object or array. The caller releases both fields. */
fb_exact_json fb_exact_json_parse(fb_text text);
void fb_python_json_exact(fb_buffer *out, const json_t *value, const json_t *numerals);
