#include "batch/results.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/write.h"

enum { RESULT_LIMIT_BYTES = 1 << 30, COPY_BYTES = 1 << 20 };

static fb_status system_failure(const char *path, fb_error *err)
{
    return fb_fail(err, FB_IO, "%s: %s", path, strerror(errno));
}

static fb_status lock(fb_results *results, fb_error *err)
{
    const char *path = results->lines.path;
    struct stat opened, named;

    /* Some cluster file systems have no locks, which is no reason to refuse them. */
    bool taken = flock(results->lines.fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;

    if (fstat(results->lines.fd, &opened) != 0 || stat(path, &named) != 0)
        return system_failure(path, err);
    if (taken || opened.st_ino != named.st_ino) /* The other run may just have replaced it. */
        return fb_fail(err, FB_IO, "%s: another run is writing to this file", path);
    results->length = opened.st_size;
    return FB_OK;
}

static bool is_whole_json(fb_text text)
{
    json_t *value = json_loadb(text.data, text.length, JSON_ALLOW_NUL, NULL);

    json_decref(value);
    return value != NULL;
}

/* Whether an interrupted write could have left this. A power cut may leave zeros. */
static bool is_torn(fb_text text)
{
    size_t length = strnlen(text.data, FB_MIN(text.length, strlen(FB_RESULT_START)));

    return text.length && memcmp(text.data, FB_RESULT_START, length) == 0 &&
           (length == strlen(FB_RESULT_START) || length == text.length ||
            text.data[text.length - 1] == '\0');
}

static fb_status add_record(fb_results *results, fb_record record, fb_error *err)
{
    if (!FB_GROW(results->records, results->record_capacity, results->record_count + 1))
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory for its results", results->lines.path);
    record.position = (uint32_t)results->record_count;
    results->records[results->record_count++] = record;
    return FB_OK;
}

/* The last line has no newline. It is a result that lacks only that, or it is dropped. */
static fb_status mend(fb_results *results, const fb_line *line, fb_error *err)
{
    fb_record record = {0};

    if (fb_row_key_read(line->text, &record.key) && is_whole_json(line->text)) {
        FB_TRY(add_record(results, record, err));
        return fb_results_append(results, fb_text_of("\n"), err);
    }
    results->length = line->offset;
    if (ftruncate(results->lines.fd, results->length) != 0)
        return system_failure(results->lines.path, err);
    return FB_OK;
}

static fb_status read_records(fb_results *results, fb_error *err)
{
    for (;;) {
        fb_record record = {0};
        fb_line line;

        FB_TRY(fb_lines_next(&results->lines, &line, err));
        if (!line.number)
            return FB_OK;

        bool keyed = fb_row_key_read(line.text, &record.key);
        bool ours = keyed || (is_torn(line.text) && !is_whole_json(line.text) &&
                              (results->record_count || line.text.data[0]));

        if (!ours)
            return fb_fail(err, FB_INVALID,
                           "%s: line %" PRIu64 " is not a result of this program, so the file is "
                           "left as it is; name another output",
                           results->lines.path, line.number);
        if (!line.ended)
            return mend(results, &line, err);
        if (!keyed || !fb_text_ends_with(line.text, FB_RESULT_END) ||
            memchr(line.text.data, '\0', line.text.length))
            record = (fb_record){.state = FB_RECORD_SUPERSEDED};
        FB_TRY(add_record(results, record, err));
    }
}

fb_status fb_results_open(const char *path, fb_results *out, fb_error *err)
{
    bool standard = strcmp(path, "-") == 0;
    struct stat status;

    *out = (fb_results){
        .lines = {.fd = -1, .path = path, .limit_bytes = RESULT_LIMIT_BYTES},
        .regular = !standard && (stat(path, &status) != 0 || S_ISREG(status.st_mode)),
    };
    if (standard)
        out->lines.fd = dup(STDOUT_FILENO);
    else
        out->lines.fd =
            open(path, (out->regular ? O_RDWR | O_CREAT : O_WRONLY) | O_APPEND | O_CLOEXEC, 0666);
    if (out->lines.fd < 0)
        return system_failure(path, err);
    if (!out->regular)
        return FB_OK;
    FB_TRY(lock(out, err));
    return read_records(out, err);
}

void fb_results_close(fb_results *results)
{
    if (results->lines.fd >= 0)
        close(results->lines.fd);
    fb_lines_free(&results->lines);
    free(results->records);
}

typedef struct {
    fb_path path;
    int fd;
    fb_buffer held;
} copy;

static fb_status flush(copy *file, fb_error *err)
{
    if (file->held.failed)
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory to write it", file->path.text);
    if (!fb_write_all(file->fd, file->held.data, file->held.length))
        return system_failure(file->path.text, err);
    fb_buffer_truncate(&file->held, 0);
    return FB_OK;
}

static fb_status split(fb_results *results, copy *kept, copy *aside, fb_error *err)
{
    struct stat status;
    char last = '\n';

    if (fstat(results->lines.fd, &status) != 0)
        return system_failure(results->lines.path, err);
    aside->fd = open(aside->path.text, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, status.st_mode);
    if (aside->fd < 0)
        return system_failure(aside->path.text, err);
    kept->fd = mkostemp(kept->path.text, O_APPEND | O_CLOEXEC);
    if (kept->fd < 0 || fchmod(kept->fd, status.st_mode) != 0)
        return system_failure(kept->path.text, err);
    flock(kept->fd, LOCK_EX);
    if (pread(aside->fd, &last, 1, lseek(aside->fd, 0, SEEK_END) - 1) == 1 && last != '\n')
        fb_buffer_puts(&aside->held, "\n");

    fb_lines_rewind(&results->lines);
    for (size_t i = 0; i < results->record_count; i++) {
        copy *file = results->records[i].state == FB_RECORD_SUPERSEDED ? aside : kept;
        fb_line line;

        FB_TRY(fb_lines_next(&results->lines, &line, err));
        fb_buffer_add(&file->held, line.text.data, line.text.length);
        fb_buffer_puts(&file->held, "\n");
        if (file->held.length >= COPY_BYTES)
            FB_TRY(flush(file, err));
    }
    FB_TRY(flush(aside, err));
    FB_TRY(flush(kept, err));
    if (fsync(aside->fd) != 0 || fsync(kept->fd) != 0)
        return system_failure(results->lines.path, err);
    return FB_OK;
}

fb_status fb_results_set_aside(fb_results *results, fb_path *aside_path, fb_error *err)
{
    copy kept = {.fd = -1}, aside = {.fd = -1};
    fb_path real;

    if (!realpath(results->lines.path, real.text))
        return system_failure(results->lines.path, err);
    FB_TRY(fb_path_format(&kept.path, err, "%s.XXXXXX", real.text));
    FB_TRY(fb_path_format(&aside.path, err, "%s.superseded", results->lines.path));

    fb_status status = split(results, &kept, &aside, err);

    if (status == FB_OK && rename(kept.path.text, real.text) != 0)
        status = system_failure(real.text, err);
    if (status == FB_OK) {
        close(results->lines.fd);
        results->lines.fd = kept.fd;
        results->length = lseek(kept.fd, 0, SEEK_END);
    } else if (kept.fd >= 0) {
        unlink(kept.path.text);
        close(kept.fd);
    }
    if (aside.fd >= 0)
        close(aside.fd);
    fb_buffer_free(&kept.held);
    fb_buffer_free(&aside.held);
    *aside_path = aside.path;
    return status;
}

fb_status fb_results_append(fb_results *results, fb_text line, fb_error *err)
{
    if (fb_write_all(results->lines.fd, line.data, line.length)) {
        results->length += (off_t)line.length;
        return FB_OK;
    }

    fb_status status = system_failure(results->lines.path, err);

    if (results->regular && ftruncate(results->lines.fd, results->length) != 0)
        fb_error_prefix(err, "the last line is torn, and the next run will drop it");
    return status;
}

fb_status fb_results_sync(fb_results *results, fb_error *err)
{
    if (results->regular && fdatasync(results->lines.fd) != 0)
        return system_failure(results->lines.path, err);
    return FB_OK;
}
