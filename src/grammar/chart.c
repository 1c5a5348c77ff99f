#include "grammar/chart.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/numbers.h"

/* Values of fb_item.callers that are not ids. */
#define NO_CALLERS UINT32_MAX     /* The item is in the rule where matching started. */
#define THIS_SET (UINT32_MAX - 1) /* The callers at the item's own position. */

enum { COLLECT_FROM_BYTES = 2 << 20 };

struct fb_seen {
    uint32_t round, index;
};

/* Given out after trouble. Its one segment is known, so nothing ever writes to it. */
static union {
    fb_outlook outlook;
    struct {
        char head[offsetof(fb_outlook, segments)];
        fb_segment segment;
    } layout;
} nothing = {.layout.segment = {.high = 0xFF, .known = true}};

static void *take(fb_chart *chart, size_t size_bytes)
{
    void *memory = NULL;

    if (chart->arena.size_bytes > FB_MAX_CHART_BYTES)
        chart->trouble = FB_CHART_TOO_BIG;
    else if (!(memory = fb_arena_take(&chart->arena, size_bytes)))
        chart->trouble = FB_CHART_NO_MEMORY;
    return memory;
}

static void spend(fb_chart *chart, size_t work)
{
    chart->work += work;
    if (chart->work > FB_MAX_STEP_WORK)
        chart->trouble = FB_CHART_TOO_SLOW;
}

static void push(fb_chart *chart, fb_items *list, fb_item item)
{
    if (list->count < list->capacity || FB_GROW(list->items, list->capacity, list->count + 1))
        list->items[list->count++] = item;
    else
        chart->trouble = FB_CHART_NO_MEMORY;
}

static uint32_t hash_item(fb_item item)
{
    uint64_t mixed = (item.node | (uint64_t)item.counter << 32) * 0x9E3779B97F4A7C15u +
                     (item.callers | (uint64_t)item.rule << 32) * 0xC2B2AE3D27D4EB4Fu;

    return (uint32_t)((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9u >> 32);
}

static int compare_items(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(fb_item));
}

static bool same_item(fb_item a, fb_item b)
{
    return a.node == b.node && a.counter == b.counter && a.callers == b.callers && a.rule == b.rule;
}

/* Interning */

static bool add_buckets(fb_chart *chart)
{
    size_t count = FB_MAX(4 * chart->bucket_count, 256);
    fb_state **buckets = calloc(count, sizeof *buckets);

    if (!buckets)
        return false;
    for (size_t id = 0; id < chart->set_count; id++) {
        fb_state *set = chart->sets[id];

        set->next_in_bucket = buckets[set->hash & (count - 1)];
        buckets[set->hash & (count - 1)] = set;
    }
    free(chart->buckets);
    chart->buckets = buckets;
    chart->bucket_count = count;
    return true;
}

/* Returns the set of the gathered items, or NULL if there are none. */
static fb_state *intern(fb_chart *chart)
{
    fb_item *items = chart->gathered.items;
    uint32_t count = 0, hash = 0;
    fb_state **bucket, *set;

    if (chart->trouble || chart->gathered.count == 0)
        return NULL;
    if (chart->gathered.count > 1)
        qsort(items, chart->gathered.count, sizeof *items, compare_items);
    spend(chart, 8 * chart->gathered.count);
    for (size_t i = 0; i < chart->gathered.count; i++) {
        if (count == 0 || !same_item(items[i], items[count - 1])) {
            hash += hash_item(items[i]);
            items[count++] = items[i];
        }
    }
    if ((chart->set_count == chart->bucket_count && !add_buckets(chart)) ||
        !FB_GROW(chart->sets, chart->set_capacity, chart->set_count + 1)) {
        chart->trouble = FB_CHART_NO_MEMORY;
        return NULL;
    }
    bucket = &chart->buckets[hash & (chart->bucket_count - 1)];
    for (set = *bucket; set; set = set->next_in_bucket)
        if (set->hash == hash && set->count == count &&
            !memcmp(set->items, items, count * sizeof *items))
            return set;

    set = take(chart, sizeof *set + count * sizeof *items);
    if (!set)
        return NULL;
    *set = (fb_state){
        .next_in_bucket = *bucket, .id = (uint32_t)chart->set_count, .hash = hash, .count = count};
    memcpy(set->items, items, count * sizeof *items);
    chart->sets[chart->set_count++] = *bucket = set;
    return set;
}

