/* A back end: one device's memory, and a queue of operations on it.
 *
 * Operations are queued in order and may run later; `finish` waits for them. Nothing but `finish`
 * returns a status. After a failure, such as a full device, objects come back NULL or with NULL
 * data and operations do nothing, so a caller makes all its calls and then checks once.
 * The back end owns every object that it makes, until it is closed. One thread at a time uses it.
 */
#pragma once

#include "backend/exchange.h"
#include "backend/ops.h"
#include "backend/sample.h"
#include "base/gang.h"
#include "finback.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fb_backend fb_backend;

typedef struct {
    const char *name;
    int32_t calls;
    double total_us;
} fb_profile_line;

struct fb_backend {
    char name[128];    /* The device, for people. */
    char numerics[64]; /* The instruction path and the version of its arithmetic. */
    bool is_host;      /* Device memory is host memory. */
    bool integrated;   /* A GPU whose memory comes out of the host's. */
    fb_gang *gang;     /* For work on the host. The back end's user may run loops on it too. */
    int32_t entry_bytes[FB_ENTRY_KINDS];
    fb_expert_traffic expert_traffic; /* As of the last `finish`. */

    void (*close)(fb_backend *);
    void (*memory)(fb_backend *, size_t *free_bytes, size_t *total_bytes);

    /* Set-up. Memory starts with unspecified content. */
    void *(*alloc)(fb_backend *, size_t bytes);
    void *(*alloc_host)(fb_backend *, size_t bytes); /* Host memory that `transfer` moves fast. */
    fb_tensor (*tensor)(fb_backend *, fb_kind, int32_t rows, int32_t cols, int32_t groups);
    const float *(*vector)(fb_backend *, const fb_weight *); /* A copy of F32 or BF16, as floats. */
    const fb_matrix *(*matrix)(fb_backend *, const fb_matrix_spec *);
    const fb_experts *(*experts)(fb_backend *, const fb_experts_spec *);
    /* Once: the most that is staged between two `finish`es (see fb_staged_bytes), and the most that
     * any operation needs of workspace.h. */
    void (*reserve)(fb_backend *, size_t staging_bytes, size_t workspace_bytes);

    /* A step's inputs and results. `stage` lends host memory, and `upload` gives the device's view
     * of it, which operations may also write. Both last until the first `stage` after a `finish`.
     * `download` fills staged memory by the next `finish`. */
    void *(*stage)(fb_backend *, size_t bytes);
    void *(*upload)(fb_backend *, void *staged, size_t bytes);
    void (*download)(fb_backend *, void *staged, const void *device, size_t bytes);
    fb_status (*finish)(fb_backend *, fb_error *err);
    bool (*busy)(fb_backend *); /* Whether `finish` would wait. NULL if it never does. */

    /* Copies in any direction, beside the queue and in their own order: no queued operation may use
     * the memory. `transferred` says whether the copy with this ticket, and all before it, are
     * done. */
    uint64_t (*transfer)(fb_backend *, void *to, const void *from, size_t bytes);
    bool (*transferred)(fb_backend *, uint64_t ticket, bool wait);

    /* For tests and benchmarks. `write` and `read` wait for the queue, and move dense rows of
     * floats (of int32_t for FB_I32); writing rounds to the tensor's kind. `scramble` fills pages
     * [0, pages) with seeded entries, the same on every back end. `profile` starts timing each
     * kernel if lines is NULL; otherwise it stops, and returns how many lines it wrote. */
    void (*write)(fb_backend *, fb_tensor, int32_t rows, const void *values);
    void (*read)(fb_backend *, fb_tensor, int32_t rows, void *values);
    void (*scramble)(fb_backend *, fb_cache, fb_entry_kind, int32_t pages, int32_t entries_a_page,
                     uint64_t seed);
    int32_t (*profile)(fb_backend *, fb_profile_line *lines, int32_t capacity);

    void (*embed)(fb_backend *, const fb_embed_op *);
    void (*products)(fb_backend *, const fb_product *, int32_t count);
    void (*norm)(fb_backend *, const fb_norm_op *);
    void (*mix)(fb_backend *, const fb_mix_op *);
    void (*unpack)(fb_backend *, const fb_unpack_op *);
    void (*engram)(fb_backend *, const fb_engram_op *);
    void (*latents)(fb_backend *, const fb_latents_op *);
    void (*compress)(fb_backend *, const fb_compress_op *);
    void (*index_keys)(fb_backend *, const fb_index_keys_op *);
    void (*select)(fb_backend *, const fb_select_op *);
    void (*attend)(fb_backend *, const fb_attend_op *);
    void (*moe)(fb_backend *, const fb_moe_op *);
    /* A hint: nearly all of these experts will run, before any others. May be NULL. */
    void (*foresee)(fb_backend *, const fb_experts *);
    void (*dense_attend)(fb_backend *, const fb_dense_attend_op *);
    void (*patches)(fb_backend *, const fb_patches_op *);
    void (*gather)(fb_backend *, const fb_gather_op *);
    void (*gelu)(fb_backend *, const fb_gelu_op *);
    void (*sample)(fb_backend *, const fb_sample_op *);

    const fb_exchange_ops *exchange;
};

/* What one `stage` takes of the reserve. */
static inline size_t fb_staged_bytes(size_t bytes)
{
    return (bytes + 255) / 256 * 256;
}

/* threads is 0 for as many as the process may use. */
fb_status fb_cpu_open(int32_t threads, fb_backend **out, fb_error *err);

/* Fails, with the reason, if there is no usable GPU or the build has no CUDA. */
fb_status fb_cuda_open(fb_backend **out, fb_error *err);

/* Fails unless the machine has this many GPUs. Says whether all reach each other's memory. */
fb_status fb_cuda_survey(int32_t count, bool *peers, fb_error *err);

/* Opens a GPU for the calling thread, with access to the memory of the first `peers`. */
fb_status fb_cuda_open_among(int32_t index, int32_t peers, fb_backend **out, fb_error *err);

/* A wire for a GPU's memory, over NCCL, which must be closed even on failure. All ranks open theirs
 * at once. `share` gives each the rows of a table that the others filled in, or fails. */
fb_status fb_cuda_open_wire(fb_backend *backend, int32_t rank, int32_t ranks,
                            bool (*share)(void *context, void *table, size_t row_bytes),
                            void *context, fb_wire **out, fb_error *err);

/* Whether the machine has an NVIDIA GPU that this process may see, usable or not. */
bool fb_gpu_present(void);

#ifdef __cplusplus
}
#endif
