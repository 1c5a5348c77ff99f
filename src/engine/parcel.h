/* What the front end and another machine tell each other in a step, as bytes. Both run one build.
 *
 * A structure is followed by all that it points to. Unpacking points it back at that, in place.
 */
#pragma once

#include "base/buffer.h"
#include "cluster/balancer.h"
#include "cluster/rank.h"

typedef struct {
    enum { FB_ERRAND_SUBMIT, FB_ERRAND_CANCEL, FB_ERRAND_CLOSE } kind;
    int32_t rank;
    uint64_t id;
    fb_request request;
} fb_errand;

/* A rank after a step. */
typedef struct {
    fb_stats stats;
    fb_rank_load load;
    bool busy; /* Its own rows are on the device. */
    const fb_output *outputs;
    size_t output_count;
} fb_report;

typedef struct {
    fb_buffer bytes;
    uint64_t length; /* As it travels. */
    size_t read;
} fb_parcel;

void fb_parcel_add_errand(fb_parcel *parcel, const fb_errand *errand);
void fb_parcel_add_report(fb_parcel *parcel, const fb_report *report);

/* Each unpacks the next one, and fails unless the parcel holds it and all that it points to. They
 * last until the parcel is received again. */
fb_status fb_parcel_take_errand(fb_parcel *parcel, const fb_errand **out, fb_error *err);
fb_status fb_parcel_take_report(fb_parcel *parcel, const fb_report **out, fb_error *err);

/* Sending empties it. A time-out names the machine's first rank. */
typedef struct {
    fb_wire *wire;
    int32_t ranks_a_machine;
} fb_courier;

fb_status fb_parcel_send(fb_parcel *parcel, const fb_courier *courier, int32_t machine,
                         double seconds, fb_error *err);
fb_status fb_parcel_receive(fb_parcel *parcel, const fb_courier *courier, int32_t machine,
                            double seconds, fb_error *err);
