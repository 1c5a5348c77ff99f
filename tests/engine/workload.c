#include <math.h>

#include "engine/harness.h"

workload make_workload(int32_t max_tokens)
{
    static const int32_t lengths[] = {1, 2, 9, 40, 115, 122, 127, 128, 129, 131, 250, 390};
    static const fb_bias biases[] = {{7, 3}, {300, -INFINITY}, {7, 1}, {1, 6}};
    fb_options options = plain_options();
    workload work;
    fb_request *requests = work.requests;

    reopen(&options);
    for (size_t i = 0; i < FB_COUNT(work.requests); i++) {
        requests[i] = request_for(random_tokens(lengths[i]), lengths[i], max_tokens + i % 2);
        requests[i].seed = i;
        requests[i].temperature = i % 3 == 0 ? 0 : i % 3 == 1 ? 0.3f : 1;
    }
    requests[1].top_k = 5;
    requests[2].top_p = 0.8f;
    requests[3].repetition_penalty = 1.3f;
    requests[4].presence_penalty = 0.5f;
    requests[4].frequency_penalty = -0.7f;
    requests[5].min_p = 0.1f;
    requests[5].logprobs = FB_MAX_TOP_LOGPROBS;
    requests[7].n = 2;
    requests[7].prompt_logprobs = 2;
    requests[8].biases = biases;
    requests[8].bias_count = FB_COUNT(biases);
    requests[8].ignore_eos = false;
    requests[8].min_tokens = 7;
    requests[10].logprobs = -1;
    for (size_t i = 0; i < FB_COUNT(work.requests); i++) {
        work.expected[i] = complete(&requests[i]);
        assert_true(work.expected[i]->count >= requests[8].min_tokens);
    }
    return work;
}

const int32_t *assert_workload_repeats(const workload *work)
{
    answer *answers[FB_COUNT(work->requests)];
    int32_t *sizes = test_alloc(FB_COUNT(answers[0]->outputs_of_size), sizeof *sizes);

    for (size_t i = 0; i < FB_COUNT(answers); i++)
        answers[i] = submit(&work->requests[i], NULL);
    drain();
    for (size_t i = 0; i < FB_COUNT(answers); i++) {
        assert_same(answers[i], work->expected[i], work->requests[i].n);
        for (size_t size = 0; size < FB_COUNT(answers[i]->outputs_of_size); size++)
            sizes[size] += answers[i]->outputs_of_size[size];
    }
    return sizes;
}
