/* Letters and terms between ranks. Operations run at once, so the ranks' threads meet for them. */
#include <string.h>

#include "backend/cpu/operations.h"

static void route(fb_backend *backend, const fb_moe_op *op, int32_t experts, uint32_t *load)
{
    fb_cpu_route((fb_cpu *)backend, op, experts);
    for (int32_t row = 0; row < op->rows; row++)
        for (int32_t choice = 0; choice < op->top; choice++)
            load[fb_cpu_integers(op->chosen, row)[choice]]++;
}

static void send_row(const fb_dispatch_op *op, int32_t row, const int32_t *addresses, int32_t rank)
{
    fb_envelope envelope = {.source = op->source};
    bool packed = op->packed >> rank & 1, needed = false;

    for (int32_t choice = 0; choice < op->top; choice++) {
        envelope.slots[choice] = -1;
        if (fb_address_rank(addresses[choice]) != rank)
            continue;
        needed = true;
        envelope.slots[choice] = fb_address_index(addresses[choice]);
        envelope.places[choice] = packed ? op->traffic[rank].terms++ : row * (op->top + 1) + choice;
        envelope.weights[choice] = fb_cpu_row(op->weights, row)[choice];
        op->places[row * op->top + choice] = fb_address(rank, envelope.places[choice]);
    }
    if (packed && !needed)
        return;

    uint8_t *letter =
        op->to[rank] + (packed ? op->traffic[rank].letters++ : row) * fb_letter_bytes(op->in);

    memcpy(letter, &envelope, sizeof envelope);
    if (needed)
        memcpy(letter + sizeof envelope, fb_cpu_row(op->in, row), op->in.cols * sizeof(float));
}

static void dispatch(fb_backend *backend, const fb_dispatch_op *op)
{
    (void)backend;
    for (int32_t row = 0; row < op->rows; row++) {
        int32_t addresses[FB_MAX_TOP];

        for (int32_t choice = 0; choice < op->top; choice++)
            addresses[choice] = fb_ticket(op->tickets, fb_cpu_integers(op->chosen, row)[choice],
                                          op->first_serial + row);
        for (int32_t rank = 0; rank < op->ranks; rank++)
            send_row(op, row, addresses, rank);
    }
}

/* One field of every letter. Items take four bytes here, a term's as a row's. */
static fb_tensor field_of(const fb_serve_op *op, size_t offset, int32_t cols)
{
    return (fb_tensor){.data = (void *)(op->letters + offset),
                       .kind = FB_Q8,
                       .cols = cols,
                       .item_bytes = sizeof(float),
                       .groups = 1,
                       .stride = (int64_t)(fb_letter_bytes(op->terms) / sizeof(float))};
}

static void serve(fb_backend *backend, const fb_serve_op *op)
{
    fb_cpu_experts_of_rows((fb_cpu *)backend,
                           &(fb_moe_op){
                               .rows = op->count,
                               .top = op->top,
                               .experts = op->experts,
                               .in = field_of(op, sizeof(fb_envelope), op->terms.cols),
                               .chosen = field_of(op, offsetof(fb_envelope, slots), op->top),
                               .weights = field_of(op, offsetof(fb_envelope, weights), op->top),
                               .out = op->terms,
                           });
}

static void combine(fb_backend *backend, const fb_combine_op *op)
{
    const fb_serve_op *served = &op->served;
    size_t bytes = served->terms.cols * sizeof(float);

    (void)backend;
    for (int32_t i = 0; i < served->count; i++) {
        const fb_envelope *envelope =
            (const fb_envelope *)(served->letters + i * fb_letter_bytes(served->terms));

        for (int32_t choice = 0; choice < served->top; choice++)
            if (envelope->slots[choice] >= 0)
                memcpy(op->to[envelope->source] + envelope->places[choice] * bytes,
                       fb_cpu_row(served->terms, i * (served->top + 1) + choice), bytes);
    }
}

static void collect(fb_backend *backend, const fb_collect_op *op)
{
    int32_t dim = op->out.cols / (op->top + 1);

    (void)backend;
    for (int32_t pair = 0; pair < op->rows * op->top; pair++) {
        const uint8_t *reply = op->from[fb_address_rank(op->places[pair])];

        if (reply)
            memcpy(fb_cpu_row(op->out, pair / op->top) + pair % op->top * dim,
                   reply + fb_address_index(op->places[pair]) * (dim * sizeof(float)),
                   dim * sizeof(float));
    }
}

static void slices(fb_backend *backend, const fb_slices_op *op)
{
    (void)backend;
    for (int32_t i = 0; i < op->count; i++) {
        uint8_t *in_page = op->cache.base + op->pages[i] * op->cache.page_bytes;
        uint8_t *in_list = op->list + i * op->slice_bytes;

        memcpy(op->to_pages ? in_page : in_list, op->to_pages ? in_list : in_page, op->slice_bytes);
    }
}

static void copy(fb_backend *backend, void *to, const void *from, size_t bytes)
{
    backend->download(backend, to, from, bytes);
}

static void drain(fb_backend *backend)
{
    (void)backend;
}

const fb_exchange_ops fb_cpu_exchange = {.route = route,
                                         .dispatch = dispatch,
                                         .serve = serve,
                                         .combine = combine,
                                         .collect = collect,
                                         .slices = slices,
                                         .copy = copy,
                                         .drain = drain,
                                         .expert_regions = fb_cpu_expert_regions};
