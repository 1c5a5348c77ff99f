#include "fleet/supplier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/system.h"

enum {
    THREADS = 8,
    PATIENCE_SECONDS = 60, /* From the order, so that those in a queue do not wait one by one. */
};

struct fb_order {
    fb_supplier *supplier;
    fb_canvas canvas;
    double deadline;
    TAILQ_ENTRY(fb_order) link;

    /* Both change under the supplier's lock. A thread frees an order that was abandoned to it. */
    _Atomic enum { QUEUED, TAKEN, DONE } state;
    atomic_bool abandoned;

    void *embeddings;
    fb_status status;
    fb_error error;
};

struct fb_supplier {
    const fb_image_entries *entries;
    const fb_vision_workers *workers;
    pthread_t threads[THREADS];
    int thread_count;

    pthread_mutex_t lock; /* For the rest. */
    pthread_cond_t changed;
    TAILQ_HEAD(, fb_order) queue;
    bool closing;
};

static fb_status have_encoded(fb_order *order, fb_error *err)
{
    fb_supplier *supplier = order->supplier;
    fb_buffer request = {0};

    pthread_mutex_lock(&supplier->lock); /* The pixels are gone once it is abandoned. */
    if (!order->abandoned)
        fb_image_request_write(supplier->entries, &order->canvas, &request);
    pthread_mutex_unlock(&supplier->lock);

    fb_status status =
        request.length == 0 || request.failed
            ? fb_fail(err, FB_NO_MEMORY, "no memory to send it to a vision worker")
            : fb_vision_workers_call(supplier->workers, (fb_text){request.data, request.length},
                                     order->deadline, &order->abandoned, err);

    fb_buffer_free(&request);
    return status;
}

static fb_status fill(fb_order *order, fb_error *err)
{
    const fb_image_entries *entries = order->supplier->entries;
    fb_store_item item = fb_image_entry(entries, &order->canvas);

    item.buffer = order->embeddings = malloc(item.size_bytes);
    if (!item.buffer)
        return fb_fail(err, FB_NO_MEMORY, "no memory for its embeddings");
    if (fb_image_entry_find(entries, item))
        return FB_OK;
    FB_TRY(fb_image_entries_check(entries, err));
    FB_TRY(have_encoded(order, err));
    return fb_image_entry_find(entries, item)
               ? FB_OK
               : fb_fail(err, FB_UNAVAILABLE,
                         "a vision worker encoded it, but this worker's KV store lacks it");
}

static void destroy(fb_order *order)
{
    free(order->embeddings);
    free(order);
}

static void *run(void *argument)
{
    fb_supplier *supplier = argument;

    pthread_mutex_lock(&supplier->lock);
    while (!supplier->closing) {
        fb_order *order = TAILQ_FIRST(&supplier->queue);

        if (!order) {
            pthread_cond_wait(&supplier->changed, &supplier->lock);
            continue;
        }
        TAILQ_REMOVE(&supplier->queue, order, link);
        order->state = TAKEN;
        pthread_mutex_unlock(&supplier->lock);
        order->status = fill(order, &order->error);
        pthread_mutex_lock(&supplier->lock);
        order->state = DONE;
        if (order->abandoned)
            destroy(order);
    }
    pthread_mutex_unlock(&supplier->lock);
    return NULL;
}

fb_status fb_supplier_open(const fb_image_entries *entries, const fb_vision_workers *workers,
                           fb_supplier **out, fb_error *err)
{
    fb_supplier *supplier = malloc(sizeof *supplier);

    *out = NULL;
    if (!supplier)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the threads that fetch images");
    *supplier = (fb_supplier){.entries = entries,
                              .workers = workers,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .queue = TAILQ_HEAD_INITIALIZER(supplier->queue)};
    for (; supplier->thread_count < THREADS; supplier->thread_count++) {
        int error = pthread_create(&supplier->threads[supplier->thread_count], NULL, run, supplier);

        if (error) {
            fb_supplier_close(supplier);
            return fb_fail(err, FB_IO, "cannot start the threads that fetch images: %s",
                           strerror(error));
        }
    }
    *out = supplier;
    return FB_OK;
}

void fb_supplier_close(fb_supplier *supplier)
{
    if (!supplier)
        return;
    pthread_mutex_lock(&supplier->lock);
    supplier->closing = true;
    pthread_cond_broadcast(&supplier->changed);
    pthread_mutex_unlock(&supplier->lock);
    for (int i = 0; i < supplier->thread_count; i++)
        pthread_join(supplier->threads[i], NULL);
    free(supplier);
}

fb_order *fb_supplier_order(fb_supplier *supplier, const fb_canvas *canvas)
{
    fb_order *order = malloc(sizeof *order);

    if (!order)
        return NULL;
    *order = (fb_order){.supplier = supplier,
                        .canvas = *canvas,
                        .deadline = fb_system_seconds() + PATIENCE_SECONDS};
    pthread_mutex_lock(&supplier->lock);
    TAILQ_INSERT_TAIL(&supplier->queue, order, link);
    pthread_cond_signal(&supplier->changed);
    pthread_mutex_unlock(&supplier->lock);
    return order;
}

fb_status fb_order_poll(const fb_order *order, const void **embeddings, fb_error *err)
{
    *embeddings = NULL;
    if (order->state != DONE)
        return FB_OK;
    if (order->status != FB_OK)
        return fb_fail(err, order->status, "%s", order->error.message);
    *embeddings = order->embeddings;
    return FB_OK;
}

void fb_order_free(fb_order *order)
{
    if (!order)
        return;

    fb_supplier *supplier = order->supplier;

    pthread_mutex_lock(&supplier->lock);
    bool taken = order->state == TAKEN;

    order->abandoned = taken;
    if (order->state == QUEUED)
        TAILQ_REMOVE(&supplier->queue, order, link);
    pthread_mutex_unlock(&supplier->lock);
    if (!taken)
        destroy(order);
}