/* The closure: everything that follows from a state without taking a byte */

static struct fb_seen *find_seen(const fb_chart *chart, fb_item item)
{
    for (size_t slot = hash_item(item);; slot++) {
        struct fb_seen *seen = &chart->seen[slot & (chart->seen_capacity - 1)];

        if (seen->round != chart->round || same_item(chart->closure.items[seen->index], item))
            return seen;
    }
}

static bool widen_seen(fb_chart *chart)
{
    size_t capacity = FB_MAX(4 * chart->seen_capacity, 256);
    struct fb_seen *seen = calloc(capacity, sizeof *seen);

    if (!seen) {
        chart->trouble = FB_CHART_NO_MEMORY;
        return false;
    }
    free(chart->seen);
    chart->seen = seen;
    chart->seen_capacity = capacity;
    for (size_t i = 0; i < chart->closure.count; i++)
        *find_seen(chart, chart->closure.items[i]) = (struct fb_seen){chart->round, (uint32_t)i};
    return true;
}

static fb_item moved(fb_item item, uint32_t node)
{
    return (fb_item){node, node == FB_RETURN ? 0 : item.counter, item.callers, item.rule};
}

static void reach(fb_chart *chart, fb_item item)
{
    struct fb_seen *seen;

    spend(chart, 2);
    if (chart->trouble || (2 * chart->closure.count >= chart->seen_capacity && !widen_seen(chart)))
        return;
    seen = find_seen(chart, item);
    if (seen->round == chart->round)
        return;
    push(chart, &chart->closure, item);
    if (!chart->trouble)
        *seen = (struct fb_seen){chart->round, (uint32_t)chart->closure.count - 1};
}

static void follow_links(fb_chart *chart, fb_item item)
{
    const fb_node *node = &chart->machine->nodes[item.node];

    for (uint32_t i = node->first_link; i < node[1].first_edge; i++)
        reach(chart, moved(item, chart->machine->edges[i].target));
}

/* Resumes the callers of the rule that `finished` ends. */
static void complete(fb_chart *chart, fb_item finished)
{
    bool here = finished.callers == THIS_SET;
    const fb_state *set = here ? NULL : chart->sets[finished.callers];
    size_t count = here ? chart->gathered.count : set->count;

    spend(chart, count / 2);
    for (size_t i = 0; i < count; i++) {
        fb_item caller = here ? chart->gathered.items[i] : set->items[i];

        if (chart->machine->nodes[caller.node].a != finished.rule)
            continue;
        if (caller.callers == THIS_SET)
            caller.callers = finished.callers;
        follow_links(chart, caller);
    }
}

static void call(fb_chart *chart, fb_item caller, uint32_t rule)
{
    push(chart, &chart->gathered, caller);
    reach(chart, (fb_item){rule, 0, THIS_SET, rule});
    /* The rule may have matched the empty text already, before this caller came. */
    if (!chart->trouble &&
        find_seen(chart, (fb_item){FB_RETURN, 0, THIS_SET, rule})->round == chart->round)
        follow_links(chart, caller);
}

/* Applies the node's operation to the register. False if the item stops there. */
static bool passes(const fb_node *node, uint32_t *counter)
{
    uint32_t before = *counter;

    switch (node->op) {
    case FB_OP_WITHIN:
        return node->a <= before && before <= node->b;
    case FB_OP_COUNT:
        *counter += before < node->a;
        return true;
    case FB_OP_CLAIM:
        *counter |= node->a;
        return !(before & node->a);
    case FB_OP_SETTLE:
        *counter = 0;
        return (before & node->a) == node->a;
    default:
        return true;
    }
}

