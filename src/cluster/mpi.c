/* Wires over MPI. An error there ends the process, and with it the run: that is MPI's default. */
#include <mpi.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "cluster/machines.h"

#define FRONT_TAG (FB_MAX_RANKS * FB_MAX_RANKS)
#define PIECE_BYTES ((size_t)1 << 30) /* MPI counts in ints. */

typedef struct {
    fb_wire wire;
    int32_t rank, per_machine; /* The rank is -1 for the front end. */
    int32_t count, done;
    int32_t peers[FB_MAX_MESSAGES];
    MPI_Request requests[FB_MAX_MESSAGES];
} mpi_wire;

/* A message of any size, as one item. */
static MPI_Datatype type_of(size_t bytes)
{
    int lengths[] = {(int)(bytes / PIECE_BYTES), (int)(bytes % PIECE_BYTES)};
    MPI_Aint offsets[] = {0, (MPI_Aint)(bytes - bytes % PIECE_BYTES)};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_BYTE}, type;

    MPI_Type_contiguous((int)PIECE_BYTES, MPI_BYTE, &parts[0]);
    MPI_Type_create_struct(2, lengths, offsets, parts, &type);
    MPI_Type_commit(&type);
    MPI_Type_free(&parts[0]);
    return type;
}

static void start(const mpi_wire *self, const fb_transfer *message, MPI_Request *request)
{
    int32_t from = message->incoming ? message->peer : self->rank;
    int32_t to = message->incoming ? self->rank : message->peer;
    int tag = self->rank < 0 ? FRONT_TAG : from * FB_MAX_RANKS + to;
    int machine = message->peer / self->per_machine;
    bool large = message->bytes > PIECE_BYTES;
    MPI_Datatype type = large ? type_of(message->bytes) : MPI_BYTE;
    int count = large ? 1 : (int)message->bytes;

    if (message->incoming)
        MPI_Irecv(message->data, count, type, machine, tag, MPI_COMM_WORLD, request);
    else
        MPI_Isend(message->data, count, type, machine, tag, MPI_COMM_WORLD, request);
    if (large)
        MPI_Type_free(&type);
}

static void post(fb_wire *wire, const fb_transfer *messages, int32_t count)
{
    mpi_wire *self = (mpi_wire *)wire;

    self->count = count;
    self->done = 0;
    for (int32_t i = 0; i < count; i++) {
        self->peers[i] = messages[i].peer;
        start(self, &messages[i], &self->requests[i]);
    }
}

static int32_t pending(fb_wire *wire)
{
    mpi_wire *self = (mpi_wire *)wire;

    for (int arrived; self->done < self->count; self->done++) {
        MPI_Test(&self->requests[self->done], &arrived, MPI_STATUS_IGNORE);
        if (!arrived)
            return self->peers[self->done];
    }
    return -1;
}

/* After a failure, no late message may be written to memory that has been freed. */
static void close_wire(fb_wire *wire)
{
    mpi_wire *self = (mpi_wire *)wire;

    for (int32_t i = self->done; i < self->count; i++) {
        MPI_Cancel(&self->requests[i]);
        MPI_Request_free(&self->requests[i]);
    }
    free(self);
}

fb_wire *fb_machines_rank_wire(int32_t rank, int32_t per_machine)
{
    mpi_wire *self = calloc(1, sizeof *self);

    if (!self)
        return NULL;
    self->wire = (fb_wire){post, pending, close_wire};
    self->rank = rank;
    self->per_machine = per_machine;
    return &self->wire;
}

fb_wire *fb_machines_front_wire(void)
{
    return fb_machines_rank_wire(-1, 1);
}

fb_status fb_machines_join(fb_error *err)
{
    int joined, threading;

    MPI_Initialized(&joined);
    if (joined)
        return fb_fail(err, FB_INVALID, "under mpirun, a process can open only one engine");
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
    if (threading < MPI_THREAD_MULTIPLE)
        return fb_fail(err, FB_INVALID, "this MPI library lacks MPI_THREAD_MULTIPLE");
    return FB_OK;
}

void fb_machines_leave(void)
{
    MPI_Finalize();
}
