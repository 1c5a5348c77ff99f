#include "backend/harness.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/formats.h"
#include "base/numbers.h"

#define GPU_MAX_ROWS 2100
#define CPU_MAX_ROWS 200
#define DETAILED_FAILURES 3

const int32_t batch_sizes[] = {2,   3,   4,   5,    6,    7,    8,    9,   13,  14,  16,
                               17,  30,  31,  32,   33,   48,   49,   64,  65,  96,  97,
                               128, 129, 132, 133,  160,  161,  192,  193, 256, 257, 385,
                               512, 513, 769, 1025, 2100, 4097, 8192, 0};

/* It lasts as long as the trial. */
static void *allocate(const trial *t, size_t bytes)
{
    void *memory = t->reference->alloc_host(t->reference, bytes);

    if (!memory)
        abort();
    return memset(memory, 0, bytes);
}

bool expect(trial *t, bool condition, const char *format, ...)
{
    va_list args;

    if (condition)
        return true;
    t->failed = true;
    printf("  WRONG ");
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    printf("\n");
    return false;
}

bool expect_finished(trial *t)
{
    fb_error err;

    return expect(t,
                  t->subject->finish(t->subject, &err) == FB_OK &&
                      t->reference->finish(t->reference, &err) == FB_OK,
                  "%s", err.message);
}

bool expect_close(trial *t, const char *what, fb_kind kind, const void *ours, const void *expected,
                  int32_t rows, int32_t cols, int32_t parts, double limit)
{
    fb_agreement a = fb_agreement_of(kind, ours, expected, rows, cols, parts);
    char line[256];

    if (strcmp(t->subject->numerics, t->reference->numerics) == 0)
        limit = FB_LIMIT_EXACT;
    snprintf(line, sizeof line,
             "%s: median %.2g (limit %g), worst row %.2g, worst item %.2g: [%ld, %ld] %g for %g",
             what, a.median, limit, a.worst_row, a.worst_item, a.row, a.col, a.ours, a.expected);
    if (!expect(t, fb_agreement_holds(&a, limit), "%s", line))
        return false;
    if (t->verbose)
        printf("  %s\n", line);
    return true;
}

static float *read_tensor(const trial *t, fb_backend *backend, fb_tensor tensor, int32_t rows)
{
    float *values = allocate(t, sizeof *values * rows * tensor.cols);

    backend->read(backend, tensor, rows, values);
    return values;
}

bool expect_tensors_close(trial *t, const char *what, fb_tensor ours, fb_tensor expected,
                          int32_t rows, double limit)
{
    return expect_close(t, what, ours.kind, read_tensor(t, t->subject, ours, rows),
                        read_tensor(t, t->reference, expected, rows), rows, ours.cols, 1, limit);
}

/* Fixtures. */

/* One output. Bits are compared as they are stored: a row's bytes, and its scales if it has any. */
typedef struct {
    const fb_port *port;
    size_t row_bytes, scale_bytes;
    uint8_t *alone, *alone_scales; /* The distinct rows, and then a row of poison. */
    float *values, *expected;
    int32_t failures;
} record;

typedef struct {
    trial *trial;
    fb_fixture fixture;
    record records[FB_MAX_PORTS];
    int32_t count;
    uint8_t *buffer; /* Host memory of TRIAL_STAGING_BYTES */
} checker;

static bool run(checker *c, fb_fixture *fixture, int32_t rows, int32_t first)
{
    fb_fixture_arrange(fixture, rows, first);
    fixture->launch(fixture);
    if (expect_finished(c->trial))
        return true;
    return expect(c->trial, false, "that was at %d rows", rows);
}

static const uint8_t *fetch(const checker *c, const void *device, size_t bytes)
{
    fb_backend *backend = c->fixture.backend;

    backend->transferred(backend, backend->transfer(backend, c->buffer, device, bytes), true);
    return c->buffer;
}

static void add_record(checker *c, int32_t index, fb_tensor expected)
{
    const fb_port *port = &c->fixture.ports[index];
    record *r = &c->records[c->count++];
    size_t rows = FB_DISTINCT_ROWS + 1;

    r->port = port;
    r->row_bytes = (size_t)port->whole.cols * port->whole.item_bytes;
    r->scale_bytes = port->whole.scales ? port->whole.groups * sizeof(float) : 0;
    r->alone = allocate(c->trial, rows * r->row_bytes);
    r->alone_scales = allocate(c->trial, rows * r->scale_bytes);
    r->values = allocate(c->trial, sizeof(float) * FB_DISTINCT_ROWS * port->cols);
    r->expected = read_tensor(c->trial, c->trial->reference, expected, FB_DISTINCT_ROWS);
    memset(r->alone, FB_POISON, rows * r->row_bytes);
    memset(r->alone_scales, FB_POISON, rows * r->scale_bytes);
}

/* The margins stay poison in the record, so that a write to them shows as a difference. */
static void remember_row(const checker *c, record *r, int32_t row)
{
    fb_tensor tensor = r->port->tensor;
    size_t margin = (uint8_t *)tensor.data - (uint8_t *)r->port->whole.data;
    size_t bytes = r->row_bytes - 2 * margin;

    c->fixture.backend->read(c->fixture.backend, tensor, 1, r->values + row * tensor.cols);
    memcpy(r->alone + row * r->row_bytes + margin, fetch(c, tensor.data, bytes), bytes);
    if (r->scale_bytes)
        memcpy(r->alone_scales + row * r->scale_bytes, fetch(c, tensor.scales, r->scale_bytes),
               r->scale_bytes);
}

