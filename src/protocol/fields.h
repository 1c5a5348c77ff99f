/* Reads the fields of a request. A field that is absent or null is unset, and gives the fallback.
 * So does a wrong one, after it is noted as the reader's fault. Only the first fault is kept, so a
 * caller reads on and checks once. */
#pragma once

#include "protocol/protocol.h"

/* Starts zeroed. */
typedef struct {
    fb_fault fault;
    void **kept; /* Allocations that last as long as the reader. */
    size_t kept_count, kept_capacity;
} fb_reader;

typedef struct {
    fb_reader *reader;
    json_t *value, *numerals; /* As in fb_exact_json. NULL if unset. */
    char path[sizeof((fb_fault *)0)->param];
} fb_field;

void fb_reader_free(fb_reader *reader);
bool fb_reader_ok(const fb_reader *reader);
void fb_reader_no_memory(fb_reader *reader);

/* Notes the failure of a library call, if it is one. */
bool fb_reader_check(fb_reader *reader, fb_status status, const fb_error *err);

void *fb_reader_alloc(fb_reader *reader, size_t count, size_t size); /* Zeroed, or NULL. */
fb_text fb_reader_keep(fb_reader *reader, fb_buffer *buffer);        /* Takes its bytes over. */

fb_field fb_member(fb_field object, const char *key);
fb_field fb_item(fb_field array, size_t index);
fb_field fb_either(fb_field first, fb_field second); /* The first, if it is set. */

/* The length of an array. It is 0 once the reader has a fault, which ends a loop over it. */
size_t fb_field_count(fb_field array);

void fb_field_refuse(fb_field field, const char *format, ...) __attribute__((format(printf, 2, 3)));
void fb_field_expected(fb_field field, const char *what); /* Also says what was found. */
fb_field fb_required(fb_field field);

/* Refuses each of these members that is set to anything but false, zero or empty. */
void fb_refuse_members(fb_field object, const char *const *keys);

bool fb_field_is(fb_field field, const char *word); /* Never a fault. */
bool fb_field_bool(fb_field field, bool fallback);
int64_t fb_field_integer(fb_field field, int64_t min, int64_t max, int64_t fallback);
double fb_field_real(fb_field field, double min, double max, double fallback);
fb_text fb_field_text(fb_field field);

/* The string's index in `words`, which ends in NULL. */
int fb_field_word(fb_field field, const char *const *words, int fallback);

/* A list of strings, or one string. */
const fb_text *fb_field_texts(fb_field field, size_t *count);

/* Appends a list of token ids. */
void fb_field_tokens(fb_field field, int32_t vocab_size, fb_tokens *out);

fb_text fb_field_json(fb_field field); /* The value written out again, or empty. */
