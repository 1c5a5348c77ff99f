#include "fleet/supplier.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"
#include "base/workers.h"

enum {
    THREADS = 8,
    PATIENCE_SECONDS = 60, /* From the order, so that those in a queue do not wait one by one. */
};

struct fb_order {
    fb_task task;
    fb_supplier *supplier;
    fb_canvas canvas;
    double deadline;

    /* Both change under the supplier's lock. Whoever sets the second of them frees the order. */
    atomic_bool done, abandoned;

    void *embeddings;
    fb_status status;
    fb_error error;
};

struct fb_supplier {
    const fb_image_entries *entries;
    const fb_vision_workers *workers;
    fb_workers *threads;
    pthread_mutex_t lock;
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

static void conclude(fb_order *order, atomic_bool *flag)
{
    pthread_mutex_t *lock = &order->supplier->lock;

    pthread_mutex_lock(lock);
    *flag = true;

    bool is_last = order->done && order->abandoned;

    pthread_mutex_unlock(lock);
    if (is_last) {
        free(order->embeddings);
        free(order);
    }
}

static void run(fb_task *task, int worker)
{
    fb_order *order = (fb_order *)task;

    (void)worker;
    if (!order->abandoned)
        order->status = fill(order, &order->error);
    conclude(order, &order->done);
}

fb_status fb_supplier_open(const fb_image_entries *entries, const fb_vision_workers *workers,
                           fb_supplier **out, fb_error *err)
{
    fb_supplier *supplier = malloc(sizeof *supplier);

    *out = NULL;
    if (!supplier)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the threads that fetch images");
    *supplier = (fb_supplier){entries, workers, .lock = PTHREAD_MUTEX_INITIALIZER};

    fb_status status = fb_workers_open(THREADS, &supplier->threads, err);

    if (status == FB_OK)
        *out = supplier;
    else
        free(supplier);
    return status;
}

void fb_supplier_close(fb_supplier *supplier)
{
    if (supplier)
        fb_workers_close(supplier->threads);
    free(supplier);
}

fb_order *fb_supplier_order(fb_supplier *supplier, const fb_canvas *canvas)
{
    fb_order *order = malloc(sizeof *order);

    if (!order)
        return NULL;
    *order = (fb_order){.task.run = run,
                        .supplier = supplier,
                        .canvas = *canvas,
                        .deadline = fb_system_seconds() + PATIENCE_SECONDS};
    fb_workers_add(supplier->threads, &order->task);
    return order;
}

fb_status fb_order_poll(const fb_order *order, const void **embeddings, fb_error *err)
{
    *embeddings = NULL;
    if (!order->done)
        return FB_OK;
    if (order->status != FB_OK)
        return fb_fail(err, order->status, "%s", order->error.message);
    *embeddings = order->embeddings;
    return FB_OK;
}

void fb_order_free(fb_order *order)
{
    if (order)
        conclude(order, &order->abandoned);
}