/* Fills `closure`, and `gathered` with its calls. Notes what it finds in *found. */
static void close_state(fb_chart *chart, const fb_state *state, fb_outlook *found)
{
    chart->closure.count = chart->gathered.count = 0;
    if (++chart->round == 0) {
        chart->round = 1;
        memset(chart->seen, 0, chart->seen_capacity * sizeof *chart->seen);
    }
    for (uint32_t i = 0; i < state->count; i++)
        reach(chart, state->items[i]);
    for (size_t i = 0; i < chart->closure.count && !chart->trouble; i++) {
        fb_item item = chart->closure.items[i];
        const fb_node *node = &chart->machine->nodes[item.node];

        found->reader_count += node->first_edge < node->first_link;
        if (node->op == FB_OP_OPEN)
            found->open_chars = FB_MAX(found->open_chars, node->a - item.counter);
        if (item.node == FB_RETURN && item.callers == NO_CALLERS)
            found->accepts = true;
        else if (item.node == FB_RETURN)
            complete(chart, item);
        else if (node->op == FB_OP_CALL)
            call(chart, item, node->a);
        else if (passes(node, &item.counter))
            follow_links(chart, item);
    }
}

typedef struct {
    uint64_t words[4];
} byte_set;

static void add_bytes(byte_set *set, unsigned low, unsigned high)
{
    for (unsigned word = low / 64; word <= high / 64; word++)
        set->words[word] |= (word == low / 64 ? ~0ull << low % 64 : ~0ull) &
                            (word == high / 64 ? ~0ull >> (63 - high % 64) : ~0ull);
}

/* Each bit of `ends` is the last byte of a segment. */
static void lay_out_segments(fb_outlook *outlook, const byte_set *ends, const byte_set *live)
{
    unsigned count = 0, low = 0;

    for (unsigned word = 0; word < 4; word++) {
        for (uint64_t bits = ends->words[word]; bits; bits &= bits - 1) {
            unsigned high = 64 * word + (unsigned)__builtin_ctzll(bits);
            bool dead = !(live->words[word] >> high % 64 & 1);

            memset(outlook->segment_of + low, (int)count, high - low + 1);
            outlook->segments[count++] = (fb_segment){NULL, (uint8_t)low, (uint8_t)high, dead};
            low = high + 1;
        }
    }
}

fb_outlook *fb_chart_expand(fb_chart *chart, fb_state *state)
{
    byte_set ends = {{[3] = 1ull << 63}}, live = {{0}};
    size_t segment_count = 0;
    const fb_state *callers;
    fb_outlook found, *outlook;
    fb_item *reader;

    found.accepts = false;
    found.open_chars = found.reader_count = 0;
    close_state(chart, state, &found);
    callers = intern(chart);
    found.readers = reader = take(chart, found.reader_count * sizeof *reader);
    if (chart->trouble)
        return &nothing.outlook;
    for (size_t i = 0; i < chart->closure.count; i++) {
        fb_item item = chart->closure.items[i];
        const fb_node *node = &chart->machine->nodes[item.node];

        if (node->first_edge == node->first_link)
            continue;
        item.callers = item.callers == THIS_SET ? callers->id : item.callers;
        *reader++ = item;
        spend(chart, (node->first_link - node->first_edge) / 2);
        for (uint32_t e = node->first_edge; e < node->first_link; e++) {
            const fb_edge *edge = &chart->machine->edges[e];
            uint8_t before = (uint8_t)(edge->low - 1); /* Zero wraps to 255, an end already. */

            add_bytes(&live, edge->low, edge->high);
            ends.words[before / 64] |= 1ull << before % 64;
            ends.words[edge->high / 64] |= 1ull << edge->high % 64;
        }
    }
    for (int word = 0; word < 4; word++)
        segment_count += (size_t)__builtin_popcountll(ends.words[word]);
    outlook = take(chart, sizeof *outlook + segment_count * sizeof *outlook->segments);
    if (!outlook)
        return &nothing.outlook;
    *outlook = found;
    lay_out_segments(outlook, &ends, &live);
    return state->outlook = outlook;
}

