/* The operations that write V4.1's caches. Each runs on a step's rows together, on both back ends,
 * and then on the subject a row at a time, which must leave the same bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/fixture/sparse.h"
#include "backend/harness.h"
#include "base/numbers.h"

#define EPS 1e-20f
#define ROWS 170
#define QUERY_ROWS 150
#define PAGES 11
#define CACHED_ROW 20

typedef struct {
    int32_t ratio, query_cols;
} entries_shape;

enum { WINDOW, ENTRIES, CARRY, KEYS, CACHES };

typedef struct {
    fb_fixture fixture;
    fb_row rows[ROWS];
    fb_latents_op latents;
    fb_compress_op compress;
    fb_index_keys_op keys;
    fb_cache caches[CACHES];
} step;

/* Sequences start and end at both parities, and cross pages. Their tables hold only the pages that
 * they write, so offsets are negative. */
static fb_rows make_rows(fb_backend *backend, fb_row *rows, bool alone)
{
    static const struct {
        int32_t first, count;
    } sequences[] = {{0, 7}, {121, 140}, {8191, 1}, {30000, 1}, {777, 8}, {1048563, 13}};
    int32_t tables[PAGES], count = 0, pages = 0;

    for (int32_t i = 0; i < PAGES; i++)
        tables[i] = i * 7 % PAGES;
    for (size_t s = 0; s < FB_COUNT(sequences); s++) {
        int32_t first = sequences[s].first, last = first + sequences[s].count - 1;
        int32_t table = pages - first / FB_PAGE_TOKENS;

        for (int32_t position = first; position <= last; position++, count++)
            rows[count] = (fb_row){position,
                                   table,
                                   table,
                                   .previous = alone || position == first ? -1 : count - 1,
                                   .cached = count == CACHED_ROW,
                                   .last = alone || position == last};
        pages = table + last / FB_PAGE_TOKENS + 1;
    }
    return (fb_rows){count, rows, fb_fixture_copy(backend, rows, count * sizeof *rows),
                     fb_fixture_copy(backend, tables, sizeof tables)};
}

static fb_tensor port(step *s, fb_port_role role, fb_kind kind, int32_t cols)
{
    return fb_fixture_port(&s->fixture, (fb_port){.role = role, .kind = kind, .cols = cols});
}

/* One row is zero, for the quantisers' least scales. */
static void fill_input(const fb_port *input, int32_t row, void *values)
{
    fb_port_noise(input, row, values);
    if (row == 3)
        memset(values, 0, input->cols * sizeof(float));
}

static fb_tensor input(step *s, fb_kind kind, int32_t cols)
{
    return fb_fixture_port(
        &s->fixture, (fb_port){.role = FB_PORT_IN, .kind = kind, .cols = cols, .fill = fill_input});
}

static void prepare(step *s, fb_backend *backend, const entries_shape *shape, bool alone)
{
    const float *frequencies = fb_fixture_frequencies(backend), *norm;
    fb_rows rows = make_rows(backend, s->rows, alone);
    fb_fixture *f = &s->fixture;
    int32_t ratio = shape->ratio;

    *f = (fb_fixture){.backend = backend, .capacity = ROWS};
    norm = fb_fixture_vector(f, 1, FB_MAX(FB_HEAD_DIM, shape->query_cols), 1, 0.3f);
    s->caches[WINDOW] = fb_fixture_cache(backend, FB_ENTRY_WINDOW, PAGES, 1);
    s->caches[ENTRIES] = fb_fixture_cache(backend, FB_ENTRY_GLOBAL, PAGES, ratio);
    s->caches[KEYS] = fb_fixture_cache(backend, FB_ENTRY_KEY, PAGES, ratio);
    s->caches[CARRY] =
        (fb_cache){(uint8_t *)fb_fixture_vector(f, 2, PAGES * FB_CARRY_BYTES / sizeof(float), 0, 1),
                   FB_CARRY_BYTES};

    s->latents = (fb_latents_op){rows, .kv_norm = norm, frequencies,   s->caches[WINDOW],
                                 EPS,  QUERY_ROWS,      .q_norm = norm};
    s->latents.kv = input(s, FB_BF16, FB_HEAD_DIM);
    s->latents.q = input(s, FB_BF16, shape->query_cols);
    s->latents.q_out = port(s, FB_PORT_OUT, FB_Q8, shape->query_cols);
    s->compress = (fb_compress_op){rows,
                                   ratio,
                                   .norm = norm,
                                   frequencies,
                                   EPS,
                                   s->caches[CARRY],
                                   .entries = s->caches[ENTRIES]};
    s->compress.values = input(s, FB_F32, FB_HEAD_DIM);
    s->compress.gates = input(s, FB_F32, FB_HEAD_DIM);
    s->compress.latent = port(s, FB_PORT_OUT, FB_BF16, FB_HEAD_DIM);
    s->keys = (fb_index_keys_op){
        rows, ratio, input(s, FB_BF16, FB_INDEX_DIM), norm, frequencies, EPS, s->caches[KEYS]};
    fb_fixture_arrange(f, ROWS, 0);
}

