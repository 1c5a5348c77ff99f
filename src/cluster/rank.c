#include "cluster/rank.h"

#include <assert.h>
#include <sched.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"

/* A wait yields its core at first, and then sleeps for a share of what it has lasted. */
#define EAGER_SECONDS 1e-3
#define LONGEST_NAP_SECONDS 1e-3

int32_t fb_wire_wait(fb_wire *wire, double seconds, fb_team *team)
{
    double last = fb_system_seconds(), waited = 0;
    int32_t late;

    while ((late = wire->pending(wire)) >= 0 && waited < seconds &&
           (!team || fb_team_status(team, NULL) == FB_OK)) {
        struct timespec nap = {.tv_nsec = (long)(1e9 * FB_MIN(waited / 32, LONGEST_NAP_SECONDS))};
        double now = fb_system_seconds();

        if (waited < EAGER_SECONDS)
            sched_yield();
        else
            nanosleep(&nap, NULL);
        waited += FB_MIN(now - last, seconds / 8); /* This process may have been suspended. */
        last = now;
    }
    return late;
}

static bool wait_for(fb_rank *rank, fb_wire *wire)
{
    int32_t late = wire ? fb_wire_wait(wire, fb_team_patience(rank->team), rank->team) : -1;

    if (late >= 0)
        fb_team_time_out(rank->team, late);
    return late < 0;
}

static bool meet(fb_rank *rank)
{
    return fb_team_arrive(rank->team, rank->index) && fb_team_await(rank->team, rank->index);
}

static const fb_rank *neighbour(const fb_rank *rank, int32_t index)
{
    return &rank->neighbours[index - rank->machine.first];
}

bool fb_rank_share(fb_rank *rank, void *table, size_t row_bytes)
{
    uint8_t *rows = table, *mine = rows + rank->index * row_bytes;
    fb_transfer messages[2 * FB_MAX_RANKS];
    int32_t count = 0;

    if (fb_team_status(rank->team, NULL) != FB_OK)
        return false;
    rank->table = table;
    if (!meet(rank))
        return false;
    for (int32_t peer = 0; peer < rank->count; peer++) {
        size_t at = peer * row_bytes;

        if (!fb_range_has(rank->machine, peer)) {
            messages[count++] = (fb_transfer){peer, true, rows + at, row_bytes};
            messages[count++] = (fb_transfer){peer, false, mine, row_bytes};
        } else if (peer != rank->index) {
            memcpy(rows + at, neighbour(rank, peer)->table + at, row_bytes);
        }
    }
    if (count > 0)
        rank->host_wire->post(rank->host_wire, messages, count);
    return meet(rank) && wait_for(rank, rank->host_wire);
}

bool fb_rank_share_address(fb_rank *rank, void *mine, void *all[FB_MAX_RANKS])
{
    rank->addresses[rank->index] = mine;
    if (!fb_rank_share(rank, rank->addresses, sizeof mine))
        return false;
    memcpy(all, rank->addresses, sizeof rank->addresses);
    return true;
}

/* The threads meet as well as the queues, though without waiting for the device. So no queue waits
 * for a kernel that is yet to be launched, which could deadlock in the driver. */
bool fb_rank_send(fb_rank *rank, const fb_transfer *messages, int32_t count)
{
    const fb_exchange_ops *ops = rank->backend->exchange;

    if (fb_team_status(rank->team, NULL) != FB_OK)
        return false;
    rank->meet.meeting++;
    if (ops->arrive && rank->near.count > 1)
        ops->arrive(rank->backend, &rank->meet);
    if (count > 0)
        rank->device_wire->post(rank->device_wire, messages, count);
    return fb_team_arrive(rank->team, rank->index);
}

bool fb_rank_receive(fb_rank *rank)
{
    const fb_exchange_ops *ops = rank->backend->exchange;

    if (!fb_team_await(rank->team, rank->index) || !wait_for(rank, rank->device_wire))
        return false;
    rank->meet.timeout_seconds = fb_team_patience(rank->team);
    if (ops->await && rank->near.count > 1)
        ops->await(rank->backend, &rank->meet);
    return true;
}

/* Copies what a near rank sends. `next` is where the last search of its list ended. */
static void fetch(fb_rank *rank, const fb_transfer *wanted, int32_t *next)
{
    const fb_rank *sender = neighbour(rank, wanted->peer);
    const fb_transfer *sent;

    do {
        assert(*next < sender->message_count);
        sent = &sender->messages[(*next)++];
    } while (sent->incoming || sent->peer != rank->index);
    assert(sent->bytes == wanted->bytes);
    rank->backend->exchange->copy(rank->backend, wanted->data, sent->data, sent->bytes);
}

bool fb_rank_swap(fb_rank *rank, const fb_transfer *messages, int32_t count)
{
    fb_transfer far[FB_MAX_MESSAGES];
    int32_t next[FB_MAX_RANKS] = {0}, far_count = 0;

    assert(count <= FB_MAX_MESSAGES);
    if (fb_team_status(rank->team, NULL) != FB_OK)
        return false;
    for (int32_t i = 0; i < count; i++)
        if (!fb_range_has(rank->near, messages[i].peer))
            far[far_count++] = messages[i];
    rank->messages = messages;
    rank->message_count = count;
    if (!fb_rank_send(rank, far, far_count) || !fb_rank_receive(rank))
        return false;
    for (int32_t i = 0; i < count; i++)
        if (messages[i].incoming && fb_range_has(rank->near, messages[i].peer))
            fetch(rank, &messages[i], &next[messages[i].peer]);
    /* Until then a sender must leave its memory alone. */
    return fb_rank_send(rank, NULL, 0) && fb_rank_receive(rank);
}

static bool share_row(void *rank, void *table, size_t row_bytes)
{
    return fb_rank_share(rank, table, row_bytes);
}

fb_status fb_rank_connect(fb_rank *rank, fb_error *err)
{
    fb_backend *backend = rank->backend;
    size_t bytes = FB_MAX_RANKS * sizeof(uint32_t);
    void *flags = backend->alloc(backend, bytes), *zeros = backend->alloc_host(backend, bytes);

    if (zeros)
        backend->exchange->copy(backend, flags, memset(zeros, 0, bytes), bytes);
    FB_TRY(backend->finish(backend, err));
    rank->meet = (fb_meet_op){rank->index, rank->near.first, rank->near.count, .meeting = 0};
    if (!fb_rank_share_address(rank, flags, (void **)rank->meet.flags))
        return fb_team_status(rank->team, err);
    if (backend->is_host || rank->near.count == rank->count) {
        rank->device_wire = backend->is_host ? rank->host_wire : NULL;
        return FB_OK;
    }
    return fb_cuda_open_wire(backend, rank->index, rank->count, share_row, rank, &rank->device_wire,
                             err);
}

void fb_rank_disconnect(fb_rank *rank)
{
    if (rank->device_wire && rank->device_wire != rank->host_wire)
        rank->device_wire->close(rank->device_wire);
    if (rank->host_wire)
        rank->host_wire->close(rank->host_wire);
    rank->device_wire = rank->host_wire = NULL;
}
