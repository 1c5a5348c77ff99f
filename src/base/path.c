#include "base/path.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"

fb_status fb_path_format(fb_path *out, fb_error *err, const char *format, ...)
{
    va_list args;
    int length;

    va_start(args, format);
    length = vsnprintf(out->text, sizeof out->text, format, args);
    va_end(args);
    if (length < 0 || (size_t)length >= sizeof out->text)
        return fb_fail(err, FB_INVALID, "%.80s...: the path is too long", out->text);
    return FB_OK;
}

bool fb_path_stays_inside(const char *name)
{
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7F' || *at == '\\')
            return false;
    for (const char *part = name;; part++) {
        size_t length = strcspn(part, "/");

        if (length <= 2 && strspn(part, ".") == length)
            return false;
        part += length;
        if (!*part)
            return true;
    }
}

fb_status fb_path_make_parents(const char *path, mode_t mode, fb_error *err)
{
    fb_path folder;

    FB_TRY(fb_path_format(&folder, err, "%s", path));
    for (char *slash = strchr(folder.text, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (slash != folder.text && mkdir(folder.text, mode) != 0 && errno != EEXIST)
            return fb_fail(err, FB_IO, "%s: cannot create the folder: %s", folder.text,
                           strerror(errno));
        *slash = '/';
    }
    return FB_OK;
}
