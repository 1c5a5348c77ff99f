/* A model on a back end, with pages for a few sequences, and ways to watch and to compare it. */
#pragma once

#include "check.h"
#include "model/counter.h"
#include "model/family.h"

#define TINY "tests/data/tiny"
#define RANK8 "bench/rank8"
#define TINY_VOCABULARY 512

/* For write_config. */
#define RELEASE_VISION                                                                             \
    "'vision_config': {'num_hidden_layers': 32, 'hidden_size': 1024, 'num_attention_heads': 16,"   \
    "'intermediate_size': 2816, 'patch_size': 14, 'rope_theta': 10000, 'downsample_ratio': 3,"     \
    "'max_image_tokens': 1024, 'min_pixels': 295936}"

typedef struct {
    fb_backend *backend;
    fb_backend real; /* Its calls, for a test that replaces some of them to watch the model. */
    fb_tokenizer *tokenizer;
    fb_model *model;
    int32_t sequence_pages, *pages; /* Each sequence's own, in no natural order. */
    int32_t failures;
} test_rig;

/* One at a time, so that a replaced call can find it. */
extern test_rig rig;

/* What "cpu" means: fb_cpu_open, unless the program wants the back end that does not round. */
extern fb_status (*rig_open_cpu)(int32_t threads, fb_backend **out, fb_error *err);

/* A test's state names its device. */
#define cpu_test(test) ((struct CMUnitTest){#test " (cpu)", test, NULL, rig_close, (void *)"cpu"})
#define cuda_test(test)                                                                            \
    ((struct CMUnitTest){#test " (cuda)", test, NULL, rig_close, (void *)"cuda"})

/* Skips the test where its device is absent. */
void rig_require(void **state);

/* Calls rig_require. A folder other than TINY gets dummy weights. */
void rig_open(void **state, const char *dir, int32_t sequences, int32_t positions);
int rig_close(void **state);

/* Fills both pools with bytes that are NaN in most formats. */
void rig_spoil_pages(void);
void rig_spoil_windows(void);

/* Positions [first, end) of a sequence, with logits for the last `logit_count`. */
fb_span rig_span(int32_t sequence, const int32_t *tokens, int32_t first, int32_t end,
                 int32_t logit_count);

/* Runs one step, and reads its logits if they are wanted. */
void rig_run(const fb_span *spans, int32_t count, float *logits);

/* Runs a span in steps of at most `chunk` rows. */
void rig_run_chunks(fb_span span, int32_t chunk, float *logits);

/* Drafts greedily for sequence 0, and waits. */
fb_drafts rig_draft(int32_t token, int32_t position);

/* Decodes the first `count` of the entries that one layer has in a page, on the device. */
float *rig_read_entries(void *page, fb_entry_kind kind, int32_t entries, int32_t count);

/* A back end that counts its memory, stages, and runs nothing. */
fb_backend *idle_backend(void);
void idle_operations(fb_backend *backend); /* Makes any back end run no layer. */

/* Writes `source`'s config.json into `folder`, with the fields of `patch`: JSON in single quotes.
 */
void write_config(const char *folder, const char *source, const char *patch);

/* A golden file by its name, such as "ref_9". It and what is read from it last until rig_close. */
typedef struct {
    int32_t rows, cols;
    const void *data; /* As stored; NULL if the file has no such tensor. */
    float *values;
} golden;

golden golden_read(const char *file, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Zeroed memory that lasts until rig_close. */
void *rig_alloc(size_t count, size_t item_bytes);

/* |ours - expected| / |expected|, each less its mean if `centred`. NaN gives infinity. */
double relative_error(const float *ours, const float *expected, int32_t count, bool centred);
int32_t argmax(const float *values, int32_t count);

/* Fails the test when it ends, so that one run shows every figure. */
#define expect_at_most(value, limit) rig_expect_at_most(#value, (value), (limit))
void rig_expect_at_most(const char *name, double value, double limit);
