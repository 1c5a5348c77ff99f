/* Standard input; errors, logs and progress on standard error; the signals that interrupt. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/system.h"
#include "cli/cli.h"
#include "text/utf8.h"

enum { INPUT_LIMIT_BYTES = 256 << 20 };

atomic_int cli_signal;

static void note_signal(int number)
{
    cli_signal = number;
}

void cli_catch_signals(void)
{
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};

    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

fb_status cli_read_text(const char *argument, fb_buffer *input, fb_text *out, fb_error *err)
{
    *out = fb_text_of(argument);
    if (!argument || strcmp(argument, "-") == 0) {
        FB_TRY(fb_file_read_stream(stdin, "standard input", INPUT_LIMIT_BYTES, input, err));
        *out = fb_text_in(input);
        FB_TRY(fb_text_skip_mark(&out->data, &out->length, err));
    }
    return fb_utf8_check(*out, err);
}

/* Makes room for a line where there may be one of progress. */
static const char *erase(void)
{
    return isatty(STDERR_FILENO) ? "\r\033[K" : "";
}

void cli_log(void *context, const char *line)
{
    (void)context;
    fprintf(stderr, "%s%s\n", erase(), line);
}

int cli_report(fb_status status, const fb_error *err)
{
    if (status == FB_OK)
        return 0;
    fprintf(stderr, "%sfinback: %s\n", erase(), err->message);
    return status == FB_INVALID || status == FB_TOO_LONG ? CLI_BAD_INPUT : CLI_FAILED;
}

void cli_progress(bool final, const char *format, ...)
{
    static double shown_at;
    bool terminal = isatty(STDERR_FILENO);
    double now = fb_system_seconds();
    char line[256];
    va_list args;

    if (shown_at == 0)
        shown_at = now;
    if (!final && now - shown_at < (terminal ? 0.1 : 10))
        return;
    shown_at = now;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    fprintf(stderr, "%s%s%s", erase(), line, final || !terminal ? "\n" : "");
}

bool cli_download_progress(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    static bool finished;

    (void)context;
    if (total_bytes && (done_bytes < total_bytes || !finished))
        cli_progress(done_bytes >= total_bytes, "Downloaded %s of %s", cli_bytes(done_bytes).text,
                     cli_bytes(total_bytes).text);
    finished = done_bytes >= total_bytes;
    return true;
}

cli_label cli_bytes(uint64_t bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double count = (double)bytes;
    size_t unit = 0;
    cli_label label;

    for (; count >= 1000 && unit + 1 < FB_COUNT(units); unit++)
        count /= 1000;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit > 0, count, units[unit]);
    return label;
}

cli_label cli_duration(double seconds)
{
    int whole = (int)FB_MIN(seconds, 1e9);
    cli_label label;

    snprintf(label.text, sizeof label.text, "%d:%02d:%02d", whole / 3600, whole / 60 % 60,
             whole % 60);
    return label;
}
