#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A message cut to fit must stay valid UTF-8, because it may be sent on in JSON. */
static void drop_cut_character(fb_error *err)
{
    size_t length = strlen(err->message);

    if (length < sizeof err->message - 1)
        return;
    while (length > 0 && (err->message[length - 1] & 0xC0) == 0x80)
        length--;
    if (length > 0 && (err->message[length - 1] & 0x80))
        length--;
    err->message[length] = '\0';
}

void fb_error_set(fb_error *err, const char *format, ...)
{
    va_list args;

    if (!err)
        return;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    drop_cut_character(err);
}

void fb_error_prefix(fb_error *err, const char *format, ...)
{
    fb_error context, cause;
    va_list args;

    if (!err)
        return;
    cause = *err;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    fb_error_set(err, "%s: %s", context.message, cause.message);
}
