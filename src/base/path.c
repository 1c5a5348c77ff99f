#include "base/path.h"

#include <errno.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

static fb_status expand_home(fb_path *out, const char *path, fb_error *err)
{
    const char *home = getenv("HOME");
    struct passwd entry, *user = NULL;
    char strings[4096];

    if (strncmp(path, "~/", 2) != 0)
        return fb_path_format(out, err, "%s", path);
    if (!home || !*home) {
        getpwuid_r(getuid(), &entry, strings, sizeof strings, &user);
        if (!user)
            return fb_fail(err, FB_INVALID, "%s: this user has no home folder; set HOME", path);
        home = user->pw_dir;
    }
    return fb_path_format(out, err, "%s%s", home, path + 1);
}

fb_status fb_path_from_env(fb_path *out, const char *variable, const char *base, const char *name,
                           fb_error *err)
{
    const char *value = getenv(variable);
    fb_path usual;

    if (value && *value)
        return expand_home(out, value, err);
    FB_TRY(fb_path_format(&usual, err, "%s/%s", base, name));
    return expand_home(out, usual.text, err);
}

fb_status fb_path_user_cache(fb_path *out, fb_error *err)
{
    return fb_path_from_env(out, "XDG_CACHE_HOME", "~", ".cache", err);
}
