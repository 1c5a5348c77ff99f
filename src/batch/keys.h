/* What ties a result to its row. Each result carries its key in its `id`, so that an output file
 * is all that a resumed run needs, and can be matched to the input without parsing either. */
#pragma once

#include "batch/lines.h"
#include "text/python_json.h"

typedef enum {
    FB_ROW_ANSWERED,
    FB_ROW_CUT_OFF,
    FB_ROW_FAILED,
    FB_ROW_REPEATED,   /* Another row has its custom_id. The results of this kind, */
    FB_ROW_UNREADABLE, /* and of this, name the line instead. */
} fb_row_kind;

typedef struct {
    uint64_t line;    /* Of the row's bytes. */
    uint64_t request; /* Of what they mean, however the file was saved. */
    uint64_t custom_id;
    uint32_t context; /* The context's length if the result depends on it, or else 0. */
    fb_row_kind kind;
} fb_row_key;

/* `seed` stands for all that results depend on beside their rows. */
uint64_t fb_key_of_text(fb_text text, uint64_t seed);
uint64_t fb_key_of_place(const fb_line *line, uint64_t seed); /* Its bytes and its number. */

typedef struct {
    fb_exact_json json;
    fb_buffer custom_id; /* As JSON. */
    fb_row_key key;
} fb_row;

/* FB_INVALID if the line is not an object with a custom_id. Free the row even on failure. */
fb_status fb_row_parse(const fb_line *line, uint64_t seed, fb_row *out, fb_error *err);
void fb_row_free(fb_row *row);

/* The key follows a result's start. Its end cannot occur inside it, so a cut line lacks it. */
#define FB_RESULT_START "{\"id\":\"batch_req_"
#define FB_RESULT_END ",\"object\":\"batch.result\"}"

void fb_row_key_write(const fb_row_key *key, fb_buffer *out);
bool fb_row_key_read(fb_text result, fb_row_key *out);

/* Starts zeroed. The owner calls free on `slots`. */
typedef struct {
    uint64_t *slots;
    size_t count, capacity;
} fb_key_set;

bool fb_key_set_has(const fb_key_set *set, uint64_t key);
fb_status fb_key_set_add(fb_key_set *set, uint64_t key, fb_error *err);
