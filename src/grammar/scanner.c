#include "grammar/scanner.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/file.h"
#include "grammar/charset.h"

fb_text fb_scan_while(fb_scanner *s, const char *set)
{
    const char *first = s->at;

    while (s->at < s->end && *s->at && strchr(set, *s->at))
        s->at++;
    return (fb_text){first, (size_t)(s->at - first)};
}

fb_scanner fb_scanner_over(fb_compiler *c, fb_text text)
{
    const char *start = text.length ? text.data : "";

    return (fb_scanner){c, start, start, start + text.length};
}

fb_scanner fb_scanner_open(fb_compiler *c, fb_text text)
{
    fb_scanner s;
    size_t valid;

    if (text.length && fb_text_skip_mark(&text.data, &text.length, &c->error) != FB_OK)
        fb_unwind(c, FB_INVALID);
    s = fb_scanner_over(c, text);
    valid = fb_utf8_valid_length(text);
    if (valid < text.length) {
        s.at += valid;
        fb_scan_refuse(&s, "the text is not valid UTF-8");
    }
    return s;
}

void fb_scan_refuse(const fb_scanner *s, const char *format, ...)
{
    char cause[512];
    size_t offset = (size_t)(s->at - s->start);
    fb_text_place place = fb_utf8_place((fb_text){s->start, offset}, offset);
    va_list args;

    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    fb_refuse(s->c, "line %zu, column %zu: %s", place.line, place.column, cause);
}
