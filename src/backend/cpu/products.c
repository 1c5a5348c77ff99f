/* Matrix products. A flush packs every job's tokens, and then each task multiplies one panel of a
 * matrix's rows by all of its job's tokens. */
#include "backend/cpu/products.h"

#include "backend/cpu/operations.h"
#include "backend/dummy.h"
#include "base/numbers.h"

/* One row of FP8 scales, and one block of a Q8 output. */
#define PANEL_ROWS FB_CPU_BLOCK

#define MAX_JOBS 512
#define JOB_TOKENS 192 /* Few enough that their packed inputs stay in a core's cache. */
#define PACKED_BYTES ((size_t)64 << 20)

_Static_assert(JOB_TOKENS *(FB_CPU_MAX_COLS + 16) * sizeof(float) <= PACKED_BYTES, "a job fits");

typedef struct {
    fb_cpu_job job;
    const fb_cpu_multiplier *multiplier;
    uint8_t *packed;
    int64_t token_bytes;
} queued_job;

struct fb_cpu_queue {
    queued_job jobs[MAX_JOBS];
    int32_t first_token[MAX_JOBS + 1], first_panel[MAX_JOBS + 1];
    int32_t count;
    int64_t cost;
    uint8_t *packed;
    size_t packed_bytes;
};

fb_cpu_queue *fb_cpu_queue_create(fb_cpu *cpu)
{
    uint8_t *packed = fb_cpu_alloc_huge(cpu, PACKED_BYTES);
    fb_cpu_queue *queue = fb_cpu_alloc(cpu, sizeof *queue);

    if (queue) {
        memset(queue, 0, sizeof *queue);
        queue->packed = packed;
    }
    return queue;
}

/* The job that holds *index, which becomes an index within it. */
static const queued_job *find_job(const fb_cpu_queue *queue, const int32_t *firsts, int64_t *index)
{
    int32_t low = 0, high = queue->count;

    while (high - low > 1) {
        int32_t middle = (low + high) / 2;

        *(firsts[middle] <= *index ? &low : &high) = middle;
    }
    *index -= firsts[low];
    return &queue->jobs[low];
}

static void pack_token(const fb_cpu *cpu, const void *context, int64_t token, uint8_t *scratch)
{
    const fb_cpu_queue *queue = context;
    const queued_job *queued = find_job(queue, queue->first_token, &token);
    const fb_cpu_job *job = &queued->job;

    (void)cpu, (void)scratch;
    queued->multiplier->pack(queued->packed + token * queued->token_bytes,
                             fb_cpu_row(job->in, job->in_rows ? job->in_rows[token] : token),
                             job->cols);
}

static int64_t row_bytes(const fb_weight *weight, int32_t cols)
{
    return (int64_t)fb_weight_bytes(
        &(fb_weight){.format = weight->format, .rows = 1, .cols = cols});
}

/* sums[token][PANEL_ROWS] for the job's rows [first, first + rows). */
static void multiply(const queued_job *queued, const fb_weight *weight, int32_t first, int32_t rows,
                     float *sums, uint8_t *scratch)
{
    const fb_cpu_job *job = &queued->job;
    int64_t row = job->first_row + first;
    fb_cpu_panel panel = {.format = weight->format,
                          .rows = rows,
                          .cols = job->cols,
                          .row_bytes = row_bytes(weight, weight->cols),
                          .scale_stride = weight->cols / FB_CPU_BLOCK};

    panel.data =
        (const uint8_t *)weight->data + row * panel.row_bytes + row_bytes(weight, job->first_col);
    if (weight->format == FB_WEIGHT_FP8 || weight->format == FB_WEIGHT_MXFP4)
        panel.scales = weight->scales + job->first_col / FB_CPU_BLOCK +
                       (weight->format == FB_WEIGHT_FP8 ? row / 32 : row) * panel.scale_stride;
    queued->multiplier->multiply(&panel, queued->packed, queued->token_bytes, job->tokens, sums,
                                 PANEL_ROWS, scratch);
}

