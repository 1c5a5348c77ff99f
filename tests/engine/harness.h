/* Engines on small models, and whole answers that can be compared bit for bit. */
#pragma once

#include "base/buffer.h"
#include "base/numbers.h"
#include "check.h"
#include "engine/rig.h"

typedef enum {
    MODEL_TINY,       /* The V4.1 checkpoint. The others have dummy weights. */
    MODEL_SHALLOW,    /* Two layers of it, with its tokenizer: quick on long prompts. */
    MODEL_DENSE,      /* A small Qwen3. */
    MODEL_WIDE,       /* V4.1 at its real widths, with a layer of each mode. */
    MODEL_WIDE_DENSE, /* Two layers as wide as Qwen3-4B's. */
} test_model;

typedef struct {
    test_model model;
    fb_device device;
} test_subject;

/* A test runs with its subject's model and device, or is skipped where there is no GPU. */
#define subject_test(test, model, device)                                                          \
    {                                                                                              \
#test " (" #model ", " #device ")", test, harness_begin, harness_end, &(test_subject)      \
        {                                                                                          \
            MODEL_##model, FB_DEVICE_##device                                                      \
        }                                                                                          \
    }
#define on_both(test, model) subject_test(test, model, CPU), subject_test(test, model, CUDA)
#define on_tiny(test) subject_test(test, TINY, CPU)

/* An argument such as "*CUDA*" picks tests by name. */
#define run_subject_tests(tests, argc, argv)                                                       \
    (cmocka_set_test_filter((argc) > 1 ? (argv)[1] : NULL),                                        \
     cmocka_run_group_tests(tests, NULL, NULL))

int harness_begin(void **state);
int harness_end(void **state); /* Closes the engine, and frees what the calls below gave. */

extern fb_engine *engine;
extern test_subject subject;

void *test_alloc(size_t count, size_t item_bytes);
const char *test_folder(void); /* An empty one. */
uint32_t test_random(uint32_t below);

/* Small limits and one thread, with neither speculation nor prefix caching. */
fb_options plain_options(void);

/* Limits the cache to this many pages, and the fewest window pages. */
void squeeze_cache(fb_options *options, int32_t pages);

void reopen(const fb_options *options); /* Replaces `engine`. */
void set_rig(fb_rig settings);

int32_t *random_tokens(int32_t count);

/* Seeded, with three top log-probabilities, and blind to end tokens. */
fb_request request_for(const int32_t *prompt, int32_t count, int32_t max_tokens);

/* The same for one message, in the model's chat format. */
fb_request chat_request(const char *message, bool thinking, int32_t max_tokens);

typedef struct answer {
    int32_t *tokens, count;
    fb_logprobs *logprobs, *prompt_logprobs;
    fb_buffer parts[FB_DELTA_ARGUMENTS + 1]; /* The text, by fb_delta_kind. */
    fb_output end;                           /* Its last output, without the pointers. */
    fb_error error;
    int32_t outputs_of_size[FB_MAX_DRAFTS + 2];

    int32_t top, prompt_top;     /* From the request. */
    const struct answer *script; /* For follow_script. */
} answer;

/* Each returns the request's n answers, which fill as steps run. */
answer *submit(const fb_request *request, uint64_t *id);
answer *complete(const fb_request *request);

void step_once(void);
void drain(void);

void assert_same_logprobs(const fb_logprobs *a, const fb_logprobs *b, int32_t count, int32_t top);

/* Tokens, log-probabilities, text, finish and usage, apart from cached tokens. */
void assert_same(const answer *a, const answer *b, int32_t count);

/* For a rig's `revise`: the drafts become the tokens of the answer's script. */
void follow_script(void *user, int32_t position, int32_t count, int32_t *drafts,
                   float *confidences);

/* ---- workload.c ---- */

/* Requests with prompts on both sides of a page's edge, and every way of sampling. */
typedef struct {
    fb_request requests[12];
    answer *expected[12]; /* Each alone, under plain_options. */
} workload;

workload make_workload(int32_t max_tokens);

/* Runs the requests together. Returns how many outputs had each number of tokens. */
const int32_t *assert_workload_repeats(const workload *work);
