#include "protocol/measures.h"

double fb_histogram_bound(const fb_histogram *histogram, int index)
{
    static const double steps[] = {1, 2, 5};
    double multiple = steps[index % 3];

    for (int decade = 0; decade < index / 3; decade++)
        multiple *= 10;
    return multiple * histogram->unit;
}

void fb_histogram_add(fb_histogram *histogram, double value)
{
    int index = 0;

    while (index < FB_HISTOGRAM_BOUNDS && value > fb_histogram_bound(histogram, index))
        index++;
    histogram->counts[index]++;
    histogram->sum += value;
}

fb_measures fb_measures_empty(void)
{
    const fb_histogram seconds = {.unit = 0.001}, tokens = {.unit = 1};

    return (fb_measures){seconds, seconds, seconds, seconds, tokens, tokens, {0}};
}

void fb_measures_add(fb_measures *measures, const fb_output *output, fb_sample_times *times,
                     double now)
{
    if (output->token_count) {
        if (times->first_output == 0) {
            times->first_output = now;
            fb_histogram_add(&measures->first_token_seconds, now - times->arrival);
        } else {
            fb_histogram_add(&measures->between_outputs_seconds, now - times->last_output);
        }
        times->last_output = now;
    }
    if (output->finish == FB_FINISH_NONE)
        return;
    measures->finished[output->finish]++;
    if (output->finish == FB_FINISH_CANCELLED || output->finish == FB_FINISH_ERROR)
        return;
    fb_histogram_add(&measures->total_seconds, now - times->arrival);
    fb_histogram_add(&measures->prompt_tokens, output->prompt_tokens);
    fb_histogram_add(&measures->generated_tokens, output->completion_tokens);
    if (output->completion_tokens > 1)
        fb_histogram_add(&measures->token_seconds,
                         (now - times->first_output) / (output->completion_tokens - 1));
}
