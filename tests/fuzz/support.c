#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/path.h"
#include "base/system.h"
#include "fuzz.h"

void fuzz_check(bool holds, const char *condition, const char *detail)
{
    if (holds)
        return;
    fprintf(stderr, "failed: %s\n%s\n", condition, detail);
    abort();
}

bool succeeded(fb_status status, const fb_error *err)
{
    require(status == FB_OK || err->message[0]);
    return status == FB_OK;
}

void require_json(fb_text text)
{
    json_error_t syntax;
    json_t *value = json_loadb(text.data, text.length,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &syntax);

    fuzz_check(value, syntax.text, text.data);
    json_decref(value);
}

fb_text next_part(fb_text *rest)
{
    const char *end = rest->length ? memchr(rest->data, '\f', rest->length) : NULL;
    fb_text part = fb_text_slice(*rest, 0, end ? (size_t)(end - rest->data) : rest->length);

    *rest = fb_text_slice(*rest, part.length + (end != NULL), rest->length);
    return part;
}

char *string_of(fb_text text)
{
    fb_buffer copy = {0};

    fb_buffer_add(&copy, text.data, text.length);
    require(!copy.failed);
    return copy.data;
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void remove_scratch(const char *name)
{
    nftw(scratch(name), remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

static void remove_all(void)
{
    remove_scratch("");
}

const char *scratch(const char *name)
{
    static fb_path root, paths[8];
    static size_t made;
    fb_path *path = &paths[made++ % FB_COUNT(paths)];

    if (!root.text[0]) {
        require_ok(fb_path_from_env(path, "TMPDIR", "", "tmp", &err));
        require_ok(fb_path_format(&root, &err, "%s/finback-fuzz-XXXXXX", path->text));
        require(mkdtemp(root.text) && atexit(remove_all) == 0);
    }
    require_ok(fb_path_format(path, &err, "%s/%s", root.text, name));
    return path->text;
}

const char *put_file(const char *name, fb_text content)
{
    const char *path = scratch(name);
    FILE *file;

    require_ok(fb_path_make_parents(path, 0700, &err));
    unlink(path); /* Some file systems flush a file that is written over. */
    file = fopen(path, "wbe");
    require(file && (!content.length || fwrite(content.data, content.length, 1, file) == 1) &&
            fclose(file) == 0);
    return path;
}

const fb_tokenizer *tiny_tokenizer(void)
{
    static fb_tokenizer *tokenizer;

    if (!tokenizer)
        require_ok(fb_tokenizer_open("tests/data/tiny/tokenizer.json", &tokenizer, &err));
    return tokenizer;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */

/* Nothing pauses before it tries again. */
int __wrap_usleep(useconds_t microseconds)
{
    (void)microseconds;
    return 0;
}

/* Reading the system's limits, and starting a thread for each core, outlasts a small batch. */
fb_resources __wrap_fb_system_resources(void)
{
    return (fb_resources){
        .cpus = 1, .memory_total_bytes = 1ull << 32, .memory_available_bytes = 1ull << 32};
}

/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