fb_state *fb_chart_follow(fb_chart *chart, const fb_outlook *outlook, fb_segment *segment)
{
    if (chart->trouble)
        return NULL;
    chart->gathered.count = 0;
    for (uint32_t i = 0; i < outlook->reader_count; i++) {
        const fb_node *node = &chart->machine->nodes[outlook->readers[i].node];

        chart->work += 1 + (node->first_link - node->first_edge) / 8;
        for (uint32_t e = node->first_edge; e < node->first_link; e++) {
            const fb_edge *edge = &chart->machine->edges[e];

            if (edge->low <= segment->low && segment->low <= edge->high)
                push(chart, &chart->gathered, moved(outlook->readers[i], edge->target));
        }
    }
    segment->target = intern(chart);
    segment->known = segment->target != NULL;
    return segment->target;
}

fb_state *fb_chart_start(fb_chart *chart, uint32_t rule)
{
    chart->gathered.count = 0;
    push(chart, &chart->gathered, (fb_item){rule, 0, NO_CALLERS, 0});
    return intern(chart);
}

/* Copies the sets that the roots need into `fresh`. A set refers only to sets with lower ids, so
 * one pass down finds them and one pass up moves them. */
static bool copy_needed(const fb_chart *chart, fb_state **roots, size_t root_count, fb_chart *fresh)
{
    fb_state **copies = calloc(chart->set_count, sizeof *copies);

    if (!copies)
        return false;
    for (size_t i = 0; i < root_count; i++)
        if (roots[i])
            copies[roots[i]->id] = roots[i];
    for (size_t id = chart->set_count; id-- > 0;)
        for (uint32_t i = 0; copies[id] && i < copies[id]->count; i++)
            if (copies[id]->items[i].callers < THIS_SET)
                copies[copies[id]->items[i].callers] = chart->sets[copies[id]->items[i].callers];
    for (size_t id = 0; id < chart->set_count && !fresh->trouble; id++) {
        fresh->work = fresh->gathered.count = 0;
        for (uint32_t i = 0; copies[id] && i < copies[id]->count; i++) {
            fb_item item = copies[id]->items[i];

            item.callers = item.callers < THIS_SET ? copies[item.callers]->id : item.callers;
            push(fresh, &fresh->gathered, item);
        }
        copies[id] = intern(fresh);
    }
    for (size_t i = 0; i < root_count && !fresh->trouble; i++)
        if (roots[i])
            roots[i] = copies[roots[i]->id];
    free(copies);
    return !fresh->trouble;
}

bool fb_chart_begin(fb_chart *chart, fb_state **roots, size_t root_count)
{
    fb_chart fresh = {.machine = chart->machine};
    bool collected = false;

    if (chart->arena.size_bytes >
        chart->kept_bytes + FB_MAX(chart->kept_bytes / 2, COLLECT_FROM_BYTES)) {
        collected = copy_needed(chart, roots, root_count, &fresh);
        fb_chart_free(collected ? chart : &fresh);
        if (collected)
            *chart = fresh;
        chart->kept_bytes = chart->arena.size_bytes;
    }
    chart->work = 0;
    chart->trouble = FB_CHART_OK;
    return collected;
}

fb_status fb_chart_end(const fb_chart *chart, fb_error *err)
{
    switch (chart->trouble) {
    case FB_CHART_TOO_SLOW:
        return fb_fail(err, FB_INVALID,
                       "the grammar is too ambiguous: one token passed the limit of %d steps",
                       FB_MAX_STEP_WORK);
    case FB_CHART_TOO_BIG:
        return fb_fail(err, FB_INVALID, "matching the grammar passed the limit of %d MiB",
                       FB_MAX_CHART_BYTES >> 20);
    case FB_CHART_NO_MEMORY:
        return fb_fail(err, FB_NO_MEMORY, "no memory to match the grammar");
    default:
        return FB_OK;
    }
}

void fb_chart_free(fb_chart *chart)
{
    fb_arena_free(&chart->arena);
    free(chart->sets);
    free(chart->buckets);
    free(chart->closure.items);
    free(chart->gathered.items);
    free(chart->seen);
}
