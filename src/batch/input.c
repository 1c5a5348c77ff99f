#include "batch/input.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/path.h"
#include "base/write.h"

/* The input is read more than once, so a pipe is first copied to a file that has no name. */
static fb_status spool(fb_lines *input, fb_error *err)
{
    fb_path folder, name;
    char chunk[1 << 16];
    ssize_t got = 0;

    FB_TRY(fb_path_from_env(&folder, "TMPDIR", "/var", "tmp", err));
    FB_TRY(fb_path_format(&name, err, "%s/finback-XXXXXX", folder.text));

    int source = input->fd;

    input->fd = mkostemp(name.text, O_CLOEXEC);
    if (input->fd >= 0 && unlink(name.text) == 0)
        do
            got = read(source, chunk, sizeof chunk);
        while (got > 0 && fb_write_all(input->fd, chunk, (size_t)got));
    if (input->fd < 0 || got != 0)
        fb_error_set(err, "%s: %s", got < 0 ? input->path : name.text, strerror(errno));
    close(source);
    return input->fd < 0 || got != 0 ? FB_IO : FB_OK;
}

static fb_status check_encoding(const fb_lines *input, fb_error *err)
{
    char head[4] = "    ";
    const char *text = head;

    if (pread(input->fd, head, sizeof head, 0) < 0)
        return fb_fail(err, FB_IO, "%s", strerror(errno));
    if (memcmp(head, "\x1F\x8B", 2) == 0)
        return fb_fail(err, FB_INVALID, "the file is compressed; pipe it through zcat to -i -");
    FB_TRY(fb_text_skip_mark(&text, &(size_t){sizeof head}, err));
    if (memchr(head, '\0', sizeof head))
        return fb_fail(err, FB_INVALID, "the file is binary, UTF-16 or UTF-32; save it as UTF-8");
    return FB_OK;
}

fb_status fb_input_open(fb_lines *input, const char *output, fb_error *err)
{
    struct stat in, out;

    input->fd =
        strcmp(input->path, "-") ? open(input->path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
    if (input->fd < 0 || fstat(input->fd, &in) != 0)
        return fb_fail(err, FB_IO, "%s: %s", input->path, strerror(errno));
    if (!S_ISREG(in.st_mode))
        FB_TRY(spool(input, err));
    else if (stat(output, &out) == 0 && in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        return fb_fail(err, FB_INVALID, "%s is both the input and the output", output);

    fb_status status = check_encoding(input, err);

    if (status != FB_OK)
        fb_error_prefix(err, "%s", input->path);
    return status;
}
