/* The CPU back end's table of members, and those of them that only move memory. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/entries.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/products.h"
#include "backend/workspace.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"

/* Changes whenever any result's bits do. */
#define ARITHMETIC_VERSION 2

#define MAX_THREADS 1024

static void close_backend(fb_backend *backend)
{
    fb_gang_close(backend->gang);
    fb_cpu_free_all((fb_cpu *)backend);
    free(backend);
}

static void memory(fb_backend *backend, size_t *free_bytes, size_t *total_bytes)
{
    fb_resources resources = fb_system_resources();

    (void)backend;
    *free_bytes = resources.memory_available_bytes;
    *total_bytes = resources.memory_total_bytes;
}

static void *alloc(fb_backend *backend, size_t bytes)
{
    return fb_cpu_alloc_huge((fb_cpu *)backend, bytes);
}

static fb_tensor tensor(fb_backend *backend, fb_kind kind, int32_t rows, int32_t cols,
                        int32_t groups)
{
    return (fb_tensor){.data = alloc(backend, (size_t)rows * cols * sizeof(float)),
                       .kind = kind,
                       .cols = cols,
                       .item_bytes = sizeof(float),
                       .groups = FB_MAX(groups, 1),
                       .stride = cols};
}

static void reserve(fb_backend *backend, size_t staging_bytes, size_t workspace_bytes)
{
    fb_cpu *cpu = (fb_cpu *)backend;

    cpu->staging = fb_cpu_alloc(cpu, staging_bytes);
    cpu->staging_bytes = staging_bytes;
    if (workspace_bytes > cpu->workspace_bytes) {
        cpu->workspace = fb_cpu_alloc(cpu, workspace_bytes);
        cpu->workspace_bytes = workspace_bytes;
    }
}

static void *stage(fb_backend *backend, size_t bytes)
{
    fb_cpu *cpu = (fb_cpu *)backend;
    size_t offset = cpu->finished ? 0 : cpu->staged_bytes;

    if (!cpu->staging)
        return NULL;
    cpu->finished = false;
    cpu->staged_bytes = offset + fb_staged_bytes(bytes);
    assert(cpu->staged_bytes <= cpu->staging_bytes);
    return cpu->staging + offset;
}

static void *upload(fb_backend *backend, void *staged, size_t bytes)
{
    (void)backend, (void)bytes;
    return staged;
}

static void download(fb_backend *backend, void *staged, const void *device, size_t bytes)
{
    if (((fb_cpu *)backend)->status == FB_OK)
        memmove(staged, device, bytes);
}

static fb_status finish(fb_backend *backend, fb_error *err)
{
    fb_cpu *cpu = (fb_cpu *)backend;

    cpu->finished = true;
    return cpu->status == FB_OK ? FB_OK : fb_fail(err, cpu->status, "%s", cpu->error.message);
}

static uint64_t transfer(fb_backend *backend, void *to, const void *from, size_t bytes)
{
    download(backend, to, from, bytes);
    return ++((fb_cpu *)backend)->transfers;
}

static bool transferred(fb_backend *backend, uint64_t ticket, bool wait)
{
    (void)backend, (void)ticket, (void)wait;
    return true;
}

static void write_rows(fb_backend *backend, fb_tensor to, int32_t rows, const void *values)
{
    const fb_cpu *cpu = (fb_cpu *)backend;

    for (int64_t row = 0; cpu->status == FB_OK && row < rows; row++)
        cpu->kernels->round(fb_cpu_row(to, row), (const float *)values + row * to.cols, to.cols,
                            to.kind);
}

static void read_rows(fb_backend *backend, fb_tensor from, int32_t rows, void *values)
{
    for (int64_t row = 0; row < rows && from.data; row++)
        download(backend, (float *)values + row * from.cols, fb_cpu_row(from, row),
                 from.cols * sizeof(float));
}

static int32_t profile(fb_backend *backend, fb_profile_line *lines, int32_t capacity)
{
    fb_cpu *cpu = (fb_cpu *)backend;
    int32_t count = lines ? FB_MIN(capacity, cpu->profile_count) : 0;

    for (int32_t i = 0; i < count; i++)
        lines[i] = cpu->profile[i];
    cpu->profiling = !lines;
    cpu->profile_count = 0;
    return count;
}

static void record(fb_cpu *cpu, const char *name, double start)
{
    fb_profile_line *line = cpu->profile;

    while (line < cpu->profile + cpu->profile_count && strcmp(line->name, name) != 0)
        line++;
    if (line == cpu->profile + cpu->profile_count)
        cpu->profile[cpu->profile_count++] = (fb_profile_line){.name = name};
    line->calls++;
    line->total_us += (fb_system_seconds() - start) * 1e6;
}