static double stored_value(const uint8_t *at, int32_t item_bytes, bool integer)
{
    uint32_t bits = 0;

    memcpy(&bits, at, item_bytes);
    if (integer)
        return (int32_t)bits;
    return item_bytes == 1 ? fb_e4m3_decode(bits) : fb_bits_float(bits << (32 - 8 * item_bytes));
}

/* Compares the batch's rows of one array, and the guard rows after them, with the rows alone. */
static void compare_bits(checker *c, record *r, fb_tensor array, const uint8_t *alone,
                         const char *what)
{
    size_t stride = array.stride * array.item_bytes, bytes = (size_t)array.cols * array.item_bytes;
    int32_t rows = c->fixture.rows, turn = (int32_t)(TRIAL_STAGING_BYTES / stride);
    int32_t wrong = 0, first = 0, last = 0;
    char detail[128] = "";

    for (int32_t row = 0; row < rows + FB_GUARD_ROWS; row++) {
        const uint8_t *ours = c->buffer + row % turn * stride;
        const uint8_t *wanted =
            alone + bytes * (row < rows ? fb_fixture_row(&c->fixture, row) : FB_DISTINCT_ROWS);
        size_t at = 0;

        if (row % turn == 0)
            fetch(c, fb_tensor_from(array, row).data,
                  FB_MIN(turn, rows + FB_GUARD_ROWS - row) * stride);
        if (memcmp(ours, wanted, bytes) == 0)
            continue;
        last = row;
        if (wrong++)
            continue;
        first = row;
        while (memcmp(ours + at, wanted + at, array.item_bytes) == 0)
            at += array.item_bytes;
        snprintf(detail, sizeof detail, "column %zu is %.9g, and %s %.9g", at / array.item_bytes,
                 stored_value(ours + at, array.item_bytes, array.kind == FB_I32),
                 row < rows ? "alone" : "past the batch was",
                 stored_value(wanted + at, array.item_bytes, array.kind == FB_I32));
    }
    if (wrong && r->failures++ < DETAILED_FAILURES)
        expect(c->trial, false, "%s%s at %d rows: %d rows differ, from %d to %d; first, %s",
               r->port->name, what, rows, wrong, first, last, detail);
    else if (wrong)
        printf("  %s%s at %d rows: %d differ\n", r->port->name, what, rows, wrong);
}

static bool check_batch(checker *c, int32_t rows)
{
    if (!run(c, &c->fixture, rows, rows * 29 % FB_DISTINCT_ROWS))
        return false;
    for (record *r = c->records; r < c->records + c->count; r++) {
        fb_tensor whole = r->port->whole;
        fb_tensor scales = {whole.scales, FB_F32, whole.groups, sizeof(float), 1,
                            whole.groups, NULL};

        compare_bits(c, r, whole, r->alone, "");
        if (r->scale_bytes)
            compare_bits(c, r, scales, r->alone_scales, "'s scales");
    }
    return true;
}

static void compare_values(checker *c, const record *r, const char *how)
{
    char what[64];

    snprintf(what, sizeof what, "%s%s", r->port->name, how);
    expect_close(c->trial, what, r->port->kind, r->values, r->expected, FB_DISTINCT_ROWS,
                 r->port->cols, r->port->parts, r->port->limit);
}

static void check_rows(checker *c)
{
    fb_fixture *fixture = &c->fixture;

    for (int32_t row = 0; row < FB_DISTINCT_ROWS; row++) {
        if (!run(c, fixture, 1, row))
            return;
        for (int32_t i = 0; i < c->count; i++)
            remember_row(c, &c->records[i], row);
    }
    for (int32_t i = 0; i < c->count; i++)
        compare_values(c, &c->records[i], "");
    for (const int32_t *rows = batch_sizes; *rows && *rows < fixture->capacity; rows++)
        if (!check_batch(c, *rows))
            return;
    if (!check_batch(c, fixture->capacity))
        return;

    /* Where bits differ, it helps to know whether a batch is wrong or only different. */
    for (record *r = c->records; r < c->records + c->count; r++) {
        if (r->failures && run(c, fixture, fixture->capacity, 0)) {
            fixture->backend->read(fixture->backend, r->port->tensor, FB_DISTINCT_ROWS, r->values);
            compare_values(c, r, " in the largest batch");
        }
    }
}

void check_fixture(trial *t, fb_fixture_builder *build, const void *shape, int32_t max_rows)
{
    fb_fixture reference = {.backend = t->reference, .capacity = FB_DISTINCT_ROWS};
    checker c = {.trial = t, .fixture = {.backend = t->subject}};

    max_rows = max_rows ? max_rows : GPU_MAX_ROWS;
    c.fixture.capacity = t->on_gpu ? max_rows : FB_MIN(max_rows, CPU_MAX_ROWS);
    c.buffer = t->subject->alloc_host(t->subject, TRIAL_STAGING_BYTES);
    build(&c.fixture, shape);
    build(&reference, shape);
    if (!expect_finished(t) || !run(&c, &reference, FB_DISTINCT_ROWS, 0))
        return;
    for (int32_t i = 0; i < reference.port_count; i++)
        if (reference.ports[i].role & FB_PORT_OUT)
            add_record(&c, i, reference.ports[i].tensor);
    check_rows(&c);
}