static void run(const step *s, int32_t first, int32_t count)
{
    fb_backend *backend = s->fixture.backend;
    fb_latents_op latents = s->latents;
    fb_compress_op compress = s->compress;
    fb_index_keys_op keys = s->keys;
    fb_tensor *tensors[] = {&latents.kv,     &latents.q,       &latents.q_out, &compress.values,
                            &compress.gates, &compress.latent, &keys.keys};

    for (size_t i = 0; i < FB_COUNT(tensors); i++)
        *tensors[i] = fb_tensor_from(*tensors[i], first);
    latents.rows = compress.rows = keys.rows =
        (fb_rows){count, keys.rows.host + first, keys.rows.device + first, keys.rows.tables};
    latents.q_rows = FB_MAX(FB_MIN(count, QUERY_ROWS - first), 0);
    backend->latents(backend, &latents);
    backend->compress(backend, &compress);
    backend->index_keys(backend, &keys);
}

static const uint8_t *fetch(const step *s, int cache)
{
    fb_backend *backend = s->fixture.backend;
    size_t bytes = PAGES * s->caches[cache].page_bytes;
    void *host = backend->alloc_host(backend, bytes);

    if (!host)
        abort();
    backend->transferred(backend, backend->transfer(backend, host, s->caches[cache].base, bytes),
                         true);
    return host;
}

static void expect_same_cache(trial *t, const step *a, const step *b, int cache, int64_t allowed)
{
    static const char *const names[CACHES] = {"window", "entries", "carry", "keys"};
    const uint8_t *ours = fetch(a, cache), *expected = fetch(b, cache);
    int64_t differing = 0;

    for (int64_t i = 0; i < PAGES * a->caches[cache].page_bytes; i++)
        differing += ours[i] != expected[i];
    if (expect(t, differing <= allowed, "%s: %ld bytes differ, and %ld may", names[cache],
               differing, allowed) &&
        t->verbose && allowed)
        printf("  %s: %ld bytes differ (limit %ld)\n", names[cache], differing, allowed);
}

static void check_entries(trial *t, const void *shape)
{
    /* A last bit of fp32 flips a bf16 once in 2^15 values, and few of those flip a code. */
    const int64_t flips = 4;
    step ours, expected, alone;

    prepare(&ours, t->subject, shape, false);
    prepare(&alone, t->subject, shape, true);
    prepare(&expected, t->reference, shape, false);
    if (!expect_finished(t))
        return;
    run(&ours, 0, ROWS);
    run(&expected, 0, ROWS);
    for (int32_t row = 0; row < ROWS; row++)
        run(&alone, row, 1);
    if (!expect_finished(t))
        return;

    for (int cache = 0; cache < CACHES; cache++) {
        expect_same_cache(t, &ours, &expected, cache, cache == CARRY ? 0 : flips);
        if (cache != CARRY)
            expect_same_cache(t, &ours, &alone, cache, 0);
    }
    expect_tensors_close(t, "q_out", ours.latents.q_out, expected.latents.q_out, QUERY_ROWS,
                         FB_LIMIT_PRODUCT);
    expect_tensors_close(t, "latent", ours.compress.latent, expected.compress.latent, ROWS,
                         FB_LIMIT_BF16);
}

CASES(entries, {"entries/tiny", SMALL, .shape = &(entries_shape){1, 128}, .run = check_entries},
      {"entries/real", SMALL, .shape = &(entries_shape){2, 1280}, .run = check_entries})
