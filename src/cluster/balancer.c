#include "cluster/balancer.h"

#include <stdlib.h>
#include <string.h>

#include "backend/tensor.h"
#include "base/numbers.h"

/* Costs are in rows of prefill that stand between a request and its first token. */
enum {
    SEQUEL_WEIGHT = 8,   /* Rows of a conversation that run again also slow every rank's step. */
    SAMPLE_ROWS = 256,   /* A sample's share of the steps to come. */
    WAIT_ROWS = 1 << 16, /* Waiting for a sample to end, and leave its place or its pages. */
    SLOTS_A_PAGE = 2,
    MOST_SLOTS = 1 << 20,
};

/* The table forgets a page when another needs its slot. The page before it then stands in. */
typedef struct {
    uint32_t check : 31;
    uint32_t was_last : 1; /* One prompt ended there. One that goes on from it is its sequel. */
    uint32_t sent_at;      /* By the rank's clock. */
} slot;

typedef struct {
    slot *slots;
    uint32_t clock; /* Counts the pages that were new to it. */
    int32_t samples;
    int64_t queued_rows, new_rows; /* Placed before the step under way, and since. */
    int64_t free_tokens;
} rank_state;

struct fb_balancer {
    fb_balancer_spec spec;
    size_t slot_count;
    int32_t next; /* Wins a tie, so that idle ranks take turns and all their caches fill. */
    rank_state ranks[];
};

fb_balancer *fb_balancer_create(const fb_balancer_spec *spec)
{
    fb_balancer *balancer = calloc(1, sizeof *balancer + spec->ranks * sizeof(rank_state));
    size_t slot_count = FB_MIN(SLOTS_A_PAGE * spec->cache_pages + 1, MOST_SLOTS);
    slot *slots = calloc(spec->ranks * slot_count, sizeof *slots);

    if (!balancer || !slots) {
        free(balancer);
        free(slots);
        return NULL;
    }
    balancer->spec = *spec;
    balancer->slot_count = slot_count;
    balancer->ranks[0].slots = slots;
    for (int32_t rank = 0; rank < spec->ranks; rank++)
        balancer->ranks[rank] = (rank_state){.slots = slots + rank * slot_count,
                                             .free_tokens = spec->cache_pages * FB_PAGE_TOKENS};
    return balancer;
}

void fb_balancer_free(fb_balancer *balancer)
{
    if (balancer)
        free(balancer->ranks[0].slots);
    free(balancer);
}

static slot *slot_of(const fb_balancer *balancer, const rank_state *rank, const fb_digest *name,
                     uint32_t *check)
{
    uint32_t words[2];

    memcpy(words, name->bytes, sizeof words);
    *check = words[1] >> 1 | 1;
    return &rank->slots[words[0] % balancer->slot_count];
}

typedef struct {
    int32_t pages;
    bool is_sequel;
} hit;

static hit hit_on(const fb_balancer *balancer, const rank_state *rank, const fb_demand *demand)
{
    for (int32_t pages = demand->name_count; pages > 0; pages--) {
        uint32_t check;
        const slot *found = slot_of(balancer, rank, &demand->names[pages - 1], &check);

        if (found->check == check && rank->clock - found->sent_at < balancer->spec.cache_pages)
            return (hit){pages, found->was_last};
    }
    return (hit){0};
}

/* Any other hit is on a prefix that prompts have in common, which is worth having on every rank. */
static int64_t cost_on(const fb_balancer *balancer, const rank_state *rank, const fb_demand *demand,
                       hit found)
{
    int64_t cached = (int64_t)found.pages * FB_PAGE_TOKENS, missing = demand->tokens - cached;
    int64_t ahead = FB_MAX(rank->samples + demand->samples - balancer->spec.sequences, 0);
    bool lacks_pages = missing + rank->new_rows > rank->free_tokens;

    return rank->queued_rows + rank->new_rows - cached * (found.is_sequel ? SEQUEL_WEIGHT : 1) +
           (int64_t)SAMPLE_ROWS * rank->samples + (ahead + lacks_pages) * WAIT_ROWS;
}

int32_t fb_balancer_place(fb_balancer *balancer, const fb_demand *demand)
{
    int32_t best = 0, best_pages = 0;
    int64_t least = INT64_MAX;

    for (int32_t i = 0; i < balancer->spec.ranks; i++) {
        int32_t index = (balancer->next + i) % balancer->spec.ranks;
        const rank_state *rank = &balancer->ranks[index];
        hit found = hit_on(balancer, rank, demand);
        int64_t cost = cost_on(balancer, rank, demand, found);

        if (cost < least) {
            least = cost;
            best = index;
            best_pages = found.pages;
        }
    }

    rank_state *rank = &balancer->ranks[best];

    balancer->next = best + 1;
    rank->samples += demand->samples;
    rank->new_rows += demand->tokens - best_pages * FB_PAGE_TOKENS;
    rank->clock += demand->name_count - best_pages;
    for (int32_t page = 0; page < demand->name_count; page++) {
        uint32_t check;
        slot *place = slot_of(balancer, rank, &demand->names[page], &check);

        *place = (slot){check, page == demand->name_count - 1 && page >= best_pages, rank->clock};
    }
    return best;
}

void fb_balancer_start_step(fb_balancer *balancer)
{
    for (rank_state *rank = balancer->ranks; rank < balancer->ranks + balancer->spec.ranks;
         rank++) {
        rank->queued_rows += rank->new_rows;
        rank->free_tokens -= rank->new_rows;
        rank->new_rows = 0;
    }
}

void fb_balancer_report(fb_balancer *balancer, int32_t index, const fb_rank_load *load)
{
    rank_state *rank = &balancer->ranks[index];

    rank->samples -= load->finished;
    rank->queued_rows = load->has_prompts ? FB_MAX(rank->queued_rows - load->prompt_rows, 0) : 0;
    rank->free_tokens = (int64_t)load->free_pages * FB_PAGE_TOKENS;
}
