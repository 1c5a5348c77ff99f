/* Runs each operation on two back ends with the same input, and compares them.
 *
 * With a GPU the subject is CUDA and the reference the CPU, and every case runs. Without one, the
 * subject is each of the CPU's instruction paths on several threads, the reference its best path on
 * one thread, and only the small cases run. See runner.c for the command line.
 */
#pragma once

#include "backend/fixture/agreement.h"

typedef struct {
    fb_backend *subject, *reference; /* Newly opened and reserved, for this case alone. */
    bool on_gpu;
    bool verbose; /* Print the errors that pass, too. */
    bool failed;
} trial;

#define TRIAL_STAGING_BYTES ((size_t)16 << 20)

typedef enum { SMALL, REAL } case_size;

typedef struct {
    const char *name; /* "operation/what" */
    case_size size;
    /* Either a fixture, for check_fixture, */
    fb_fixture_builder *build;
    const void *shape;
    int32_t max_rows; /* 0 for the usual. */
    /* or a function of its own. */
    void (*run)(trial *, const void *shape);
} test_case;

/* CASES(name, {...}, {...}) in any file cases_*.c adds them to the program. */
#define CASES(name, ...)                                                                           \
    static const test_case name[] = {__VA_ARGS__};                                                 \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_cases(name, sizeof(name) / sizeof *(name));                                            \
    }

void add_cases(const test_case *added, size_t count);

/* None of these stops the case: each prints what is wrong, marks the trial, and returns false. */

bool expect(trial *, bool condition, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Finishes both back ends. */
bool expect_finished(trial *);

/* The subject's dense rows against the reference's. Where the two have the same numerics id, the
 * limit is FB_LIMIT_EXACT. */
bool expect_close(trial *, const char *what, fb_kind, const void *ours, const void *expected,
                  int32_t rows, int32_t cols, int32_t parts, double limit);

/* The same, reading a tensor of each back end. */
bool expect_tensors_close(trial *, const char *what, fb_tensor ours, fb_tensor expected,
                          int32_t rows, double limit);

/* Each distinct row, run alone, agrees with the reference. It has the same bits in batches of every
 * size that batch_sizes lists, and nothing is written outside the batch. */
void check_fixture(trial *, fb_fixture_builder *, const void *shape, int32_t max_rows);

/* Both sides of every tile size, ascending, and then 0. */
extern const int32_t batch_sizes[];
