/* A target gives one of our parsers any bytes, and aborts if what it makes of them is wrong.
 * A process runs one target, in the repository's root. */
#pragma once

#include <assert.h>

#include "text/tokenizer.h"

typedef void fuzz_function(fb_text input);

typedef struct {
    const char *name; /* Also that of its folder in seeds/. */
    fuzz_function *run;
    int quick_runs; /* Its share of the ordinary tests. */
} fuzz_target;

extern const fuzz_target fuzz_targets[]; /* Ends in a zeroed one. */

fuzz_function fuzz_batch, fuzz_safetensors, fuzz_index, fuzz_config, fuzz_hub, fuzz_flags,
    fuzz_cgroups, fuzz_encode_request, fuzz_worker_reply, fuzz_regex, fuzz_json_schema, fuzz_ebnf,
    fuzz_image, fuzz_exif, fuzz_output, fuzz_chat, fuzz_completions, fuzz_responses, fuzz_messages,
    fuzz_tokens, fuzz_media, fuzz_store_entry, fuzz_address, fuzz_tokenizer, fuzz_text,
    fuzz_template, fuzz_json, fuzz_framing, fuzz_parcel;

/* ---- support.c ---- */

void fuzz_check(bool holds, const char *condition, const char *detail);

#define require(condition) fuzz_check((condition), #condition, "")

/* The call may name `err`. */
#define require_ok(call)                                                                           \
    do {                                                                                           \
        fb_error err = {{0}};                                                                      \
        fuzz_check((call) == FB_OK, #call, err.message);                                           \
    } while (0)

/* Whether the call succeeded. If not, it must have said why in `err`, which starts empty. */
bool succeeded(fb_status status, const fb_error *err);

void require_json(fb_text text);

/* Takes the text up to the next form feed from *rest. Inputs of several parts are joined by those.
 */
fb_text next_part(fb_text *rest);
char *string_of(fb_text text); /* The caller frees it. */

/* A folder that goes when the process ends. A path lasts until eight more have been made. */
const char *scratch(const char *name);
const char *put_file(const char *name, fb_text content); /* Returns its path. */
void remove_scratch(const char *name);

const fb_tokenizer *tiny_tokenizer(void);

/* ---- requests.c ---- */

/* The tiny model. Its fb_submit refuses whatever would take long. */
fb_engine *tiny_engine(void);

/* ---- site.c ---- */

/* It takes connections, and answers none unless the caller does. */
typedef struct {
    int listener;
    char url[32];
} loopback_port;

loopback_port open_port(void);

/* Appends the rest of the reply after its status line: any headers, a blank line and the body. */
typedef void site_handler(const char *request, fb_buffer *reply);

/* Answers every request on a free port of loopback with this status. Returns its URL. */
const char *open_site(int http_status, site_handler *handler);

/* ---- mutate.c: each appends a changed copy of the input ---- */

bool mutate_json(fb_text input, unsigned *seed, fb_buffer *out); /* False if it is not JSON. */
void mutate_bytes(fb_text input, unsigned *seed, fb_buffer *out);