/* An operation does nothing after a failure, and is timed while a profile is being taken. */
#define RUN(name, ...)                                                                             \
    do {                                                                                           \
        fb_cpu *cpu = (fb_cpu *)backend;                                                           \
        double start = cpu->profiling ? fb_system_seconds() : 0;                                   \
        if (cpu->status == FB_OK)                                                                  \
            fb_cpu_##name(cpu, __VA_ARGS__);                                                       \
        if (cpu->profiling)                                                                        \
            record(cpu, #name, start);                                                             \
    } while (0)

#define OPERATION(name)                                                                            \
    static void run_##name(fb_backend *backend, const fb_##name##_op *op)                          \
    {                                                                                              \
        RUN(name, op);                                                                             \
    }

OPERATION(embed)
OPERATION(norm)
OPERATION(mix)
OPERATION(unpack)
OPERATION(engram)
OPERATION(latents)
OPERATION(compress)
OPERATION(index_keys)
OPERATION(select)
OPERATION(attend)
OPERATION(moe)
OPERATION(dense_attend)
OPERATION(patches)
OPERATION(gather)
OPERATION(gelu)
OPERATION(sample)

static void run_products(fb_backend *backend, const fb_product *products, int32_t count)
{
    RUN(products, products, count);
}

static const fb_backend members = {
    .is_host = true,
    .close = close_backend,
    .memory = memory,
    .alloc = alloc,
    .alloc_host = alloc,
    .tensor = tensor,
    .vector = fb_cpu_vector,
    .matrix = fb_cpu_matrix,
    .experts = fb_cpu_experts,
    .reserve = reserve,
    .stage = stage,
    .upload = upload,
    .download = download,
    .finish = finish,
    .transfer = transfer,
    .transferred = transferred,
    .write = write_rows,
    .read = read_rows,
    .scramble = fb_cpu_scramble,
    .profile = profile,
    .embed = run_embed,
    .products = run_products,
    .norm = run_norm,
    .mix = run_mix,
    .unpack = run_unpack,
    .engram = run_engram,
    .latents = run_latents,
    .compress = run_compress,
    .index_keys = run_index_keys,
    .select = run_select,
    .attend = run_attend,
    .moe = run_moe,
    .dense_attend = run_dense_attend,
    .patches = run_patches,
    .gather = run_gather,
    .gelu = run_gelu,
    .sample = run_sample,
    .exchange = &fb_cpu_exchange,
};

static fb_status open_path(const fb_cpu_path *path, int32_t threads, fb_backend **out,
                           fb_error *err)
{
    fb_cpu *cpu;
    fb_status status;

    *out = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return fb_fail(err, FB_INVALID, "threads: %d is not between 1 and %d", threads,
                       MAX_THREADS);
    cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return fb_fail(err, FB_NO_MEMORY, "cpu: no memory for the back end");

    cpu->backend = members;
    cpu->path = path;
    cpu->kernels = path->kernels;
    cpu->threads = threads ? threads : fb_system_resources().cpus;
    cpu->status = fb_gang_open(cpu->threads, &cpu->backend.gang, &cpu->error);
    snprintf(cpu->backend.name, sizeof cpu->backend.name, "CPU (%s, %d thread%s)", path->name,
             cpu->threads, cpu->threads == 1 ? "" : "s");
    snprintf(cpu->backend.numerics, sizeof cpu->backend.numerics, "cpu-%s-%d",
             FB_CPU_ROUNDS ? path->name : "plain", ARITHMETIC_VERSION);
    for (int kind = 0; kind < FB_ENTRY_KINDS; kind++)
        cpu->backend.entry_bytes[kind] = fb_cpu_entry_bytes(kind);

    cpu->scratch = fb_cpu_alloc(cpu, cpu->threads * FB_CPU_SCRATCH_BYTES);
    cpu->workspace = fb_cpu_alloc(cpu, FB_BASE_WORKSPACE);
    cpu->workspace_bytes = FB_BASE_WORKSPACE;
    cpu->queue = fb_cpu_queue_create(cpu);

    status = finish(&cpu->backend, err);
    if (status == FB_OK)
        *out = &cpu->backend;
    else
        close_backend(&cpu->backend);
    return status;
}

#ifdef FB_CPU_PLAIN

fb_status fb_cpu_plain_open(int32_t threads, fb_backend **out, fb_error *err)
{
    return open_path(fb_cpu_path_at(0), threads, out, err);
}

#else

fb_status fb_cpu_open(int32_t threads, fb_backend **out, fb_error *err)
{
    return open_path(fb_cpu_path_at(0), threads, out, err);
}

const char *fb_cpu_path_name(int32_t index)
{
    const fb_cpu_path *path = fb_cpu_path_at(index);

    return path ? path->name : NULL;
}

fb_status fb_cpu_open_path(const char *path, int32_t threads, fb_backend **out, fb_error *err)
{
    for (int32_t i = 0; fb_cpu_path_at(i); i++)
        if (strcmp(fb_cpu_path_name(i), path) == 0)
            return open_path(fb_cpu_path_at(i), threads, out, err);
    *out = NULL;
    return fb_fail(err, FB_INVALID, "cpu: this machine has no instruction path \"%s\"", path);
}

#endif