static void multiply_panel(const fb_cpu *cpu, const void *context, int64_t panel, uint8_t *scratch)
{
    const fb_cpu_queue *queue = context;
    const queued_job *queued = find_job(queue, queue->first_panel, &panel);
    const fb_cpu_job *job = &queued->job;
    int32_t first = (int32_t)panel * PANEL_ROWS, rows = FB_MIN(PANEL_ROWS, job->rows - first);
    float *sums = fb_cpu_take(&scratch, job->tokens * PANEL_ROWS * sizeof *sums);
    float *ups = fb_cpu_take(&scratch, job->tokens * PANEL_ROWS * sizeof *ups);

    multiply(queued, job->weight, first, rows, sums, scratch);
    if (job->up)
        multiply(queued, job->up, first, rows, ups, scratch);
    for (int32_t t = 0; t < job->tokens; t++, sums += PANEL_ROWS, ups += PANEL_ROWS) {
        float *out = fb_cpu_row(job->out, job->out_rows ? job->out_rows[t] : t) + first;

        if (job->bias)
            cpu->kernels->add(sums, sums, job->bias + first, rows);
        if (job->up)
            cpu->kernels->swiglu(sums, ups, rows, job->limit, job->factors ? job->factors[t] : 1);
        cpu->kernels->round(out, sums, rows, job->out.kind);
    }
}

void fb_cpu_flush(fb_cpu *cpu)
{
    fb_cpu_queue *queue = cpu->queue;

    fb_cpu_run(cpu, pack_token, queue, queue->first_token[queue->count],
               (int64_t)queue->packed_bytes * FB_CPU_ITEM_COST / 2);
    fb_cpu_run(cpu, multiply_panel, queue, queue->first_panel[queue->count], queue->cost);
    queue->count = 0;
    queue->cost = 0;
    queue->packed_bytes = 0;
}

static void enqueue_short(fb_cpu *cpu, const fb_cpu_job *job)
{
    fb_cpu_queue *queue = cpu->queue;
    const fb_cpu_multiplier *multiplier =
        job->weight->format == FB_WEIGHT_F32 ? cpu->path->wide : cpu->path->narrow;
    /* An odd number of cache lines, so that a tile's tokens fall in different sets. */
    int64_t token_bytes = FB_ROUND_UP(job->cols, FB_CPU_BLOCK) * multiplier->item_bytes | 64;
    size_t bytes = job->tokens * token_bytes;
    int32_t index;

    if (queue->count == MAX_JOBS || queue->packed_bytes + bytes > PACKED_BYTES)
        fb_cpu_flush(cpu);
    index = queue->count++;
    queue->jobs[index] =
        (queued_job){*job, multiplier, queue->packed + queue->packed_bytes, token_bytes};
    queue->first_token[index + 1] = queue->first_token[index] + job->tokens;
    queue->first_panel[index + 1] = queue->first_panel[index] + FB_CEIL_DIV(job->rows, PANEL_ROWS);
    queue->packed_bytes += bytes;
    queue->cost +=
        (int64_t)job->rows * job->cols * (job->up ? 2 : 1) * (job->tokens + FB_CPU_ITEM_COST);
}

void fb_cpu_enqueue(fb_cpu *cpu, fb_cpu_job job)
{
    for (int32_t left = job.tokens; left > 0; left -= job.tokens) {
        job.tokens = FB_CEIL_DIV(left, FB_CEIL_DIV(left, JOB_TOKENS));
        enqueue_short(cpu, &job);

        if (job.in_rows)
            job.in_rows += job.tokens;
        else
            job.in = fb_tensor_from(job.in, job.tokens);
        if (job.out_rows)
            job.out_rows += job.tokens;
        else
            job.out = fb_tensor_from(job.out, job.tokens);
        if (job.factors)
            job.factors += job.tokens;
    }
}

/* A job for each group or segment. */
static void enqueue_product(fb_cpu *cpu, const fb_product *product)
{
    const fb_matrix_spec *spec = &product->matrix->spec;
    int32_t rows = spec->weight.rows / spec->groups, cols = spec->weight.cols / spec->segments;

    for (int32_t part = 0; part < spec->groups * spec->segments; part++) {
        int32_t group = part % spec->groups, segment = part % spec->segments;

        fb_cpu_enqueue(cpu, (fb_cpu_job){
                                .weight = &spec->weight,
                                .up = spec->up.rows ? &spec->up : NULL,
                                .first_row = group * rows,
                                .rows = rows,
                                .first_col = segment * cols,
                                .cols = cols,
                                .limit = spec->limit,
                                .bias = spec->bias && !segment ? spec->bias + group * rows : NULL,
                                .tokens = product->rows,
                                .in = fb_tensor_columns(product->in, part * cols, cols),
                                .out = fb_tensor_columns(product->out, part * rows, rows),
                            });
    }
}

void fb_cpu_products(fb_cpu *cpu, const fb_product *products, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        if (products[i].rows)
            enqueue_product(cpu, &products[i]);
    fb_cpu_flush(cpu);
}
